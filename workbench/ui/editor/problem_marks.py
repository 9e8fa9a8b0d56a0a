"""Keeps the marks of the problems that a check has found in one editor. They follow the text through edits."""

from typing import NamedTuple

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

from workbench.assist.messages import Problem
from workbench.ui.editor.highlighting import qt_length


class Mark(NamedTuple):
    span: QTextCursor  # It selects the code that is wrong.
    message: str

    @property
    def line(self) -> int:
        return self.span.document().findBlock(self.span.selectionStart()).blockNumber() + 1


class ProblemMarks:
    def __init__(self, editor: QPlainTextEdit) -> None:
        self._editor = editor
        self._marks: list[tuple[Mark, str]] = []  # Each has the code that was checked.
        self.typed_at: int | None = None  # The user has just typed up to this position.

    def replace(self, text: str, problems: list[Problem]) -> None:
        """`text` is the editor's text, which the problems were found in."""
        self._marks = []
        for problem in problems:
            span = QTextCursor(self._editor.document())
            span.setPosition(qt_length(text[: problem.start]))
            span.setPosition(qt_length(text[: problem.end]), QTextCursor.MoveMode.KeepAnchor)
            span.setKeepPositionOnInsert(True)
            self._marks.append((Mark(span, problem.message), span.selectedText()))

    @property
    def shown(self) -> list[Mark]:
        """Leaves out code that was edited after the check, and the word that is still being typed."""
        return [
            mark
            for mark, code in self._marks
            if mark.span.selectedText() == code
            and not (mark.span.selectionEnd() == self.typed_at and code.isidentifier())
        ]
