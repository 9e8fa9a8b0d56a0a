"""Finds the editor tabs that hold a run's program and modules, and marks the source line of the selection.

A `module` is the file of a module as the run's events name it, or "" for the run's program.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from engine.protocol.values import Site
from workbench.state.session.run_state import RunState
from workbench.state.workspace.documents import moved_line
from workbench.state.workspace.modules import ModuleFolder
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub


def author_of(run: RunState) -> RunState:
    """Returns the topmost run of this run's lineage that has the same source. They share that run's tab."""
    return [other for other in run.lineage() if other.source == run.source][-1]


class Sources(QObject):
    noted = Signal()  # A run has been tied to a tab.
    launched = Signal(RunState)  # The window has started this run.

    def __init__(self, hub: Hub, editors: Editors) -> None:
        super().__init__(hub)
        self.expected = 0  # This counts launches that await their reply. A run's events can arrive first.
        self._hub = hub
        self._editors = editors
        self._tabs: weakref.WeakKeyDictionary[RunState, Tab] = weakref.WeakKeyDictionary()
        # These tabs show modules whose files the window does not know. The key is a top-level run.
        self._copies: weakref.WeakKeyDictionary[RunState, dict[str, Tab]] = weakref.WeakKeyDictionary()
        self._folders: dict[Path, ModuleFolder] = {}
        self._marked: object = None
        self._staying = False
        hub.changed.connect(self._mark_selected_line)
        hub.selected.connect(lambda _: self._mark_selected_line(reveal=not self._staying))
        hub.line_requested.connect(self.go_to)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        self.expected += 1
        self._folders.clear()  # Their links may have changed.
        try:
            yield
        finally:
            self.expected -= 1
            self._hub.touch()

    @contextmanager
    def staying(self) -> Iterator[None]:
        """A token that is selected meanwhile leaves the current tab in front."""
        self._staying = True
        try:
            yield
        finally:
            self._staying = False

    def note(self, run: RunState, tab: Tab) -> None:
        self._tabs[run] = tab
        self.noted.emit()

    def share(self, run: RunState, original: RunState) -> None:
        self._copies[run.top] = self._copies.setdefault(original.top, {})
        if tab := self._tabs.get(author_of(original)):
            self.note(run, tab)

    def folder_at(self, path: Path) -> ModuleFolder:
        return self._folders.setdefault(path, ModuleFolder(path))

    def folder_of(self, run: RunState) -> ModuleFolder | None:
        """Returns the folder of a run's modules. A recording's modules are shown as they were, so it has none."""
        environment = run.top.environment
        return self.folder_at(environment.folder) if environment and environment.folder else None

    def tab_of(self, run: RunState, module: str = "") -> Tab | None:
        if module:
            return self._tab_of_module(run, module)
        tab, tabs = self._tabs.get(author_of(run)), self._editors.tabs
        if not tab and run.user:  # A script or an earlier window launched the run.
            return self._tab_with(run, run.source)
        if tab in tabs:
            return tab
        return next((other for other in tabs if tab and tab.path and other.path == tab.path), None)

    def module_in(self, tab: Tab, run: RunState) -> str | None:
        """Returns which of the run's files the tab holds, or None. The run may not have imported it yet."""
        if run.component or tab.is_component:
            return None
        if tab is self.tab_of(run):
            return ""
        folder = self.folder_of(run)
        if folder and tab.path and (file := folder.file_of(tab.path)) and file != run.program:
            return file
        files = self._copies.get(run.top, {}) if folder else [each.file for each in run.modules.values()]
        return next((each for each in files if self._tab_of_module(run, each) is tab), None)

    def source_for(self, tab: Tab, run: RunState, module: str) -> str:
        """Returns the source that the run has for the tab's file, or that it would get by importing it now."""
        texts = environment.texts if (environment := run.top.environment) else {}
        return run.source_of(module) or texts.get(tab.path or Path(), tab.stored.text)

    def reveal(self, run: RunState, module: str = "") -> Tab:
        """Shows the run's program or one of its modules, and opens it if no tab has it."""
        tab = self._open_module(run, module) if module else self._open_program(author_of(run))
        self._editors.show_tab(tab)
        return tab

    def go_to(self, run: RunState, site: Site) -> None:
        """Puts the cursor on a line of the run's source."""
        self._editors.opened.emit()
        tab = self.reveal(run, module := run.module_of(site))
        self._marked = None  # The tab may be new, and lack the mark of the run's failure.
        self._mark_selected_line()
        tab.go_to(moved_line(run.source_of(module), tab.text, site.line) or site.line)

    def _tab_with(self, run: RunState, source: str) -> Tab | None:
        """A request runs a file as it is on disk, so the file's tab counts even with unsaved edits."""
        tabs = self._editors.tabs
        edited = (tab for tab in tabs if run.top.request and tab.path and tab.stored.text == source)
        return next((tab for tab in tabs if tab.text == source), None) or next(edited, None)

    def _tab_of_module(self, run: RunState, module: str) -> Tab | None:
        tabs, folder = self._editors.tabs, self.folder_of(run)
        own = (tab for tab in tabs if folder and tab.path and folder.file_of(tab.path) == module)
        if tab := next(own, None):
            return tab
        if (copy := self._copies.get(run.top, {}).get(module)) in tabs:
            return copy
        source = "" if folder else run.source_of(module)
        return self._tab_with(run, source) if source else None

    def _open_program(self, run: RunState) -> Tab:
        closed = self._tabs.get(run)
        alike = (tab for tab in self._editors.tabs if not (closed or run.parent) and tab.text == run.source)
        tab = (
            self.tab_of(run)
            or next(alike, None)
            or (self._editors.reopen(closed, run.source) if closed else self._editors.new(run.source))
        )
        self.note(run, tab)
        return tab

    def _open_module(self, run: RunState, module: str) -> Tab:
        tab, folder = self.tab_of(run, module), self.folder_of(run)
        tab = tab or (self._editors.open_behind(folder.path / module) if folder else None)
        tab = tab or self._editors.show_copy(run.source_of(module), f"{module} of #{run.number}")
        if not (folder and tab.path and folder.file_of(tab.path) == module):
            self._copies.setdefault(run.top, {})[module] = tab
        return tab

    def _mark_selected_line(self, reveal: bool = False) -> None:
        """Only a user's own action may `reveal` the tab, because they could be typing in another one."""
        run, token = self._hub.selection
        failure = run.failure if run else None
        found = [token.site] if token else [failure.site, failure.module_site] if failure else []
        sites = [site for site in found if site]  # The last of them is the innermost.
        if self._marked == (marked := (run, token, sites)) and not reveal:
            return
        self._marked = marked
        for other in self._editors.tabs:
            other.mark(None)
        if not run or run.component:
            return
        reveal = reveal and not (run.built_in or (self._hub.focus is not None and not token))
        for site in sites:
            module = run.module_of(site)
            if tab := self.reveal(run, module) if reveal and site is sites[-1] else self.tab_of(run, module):
                tab.mark(moved_line(run.source_of(module), tab.text, site.line), error=token is None)
