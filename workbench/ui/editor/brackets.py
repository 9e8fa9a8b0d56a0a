"""Closes brackets and quotes as they are typed. A user who types the closing one too gets it only once."""

import re

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

from workbench.ui.editor.highlighting import qt_length

_Move = QTextCursor.MoveOperation
_KEEP = QTextCursor.MoveMode.KeepAnchor
_CLOSERS = {"(": ")", "[": "]", "{": "}", '"': '"', "'": "'"}
_QUOTES = "\"'"
_PROSE = re.compile(
    r"""#.*|("{3}|'{3})(?:\\[\s\S]|[^\\])*?(?:\1|\\?\Z)|(["'])(?:\\[\s\S]|[^\\\n])*?(?:\2|\\?$)""",
    re.MULTILINE,
)
_BEFORE_STRING = re.compile(r"""(^|[^\w"'])([rbft]|r[bft]|[bft]r|u)?$""", re.IGNORECASE)
_ROOM_AFTER = " \t\u2029)]},:;"


def _text_between(cursor: QTextCursor, end: int) -> str:
    span = QTextCursor(cursor)
    span.clearSelection()
    span.setPosition(end, _KEEP)
    return span.selectedText().replace("\u2029", "\n")


def _in_prose(before: str) -> bool:
    """Returns whether a letter typed after `before` would be in a comment or a string."""
    return any(found.end() > len(before) for found in _PROSE.finditer(before + "x"))


class Brackets:
    def __init__(self, editor: QPlainTextEdit) -> None:
        self._editor = editor
        # Only a closer that was added here is typed over. Each cursor stays just before its closer.
        self._added: list[tuple[QTextCursor, str]] = []

    @property
    def in_empty_pair(self) -> bool:
        cursor, at = self._editor.textCursor(), self._editor.document().characterAt
        here = cursor.position()
        return not cursor.hasSelection() and _CLOSERS.get(at(here - 1)) == at(here)

    def type(self, text: str) -> bool:
        """Returns whether this has dealt with the typed text."""
        if text not in _CLOSERS and text not in _CLOSERS.values():
            return False
        cursor, at = self._editor.textCursor(), self._editor.document().characterAt
        self._added = [(place, closer) for place, closer in self._added if at(place.position()) == closer]
        if cursor.hasSelection():
            return text in _CLOSERS and self._wrap(cursor, text)
        return self._type_over(cursor, text) or (text in _CLOSERS and self._open(cursor, text))

    def delete_pair(self) -> bool:
        cursor = self._editor.textCursor()
        here = cursor.position()
        if not (self.in_empty_pair and self._added and self._added[-1][0].position() == here):
            return False
        self._added.pop()
        cursor.setPosition(here - 1)
        cursor.setPosition(here + 1, _KEEP)
        cursor.removeSelectedText()
        return True

    def _wrap(self, cursor: QTextCursor, opener: str) -> bool:
        start, end = cursor.selectionStart(), cursor.selectionEnd()
        if cursor.selectedText() in _CLOSERS:  # The user is changing one kind of quote or bracket to another.
            return False
        cursor.beginEditBlock()
        for position, text in ((end, _CLOSERS[opener]), (start, opener)):
            cursor.setPosition(position)
            cursor.insertText(text)
        cursor.endEditBlock()
        cursor.setPosition(end + 1, _KEEP)
        self._editor.setTextCursor(cursor)
        return True

    def _type_over(self, cursor: QTextCursor, closer: str) -> bool:
        if not self._added or self._added[-1][1] != closer:
            return False
        place = self._added[-1][0].position()
        gap, head = _text_between(cursor, place), _text_between(cursor, cursor.block().position())
        escaped = (len(head) - len(head.rstrip("\\"))) % 2
        on_next_line = re.fullmatch(r"\n[ \t]*", gap) and closer not in _QUOTES
        if place < cursor.position() or escaped or (gap and not on_next_line):
            return False
        if gap and head.strip():  # The closer comes up to the end of this line.
            cursor.setPosition(place, _KEEP)
        elif gap:  # This line is blank, so it gives way to the closer's.
            start = cursor.block().position()
            cursor.setPosition(start)
            cursor.setPosition(start + qt_length(head) + 1, _KEEP)
        cursor.removeSelectedText()
        cursor.setPosition(self._added.pop()[0].position() + 1)
        self._editor.setTextCursor(cursor)
        return True

    def _open(self, cursor: QTextCursor, opener: str) -> bool:
        before = _text_between(cursor, 0)
        if self._editor.document().characterAt(cursor.position()) not in _ROOM_AFTER or _in_prose(before):
            return False
        if opener in _QUOTES and not _BEFORE_STRING.search(before.rpartition("\n")[2]):
            return False
        cursor.insertText(opener + _CLOSERS[opener])
        cursor.movePosition(_Move.PreviousCharacter)
        self._added.append((QTextCursor(cursor), _CLOSERS[opener]))
        self._editor.setTextCursor(cursor)
        return True
