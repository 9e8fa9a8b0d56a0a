"""Edits Python source, with marked lines, breakpoints, syntax errors and automatic indentation."""

import re
from collections.abc import Callable

from PySide6.QtCore import QEvent, QMimeData, QPoint, QRect, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QHelpEvent,
    QKeyEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
)
from PySide6.QtWidgets import QFrame, QPlainTextEdit, QTextEdit, QToolTip

from workbench.state.workspace.breakpoints import Spot
from workbench.ui.editor.breakpoint_form import SpotEditor
from workbench.ui.editor.gutter import Arrow, Gutter, MarkedEdit
from workbench.ui.editor.highlighting import Highlighter, qt_length
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, code_font, tint
from workbench.ui.widgets.basic import configure, plain_tooltip

_Move = QTextCursor.MoveOperation
_KEEP = QTextCursor.MoveMode.KeepAnchor
_ENDS_BLOCK = re.compile(r"\s*(return|raise|pass|break|continue)\b[^(\[{]*$")
_OPENS_BLOCK = re.compile(r"[^#]*[:(\[{]\s*(#.*)?$")


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


class CodeEdit(MarkedEdit):
    typed = Signal(str)  # a key has put this text in
    breakpoints_changed = Signal()

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Source code")
        self._theme = hub.theme
        self.gutter = Gutter(self, hub.theme)
        self.gutter.toggled.connect(self.toggle_breakpoint)
        self.gutter.edit_wanted.connect(self.edit_breakpoint)
        self._matches: list[QTextCursor] = []
        self.highlighter = Highlighter(hub, self)
        self.setFont(code_font())
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        option = self.document().defaultTextOption()
        option.setTextDirection(Qt.LayoutDirection.LeftToRight)  # or Left means forward in a Hebrew line
        self.document().setDefaultTextOption(option)
        self.setTabStopDistance(4 * self.fontMetrics().horizontalAdvance(" "))
        self.document().contentsChange.connect(lambda *_: self._follow_text())
        self.blockCountChanged.connect(self._fit_gutter)
        self.updateRequest.connect(lambda *_: self.gutter.update())
        self.cursorPositionChanged.connect(self._decorate)
        hub.theme.changed.connect(self._decorate)
        self._fit_gutter()

    @property
    def text(self) -> str:
        return self.document().toRawText().replace("\u2029", "\n")  # toPlainText loses no-break spaces

    @property
    def cursor_line(self) -> int:
        return self.textCursor().blockNumber() + 1

    def show_problem(self, line: int | None, message: str = "") -> None:
        """Underline a line. An error on a blank one, such as the last, goes to the code before it."""
        self._problem = None
        if line:
            cursor = self._cursor_at(line)
            while not cursor.block().text().strip() and cursor.movePosition(_Move.PreviousBlock):
                pass
            self._problem = cursor, message
        self._decorate()

    def put_breakpoint(self, spot: Spot) -> None:
        self.spots.put(spot)
        self._announce_breakpoints()

    def toggle_breakpoint(self, line: int) -> None:
        if line in self.spots.by_line:
            self.spots.remove(line)
        else:
            self.spots.put(Spot(line))
        self._announce_breakpoints()

    def edit_breakpoint(self, line: int) -> None:
        self._reveal(cursor := self._cursor_at(line))
        below = QPoint(0, self.cursorRect(cursor).bottom() + 2)
        form = SpotEditor(self, line, self.put_breakpoint, self.toggle_breakpoint)
        form.open_at(self.viewport().mapToGlobal(below))

    def show_arrow(self, arrow: Arrow | None, reveal: bool = False) -> None:
        if arrow != self.arrow:
            self.arrow = arrow
            self._decorate()
            self.viewport().update()
        if arrow and reveal:
            self._reveal(self._cursor_at(arrow.line))

    def rect_in_window(self, cursor: QTextCursor) -> QRect:
        return self.cursorRect(cursor).translated(self.viewport().mapTo(self.window(), QPoint()))

    def replace_text(self, text: str) -> None:
        """Replace everything as one step that can be undone, and stay on the same line."""
        line, scroll = self.textCursor().blockNumber(), self.verticalScrollBar().value()
        cursor = self.textCursor()
        cursor.select(QTextCursor.SelectionType.Document)
        cursor.insertText(text)
        self.setTextCursor(self._cursor_at(line + 1))
        self.verticalScrollBar().setValue(scroll)

    def mark(self, line: int | None, error: bool = False) -> None:
        """Mark a line and bring it into view, without moving the cursor."""
        self._mark = (self._cursor_at(line), error) if line else None
        self._decorate()
        self._reveal_mark()

    def _reveal_mark(self) -> None:
        if self._mark:
            self._reveal(self._mark[0])

    def _reveal(self, cursor: QTextCursor) -> None:
        if not self.viewport().rect().contains(0, self.cursorRect(cursor).bottom()):
            rows = self.viewport().height() // self.fontMetrics().height()
            self.verticalScrollBar().setValue(cursor.blockNumber() - rows // 2)

    def go_to(self, line: int) -> None:
        cursor = self._cursor_at(line)
        cursor.movePosition(_Move.Right, n=len(_indentation(cursor.block().text())))
        self.setTextCursor(cursor)
        self.centerCursor()
        self.setFocus()

    def show_matches(self, matches: list[QTextCursor]) -> None:
        self._matches = matches
        self._decorate()

    def toggle_comment(self) -> None:
        def toggle(lines: list[str]) -> list[str]:
            code = [line for line in lines if line.strip()]
            if all(line.lstrip().startswith("#") for line in code):
                return [re.sub(r"^(\s*)# ?", r"\1", line) for line in lines]
            depth = min(len(_indentation(line)) for line in code)
            return [f"{line[:depth]}# {line[depth:]}" if line.strip() else line for line in lines]

        self._edit_lines(toggle)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if self.isReadOnly():
            super().keyPressEvent(event)
            return
        cursor, key = self.textCursor(), event.key()
        before = QTextCursor(self.document())
        before.setPosition(cursor.selectionStart())
        before.movePosition(_Move.StartOfBlock, _KEEP)
        head = before.selectedText()
        if key in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._break_line(head)
        elif key == Qt.Key.Key_Tab and cursor.hasSelection():
            unit = self._unit()
            self._edit_lines(lambda lines: [unit + line if line else line for line in lines])
        elif key == Qt.Key.Key_Tab:
            self.insertPlainText(self._unit()[len(head) % len(self._unit()) :])
        elif key == Qt.Key.Key_Backtab:
            self._edit_lines(lambda lines: [re.sub(r"^(\t| {1,4})", "", line) for line in lines])
        elif key == Qt.Key.Key_Backspace and head and not head.strip(" ") and not cursor.hasSelection():
            cursor.movePosition(_Move.Left, _KEEP, (len(head) - 1) % 4 + 1)
            cursor.removeSelectedText()
        else:
            revision = self.document().revision()
            super().keyPressEvent(event)
            if event.text() and event.text().isprintable() and self.document().revision() != revision:
                self.typed.emit(event.text())

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        QToolTip.showText(event.globalPos(), plain_tooltip(self.problem_at(event.pos().y())), self)
        return True

    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        """A dropped file is for the window to open."""
        return not any(url.isLocalFile() for url in source.urls()) and super().canInsertFromMimeData(source)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_gutter()
        if self.arrow and event.size().height() != event.oldSize().height():
            self._reveal(self._cursor_at(self.arrow.line))
        elif not self.hasFocus():
            self._reveal_mark()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self.arrow and self.arrow.runs:
            cursor = self._cursor_at(self.arrow.line)
            cursor.movePosition(_Move.EndOfBlock)
            box = self.cursorRect(cursor).translated(6 * GAP, 0)
            with QPainter(self.viewport()) as painter:
                painter.setPen(QColor(self._theme.colours.muted))
                baseline = box.top() + self.fontMetrics().ascent()
                painter.drawText(box.left(), baseline, f"runs as: {self.arrow.runs}")

    def _follow_text(self) -> None:
        if self.spots.follow(self.text):
            self._announce_breakpoints()

    def _announce_breakpoints(self) -> None:
        self.gutter.update()
        self.breakpoints_changed.emit()

    def _unit(self) -> str:
        return "\t" if "\u2029\t" in self.document().toRawText() else "    "

    def _break_line(self, head: str) -> None:
        indentation = _indentation(head)
        if _OPENS_BLOCK.match(head):
            indentation += self._unit()
        elif _ENDS_BLOCK.match(head):
            indentation = indentation.removesuffix(self._unit())
        self.insertPlainText("\n" + indentation)
        self.ensureCursorVisible()

    def _edit_lines(self, change: Callable[[list[str]], list[str]]) -> None:
        """Rewrite the lines that the selection touches, as one step."""
        cursor, document = self.textCursor(), self.document()
        selected = cursor.hasSelection()
        first = document.findBlock(cursor.selectionStart())
        last = document.findBlock(cursor.selectionEnd() - selected)
        start, end = first.position(), last.position() + last.length() - 1
        from_end = end - cursor.position()
        cursor.setPosition(start)
        cursor.setPosition(end, _KEEP)
        text = "\n".join(change(cursor.selectedText().split("\u2029")))
        cursor.insertText(text)
        cursor.setPosition(start if selected else max(start, start + qt_length(text) - from_end))
        if selected:
            cursor.setPosition(start + qt_length(text), _KEEP)
        self.setTextCursor(cursor)

    def _cursor_at(self, line: int) -> QTextCursor:
        return QTextCursor(self.document().findBlockByNumber(max(min(line, self.blockCount()), 1) - 1))

    def _fit_gutter(self) -> None:
        width = self.gutter.fitting_width()
        self.setViewportMargins(width, 0, 0, 0)
        self.gutter.setGeometry(0, 0, width, self.viewport().height())

    def _decorate(self) -> None:
        colours, here = self._theme.colours, self.textCursor()
        here.clearSelection()
        shades = [(here, tint(colours.muted, 0.08), True)]
        if arrow := self.arrow:
            colour = tint(arrow.colour(colours), 0.24 if arrow.innermost else 0.12)
            shades.append((self._cursor_at(arrow.line), colour, True))
        if self._mark and not (arrow and arrow.line == self.marked_line):
            cursor, error = self._mark
            shades.append((cursor, tint(colours.error if error else colours.accent, 0.2), True))
        shades += [(match, tint(colours.unlikely, 0.3), False) for match in self._matches]
        selections = []
        for cursor, colour, whole_line in shades:
            selection = QTextEdit.ExtraSelection()
            selection.cursor = cursor
            selection.format.setBackground(colour)
            selection.format.setProperty(QTextFormat.Property.FullWidthSelection, whole_line)
            selections.append(selection)
        if self._problem:
            selections.append(self._underline(self._problem[0]))
        self.setExtraSelections(selections)
        self.gutter.update()

    def _underline(self, line: QTextCursor) -> QTextEdit.ExtraSelection:
        cursor = QTextCursor(line.block())
        cursor.movePosition(_Move.Right, n=len(_indentation(line.block().text())))
        cursor.movePosition(_Move.EndOfBlock, _KEEP)
        selection = QTextEdit.ExtraSelection()
        selection.cursor = cursor
        selection.format.setUnderlineStyle(QTextCharFormat.UnderlineStyle.WaveUnderline)
        selection.format.setUnderlineColor(QColor(self._theme.colours.error))
        return selection
