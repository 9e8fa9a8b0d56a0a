"""The size of a figure, and the sizes that papers and slides usually need."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Format = Literal["pdf", "svg", "png"]

POINTS_PER_MM = 72 / 25.4
SHORTEST, LONGEST = 30, 5000  # These are millimetres. PDF allows no longer side.
RESOLUTIONS = 50, 1200
FONT_SIZES = 5, 40


class FigureError(ValueError):
    """The figure does not fit the page."""


class Page(Struct, frozen=True):
    """Lengths are in millimetres. With a `height` of 0, the page is as high as the figure needs."""

    width: Annotated[float, Meta(ge=SHORTEST, le=LONGEST)] = 140
    height: Annotated[float, Meta(ge=0, le=LONGEST)] = 0
    font_size: Annotated[float, Meta(ge=FONT_SIZES[0], le=FONT_SIZES[1])] = 8
    dpi: Annotated[int, Meta(ge=RESOLUTIONS[0], le=RESOLUTIONS[1])] = 300
    titles: bool = True


PRESETS = {
    "One of two columns": Page(82),
    "Width of the text": Page(140),
    "Both columns": Page(170),
    "Slide, 16:9": Page(254, 143, 14),
}
