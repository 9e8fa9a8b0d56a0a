"""Edits Python source, with marked lines, breakpoints, problems and automatic indentation."""

import re
from collections.abc import Callable

from PySide6.QtCore import QEvent, QMimeData, QPoint, QRect, Qt, Signal
from PySide6.QtGui import (
    QColor,
    QFocusEvent,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextCharFormat,
    QTextCursor,
    QTextFormat,
    QWheelEvent,
)
from PySide6.QtWidgets import QFrame, QPlainTextEdit, QTextEdit, QToolTip

from workbench.assist.messages import Problem
from workbench.state.workspace.breakpoints import Spot
from workbench.ui.editor.brackets import Brackets
from workbench.ui.editor.breakpoint_form import SpotEditor
from workbench.ui.editor.gutter import Arrow, Gutter, MarkedEdit
from workbench.ui.editor.highlighting import Highlighter, qt_length
from workbench.ui.editor.problem_marks import Mark, ProblemMarks
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, code_font, tint
from workbench.ui.widgets.basic import configure, plain_tooltip

ZOOMS = range(-4, 31)  # These many points may be added to the size of the font.
_CONTROL, _SHIFT = Qt.KeyboardModifier.ControlModifier, Qt.KeyboardModifier.ShiftModifier
_WHEEL_NOTCH = 120
_Move = QTextCursor.MoveOperation
_KEEP = QTextCursor.MoveMode.KeepAnchor
_ENDS_BLOCK = re.compile(r"\s*(return|raise|pass|break|continue)\b[^(\[{]*$")
_OPENS_BLOCK = re.compile(r"[^#]*[:(\[{]\s*(#.*)?$")


def _indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


