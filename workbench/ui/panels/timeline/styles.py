"""Defines how the timeline draws each kind of interval, and draws the legend for them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from PySide6.QtCore import QRect
from PySide6.QtGui import QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.widgets.basic import configure

Kind = Literal["running", "queued", "guest", "span", "paused", "tool", "no pages", "evicted", "recomputed"]

ROW = 5 * GAP


class Style(NamedTuple):
    """Kinds differ in their height too, not only in colour."""

    top: int
    height: int
    opacity: float
    colour: str = ""  # a name in the palette; or else the run's own


STYLES: dict[Kind, Style] = {
    "paused": Style(9, 2, 0.8, "muted"),
    "tool": Style(8, 4, 0.9, "warning"),
    "queued": Style(6, 8, 0.35),
    "running": Style(3, 14, 0.9),
    "span": Style(0, 3, 0.9, "keyword"),
    "guest": Style(14, 5, 1, "text"),
    "no pages": Style(17, 3, 0.9, "warning"),
    "evicted": Style(0, 10, 1, "error"),
    "recomputed": Style(7, 6, 0.9, "error"),
}


class Key(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Key", minimumHeight=ROW)
        self._theme = theme
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)

    def places(self) -> Iterator[tuple[Kind, QRect]]:
        """Yields the box of each kind's sample and name. In a narrow panel they go on in further rows."""
        left = top = 0
        for name in STYLES:
            width = 4 * GAP + self.fontMetrics().horizontalAdvance(name)
            if left and left + width > self.width():
                left, top = 0, top + ROW
            yield name, QRect(left, top, width, ROW)
            left += width + 2 * GAP

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.setFixedHeight(max(box.top() for _, box in self.places()) + ROW)

    def paintEvent(self, _: QPaintEvent) -> None:
        colours = self._theme.colours
        with QPainter(self) as painter:
            painter.setPen(ink(colours.muted))
            for name, box in self.places():
                style = STYLES[name]
                colour = ink(getattr(colours, style.colour or "accent"), style.opacity)
                painter.fillRect(box.left(), box.top() + style.top, 3 * GAP, style.height, colour)
                painter.drawText(box.left() + 4 * GAP, box.bottom() - GAP, name)
