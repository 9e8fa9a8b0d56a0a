"""Draws the visible rows of tokens, and selects by mouse and arrow keys."""

import functools

from PySide6.QtCore import QEvent, QPoint, QRect, QRectF, Qt
from PySide6.QtGui import (
    QColor,
    QFontMetrics,
    QHelpEvent,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QResizeEvent,
)
from PySide6.QtWidgets import QAbstractScrollArea, QApplication, QFrame, QToolTip

from workbench.state.branches import Branch, Token
from workbench.state.spelling import counted, label, percent, spell
from workbench.ui.hub import Hub
from workbench.ui.panels.tokens.flow import Flow
from workbench.ui.theme import GAP, code_font, tint
from workbench.ui.widgets import configure, plain_tooltip

_HIDDEN_OPACITY = 0.35
_MARGIN = 2 * GAP
_PADDING = 1  # inside a token, on each side, and between tokens
_ORIGINS = {
    "template": "from a chat message",
    "text": "filled in",
    "appended": "appended",
    "imported": "in imported pages",
    "generated": "generated",
    "scored": "given and scored",
}
_TEXT_FLAGS = Qt.AlignmentFlag.AlignVCenter | Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignAbsolute


def tooltip(token: Token) -> str:
    lines = [
        f"{label(token.piece)}   id {token.id}, {_ORIGINS[token.origin]}{', now hidden' * token.hidden}{', then removed' * token.rewound}"
    ]
    if distribution := token.distribution:
        for token_id, probability in list(zip(distribution.ids, distribution.probs, strict=True))[:5]:
            lines.append(
                f"{percent(probability)}\t{label(token.branch.pieces[token_id])}{' ✓' * (token_id == token.id)}"
            )
    return plain_tooltip("\n".join(lines))


def _heading(branch: Branch) -> str:
    parts = [f"Context {branch.number}"]
    if branch.parent:
        parts.append(f"fork of {branch.parent.number}, sharing {counted(branch.inherited, 'token')}")
    if branch.site:
        parts.append(f"line {branch.site.line}")
    return " · ".join(parts)


