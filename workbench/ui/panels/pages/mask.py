"""Draws a pass's attention mask, with a row for each input token and a column for each KV slot."""

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QRect, Qt
from PySide6.QtGui import QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QWidget

from workbench.state.tokens.branches import Write
from workbench.state.traffic.activity import PassRecord
from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.widgets.basic import configure

_MOST = 512  # rows, and columns. A larger mask is sampled


def mask_of(record: PassRecord) -> NDArray[np.bool_]:
    rows, slots = (
        np.unique(np.linspace(0, count - 1, _MOST).round().astype(int))
        for count in (record.size, record.cached + record.size)
    )
    mask: NDArray[np.bool_] = slots <= record.cached + rows[:, None]
    for line, row in zip(mask, rows.tolist(), strict=True):
        line ^= np.searchsorted(Write(record.trace, row).edges, slots, "right") % 2 == 1
    return mask


class MaskPicture(QWidget):
    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Attention mask", minimumHeight=16 * GAP)
        self._theme = theme
        self._record: PassRecord | None = None
        self.seen = np.zeros((0, 0), bool)

    def show_pass(self, record: PassRecord | None) -> None:
        if record is not self._record:
            self._record, self.seen = record, mask_of(record) if record else np.zeros((0, 0), bool)
            self.update()

    def paintEvent(self, _: QPaintEvent) -> None:
        if not (record := self._record):
            return
        colours, (rows, slots), line = self._theme.colours, self.seen.shape, self.fontMetrics().height()
        with QPainter(self) as painter:
            painter.setPen(ink(colours.muted))
            if record.trace.event.flips is None:
                caption = "Its mask was too intricate to record."
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignTop, caption)
                return
            caption = f"Mask: {record.size:,} × {record.cached + record.size:,} slots; filled ones are seen"
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignTop, caption)
            seen, unseen = np.uint32(ink(colours.likely).rgba()), np.uint32(ink(colours.border).rgba())
            pixels = np.where(self.seen, seen, unseen)
            box = QRect(0, line + GAP, self.width(), min(self.height() - line - GAP, 5 * GAP * rows))
            painter.drawImage(box, QImage(pixels.data, slots, rows, QImage.Format.Format_ARGB32))
