"""Remembers which program last imported each module, so that Run in a module's tab can start that program."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from workbench.state.session.run_state import RunState
from workbench.state.workspace.modules import ModuleFolder
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.services.source_links import Sources

_KEPT_MODULES = 500
_MOST_UNOPENED = 100  # A large package must not push all other programs' modules out of the settings.


class Importers(QObject):
    changed = Signal()  # A run of the window's has imported a module.

    def __init__(self, hub: Hub, editors: Editors, sources: Sources) -> None:
        super().__init__(hub)
        self._programs = hub.settings.importers
        self._editors, self._sources = editors, sources
        self._followed: dict[RunState, int] = {}  # Each has the number of its modules that have been noted.
        sources.launched.connect(lambda run: self._followed.setdefault(run, 0))
        hub.changed.connect(self._follow)

    def program_for(self, tab: Tab) -> Path | None:
        """Returns the file of the program that last imported the tab's module.

        If none has yet, but exactly one open program has the import, it returns that program's file.
        """
        self._follow()
        if program := self._programs.get(str(tab.path)):
            return Path(program)
        candidates = list(self.candidates_for(tab))
        return candidates[0].path if len(candidates) == 1 else None

    def candidates_for(self, tab: Tab) -> Iterator[Tab]:
        """Yields each open program whose text seems to import the tab's module."""
        for other in self._editors.tabs:
            if tab.path and other.path and not (other.is_module or other.is_component):
                file = self._sources.folder_at(other.path.parent).file_of(tab.path) or ""
                top = re.split("[/.]", file)[0]
                if top and re.search(rf"^\s*(from|import)\b.*\b{top}\b", other.text, re.MULTILINE):
                    yield other

    def _follow(self) -> None:
        news = [(run, noted) for run, noted in self._followed.items() if len(run.modules) > noted]
        self._followed = {run: len(run.modules) for run in self._followed if run.live}
        for run, noted in news:
            if (folder := self._sources.folder_of(run)) and run.provenance.path:
                self._note(run, noted, folder, run.provenance.path)
        if news:
            self.changed.emit()

    def _note(self, run: RunState, first: int, folder: ModuleFolder, program: str) -> None:
        opened = {folder.file_of(tab.path): tab.path for tab in self._editors.tabs if tab.path}
        for index, module in itertools.islice(enumerate(run.modules.values()), first, None):
            if module.file in opened or index < _MOST_UNOPENED:
                path = str(opened.get(module.file, folder.path / module.file))
                self._programs.pop(path, None)  # The newest come last.
                self._programs[path] = program
        for path in list(self._programs)[:-_KEPT_MODULES]:
            del self._programs[path]
