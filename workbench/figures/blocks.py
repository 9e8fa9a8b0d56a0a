"""A page is a stack of blocks. All lengths on it are in points, from its lower left corner."""

from collections.abc import Callable
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from workbench.figures.colours import INK
from workbench.figures.lettering import LINE, Lettering


class Block(NamedTuple):
    """`height` is the one that suits it best. Only a block with a `least` height can take any other."""

    height: float
    draw: Callable[[Figure, Bbox], None]
    least: float | None = None


def add_axes(page: Figure, box: Bbox) -> Axes:
    return page.add_axes(box.transformed(page.transFigure.inverted()).bounds)


def add_sheet(page: Figure, box: Bbox) -> Axes:
    """Returns invisible axes that count points from the upper left corner of `box`."""
    sheet = add_axes(page, box)
    sheet.set(xlim=(0, box.width), ylim=(box.height, 0))
    sheet.set_axis_off()
    return sheet


def gap(height: float) -> Block:
    return Block(height, lambda *_: None)


def caption(text: str, letters: Lettering, width: float, colour: str = INK) -> Block:
    lines, size = letters.wrapped(text, width), letters.size

    def draw(page: Figure, box: Bbox) -> None:
        for number, line in enumerate(lines):
            place = page.transFigure.inverted().transform((box.x0, box.y1 - size * (number * LINE + 0.95)))
            page.text(place[0], place[1], line, color=colour)

    return Block(size * (LINE * len(lines) + 0.3) if lines else 0, draw)
