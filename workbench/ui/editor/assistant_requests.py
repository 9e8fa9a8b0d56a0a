"""Sends questions to the code assistant. A new question cancels the one before it."""

import asyncio
from collections.abc import Awaitable, Callable

from PySide6.QtGui import QTextCursor

from workbench.assist.client import Assistant
from workbench.assist.messages import About, Answer, Question
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub


def text_before(cursor: QTextCursor, start: QTextCursor.MoveOperation) -> str:
    """Its length is an offset as Python counts. Qt's positions count an emoji twice."""
    span = QTextCursor(cursor)
    span.clearSelection()
    span.movePosition(start, QTextCursor.MoveMode.KeepAnchor)
    return span.selectedText()


def offset_of(cursor: QTextCursor) -> int:
    return len(text_before(cursor, QTextCursor.MoveOperation.Start))


def question_about(about: About, tab: Tab, editors: Editors, offset: int | None = None) -> Question:
    """The question is about the cursor's place, unless `offset` gives another."""
    unsaved = {str(each.path): each.text for each in editors.tabs if each.path and each.unsaved}
    offset = offset_of(tab.textCursor()) if offset is None else offset
    return Question(about, tab.text, offset, path=str(tab.path or ""), unsaved=unsaved)


class Asker:
    def __init__(self, hub: Hub, assistant: Assistant) -> None:
        self._hub = hub
        self._assistant = assistant
        self._task: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> bool:
        return bool(self._task and not self._task.done())

    def ask(
        self,
        question: Question,
        then: Callable[[Answer], None],
        unless: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`unless` has the first try, and says whether it has settled the matter."""

        async def exchange() -> None:
            if unless and await unless():
                return
            answer = await self._assistant.ask(question)
            self._task = None
            then(answer)

        self.cancel()
        self._task = self._hub.spawn(exchange())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None
