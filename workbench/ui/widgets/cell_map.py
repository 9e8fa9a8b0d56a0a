"""Draws a grid of values with a row for each layer, and lets the user choose a cell by mouse or keys."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QFont,
    QFontMetrics,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
)
from PySide6.QtWidgets import QToolTip, QWidget

from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.widgets.basic import configure, plain_tooltip

ALL = -1  # As a row or a column, this stands for all of them.
Place = tuple[int, int]  # This is a row and a column.

_Key, _Align = Qt.Key, Qt.AlignmentFlag
_STEPS = {_Key.Key_Up: (1, 0), _Key.Key_Down: (-1, 0), _Key.Key_Left: (0, -1), _Key.Key_Right: (0, 1)}
_WIDEST_CELL = 16 * GAP


class CellMap(QWidget):
    """The first row is at the bottom. A value of NaN leaves its cell empty."""

    moved = Signal()  # The user has changed `chosen`.
    activated = Signal()  # The user has clicked the chosen cell, or pressed Enter on it.

    def __init__(
        self, theme: Theme, name: str, colour: Callable[[float], QColor], lines: bool = False
    ) -> None:
        """With `lines`, a label chooses its whole row or column, and a second click chooses all."""
        super().__init__()
        configure(self, accessibleName=name)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setMinimumSize(30 * GAP, 20 * GAP)
        self.describe: Callable[[Place], str] = lambda _: ""
        self.values: NDArray[np.floating] = np.full((1, 1), np.nan)
        self.rows: Sequence[str] = [""]
        self.columns: Sequence[str] = [""]
        self.column_title = ""
        self.chosen: Place = ALL, ALL
        self._theme, self._colour, self._lines = theme, colour, lines
        self._pressed = self.chosen

    def show_values(
        self, values: NDArray[np.floating], rows: Sequence[str], columns: Sequence[str], column_title: str
    ) -> None:
        self.values, self.rows, self.columns, self.column_title = values, rows, columns, column_title
        self.update()

    def cell(self, row: int, column: int) -> QRectF:
        return self._cell(self._grid(), row, column)

    def paintEvent(self, _: QPaintEvent) -> None:
        colours, grid = self._theme.colours, self._grid()
        with QPainter(self) as painter:
            for (row, column), value in np.ndenumerate(self.values):
                box = self._cell(grid, row, column)
                left, top, gap = round(box.left()), round(box.top()), min(box.width(), box.height()) > 5
                size = round(box.right()) - left - gap, round(box.bottom()) - top - gap
                if math.isnan(value):
                    painter.fillRect(
                        round(box.center().x()) - 1, round(box.center().y()), 2, 1, ink(colours.muted)
                    )
                else:
                    painter.fillRect(left, top, *size, ink(colours.muted, 0.07))
                    painter.fillRect(left, top, *size, self._colour(float(value)))
            if self.chosen != (ALL, ALL) or self.hasFocus():
                painter.setPen(QPen(ink(colours.accent if self.chosen == (ALL, ALL) else colours.text), 1.5))
                painter.drawRect(self._cell(grid, *self.chosen).adjusted(0, 0, -1, -1))
            self._paint_labels(painter, grid)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() != Qt.MouseButton.LeftButton:
            return
        self._pressed = place = self._place(event.position())
        if self._lines:
            self._choose((ALL, ALL) if place == self.chosen else place)
        elif ALL not in place:
            self._choose(place)
            self.activated.emit()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self._lines and (place := self._place(event.position())) != self._pressed:
            self._pressed = place
            self._choose(place)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        (row, column), (rows, columns) = self.chosen, self.values.shape
        if step := _STEPS.get(_Key(event.key())):
            first = ALL if self._lines else 0
            self._choose(
                (min(max(row + step[0], first), rows - 1), min(max(column + step[1], first), columns - 1))
            )
        elif event.key() in (_Key.Key_Return, _Key.Key_Enter, _Key.Key_Space) and ALL not in self.chosen:
            self.activated.emit()
        else:
            super().keyPressEvent(event)

    def inputMethodQuery(self, query: Qt.InputMethodQuery) -> object:
        if query == Qt.InputMethodQuery.ImCursorRectangle:
            return self.cell(*self.chosen).toRect()
        return super().inputMethodQuery(query)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent):
            place = self._place(QPointF(event.pos()))
            QToolTip.showText(
                event.globalPos(), "" if ALL in place else plain_tooltip(self.describe(place)), self
            )
            return True
        return super().event(event)

    def _choose(self, place: Place) -> None:
        self.chosen = place
        self.setAccessibleDescription("" if ALL in place else self.describe(place))
        self.moved.emit()
        self.update()

    @property
    def _small(self) -> QFont:
        font = self.font()
        font.setPointSizeF(0.8 * font.pointSizeF())
        return font

    def _upright(self, width: float) -> bool:
        """Returns whether the columns' labels can stand side by side in a grid of this width. Numbers always do."""
        longest = max(map(QFontMetrics(self._small).horizontalAdvance, self.columns))
        counting = list(self.columns) == list(map(str, range(len(self.columns))))
        return counting or longest + GAP <= width / len(self.columns)

    def _grid(self) -> QRectF:
        metrics = QFontMetrics(self._small)
        line, longest = metrics.height(), max(map(metrics.horizontalAdvance, self.columns))
        left = line + max(map(metrics.horizontalAdvance, self.rows)) + 2 * GAP
        width = min(self.width() - left - GAP, _WIDEST_CELL * len(self.columns))
        below = line + GAP + (line if self._upright(width) else min(longest + GAP, self.height() // 4))
        return QRectF(left, GAP, max(width, 1), max(self.height() - below - GAP, 1))

    def _cell(self, grid: QRectF, row: int, column: int) -> QRectF:
        box, (rows, columns) = QRectF(grid), self.values.shape
        if row != ALL:
            box.setRect(
                box.left(),
                grid.bottom() - (row + 1) * grid.height() / rows,
                box.width(),
                grid.height() / rows,
            )
        if column != ALL:
            box.setRect(
                grid.left() + column * grid.width() / columns, box.top(), grid.width() / columns, box.height()
            )
        return box

    def _place(self, point: QPointF) -> Place:
        grid, (rows, columns) = self._grid(), self.values.shape
        row = math.floor((grid.bottom() - point.y()) * rows / grid.height())
        column = math.floor((point.x() - grid.left()) * columns / grid.width())
        return row if 0 <= row < rows else ALL, column if 0 <= column < columns else ALL

    def _paint_labels(self, painter: QPainter, grid: QRectF) -> None:
        """Labels that would overlap are left out. This leaves the painter turned, so it comes last."""
        painter.setFont(self._small)
        painter.setPen(ink(self._theme.colours.muted))
        metrics, one, free = painter.fontMetrics(), self._cell(grid, 0, 0), Qt.TextFlag.TextDontClip
        line, right = metrics.height(), _Align.AlignRight | _Align.AlignVCenter | free
        for row in range(0, len(self.rows), math.ceil(line / one.height())):
            box = QRectF(0, self._cell(grid, row, 0).top(), grid.left() - GAP, one.height())
            painter.drawText(box, right, self.rows[row])
        title = QRectF(grid.left(), self.height() - line - 2, grid.width(), line)
        painter.drawText(title, _Align.AlignCenter, self.column_title)
        upright, count = self._upright(grid.width()), len(self.columns)
        if upright:
            step = math.ceil((metrics.horizontalAdvance(self.columns[-1]) + GAP) / one.width())
            for column in range(0, count, step):
                box = QRectF(self._cell(grid, 0, column).left(), grid.bottom(), one.width(), line + 2)
                painter.drawText(box, _Align.AlignCenter | free, self.columns[column])
        painter.rotate(-90)
        painter.drawText(QRectF(-grid.bottom(), 2, grid.height(), line), _Align.AlignCenter, "Layer")
        room = int(title.top() - grid.bottom())
        for column in () if upright else range(count - 1, -1, -math.ceil(0.75 * line / one.width())):
            box = QRectF(-title.top(), self._cell(grid, 0, column).left(), room - 2, one.width())
            painter.drawText(
                box, right, metrics.elidedText(self.columns[column], Qt.TextElideMode.ElideRight, room)
            )
