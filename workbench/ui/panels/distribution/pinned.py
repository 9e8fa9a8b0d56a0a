"""Repeats a table's marked row under it, so that the first rows and a far one are in view together."""

from typing import Any

from PySide6.QtCore import QEvent, QObject, QRect, Qt
from PySide6.QtGui import QMouseEvent, QPainter, QPaintEvent
from PySide6.QtWidgets import QStyleOptionViewItem, QWidget

from workbench.ui.style.theme import Theme, ink
from workbench.ui.widgets.basic import column, configure
from workbench.ui.widgets.table import Table


class PinnedRow(QWidget):
    def __init__(self, theme: Theme, table: Table[Any]) -> None:
        super().__init__()
        configure(self, accessibleName="The chosen token", toolTip="Click to scroll to the chosen token")
        self.row = 0
        self._theme, self._table = theme, table
        self.setFixedHeight(table.verticalHeader().defaultSectionSize() + 1)
        self.setCursor(Qt.CursorShape.PointingHandCursor)

    def paintEvent(self, _: QPaintEvent) -> None:
        table, option = self._table, QStyleOptionViewItem()
        with QPainter(self) as painter:
            painter.fillRect(QRect(0, 0, self.width(), 1), ink(self._theme.colours.muted, 0.6))
            for index in range(len(table.columns) if self.row < len(table.rows) else 0):
                if not table.isColumnHidden(index):
                    left = table.viewport().x() + table.columnViewportPosition(index)
                    option.rect = QRect(left, 1, table.columnWidth(index), self.height() - 1)
                    table.itemDelegate().paint(painter, option, table.model().index(self.row, index))

    def mousePressEvent(self, _: QMouseEvent) -> None:
        self._table.reveal_marked()


class PinningFrame(QWidget):
    """Holds a table. The marked row is pinned under it if that row does not fit in view with the first."""

    def __init__(self, theme: Theme, table: Table[Any]) -> None:
        super().__init__()
        self._table, self.pinned = table, PinnedRow(theme, table)
        self.setLayout(column(table, self.pinned, grow=table))
        self.setFocusProxy(table)
        self.pinned.hide()
        table.viewport().installEventFilter(self)
        table.horizontalHeader().sortIndicatorChanged.connect(lambda: self.refresh())

    def refresh(self, from_top: bool = False) -> None:
        table, pinned = self._table, self.pinned
        pinned.row = next((index for index, row in enumerate(table.rows) if table.is_marked(row)), 0)
        room = self.height() - table.height() + table.viewport().height()
        needed = (pinned.row + 1) * table.verticalHeader().defaultSectionSize()
        pinned.setVisible(pinned.row > 0 and needed > room)
        if pinned.row:
            texts = (each.text(table.rows[pinned.row]) for each in table.columns if each.title)
            pinned.setAccessibleDescription(", ".join(filter(None, texts)))
        pinned.update()
        if from_top:
            table.setCurrentIndex(table.model().index(0, 0))
            table.clearSelection()  # Without the focus, a selected row would be taken for the marked one.
            table.scrollToTop()

    def eventFilter(self, _: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.refresh()
        return False
