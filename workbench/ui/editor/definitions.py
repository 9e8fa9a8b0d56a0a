"""Goes to the definition of the name at the cursor, and back again."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from PySide6.QtGui import QTextCursor

from workbench.assist.client import Assistant
from workbench.assist.messages import Place, Question
from workbench.state.workspace import documents
from workbench.ui.editor.assistant_requests import offset_of, question_about
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.library_view import LibraryView
from workbench.ui.editor.tab import Tab
from workbench.ui.editor.zoom import Zoom
from workbench.ui.hub import Alert, Hub

_REMEMBERED = 100


class _Visit(NamedTuple):
    """The user jumped from here. The cursor follows its place through edits."""

    tab: Tab
    cursor: QTextCursor


class Definitions:
    def __init__(self, hub: Hub, editors: Editors, assistant: Assistant, zoom: Zoom) -> None:
        self._hub, self._editors, self._assistant, self._zoom = hub, editors, assistant, zoom
        self._trail: list[_Visit | Place] = []
        self._task: asyncio.Task[None] | None = None
        self.library: LibraryView | None = None

    def go(self, editor: CodeEdit) -> None:
        if self._task:
            self._task.cancel()
        self._task = self._hub.spawn(self._go(editor))

    async def back(self) -> None:
        while self._trail:
            visit = self._trail.pop()
            if isinstance(visit, Place):
                await self._show_library(visit)
                return
            if visit.tab in self._editors.tabs:
                if self.library:
                    self.library.hide()
                self._editors.show_tab(visit.tab)
                visit.tab.setTextCursor(visit.cursor)
                visit.tab.activateWindow()
                visit.tab.setFocus()
                return

    async def _go(self, editor: CodeEdit) -> None:
        cursor, version = editor.textCursor(), editor.text_version
        origin: _Visit | Place
        if isinstance(editor, Tab):
            origin, question = _Visit(editor, cursor), question_about("definition", editor, self._editors)
        else:
            assert self.library
            origin = Place(str(self.library.path), editor.cursor_line, cursor.positionInBlock(), library=True)
            question = Question("definition", editor.text, offset_of(cursor))
        place = (await self._assistant.ask(question)).place
        left = isinstance(editor, Tab) and editor is not self._editors.current
        if left or editor.text_version != version:  # The user has not waited for the answer.
            return
        if not place:
            self._hub.noticed.emit(Alert("definition", "No definition was found for this name.", brief=True))
            return
        self._hub.notice_ended.emit("definition")
        self._trail = [*self._trail[-_REMEMBERED:], origin]
        if place.library:
            await self._show_library(place)
        elif target := await self._editors.open(Path(place.path)) if place.path else editor:
            target.go_to(place.line, place.column)

    async def _show_library(self, place: Place) -> None:
        try:
            stored = await asyncio.to_thread(documents.load, Path(place.path))
        except (OSError, ValueError) as error:
            self._hub.complain("definition", f"Cannot open {place.path}: {error}.")
            return
        self.library = view = self.library or self._make_library()
        view.show_file(Path(place.path), stored.text)
        view.code.go_to(place.line, place.column)

    def _make_library(self) -> LibraryView:
        view: LibraryView = LibraryView(
            self._hub,
            self._editors,
            {
                "F12": lambda: self.go(view.code),
                "Alt+Left": lambda: self._hub.spawn(self.back()),
                "Ctrl++": lambda: self._zoom.step(1),
                "Ctrl+=": lambda: self._zoom.step(1),
                "Ctrl+-": lambda: self._zoom.step(-1),
                "Ctrl+0": self._zoom.reset,
            },
        )
        view.code.definition_wanted.connect(lambda: self.go(view.code))
        view.code.zoom_wanted.connect(self._zoom.step)
        view.rejected.connect(self._leave_library)
        return view

    def _leave_library(self) -> None:
        """Closing the library's window ends the visit, so that Back goes on from where the visit began."""
        while self._trail and isinstance(self._trail.pop(), Place):
            pass
        self._editors.activateWindow()
