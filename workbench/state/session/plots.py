"""Keeps the curves that a run has plotted, in bounded memory."""

import math
from array import array
from collections.abc import Sequence

MOST_POINTS = 2048  # This limit is per curve, and exceeds a chart's width in pixels.
MOST_CURVES = 24  # This limit is per run.
_LONGEST_NAME = 200
_LARGEST = 1e150  # Larger values overflow the arithmetic of an axis.

Point = tuple[float, float]


def _extremes(points: Sequence[Point]) -> list[Point]:
    """Returns the lowest and the highest point, in their original order."""
    by_height = sorted(range(len(points)), key=lambda index: points[index][1])
    return [points[index] for index in sorted({by_height[0], by_height[-1]})]


class Curve:
    """A long curve keeps only the lowest and the highest point of each stretch, so no spike is lost."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0
        self.skipped = 0  # This counts the points that cannot be drawn, such as NaN.
        self._ends: list[Point] = []  # These are the first point and the last.
        self._kept = array("d")  # It holds x and y in turn, and two points for each full stretch.
        self._stretch = 2
        self._open: list[Point] = []  # These are the extremes of the stretch that is not full yet.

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
        self.overflowed = False  # It is set once a curve has been refused.

    def add(self, name: str, x: float, y: float) -> None:
        name = name[:_LONGEST_NAME]
        if name not in self.curves:
            if len(self.curves) == MOST_CURVES:
                self.overflowed = True
                return
            self.curves[name] = Curve(name)
        self.curves[name].add(x, y)
