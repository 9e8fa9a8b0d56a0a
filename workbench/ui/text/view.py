"""Draws the visible rows of a text, and lets the user select tokens with the mouse and the keys."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

from PySide6.QtCore import QEvent, QPoint, QRect, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QContextMenuEvent,
    QHelpEvent,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
)
from PySide6.QtWidgets import QAbstractScrollArea, QApplication, QFrame, QToolTip

from workbench.state.analysis.colour_scales import is_uncertain
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import description
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, tint
from workbench.ui.text.joining import Parts
from workbench.ui.text.menu import by_key, show_token_menu
from workbench.ui.text.token_painter import Chips, Look
from workbench.ui.text.wrapping import Flow, Place, Text
from workbench.ui.widgets.basic import configure, plain_tooltip

_MARGIN = 2 * GAP
_Key = Qt.Key


class _Span(NamedTuple):
    place: Place
    box: QRect
    parts: Parts


class TokenView(QAbstractScrollArea):
    hovered = Signal(object)  # a token, or None
    activated = Signal(Token)  # by a double click, or by Enter
    wrapped = Signal()

    def __init__(self, hub: Hub, name: str, look: Callable[[Token], Look]) -> None:
        super().__init__()
        configure(self, accessibleName=name)
        self.describe: Callable[[Token], str] = description
        self.backdrop: Callable[[int], QColor | None] = lambda _: None  # of a section
        self.matches: list[tuple[Place, Place]] = []
        self._hub = hub
        self._look = look
        self._chips = Chips(hub.theme)
        self._row_height = self._chips.height + 3
        self.flow = Flow(Text(), 0, self._chips.measure)
        self._selected: Token | None = None
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)  # or it would change the wrap
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.viewport().setMouseTracking(True)

    @property
    def text(self) -> Text:
        return self.flow.text

    @property
    def place(self) -> Place | None:
        """Of the selected token."""
        token = self._hub.selection.token
        return self.text.locate(token) if token else None

    def show_text(self, text: Text, live: bool = False) -> None:
        """A `live` text is followed at its end."""
        token, bar = self._hub.selection.token, self.verticalScrollBar()
        other, width = text is not self.text, self.viewport().width() - 2 * _MARGIN
        following = token is None and (
            live if other else 0 < bar.value() == bar.maximum() or (live and not bar.maximum())
        )
        if rewrap := other or width != self.flow.width:
            self.flow = Flow(text, width, self._chips.measure)
        if other:
            self.matches = []
        self.flow.update()
        page = max(self.viewport().height() // self._row_height, 1)
        # A view that has lost height must not lose the selected token.
        place = self.place if page < bar.pageStep() else None
        squeezed = place is not None and 0 <= self.flow.row_of(place) - bar.value() < bar.pageStep()
        bar.setRange(0, max(self.flow.rows - page, 0))
        bar.setPageStep(page)
        if following or other:
            bar.setValue(bar.maximum() if following else 0)
        if token and (rewrap or squeezed or token is not self._selected) and (place := self.place):
            self.reveal(self.flow.row_of(place))
            self.setAccessibleDescription(self.describe(token))
        self._selected = token
        self.viewport().update()

    def reveal(self, row: int) -> None:
        bar = self.verticalScrollBar()
        bar.setValue(min(max(bar.value(), row - bar.pageStep() + 1), row - (bar.pageStep() > 1)))

    def select(self, place: Place, anchor: Place | None = None) -> None:
        self._hub.select_token(self.flow.token(place), self.flow.token(anchor) if anchor else None)

    def step_to_uncertain(self, step: int) -> None:
        places = self._walk(self.place, step)
        if place := next((place for place in places if is_uncertain(self.flow.token(place))), None):
            self.select(place)

    def selected_text(self) -> str:
        if not (ends := self._selected_ends()):
            return ""
        (first, low), (last, high) = ends
        parts = [
            section.tokens[low * (number == first) : high + 1 if number == last else None]
            for number, section in enumerate(self.text.sections[first : last + 1], first)
        ]
        joint = b"\n" if self.text.sections[first].heading else b""
        data = joint.join(b"".join(token.piece for token in part) for part in parts if part)
        return data.decode(errors="backslashreplace")

    def rect_of(self, token: Token) -> QRect:
        """In the viewport."""
        place = self.text.locate(token)
        assert place
        return next(span.box for span in self._spans(self.flow.row_of(place)) if span.place == place)

    def token_at(self, point: QPoint) -> Token | None:
        for span in self._spans(self.verticalScrollBar().value() + point.y() // self._row_height):
            if span.box.left() <= point.x() <= span.box.right():
                return self.flow.token(span.place)
        return None

    def paintEvent(self, _: QPaintEvent) -> None:
        first, colours = self.verticalScrollBar().value(), self._hub.theme.colours
        ends, here = self._selected_ends(), self.place
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.fillRect(self.viewport().rect(), QColor(colours.base))
            end = min(first + self.viewport().height() // self._row_height + 1, self.flow.rows)
            for row in range(first, end):
                self._paint_behind(painter, row)
                for place, box, parts in self._spans(row):
                    found = bisect_right(self.matches, place, key=lambda match: match[0])
                    token, ranged = self.flow.token(place), ends and ends[0] != ends[1]
                    if token in self._hub.marked or (ranged and ends[0] <= place <= ends[1]):
                        self._paint_ranged(painter, box)
                    elif found and place <= self.matches[found - 1][1]:
                        painter.fillRect(box.adjusted(0, -2, 0, 1), tint("#f2d024", 0.5))
                    self._chips.paint(painter, parts, box, self._look(token))
                    if place == here:
                        self._chips.outline(painter, box)

    def _paint_ranged(self, painter: QPainter, box: QRect) -> None:
        painter.fillRect(box.adjusted(0, -2, 0, 1), tint(self._hub.theme.colours.accent, 0.3))

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.show_text(self.text)
        self.wrapped.emit()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if event.button() != Qt.MouseButton.LeftButton:
            return
        if not (token := self.token_at(event.position().toPoint())):
            self._hub.select(self._hub.selection.run)
        elif place := self.text.locate(token):
            self._move(place, bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self.mousePressEvent(event)
        point = event.position().toPoint()
        if event.button() == Qt.MouseButton.LeftButton and (token := self.token_at(point)):
            self.activated.emit(token)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point = event.position().toPoint()
        if not event.buttons() & Qt.MouseButton.LeftButton:
            self.hovered.emit(self.token_at(point))
            return
        row = self.verticalScrollBar().value() + point.y() // self._row_height
        row = min(max(row, 0), self.flow.rows - 1)
        if self.place and (place := self._nearest(row, point.x())) and place != self.place:
            self._move(place, extend=True)

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        """The menu is about the selection. A click outside that selects the token under the pointer."""
        point = event.globalPos()
        if not by_key(event):
            if not (token := self.token_at(event.pos())):
                return
            if token not in self._hub.selected_tokens:
                self._hub.select_token(token)
        elif place := self.place:
            self.reveal(self.flow.row_of(place))
            point = self.viewport().mapToGlobal(self.rect_of(self.flow.token(place)).bottomLeft())
        else:
            return
        show_token_menu(self._hub, self, point, self._copy)

    def _copy(self) -> None:
        QApplication.clipboard().setText(self.selected_text())

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, shift = event.key(), bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier)
        if key == _Key.Key_Escape:
            self._hub.select(self._hub.selection.run)
        elif event.matches(QKeySequence.StandardKey.Copy):
            self._copy()
        elif key in (_Key.Key_Return, _Key.Key_Enter) and (place := self.place):
            self.activated.emit(self.flow.token(place))
        elif event.matches(QKeySequence.StandardKey.SelectAll):
            if last := next(self._walk(None, -1), None):
                self.select(last, next(self._walk(None, 1)))
        elif key == _Key.Key_N and not event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self.step_to_uncertain(-1 if shift else 1)
        elif key in (_Key.Key_Left, _Key.Key_Right, _Key.Key_Up, _Key.Key_Down, _Key.Key_Home, _Key.Key_End):
            if place := self._neighbour(key):
                self._move(place, shift)
        else:
            super().keyPressEvent(event)

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Leave:
            self.hovered.emit(None)
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        token = self.token_at(event.pos())
        QToolTip.showText(event.globalPos(), plain_tooltip(self.describe(token)) if token else "", self)
        return True

    def _anchor(self) -> Place | None:
        return (self.text.locate(anchor) if (anchor := self._hub.anchor) else None) or self.place

    def _selected_ends(self) -> list[Place]:
        return sorted([here, anchor]) if (here := self.place) and (anchor := self._anchor()) else []

    def _move(self, place: Place, extend: bool) -> None:
        self.select(place, self._anchor() if extend else None)

    def _walk(self, start: Place | None, step: int) -> Iterator[Place]:
        """The places after `start`, or before it; without one, all."""
        sections = self.text.sections
        first = start[0] if start else 0 if step > 0 else len(sections) - 1
        for number in range(first, len(sections) if step > 0 else -1, step):
            indices = range(sections[number].placed)
            if start and number == first:
                indices = indices[start[1] + 1 :] if step > 0 else indices[: start[1]]
            yield from ((number, index) for index in indices[::step])

    def _neighbour(self, key: int) -> Place | None:
        here, step = self.place, 1 if key in (_Key.Key_Right, _Key.Key_Down, _Key.Key_Home) else -1
        if key in (_Key.Key_Home, _Key.Key_End):
            return next(self._walk(None, step), None)
        if not here:
            places = self._walk(None, 1)
            generated = (each for each in places if self.flow.token(each).kind in ("generated", "forced"))
            return next(generated, None) or next(self._walk(None, 1), None)
        if key in (_Key.Key_Left, _Key.Key_Right):
            return next(self._walk(here, step), None)
        x = self.rect_of(self.flow.token(here)).center().x()
        rows = range(self.flow.row_of(here) + step, self.flow.rows if step > 0 else -1, step)
        return next(filter(None, (self._nearest(row, x) for row in rows)), None)

    def _nearest(self, row: int, x: int) -> Place | None:
        span = min(
            self._spans(row), key=lambda span: max(span.box.left() - x, x - span.box.right()), default=None
        )
        return span and span.place

    def _spans(self, row: int) -> Iterator[_Span]:
        if not 0 <= row < self.flow.rows:
            return
        number, indices = self.flow.row(row)
        tokens = self.text.sections[number].tokens[indices.start : indices.stop]
        left, top = _MARGIN, (row - self.verticalScrollBar().value()) * self._row_height + 2
        for offset, parts, width in self._chips.arrange(tokens):
            yield _Span((number, indices[offset]), QRect(left, top, width, self._chips.height), parts)
            left += width

    def _paint_behind(self, painter: QPainter, row: int) -> None:
        number = self.flow.row(row)[0]
        section, theme = self.text.sections[number], self._hub.theme
        top = (row - self.verticalScrollBar().value()) * self._row_height
        band = QRect(0, top, self.viewport().width(), self._row_height)
        if colour := self.backdrop(number):
            painter.fillRect(band, tint(colour, 0.08))
            painter.fillRect(QRect(0, top, 3, self._row_height), colour)
        if section.heading and row == self.flow.first_row(number):
            painter.setFont(self.font())
            painter.setPen(QColor(theme.run_colour(section.tokens[0].branch.run.number)))
            painter.drawText(
                band.adjusted(_MARGIN, 0, 0, -1), Qt.AlignmentFlag.AlignBottom, section.heading()
            )
