"""A row of controls that goes on in further lines when its panel is narrow."""

from PySide6.QtCore import QEvent, QSize
from PySide6.QtWidgets import QSizePolicy, QWidget

from workbench.ui.style.theme import GAP

_SIDE, _SPACING = 2 * GAP, 2 * GAP


class WrappingRow(QWidget):
    def __init__(self, *items: QWidget) -> None:
        super().__init__()
        self._items = items
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for item in items:
            item.setParent(self)

    def event(self, event: QEvent) -> bool:
        # An item asks for a new layout when it is shown, hidden or given another text.
        if event.type() in (QEvent.Type.Resize, QEvent.Type.LayoutRequest, QEvent.Type.Show):
            self._arrange()
        return super().event(event)

    def _arrange(self) -> None:
        room = max(self.width() - 2 * _SIDE, 1)
        shown = [item for item in self._items if not item.isHidden()]
        sizes = [item.sizeHint().boundedTo(item.maximumSize()).boundedTo(QSize(room, 1000)) for item in shown]
        line, left, top = max((size.height() for size in sizes), default=0), 0, GAP
        for item, size in zip(shown, sizes, strict=True):
            if left and left + size.width() > room:
                left, top = 0, top + line + GAP
            item.setGeometry(_SIDE + left, top + (line - size.height()) // 2, size.width(), size.height())
            left += size.width() + _SPACING
        self.setFixedHeight(top + line + GAP)