class CodeEdit(MarkedEdit):
    typed = Signal(str)  # a key has put this text in
    breakpoints_changed = Signal()
    definition_wanted = Signal()  # The user has Ctrl+clicked the name that is now at the cursor.
    zoom_wanted = Signal(int)

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Source code")
        self._theme = hub.theme
        self.gutter = Gutter(self, hub.theme)
        self.gutter.toggled.connect(self.toggle_breakpoint)
        self.gutter.edit_wanted.connect(self.edit_breakpoint)
        self._matches: list[QTextCursor] = []
        self.highlighter = Highlighter(hub, self)
        self.marks, self._brackets = ProblemMarks(self), Brackets(self)
        self.text_version = 0  # It counts the changes of the text. Qt's revision also counts colouring.
        self._counted_text = ""
        self._escaped = False  # The last key was Esc, so Tab moves the focus.
        self._wheel = 0
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        option = self.document().defaultTextOption()
        option.setTextDirection(Qt.LayoutDirection.LeftToRight)  # or Left means forward in a Hebrew line
        self.document().setDefaultTextOption(option)
        self.document().contentsChange.connect(lambda *_: self._follow_text())
        self.blockCountChanged.connect(self._fit_gutter)
        self.updateRequest.connect(lambda *_: self.gutter.update())
        self.cursorPositionChanged.connect(self._follow_cursor)
        hub.theme.changed.connect(self._decorate)
        self.set_zoom(hub.settings.editor_zoom)

    @property
    def text(self) -> str:
        return self.document().toRawText().replace("\u2029", "\n")  # toPlainText loses no-break spaces

    @property
    def cursor_line(self) -> int:
        return self.textCursor().blockNumber() + 1

    @property
    def problems(self) -> list[Mark]:
        """The syntax error if there is one, and otherwise what the last check has found."""
        if not self._problem:
            return self.marks.shown
        line, message = self._problem
        span = QTextCursor(line.block())
        span.movePosition(_Move.Right, n=len(_indentation(line.block().text())))
        span.movePosition(_Move.EndOfBlock, _KEEP)
        return [Mark(span, message)]

    def problem_under(self, point: QPoint) -> str:
        """Returns the message of the code at `point`. Past the end of a line, it returns all of that line's."""
        cursor = self.cursorForPosition(point)
        here, box = cursor.position(), self.cursorRect(cursor)
        if not box.top() <= point.y() <= box.bottom():
            return ""
        return self.problem_at(point.y()) or "\n".join(
            mark.message
            for mark in self.problems
            if mark.span.selectionStart() <= here <= mark.span.selectionEnd()
            or (cursor.atBlockEnd() and mark.line == cursor.blockNumber() + 1)
        )

    def set_zoom(self, points: int) -> None:
        font = code_font()
        font.setPointSizeF(font.pointSizeF() + min(max(points, ZOOMS[0]), ZOOMS[-1]))
        self.setFont(font)
        self.setTabStopDistance(4 * self.fontMetrics().horizontalAdvance(" "))
        self._fit_gutter()

    def show_problems(self, problems: list[Problem]) -> None:
        self.marks.replace(self.text, problems)
        self._decorate()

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

    def go_to(self, line: int, column: int | None = None) -> None:
        """Without a `column`, the cursor goes to the start of the line's code."""
        cursor = self._cursor_at(line)
        text = cursor.block().text()
        cursor.setPosition(
            cursor.position() + qt_length(_indentation(text) if column is None else text[:column])
        )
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
        cursor, key, modifiers = self.textCursor(), event.key(), event.modifiers()
        tabbing = key in (Qt.Key.Key_Tab, Qt.Key.Key_Backtab)
        leaving = tabbing and self._escaped
        self._escaped = key == Qt.Key.Key_Escape or (self._escaped and key == Qt.Key.Key_Shift)
        if key == Qt.Key.Key_Home and not modifiers & _CONTROL:
            self._go_home(bool(modifiers & _SHIFT))
            return
        if leaving:
            self.window().focusNextPrevChild(key == Qt.Key.Key_Tab)
            return
        if self.isReadOnly():
            super().keyPressEvent(event)
            return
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
        elif key == Qt.Key.Key_Backspace and self._brackets.delete_pair():
            pass
        elif self._brackets.type(event.text()):
            self.typed.emit(event.text())
        else:
            revision = self.document().revision()
            super().keyPressEvent(event)
            if event.text() and event.text().isprintable() and self.document().revision() != revision:
                self.marks.typed_at = self.textCursor().position()
                self.typed.emit(event.text())

    def focusOutEvent(self, event: QFocusEvent) -> None:
        super().focusOutEvent(event)
        self._escaped = False

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        clicked = event.button() == Qt.MouseButton.LeftButton and not self.textCursor().hasSelection()
        if clicked and event.modifiers() == _CONTROL:
            self.definition_wanted.emit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        if not event.modifiers() & _CONTROL:
            super().wheelEvent(event)
            return
        self._wheel += event.angleDelta().y()  # A touchpad turns by less than a notch at a time.
        if notches := int(self._wheel / _WHEEL_NOTCH):
            self._wheel -= notches * _WHEEL_NOTCH
            self.zoom_wanted.emit(notches)

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        QToolTip.showText(event.globalPos(), plain_tooltip(self.problem_under(event.pos())), self)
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
        colours = self._theme.colours
        notes = {mark.line: (mark.message, colours.error) for mark in reversed(self.marks.shown)}
        if self._problem:  # The syntax error may only mean that the line is not finished yet.
            notes = {mark.line: (mark.message, colours.error) for mark in self.problems}
            notes.pop(self.cursor_line, None)
        if self.arrow and self.arrow.runs:
            notes[self.arrow.line] = f"runs as: {self.arrow.runs}", colours.muted
        with QPainter(self.viewport()) as painter:
            for line, (text, colour) in notes.items():
                cursor = self._cursor_at(line)
                cursor.movePosition(_Move.EndOfBlock)
                box = self.cursorRect(cursor).translated(6 * GAP, 0)
                painter.setPen(QColor(colour))
                painter.setFont(self.font())
                metrics, room = self.fontMetrics(), self.viewport().width() - box.left() - GAP
                shown = metrics.elidedText(text, Qt.TextElideMode.ElideRight, room)
                painter.drawText(box.left(), box.top() + metrics.ascent(), shown)

    def _follow_text(self) -> None:
        if (text := self.text) != self._counted_text:
            self._counted_text, self.text_version = text, self.text_version + 1
        if self.spots.follow(text):
            self._announce_breakpoints()

    def _follow_cursor(self) -> None:
        self.marks.typed_at = None
        self._decorate()

    def _go_home(self, selecting: bool) -> None:
        """Goes to the start of the line's code, and from there to the start of the line."""
        cursor = self.textCursor()
        start = cursor.block().position()
        code = start + len(_indentation(cursor.block().text()))
        mode = _KEEP if selecting else QTextCursor.MoveMode.MoveAnchor
        cursor.setPosition(start if cursor.position() == code else code, mode)
        self.setTextCursor(cursor)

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
        # Between two brackets, the closing one goes to a line of its own.
        below = "\n" + _indentation(head) if self._brackets.in_empty_pair and head[-1] in "([{" else ""
        self.insertPlainText("\n" + indentation + below)
        cursor = self.textCursor()
        cursor.setPosition(cursor.position() - len(below))
        self.setTextCursor(cursor)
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
        self.setExtraSelections(selections + [self._underline(mark.span) for mark in self.problems])
        self.viewport().update()  # The messages lie outside the selections.
        self.gutter.update()

    def _underline(self, cursor: QTextCursor) -> QTextEdit.ExtraSelection:
        selection = QTextEdit.ExtraSelection()
        selection.cursor = cursor
        selection.format.setUnderlineStyle(QTextCharFormat.UnderlineStyle.WaveUnderline)
        selection.format.setUnderlineColor(QColor(self._theme.colours.error))
        return selection
