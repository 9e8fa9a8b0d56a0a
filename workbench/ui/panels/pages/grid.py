"""Draws the KV pool as a grid of pages."""

from PySide6.QtCore import QPoint, QRect, Qt, Signal
from PySide6.QtGui import QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen, QResizeEvent
from PySide6.QtWidgets import QAbstractScrollArea, QFrame

from workbench.state.traffic.pools import Page, PoolState
from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.widgets.basic import configure

_CELL, _MARGIN = 4 * GAP, 2 * GAP


class PoolMap(QAbstractScrollArea):
    picked = Signal(Page)

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Map of the pool")
        self._theme = theme
        self._pool: PoolState | None = None
        self._selected: Page | None = None
        self.read: set[int] = set()
        self._drawn: object = None
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)

    @property
    def _columns(self) -> int:
        return max((self.viewport().width() - _MARGIN) // _CELL, 1)

    def show_pool(self, pool: PoolState, selected: Page | None, read: tuple[int, ...]) -> None:
        if self._drawn != (drawn := (pool, pool.edition, selected, read, self._theme.colours)):
            moved = selected is not self._selected
            self._drawn, self._pool, self._selected, self.read = drawn, pool, selected, set(read)
            self._fit()
            if moved and selected and not self.viewport().rect().contains(self.rect_of(selected.number)):
                self.verticalScrollBar().setValue((selected.number - 1) // self._columns)
            self.viewport().update()

    def rect_of(self, number: int) -> QRect:
        row, column = divmod(number - 1, self._columns)
        top = 2 + (row - self.verticalScrollBar().value()) * _CELL
        return QRect(_MARGIN + column * _CELL, top, _CELL - 3, _CELL - 3)

    def paintEvent(self, _: QPaintEvent) -> None:
        colours, pool = self._theme.colours, self._pool
        first = self.verticalScrollBar().value() * self._columns + 1
        end = first + (self.viewport().height() // _CELL + 1) * self._columns
        with QPainter(self.viewport()) as painter:
            painter.fillRect(self.viewport().rect(), ink(colours.base))
            free, cached = [], []
            for number in range(first, min(end, pool.info.pages + 1)) if pool else ():
                page = pool.pages.get(number) if pool else None
                if page and page.holders:
                    self._paint_page(painter, page)
                elif pool and number in pool.cached:
                    cached.append(self.rect_of(number).adjusted(2, 2, -2, -2))
                else:
                    free.append(self.rect_of(number))
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(ink(colours.muted, 0.12))
            painter.drawRects(free)
            painter.setBrush(Qt.BrushStyle.NoBrush)
            painter.setPen(QPen(ink(colours.success, 0.8), 2))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            for box in cached:
                painter.drawEllipse(box)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)
            for number in pool.states if pool else ():
                if first <= number < end:
                    bar = self.rect_of(number).adjusted(_CELL - 7, 0, 0, 0)
                    painter.fillRect(bar.translated(-1, 0), ink(colours.base))  # A run may be violet too.
                    painter.fillRect(bar, ink(colours.keyword))
            painter.setPen(ink(colours.text))
            read = (self.rect_of(number) for number in self.read if first <= number < end)
            painter.drawRects([box.adjusted(-1, -1, 0, 0) for box in read])
            if self._selected:
                painter.setPen(QPen(ink(colours.accent), 3))
                painter.drawRect(self.rect_of(self._selected.number).adjusted(-2, -2, 1, 1))

    def resizeEvent(self, _: QResizeEvent) -> None:
        self._fit()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        point = event.position().toPoint()
        if 0 <= (column := (point.x() - _MARGIN) // _CELL) < self._columns:
            self._pick((point.y() // _CELL + self.verticalScrollBar().value()) * self._columns + column + 1)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        steps = {
            Qt.Key.Key_Left: -1,
            Qt.Key.Key_Right: 1,
            Qt.Key.Key_Up: -self._columns,
            Qt.Key.Key_Down: self._columns,
        }
        if step := next((step for key, step in steps.items() if key == event.key()), 0):
            self._pick(self._selected.number + step if self._selected else 1)
        else:
            super().keyPressEvent(event)

    def _pick(self, number: int) -> None:
        if self._pool and 1 <= number <= self._pool.info.pages:
            self.picked.emit(self._pool.page(number))

    def _fit(self) -> None:
        rows = -(-self._pool.info.pages // self._columns) if self._pool else 0
        page = self.viewport().height() // _CELL
        self.verticalScrollBar().setRange(0, max(rows - page, 0))
        self.verticalScrollBar().setPageStep(page)

    def _paint_page(self, painter: QPainter, page: Page) -> None:
        colours, box, owner = self._theme.colours, self.rect_of(page.number), page.owner
        colour = self._theme.run_colour(owner.number) if owner else colours.muted
        painter.fillRect(box, ink(colour, 0.3))
        empty = box.height() - round(box.height() * page.filled / len(page.slots))
        painter.fillRect(box.adjusted(0, empty, 0, 0), ink(colour))
        painter.setPen(Qt.PenStyle.NoPen)
        if len(page.holders) > 1:
            dot = QRect(box.center() - QPoint(2, 2), box.center() + QPoint(2, 2))
            painter.fillRect(dot, ink(colours.base))
        if page.exported:
            painter.setBrush(ink(colours.text))
            corner = box.topRight() + QPoint(1, 0)
            painter.drawPolygon([corner, corner - QPoint(7, 0), corner + QPoint(0, 7)])
