"""Describes what a figure shows, as plain data. Every string in it is drawn as it is, and never as markup."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Ticks = Sequence[tuple[float, str]]


class ColourBar(NamedTuple):
    """Says how values become colours. An end that is None comes from the values.

    An `amount` runs from white to a strong colour. A `signed` value is white at 0, blue below and orange above.
    A `level` has the window's colours for tokens, from orange at 0 to blue at 1.
    """

    title: str
    kind: Literal["amount", "signed", "level"] = "amount"
    low: float | None = None
    high: float | None = None
    ticks: Ticks = ()


class Span(NamedTuple):
    """A token, a word or a longer stretch of text. It has no colour if its value is None or NaN.

    A span without text, such as the first bytes of a character, shares the box of the next one.
    """

    text: str
    value: float | None = None
    style: Literal["plain", "prompt", "template", "hidden", "removed", "selected", "note"] = "plain"


class Passage(NamedTuple):
    spans: Sequence[Span]
    heading: str = ""


class ColouredText(NamedTuple):
    passages: Sequence[Passage]
    colours: ColourBar
    title: str = ""


class HeatMap(NamedTuple):
    """`values` has a row for each `y_labels` and a column for each `x_labels`. NaN marks a missing cell.

    Without labels, rows and columns count from 0. The first row is on top, unless the map is `rising`.
    """

    values: ArrayLike
    x_title: str
    y_title: str
    colours: ColourBar
    x_labels: Sequence[str] = ()
    y_labels: Sequence[str] = ()
    title: str = ""
    rising: bool = False
    texts: Sequence[Sequence[str]] = ()  # These are written in the cells.


class Axis(NamedTuple):
    """`low` and `high` are the bounds of the quantity, if it has any. `ticks` name places on the axis."""

    title: str
    low: float | None = None
    high: float | None = None
    ticks: Ticks = ()
    log: bool = False


class Series(NamedTuple):
    """`lows` and `highs` are the ends of each point's interval, or NaN where it has none."""

    xs: ArrayLike
    ys: ArrayLike
    name: str = ""
    style: Literal["line", "points", "steps"] = "line"
    lows: ArrayLike | None = None
    highs: ArrayLike | None = None

    @property
    def extent(self) -> ArrayLike:
        """All the heights that an axis has to cover."""
        return np.concatenate(
            [np.ravel(each) for each in (self.ys, self.lows, self.highs) if each is not None]
        )


class Chart(NamedTuple):
    series: Sequence[Series]
    x: Axis
    y: Axis
    legend: str = ""  # This is the legend's title.
    title: str = ""


class Bars(NamedTuple):
    """Has a row for each label, with a bar for each named list of values."""

    labels: Sequence[str]
    values: Sequence[tuple[str, Sequence[float]]]
    x: Axis
    y_title: str
    title: str = ""


class Band(NamedTuple):
    """One kind of stretch. `bars` has the row, start and end of each. `top` and `bottom` are shares of a row."""

    name: str
    bars: ArrayLike
    colour: int = 0  # This is a place in the list of the series' colours.
    top: float = 0.15
    bottom: float = 0.85


class Stretches(NamedTuple):
    """Has a row for each label, with bars along one axis."""

    labels: Sequence[str]
    kinds: Sequence[Band]
    x: Axis
    title: str = ""


class Label(NamedTuple):
    column: float
    row: float
    width: float
    span: Span


class Link(NamedTuple):
    points: Sequence[tuple[float, float]]  # Each is a column and a row.
    arrow: bool = False


class Diagram(NamedTuple):
    """Text and lines on a grid, whose columns are one character wide. They widen for a label that needs it."""

    labels: Sequence[Label]
    links: Sequence[Link]
    colours: ColourBar | None = None
    title: str = ""


Plot = Chart | Bars | HeatMap | Stretches
Part = Plot | ColouredText | Diagram
Figure = Sequence[Part]
