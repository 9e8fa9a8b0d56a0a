"""Finds the editor tab that holds a run's program, and marks the source line of the selection."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from PySide6.QtCore import QObject, Signal

from workbench.state.session.run_state import RunState
from workbench.state.workspace.documents import moved_line
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub


def author_of(run: RunState) -> RunState:
    """Returns the topmost run of this run's lineage that has the same source. They share that run's tab."""
    return [other for other in run.lineage() if other.source == run.source][-1]


class Sources(QObject):
    noted = Signal()  # A run has been tied to the tab that it came from.

    def __init__(self, hub: Hub, editors: Editors) -> None:
        super().__init__(hub)
        self.expected = 0  # This counts launches that await their reply. A run's events can arrive first.
        self._hub = hub
        self._editors = editors
        self._tabs: weakref.WeakKeyDictionary[RunState, Tab] = weakref.WeakKeyDictionary()
        self._marked: object = None
        hub.changed.connect(self._mark_selected_line)
        hub.selected.connect(lambda _: self._mark_selected_line(reveal=True))
        hub.line_requested.connect(self._go_to_line)

    @contextmanager
    def expecting(self) -> Iterator[None]:
        self.expected += 1
        try:
            yield
        finally:
            self.expected -= 1
            self._hub.touch()

    def note(self, run: RunState, tab: Tab) -> None:
        self._tabs[run] = tab
        self.noted.emit()

    def share(self, run: RunState, original: RunState) -> None:
        if tab := self._tabs.get(author_of(original)):
            self.note(run, tab)

    def tab_of(self, run: RunState) -> Tab | None:
        tab, tabs = self._tabs.get(author_of(run)), self._editors.tabs
        if not tab and run.user:  # A script or an earlier window launched the run.
            alike = (other for other in tabs if other.text == run.source)
            edited = (
                other for other in tabs if run.request and other.path and other.stored.text == run.source
            )
            return next(alike, None) or next(edited, None)
        if tab in tabs:
            return tab
        return next((other for other in tabs if tab and tab.path and other.path == tab.path), None)

    def reveal(self, run: RunState) -> Tab:
        """Shows the run's program, and opens it again if its tab has been closed."""
        run = author_of(run)
        closed = self._tabs.get(run)
        alike = (tab for tab in self._editors.tabs if not (closed or run.parent) and tab.text == run.source)
        tab = (
            self.tab_of(run)
            or next(alike, None)
            or (self._editors.reopen(closed, run.source) if closed else self._editors.new(run.source))
        )
        self.note(run, tab)
        self._editors.show_tab(tab)
        return tab

    def _mark_selected_line(self, reveal: bool = False) -> None:
        """Only a user's own action may `reveal` the tab, because they could be typing in another one."""
        run, token = self._hub.selection
        site = token.site if token else run.failure.site if run and run.failure else None
        if run and site and any(module.file == site.file for module in run.modules.values()):
            site = None  # The line is in an imported module, not in the program.
        if self._marked == (marked := (run, token, site)) and not reveal:
            return
        self._marked = marked
        for other in self._editors.tabs:
            other.mark(None)
        reveal = reveal and not (run and (run.built_in or (self._hub.focus is not None and not token)))
        if run and site and not run.component and (tab := self.reveal(run) if reveal else self.tab_of(run)):
            tab.mark(moved_line(run.source, tab.text, site.line), error=token is None)

    def _go_to_line(self, run: RunState, line: int) -> None:
        tab = self.reveal(run)
        tab.go_to(moved_line(run.source, tab.text, line) or line)