class TokenView(QAbstractScrollArea):
    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Tokens")
        self._hub = hub
        self._font = code_font()
        metrics = QFontMetrics(self._font)
        self._row_height = metrics.height() + 2 * GAP
        self._advance = advance = functools.lru_cache(16384)(lambda text: metrics.horizontalAdvance(text))
        self._measure = functools.lru_cache(16384)(
            lambda piece: sum(advance(text) for text, _ in spell(piece)) + 3 * _PADDING
        )
        self._flow = Flow([], 0, self._measure)
        self._selected: Token | None = None
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)  # or it would change the wrap
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def refresh(self) -> None:
        run, token = self._hub.selection
        bar, width = self.verticalScrollBar(), self.viewport().width() - 2 * _MARGIN
        branches = run.branches if run else []
        other_run = branches is not self._flow.branches
        following = token is None and (bool(run and run.live) if other_run else bar.value() == bar.maximum())
        if rewrap := other_run or width != self._flow.width:
            self._flow = Flow(branches, width, self._measure)
        self._flow.update()
        page = max(self.viewport().height() // self._row_height, 1)
        bar.setRange(0, max(self._flow.rows - page, 0))
        bar.setPageStep(page)
        if following or other_run:
            bar.setValue(bar.maximum() if following else 0)
        if token and (rewrap or token is not self._selected):
            row = self._flow.row_of(token)
            bar.setValue(min(max(bar.value(), row - page + 1), row - (page > 1)))
            self.setAccessibleDescription(label(token.piece))
        self._selected = token
        self.viewport().update()

    def rect_of(self, token: Token) -> QRect:
        """In the viewport."""
        row = self._flow.row_of(token)
        left, width = next(span[1:] for span in self._flow.spans(self._flow.row(row)[1]) if span[0] is token)
        return self._rect(row, left, width)

    def token_at(self, point: QPoint) -> Token | None:
        row = self.verticalScrollBar().value() + point.y() // self._row_height
        spans = self._flow.spans(self._flow.row(row)[1]) if 0 <= row < self._flow.rows else ()
        return next((token for token, left, width in spans if 0 <= point.x() - _MARGIN - left < width), None)

    def paintEvent(self, _: QPaintEvent) -> None:
        first = self.verticalScrollBar().value()
        last = min(first + self.viewport().height() // self._row_height + 1, self._flow.rows)
        with QPainter(self.viewport()) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.fillRect(self.viewport().rect(), QColor(self._hub.theme.colours.base))
            for row in range(first, last):
                branch, tokens = self._flow.row(row)
                if not tokens:
                    self._paint_heading(painter, branch, self._rect(row, 0, self._flow.width))
                for token, left, width in self._flow.spans(tokens):
                    self._paint_token(painter, token, self._rect(row, left, width))

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.refresh()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._hub.select(self._hub.selection.run, self.token_at(event.position().toPoint()))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        run, token = self._hub.selection
        arrows = Qt.Key.Key_Left, Qt.Key.Key_Right, Qt.Key.Key_Up, Qt.Key.Key_Down
        if event.key() == Qt.Key.Key_Escape:
            self._hub.select(run)
        elif token and event.matches(QKeySequence.StandardKey.Copy):
            QApplication.clipboard().setText(token.piece.decode(errors="backslashreplace"))
        elif event.key() in arrows and self._flow.rows:
            self._hub.select(run, self._neighbour(token, event.key()) if token else self._flow.row(1)[1][0])
        else:
            super().keyPressEvent(event)

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        token = self.token_at(event.pos())
        QToolTip.showText(event.globalPos(), tooltip(token) if token else "", self)
        return True

    def _neighbour(self, token: Token, key: int) -> Token:
        step = 1 if key in (Qt.Key.Key_Right, Qt.Key.Key_Down) else -1
        sideways = key in (Qt.Key.Key_Left, Qt.Key.Key_Right)
        if sideways and 0 <= token.index + step < len(token.branch.tokens):
            return token.branch.tokens[token.index + step]
        rows = range(self._flow.row_of(token) + step, self._flow.rows if step > 0 else -1, step)
        tokens = next(filter(None, (self._flow.row(row)[1] for row in rows)), None)
        if tokens is None:
            return token
        if sideways:
            return tokens[0 if step > 0 else -1]
        x = self.rect_of(token).center().x() - _MARGIN
        return min(self._flow.spans(tokens), key=lambda span: abs(span[1] + span[2] / 2 - x))[0]

    def _rect(self, row: int, left: int, width: int) -> QRect:
        top = (row - self.verticalScrollBar().value()) * self._row_height
        return QRect(_MARGIN + left, top + 2, width - _PADDING, self._row_height - 3)

    def _paint_heading(self, painter: QPainter, branch: Branch, box: QRect) -> None:
        theme, run = self._hub.theme, self._hub.selection.run
        painter.setFont(self.font())
        painter.setPen(QColor(theme.run_colour(run.number) if run else theme.colours.muted))
        painter.drawText(box, Qt.AlignmentFlag.AlignBottom, _heading(branch))

    def _paint_token(self, painter: QPainter, token: Token, box: QRect) -> None:
        theme, colours, probability = self._hub.theme, self._hub.theme.colours, token.probability
        painter.setOpacity(_HIDDEN_OPACITY if token.hidden else 1)
        if probability is None:
            painter.fillRect(box, tint(colours.muted, 0.1))
        else:
            colour = theme.probability_colour(probability)
            painter.fillRect(box, tint(colour, 0.1 if token.rewound else 0.32 - 0.16 * probability))
            # The bar's length repeats what the colour says.
            painter.fillRect(
                QRectF(box.left(), box.bottom() - 1, max(box.width() * probability, 1), 2), colour
            )
        ink = colours.keyword if token.special else colours.text
        painter.setFont(self._font)
        left = box.left() + _PADDING
        for text, is_mark in spell(token.piece):
            painter.setPen(tint(colours.muted, 0.85) if is_mark else tint(ink, 0.6 if token.rewound else 1))
            painter.drawText(
                QRect(left, box.top(), self._advance(text) + GAP, box.height() - 1), _TEXT_FLAGS, text
            )
            left += self._advance(text)
        if token.rewound:
            painter.fillRect(QRect(box.left(), box.center().y(), box.width(), 1), QColor(colours.muted))
        if token.special:
            painter.setPen(tint(colours.keyword, 0.45))
            painter.drawRect(QRectF(box).adjusted(0.5, 0.5, -0.5, -0.5))
        painter.setOpacity(1)
        if token is self._selected:
            painter.setPen(QPen(QColor(colours.text), 1.6))
            painter.drawRoundedRect(QRectF(box).adjusted(0, -0.5, 0, 0.5), 2, 2)
