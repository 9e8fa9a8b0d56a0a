"""The curves that a run has plotted, in bounded memory."""

import math
from array import array
from collections.abc import Sequence

MOST_POINTS = 2048  # a curve; more than a chart has pixels
MOST_CURVES = 24  # a run
_LONGEST_NAME = 200
_LARGEST = 1e150  # beyond this, the arithmetic of an axis overflows

Point = tuple[float, float]


def _extremes(points: Sequence[Point]) -> list[Point]:
    """The lowest and the highest, in the order in which they came."""
    by_height = sorted(range(len(points)), key=lambda index: points[index][1])
    return [points[index] for index in sorted({by_height[0], by_height[-1]})]


class Curve:
    """Once it is long, each stretch keeps only its lowest and its highest point, so no spike is lost."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.skipped = 0  # points that cannot be drawn, such as NaN
        self._ends: list[Point] = []  # the first point and the last
        self._kept = array("d")  # x and y in turn; two points for each full stretch
        self._stretch = 2
        self._open: list[Point] = []  # the extremes of the stretch that is not full yet

    def add(self, x: float, y: float) -> None:
        if not all(math.isfinite(value) and abs(value) < _LARGEST for value in (x, y)):
            self.skipped += 1
            return
        self.count += 1
        self._ends[1:] = [(x, y)]
        self._open = _extremes([*self._open, (x, y)])
        if self.count % self._stretch == 0:
            self._keep(self._open)
            self._open = []
        if len(self._kept) == 2 * MOST_POINTS:
            points, self._kept = self._kept_points(), array("d")
            for start in range(0, len(points), 4):
                self._keep(_extremes(points[start : start + 4]))
            self._stretch *= 2

    def points(self) -> list[Point]:
        points = self._kept_points() + self._open
        if points and points[0] != self._ends[0]:
            points.insert(0, self._ends[0])
        if points and points[-1] != self._ends[-1]:
            points.append(self._ends[-1])
        return points

    def _keep(self, points: list[Point]) -> None:
        self._kept.extend(value for point in points for value in point)

    def _kept_points(self) -> list[Point]:
        return list(zip(self._kept[::2], self._kept[1::2], strict=True))


class Plots:
    def __init__(self) -> None:
        self.curves: dict[str, Curve] = {}
        self.overflowed = False  # some curves are not kept

    def add(self, name: str, x: float, y: float) -> None:
        name = name[:_LONGEST_NAME]
        if name not in self.curves:
            if len(self.curves) == MOST_CURVES:
                self.overflowed = True
                return
            self.curves[name] = Curve(name)
        self.curves[name].add(x, y)
