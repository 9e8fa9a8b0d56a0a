"""Draws the editor's arrow at the halted line. It follows the running source through later edits."""

from PySide6.QtCore import QObject

from workbench.state.session.run_state import HaltedRun
from workbench.state.workspace.documents import same_line
from workbench.ui.debugger.controller import Debugger
from workbench.ui.editor.code_edit import CodeEdit
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.gutter import Arrow
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.services.source_links import Sources


def code_at(source: str, line: int) -> str:
    return "".join(source.split("\n")[line - 1 : line]).strip()


class Marker(QObject):
    def __init__(self, hub: Hub, debugger: Debugger, editors: Editors, sources: Sources) -> None:
        super().__init__(hub)
        self._debugger = debugger
        self._hub = hub
        self._editors = editors
        self._sources = sources
        self._revealed: object = None
        hub.changed.connect(self._draw)
        editors.edited.connect(self._draw)
        editors.edited.connect(lambda: hub.touch() if debugger.halted else None)
        editors.current_changed.connect(self._draw)

    @property
    def edited(self) -> bool:
        """Whether the halted run's tab differs from the source that is running."""
        halted = self._debugger.halted
        tab = self._sources.tab_of(halted.run) if halted and not halted.run.component else None
        return bool(halted and tab and tab.text != halted.run.source)

    @property
    def halt_line(self) -> int | None:
        """The number that the halted line has in the run's tab, after any edits."""
        halted = self._debugger.halted
        tab = self._sources.tab_of(halted.run) if halted else None
        if halted and halted.halt.line and tab:
            return same_line(halted.run.source, tab.text, halted.halt.line)
        return None

    def shows(self, tab: CodeEdit, halted: HaltedRun) -> bool:
        run = halted.run
        return not run.component and (tab is self._sources.tab_of(run) or tab.text == run.source)

    def show_source(self) -> None:
        """Shows the source that is running, in a tab of its own."""
        if halted := self._debugger.halted:
            tab = next((tab for tab in self._editors.tabs if tab.text == halted.run.source), None)
            self._editors.show_tab(tab := tab or self._editors.new(halted.run.source))
            tab.show_arrow(self._arrow(tab), reveal=True)

    def _draw(self) -> None:
        frames, run = self._debugger.frames, self._hub.selection.run
        halted = frames.halted
        place = halted, frames.chosen if frames.elsewhere else None, frames.line
        moved, self._revealed = place != self._revealed, place
        current = self._editors.current
        if moved and halted and frames.line and not (halted.run.component or halted.run.built_in):
            on_copy = current and current.text == halted.run.source and self._sources.tab_of(halted.run)
            if not on_copy:
                self._sources.reveal(halted.run)
        own = self._sources.tab_of(run) if run and run.controllable and run.debugged else None
        for tab in self._editors.tabs:
            tab.show_arrow(self._arrow(tab), reveal=moved)
            applies = tab is own and tab.spots.by_line
            unreached = tab.spots.missing_from(run.source) if run and applies else set()
            if unreached != tab.unreached:
                tab.unreached = unreached
                tab.gutter.update()

    def _arrow(self, tab: Tab) -> Arrow | None:
        frames = self._debugger.frames
        if not ((halted := frames.halted) and (line := frames.line) and self.shows(tab, halted)):
            return None
        source, text = halted.run.source, tab.text
        if not (shown := same_line(source, text, line)):
            return None
        code = code_at(source, line)
        return Arrow(shown, halted.past, not frames.elsewhere, code * (code != code_at(text, shown)))
