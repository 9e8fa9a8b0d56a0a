"""An editable text box that colours its words in place, and lets the user select their tokens."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial

from PySide6.QtCore import QEvent, QPoint, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import (
    QContextMenuEvent,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QSyntaxHighlighter,
    QTextCharFormat,
    QTextCursor,
)
from PySide6.QtWidgets import QFrame, QMenu, QPlainTextEdit, QTextEdit, QToolTip

from workbench.state.analysis.colour_scales import surprise_level
from workbench.state.plain_text.passage import Passage, shared_length
from workbench.state.plain_text.spans import Span, rarest
from workbench.state.plain_text.words import stretches
from workbench.state.spelling import label, percent
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import description
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, Theme, ink
from workbench.ui.text.extents import cover, has_right_to_left, shares
from workbench.ui.text.menu import add_token_entries, by_key, popup_menu
from workbench.ui.widgets.basic import configure, exact_text, no_mnemonic, plain_tooltip
from workbench.ui.widgets.offsets import Offsets

_LISTED_RIVALS = 8
_KEEP = QTextCursor.MoveMode.KeepAnchor
# Arabic writes lam and alef as one glyph, which Qt would take apart at a change of colour.
_LAM_ALEF = re.compile("\u0644[\u0622\u0623\u0625\u0627]")
_ARROWS = Qt.Key.Key_Left, Qt.Key.Key_Right, Qt.Key.Key_Up, Qt.Key.Key_Down


class _Colours(QSyntaxHighlighter):
    """Its formats are no part of the text, so they are neither copied nor undone."""

    def __init__(self, editor: "PassageEditor", theme: Theme) -> None:
        super().__init__(editor.document())
        self._editor, self._theme = editor, theme

    def highlightBlock(self, _: str) -> None:
        editor, block, look = self._editor, self.currentBlock(), QTextCharFormat()
        spans, offsets, left = editor.passage.spans, editor.offsets, block.position()
        first = bisect_right(spans, offsets.index(left), key=lambda span: span.end)
        last = bisect_left(spans, offsets.index(left + block.length()), key=lambda span: span.start)
        for start, end, logprob in stretches(
            editor.passage.text, spans[first:last] if editor.coloured else []
        ):
            start, end = (
                each + bool(each and _LAM_ALEF.match(editor.passage.text, each - 1)) for each in (start, end)
            )
            look.setBackground(self._theme.surprise_shade(surprise_level(logprob)))
            begin = max(offsets.position(start) - left, 0)
            self.setFormat(begin, offsets.position(end) - left - begin, look)


class PassageEditor(QPlainTextEdit):
    edited = Signal()  # The user has changed the text.
    rival_picked = Signal(Token, int)

    def __init__(self, hub: Hub, passage: Passage) -> None:
        super().__init__(passage.text)
        configure(self, accessibleName="Text", placeholderText="Text to continue or to score")
        font = self.font()
        font.setPointSizeF(1.2 * font.pointSizeF())
        self.setFont(font)
        self.setTabChangesFocus(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.document().setDocumentMargin(3 * GAP)
        self._hub, self.passage = hub, passage
        self.shown = exact_text(self)
        passage.edit(self.shown)
        self.offsets = Offsets(self.shown)
        self.coloured = True
        self._joins = False  # The next change by a run is undone together with the last one.
        self._writing = False
        self._marked: list[Span] = []
        self._colours = _Colours(self, hub.theme)
        self.textChanged.connect(self._take_edit)
        hub.theme.changed.connect(self.recolour)
        self.moveCursor(QTextCursor.MoveOperation.End)

    def recolour(self) -> None:
        self._colours.rehighlight()

    def show_colours(self, coloured: bool) -> None:
        self.coloured = coloured
        self.recolour()

    def begin_run(self, generates: bool) -> None:
        """One undo takes back all that `show_passage` changes from now on."""
        self._joins = False
        if generates:
            self._show_end()

    def show_passage(self) -> None:
        """Brings the box up to date with the passage. It follows the text's end while that is in view."""
        old, new = self.shown, self.passage.text
        if new == old:
            return
        kept, end = shared_length(old, new), self.cursorRect(self._cursor_at(len(old)))
        self.shown, self.offsets, self._writing = new, Offsets(new), True
        cursor = QTextCursor(self.document())
        (cursor.joinPreviousEditBlock if self._joins else cursor.beginEditBlock)()
        cursor.setPosition(self.offsets.position(kept))
        cursor.movePosition(QTextCursor.MoveOperation.End, _KEEP)
        cursor.insertText(new[kept:])
        cursor.endEditBlock()
        self._writing, self._joins = False, True
        if end.top() < self.viewport().height():
            self._show_end()

    def show_selection(self) -> None:
        """Marks the selected token or word, and scrolls to it if it is new."""
        tokens = self._hub.marked or [self._hub.selection.token]
        spans = sorted(filter(None, map(self.passage.span_of, tokens)), key=lambda span: span.start)
        marks = []
        if spans:
            mark = QTextEdit.ExtraSelection()
            mark.cursor = self._cursor_at(spans[0].start)
            mark.cursor.setPosition(self.offsets.position(spans[-1].end), _KEEP)
            mark.format.setBackground(ink(self._hub.theme.colours.accent))
            mark.format.setForeground(ink(self._hub.theme.colours.on_accent))
            marks.append(mark)
            if spans != self._marked and not self.hasFocus():
                self.setTextCursor(self._cursor_at(spans[0].start))
        self._marked = spans
        self.setExtraSelections(marks)

    def point_of(self, index: int) -> QPoint:
        """Returns the middle of a character, in the viewport."""
        boxes = self._boxes(index, index + 1)
        return boxes[0].center().toPoint() if boxes else self.cursorRect(self._cursor_at(index)).center()

    def token_at(self, point: QPoint) -> Token | None:
        """Tokens that share a character have equal parts of its width."""
        index = self.offsets.index(self.cursorForPosition(point).position())
        # The nearest cursor position is on one side of the character, or at the far end of a reversed stretch.
        near = filter(None, map(self.passage.span_at, (index, max(index - 1, 0))))
        for span in itertools.chain(near, self._spans_in_row(point)):
            for box in self._boxes(span.start, span.end):
                parts = shares(box, len(span.tokens), self.shown[span.start : span.end])
                for token, part in zip(span.tokens, parts, strict=True):
                    if part.contains(QPointF(point)):
                        return token
        return None

    def _spans_in_row(self, point: QPoint) -> Iterator[Span]:
        cursor, spans = self.cursorForPosition(point), self.passage.spans
        row = cursor.block().layout().lineForTextPosition(cursor.positionInBlock())
        if row.isValid():
            start = cursor.block().position() + row.textStart()
            low, high = self.offsets.index(start), self.offsets.index(start + row.textLength())
            first = bisect_right(spans, low, key=lambda span: span.end)
            yield from spans[first : bisect_left(spans, high, key=lambda span: span.start)]

    def _boxes(self, start: int, end: int) -> list[QRectF]:
        """Returns where some characters are in the viewport, up to the end of the first one's paragraph."""
        block = self._cursor_at(start).block()
        corner = self.blockBoundingGeometry(block).topLeft() + self.contentOffset()
        layout, mixed = block.layout(), has_right_to_left(block.text())
        low, high = (
            self.offsets.position(min(each, len(self.shown))) - block.position() for each in (start, end)
        )
        if low >= block.length() - 1:  # A line end has no glyph, so it gets a square after its line.
            caret = QRectF(self.cursorRect(self._cursor_at(start)))
            leftward = block.textDirection() == Qt.LayoutDirection.RightToLeft
            return [
                QRectF(caret.left() - caret.height() * leftward, caret.top(), caret.height(), caret.height())
            ]
        rows = (layout.lineAt(number) for number in range(layout.lineCount()))
        return [box.translated(corner) for row in rows for box in cover(row, low, high, mixed)]

    def _token_at_cursor(self) -> Token | None:
        index = self.offsets.index(self.textCursor().position())
        span = self.passage.span_at(index) or self.passage.span_at(max(index - 1, 0))
        return rarest(span.tokens) if span else None

    def rivals_menu(self, token: Token) -> QMenu:
        menu = QMenu("Go on from a rival", self)
        if distribution := token.odds.distribution:
            for rival, probability in list(zip(distribution.ids, distribution.probs, strict=True))[
                :_LISTED_RIVALS
            ]:
                text = f"{no_mnemonic(label(token.branch.pieces[rival]))}\t{percent(probability)}"
                action = menu.addAction(text, partial(self.rival_picked.emit, token, rival))
                action.setCheckable(rival == token.id)
                action.setChecked(rival == token.id)
        return menu

    def contextMenuEvent(self, event: QContextMenuEvent) -> None:
        menu, editing = popup_menu(self, "Text"), self.createStandardContextMenu()
        menu.destroyed.connect(editing.deleteLater)
        if token := self._token_at_cursor() if by_key(event) else self.token_at(event.pos()):
            self._hub.select_token(token)
            rivals = self.rivals_menu(token)
            menu.destroyed.connect(rivals.deleteLater)
            menu.addMenu(rivals).setEnabled(not rivals.isEmpty())
            add_token_entries(self._hub, menu)
            menu.addSeparator()
        menu.addActions(editing.actions())
        menu.popup(
            self.viewport().mapToGlobal(self.cursorRect().bottomLeft() if by_key(event) else event.pos())
        )

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """An arrow key selects the token that it moves the cursor to, as a click does."""
        super().keyPressEvent(event)
        if event.key() in _ARROWS:
            self._select(None if self.textCursor().hasSelection() else self._token_at_cursor())

    def _select(self, token: Token | None) -> None:
        if token:
            self._hub.select_token(token)
        elif self._marked:
            self._hub.select(self._hub.selection.run)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        if event.button() == Qt.MouseButton.LeftButton:
            self._select(
                None if self.textCursor().hasSelection() else self.token_at(event.position().toPoint())
            )

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        token = self.token_at(event.pos())
        QToolTip.showText(event.globalPos(), plain_tooltip(description(token)) if token else "", self)
        return True

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self.passage.cut_off:
            end, colour = self.cursorRect(self._cursor_at(len(self.shown))), self._hub.theme.colours.warning
            with QPainter(self.viewport()) as painter:
                box = QRect(
                    end.left() + 2, end.top(), self.fontMetrics().horizontalAdvance("…") + GAP, end.height()
                )
                painter.fillRect(box, ink(colour))
                painter.setPen(ink(self._hub.theme.colours.base))
                painter.drawText(box, Qt.AlignmentFlag.AlignCenter, "…")

    def _show_end(self) -> None:
        self.moveCursor(QTextCursor.MoveOperation.End)
        self.ensureCursorVisible()

    def _cursor_at(self, index: int) -> QTextCursor:
        cursor = QTextCursor(self.document())
        cursor.setPosition(self.offsets.position(min(index, len(self.shown))))
        return cursor

    def _take_edit(self) -> None:
        if self._writing or (text := exact_text(self)) == self.shown:  # New colours also emit the signal.
            return
        known = len(self.passage.spans)
        self.shown, self.offsets = text, Offsets(text)
        self.passage.edit(text)
        if len(self.passage.spans) != known:
            self.recolour()
        if self._marked:
            self._hub.select(self._hub.selection.run)
        self.edited.emit()
