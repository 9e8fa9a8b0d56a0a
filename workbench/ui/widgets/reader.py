"""A read-only view of a text that may have megabytes, with marked stretches."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from PySide6.QtCore import QMimeData
from PySide6.QtGui import QColor, QTextCursor, QTextOption
from PySide6.QtWidgets import QFrame, QPlainTextEdit, QTextEdit

from workbench.ui.style.theme import code_font
from workbench.ui.widgets.basic import configure
from workbench.ui.widgets.offsets import Offsets

Mark = tuple[int, int, QColor]  # This is a range of the text, with its background.

_LONGEST_LINE = 2000  # Qt lays out a whole line at once, so longer ones are shown in pieces.
_LONG_LINE = re.compile(f"^.{{{_LONGEST_LINE + 1},}}", re.MULTILINE)
# Qt would drop these, or take them for line ends.
_STAND_INS = str.maketrans({"\r": "␍", "\0": "␀", "\ufdd0": "\ufffd", "\ufdd1": "\ufffd"})


def _cuts(text: str) -> list[int]:
    cuts = []
    for line in _LONG_LINE.finditer(text):
        at = line.start()
        while line.end() - at > _LONGEST_LINE:
            end = at + _LONGEST_LINE
            cuts.append(at := text.rfind(" ", at + _LONGEST_LINE // 2, end) + 1 or end)
    return cuts


class Reader(QPlainTextEdit):
    """Its methods count in the characters of `text`. A copy is exact, without the breaks that it adds."""

    def __init__(self, name: str) -> None:
        super().__init__()
        configure(self, readOnly=True, undoRedoEnabled=False, accessibleName=name)
        self.setFont(code_font())
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.text, self._shown, self._cuts, self._offsets = "", "", list[int](), Offsets("")

    def show_text(self, text: str) -> None:
        """A text that has only grown keeps the selection, and stays at its end if it was there."""
        if text == self.text:
            return
        self._cuts = cuts = _cuts(text)
        pieces = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        old, shown = self._shown, "\n".join(pieces).translate(_STAND_INS)
        self.text, self._shown, self._offsets = text, shown, Offsets(shown)
        if old and shown.startswith(old):
            bar, cursor = self.verticalScrollBar(), QTextCursor(self.document())
            following = bar.value() == bar.maximum()
            cursor.movePosition(QTextCursor.MoveOperation.End)
            cursor.insertText(shown[len(old) :])
            if following:
                bar.setValue(bar.maximum())
        else:
            self.setPlainText(shown)

    def show_marks(self, marks: Iterable[Mark]) -> None:
        selections = []
        for start, end, colour in marks:
            selections.append(selection := QTextEdit.ExtraSelection())
            selection.cursor = self._cursor(start, end)
            selection.format.setBackground(colour)
        self.setExtraSelections(selections)

    def go_to(self, start: int, end: int) -> None:
        """Selects a range, and scrolls to it."""
        self.setTextCursor(self._cursor(start, end))
        self.centerCursor()

    def createMimeDataFromSelection(self) -> QMimeData:
        cursor, data = self.textCursor(), QMimeData()
        data.setText(self.text[self._index(cursor.selectionStart()) : self._index(cursor.selectionEnd())])
        return data

    def _cursor(self, start: int, end: int) -> QTextCursor:
        cursor = QTextCursor(self.document())
        cursor.setPosition(self._offsets.position(start + bisect_right(self._cuts, start)))
        last = max(end + bisect_left(self._cuts, end), start + bisect_right(self._cuts, start))
        cursor.setPosition(self._offsets.position(last), QTextCursor.MoveMode.KeepAnchor)
        return cursor

    def _index(self, position: int) -> int:
        shown, cuts = self._offsets.index(position), self._cuts
        return shown - bisect_left(range(len(cuts)), shown, key=lambda count: cuts[count] + count)
