"""Lays plots out in rows and columns, with their axes aligned and all their labels on the page."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from workbench.figures.blocks import Block, add_axes, caption
from workbench.figures.data import Chart, Plot
from workbench.figures.lettering import LINE, Lettering
from workbench.figures.page import FigureError
from workbench.figures.plots import Drawing, height_of, names

_NARROWEST = 22  # A plot beside another is this many font sizes wide.
_GAP = 1.2  # This many font sizes lie between plots.


class _Cell:
    """A plot with its title and its legend above it."""

    def __init__(self, plot: Plot, letters: Lettering, width: float) -> None:
        size = letters.size
        self.plot, self._letters, self._title = plot, letters, caption(plot.title, letters, width)
        self._names = [letters.label(name, width - 4 * size) for name in names(plot)]
        self._heading = letters.label(plot.legend, width - size) if isinstance(plot, Chart) else ""
        entry = max(map(letters.width, self._names), default=0) + 3.8 * size
        rows = math.ceil(len(self._names) / max(width // entry, 1))
        self._columns = math.ceil(len(self._names) / max(rows, 1))
        self.above = (
            self._title.height
            + (rows + bool(rows and self._heading)) * (LINE + 0.1) * size
            + size / 2 * bool(rows)
        )

    def start(self, page: Figure, box: Bbox) -> Drawing:
        self._title.draw(page, box)
        drawing = Drawing(self.plot, add_axes(page, box), self._letters)
        if self._names:
            place = page.transFigure.inverted().transform(
                ((box.x0 + box.x1) / 2, box.y1 - self._title.height)
            )
            # matplotlib fills a legend by columns, and people read it by rows.
            order = sorted(range(len(self._names)), key=lambda index: index % self._columns)
            page.legend(
                [drawing.handles[index] for index in order],
                [self._names[index] for index in order],
                title=self._heading or None,
                ncols=self._columns,
                loc="upper center",
                bbox_to_anchor=tuple(place),
            )
        return drawing


def grid_block(plots: Sequence[Plot], letters: Lettering, width: float) -> Block:
    """Charts with the same axis across stand above each other, and only the lowest names that axis."""
    size, first = letters.size, plots[0]
    alike = [
        each for each in plots if isinstance(each, Chart) and isinstance(first, Chart) and each.x == first.x
    ]
    stacked = 1 < len(plots) == len(alike) <= 3
    rows = len(plots) if stacked else math.ceil(len(plots) / max(width // (_NARROWEST * size), 1))
    columns = math.ceil(len(plots) / rows)
    if stacked:
        plots = [*(each._replace(x=each.x._replace(title="")) for each in alike[:-1]), alike[-1]]
    each_width = (width - (columns - 1) * _GAP * size) / columns
    cells = [_Cell(plot, letters, each_width) for plot in plots]
    lines = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    aboves = [max(cell.above for cell in line) for line in lines]
    heights = [
        12 * size if stacked else max(height_of(cell.plot, letters, each_width) for cell in line)
        for line in lines
    ]
    rigid = sum(aboves) + (rows - 1) * _GAP * size * (0.5 if stacked else 1)

    def draw(page: Figure, box: Bbox) -> None:
        top, stretch, placed = box.y1, (box.height - rigid) / sum(heights), []
        for line, above, height in zip(lines, aboves, heights, strict=True):
            bottom = top - above - height * stretch
            for index, cell in enumerate(line):
                left = box.x0 + index * (each_width + _GAP * size)
                drawing = cell.start(page, Bbox.from_extents(left, bottom, left + each_width, top))
                placed.append((drawing, Bbox.from_extents(left, bottom, left + each_width, top - above)))
            top = bottom - _GAP * size * (0.5 if stacked else 1)
        _fit(page, placed, columns, size)

    return Block(rigid + sum(heights), draw, rigid + rows * 7 * size)


def _fit(page: Figure, placed: list[tuple[Drawing, Bbox]], columns: int, size: float) -> None:
    """Shrinks each plot's axes until their labels lie in its box. The labels change with that, so it repeats."""
    margins, inward = np.zeros((len(placed), 4)), np.array([1, 1, -1, -1])
    for _ in range(6):
        for index, (drawing, box) in enumerate(placed):
            start = index - index % columns
            own = margins[index % columns :: columns].max(0)
            own[1::2] = margins[start : start + columns].max(0)[1::2]
            inner = Bbox.from_extents(*(box.extents + inward * own))
            if min(inner.width, inner.height) < 2 * size:
                raise FigureError(
                    "The labels leave no room on this page. Choose a larger page or a smaller font."
                )
            drawing.axes.set_position(inner.transformed(page.transFigure.inverted()))
            drawing.arrange()
        needed = np.array(
            [inward * np.subtract(each.axes.bbox.extents, _bounds(each).extents) for each, _ in placed]
        )
        if (needed <= margins + 0.5).all():
            break
        margins = np.maximum(margins, needed)
    for drawing, _ in placed:
        drawing.finish()


def _bounds(drawing: Drawing) -> Bbox:
    return drawing.axes.get_tightbbox() or drawing.axes.bbox
