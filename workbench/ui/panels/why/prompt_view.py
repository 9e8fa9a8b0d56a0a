"""Shows a prompt whose spans are coloured by their effect, and lets the user pick one."""

import math
from bisect import bisect_right
from collections.abc import Callable

from PySide6.QtCore import QRect, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QContextMenuEvent, QKeyEvent, QMouseEvent, QPainter, QPaintEvent, QPen

from workbench.state.tokens.branches import Token
from workbench.state.why.study import Study
from workbench.state.why.subject import Subject
from workbench.ui.hub import Hub
from workbench.ui.style.theme import ink, tint
from workbench.ui.text.token_painter import Look, Shade
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Text

_Key = Qt.Key
_OPACITY = 0.75  # Text stays readable on this share of the strongest colour.


class PromptView(TokenView):
    """It has a cursor of its own, so that a click here leaves the window's selection alone."""

    moved = Signal()
    picked = Signal()  # The user has clicked the chosen span, or pressed Enter on it.

    def __init__(self, hub: Hub, colour: Callable[[float], QColor]) -> None:
        super().__init__(hub, "The prompt, coloured by effect", self._look_of)
        self.describe = self._describe
        self.chosen: int | None = None  # This is an index among the study's spans.
        self._colour, self._limit = colour, 0.0
        self._subject: Subject | None = None
        self._study: Study | None = None

    def show_study(self, subject: Subject | None, study: Study | None) -> None:
        if study is not self._study:
            self.chosen = study.picked[1] if study and study.picked else None
        self._study, self._limit = study, study.limit if study else 0.0
        if subject is not self._subject:
            self._subject = subject
            self.show_text(Text([*subject.prompt, *subject.answer]) if subject else Text())
        self.viewport().update()

    def span_at(self, token: Token | None) -> int | None:
        spans = self._study.plan.spans if self._study else []
        index = bisect_right(spans, token.position, key=lambda span: span[0]) - 1 if token else -1
        return index if token and index >= 0 and token.position < spans[index][1] else None

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._study or self.chosen is None:
            return
        (low, high), bar = self._study.plan.spans[self.chosen], self.verticalScrollBar()
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(ink(self._hub.theme.colours.text), 1.4, Qt.PenStyle.DashLine))
            for row in range(bar.value(), bar.value() + bar.pageStep() + 1):
                whole = QRect()
                for span in self._spans(row):
                    whole = whole.united(span.box) if low <= span.place[1] < high else whole
                if whole.isValid():
                    painter.drawRoundedRect(QRectF(whole).adjusted(0, -0.5, -1, 0.5), 2, 2)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        index = self.span_at(self.token_at(event.position().toPoint()))
        if event.button() == Qt.MouseButton.LeftButton and index is not None:
            self._choose(index)
            self.picked.emit()

    def mouseDoubleClickEvent(self, _: QMouseEvent) -> None:
        """Its first click has picked the span already."""

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        over = self.span_at(self.token_at(event.position().toPoint())) is not None
        self.viewport().setCursor(Qt.CursorShape.PointingHandCursor if over else Qt.CursorShape.ArrowCursor)

    def contextMenuEvent(self, _: QContextMenuEvent) -> None:
        """The usual menu would move the selection."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, spans = _Key(event.key()), self._study.plan.spans if self._study else []
        last = len(spans) - 1
        if spans and key in (_Key.Key_Left, _Key.Key_Right, _Key.Key_Up, _Key.Key_Down):
            step = 1 if key in (_Key.Key_Right, _Key.Key_Down) else -1
            if self.chosen is None:
                self._choose(0 if step > 0 else last)
            elif key in (_Key.Key_Left, _Key.Key_Right):
                self._choose(min(max(self.chosen + step, 0), last))
            else:
                row = self.flow.row_of((0, spans[self.chosen][0]))
                others = range(self.chosen, last + 1 if step > 0 else -1, step)
                self._choose(
                    next((n for n in others if self.flow.row_of((0, spans[n][0])) != row), others[-1])
                )
        elif spans and key in (_Key.Key_Home, _Key.Key_End):
            self._choose(last if key == _Key.Key_End else 0)
        elif key in (_Key.Key_Return, _Key.Key_Enter, _Key.Key_Space) and self.chosen is not None:
            self.picked.emit()
        else:
            super(TokenView, self).keyPressEvent(event)

    def _paint_ranged(self, painter: QPainter, box: QRect) -> None:
        """The usual blue would read as a value here."""
        self._chips.outline(painter, box)

    def _choose(self, index: int) -> None:
        assert self._study
        self.chosen = index
        self.reveal(self.flow.row_of((0, self._study.plan.spans[index][0])))
        self.setAccessibleDescription(self._study.describe((0, index)))
        self.moved.emit()
        self.viewport().update()

    def _describe(self, token: Token) -> str:
        if self._study and (index := self.span_at(token)) is not None:
            return self._study.describe((0, index))
        if self._subject and token.position >= len(self._subject.prompt):
            return "This is what is explained."
        return "The chat template and white space are never left out." if self._study else ""

    def _look_of(self, token: Token) -> Look:
        subject, index, shade = self._subject, self.span_at(token), None
        if subject and token.position >= len(subject.prompt):
            return Look("generated", None, token.special)
        if self._study and index is not None and not math.isnan(change := self._study.change((0, index))):
            colour = self._colour(change)
            share = min(abs(change) / self._limit, 1) if self._limit else 0
            shade = Shade(tint(colour, 1), _OPACITY * colour.alphaF(), share if share > 0.05 else -1)
        hidden = subject.stretches[-1].setting.hidden if subject else ()
        pale = any(low <= token.position < high for low, high in hidden)
        return Look("template" if token.kind == "template" else "prompt", shade, token.special, pale=pale)
