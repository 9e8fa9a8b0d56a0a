"""Draws the editor's arrow at the halted line. It follows the running source through later edits."""

from PySide6.QtCore import QObject

from workbench.state.session.run_state import HaltedRun, RunState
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
        self._editors = editors
        self._sources = sources
        self._revealed: object = None
        hub.changed.connect(self._draw)
        editors.edited.connect(self._draw)
        editors.edited.connect(lambda: hub.touch() if debugger.halted else None)
        editors.current_changed.connect(self._draw)

    @property
    def edited(self) -> bool:
        """Whether the tab of the halted line's file differs from the source that is running."""
        halted = self._debugger.halted
        return bool(halted and self._is_edited(halted.run, halted.halt.module))

    @property
    def halt_line(self) -> int | None:
        """The number that the halted line has in its tab, after any edits."""
        halted = self._debugger.halted
        tab = self._sources.tab_of(halted.run, halted.halt.module) if halted else None
        if halted and halted.halt.line and tab:
            return same_line(halted.run.source_of(halted.halt.module), tab.text, halted.halt.line)
        return None

    def module_in(self, tab: CodeEdit, halted: HaltedRun) -> str | None:
        """Returns which file of the halted run the tab shows, as that file or as a copy of what runs."""
        run = halted.run
        if run.component or not isinstance(tab, Tab):
            return None
        module = self._sources.module_in(tab, run)
        if module is not None and run.source_of(module):
            return module
        if tab.text == run.source:
            return ""
        copied = (each.file for each in run.modules.values() if not tab.path and each.source == tab.text)
        return next(copied, None)

    def is_as_it_ran(self, tab: Tab, halted: HaltedRun) -> bool:
        """Returns whether the tab shows a file of the run unedited, and a new run would be no different."""
        run, module = halted.run, self.module_in(tab, halted)
        if module is None or tab.text != run.source_of(module):
            return False
        if tab is not self._sources.tab_of(run, module):  # The user has asked for the source that runs.
            return True
        files = (self.module_in(each, halted) for each in self._editors.tabs)
        return not any(self._is_edited(run, each) for each in files if each is not None)

    def show_source(self) -> None:
        """Shows the source that is running, in a tab of its own."""
        if not (halted := self._debugger.halted):
            return
        editors, run, module = self._editors, halted.run, self._debugger.frames.module
        source = run.source_of(module)
        tab = next((tab for tab in editors.tabs if tab.text == source), None)
        tab = tab or editors.show_copy(source, f"{module or run.program} of #{run.number}")
        editors.show_tab(tab)
        tab.show_arrow(self._arrow(tab), reveal=True)

    def _is_edited(self, run: RunState, module: str) -> bool:
        tab = None if run.component else self._sources.tab_of(run, module)
        return bool(tab and tab.text != run.source_of(module))

    def _draw(self) -> None:
        frames, current = self._debugger.frames, self._editors.current
        halted, module = frames.halted, frames.module
        place = halted, frames.chosen if frames.elsewhere else None, module, frames.line
        moved, self._revealed = place != self._revealed, place
        if moved and halted and frames.line and not (halted.run.component or halted.run.built_in):
            run = halted.run
            if not (current and current.text == run.source_of(module) and self._sources.tab_of(run, module)):
                self._sources.reveal(run, module)
        for tab in self._editors.tabs:
            tab.show_arrow(self._arrow(tab), reveal=moved)

    def _arrow(self, tab: Tab) -> Arrow | None:
        """A tab of another file than the chosen frame's shows the line of the nearest call in that file."""
        frames = self._debugger.frames
        if not (halted := frames.halted) or (module := self.module_in(tab, halted)) is None:
            return None
        callers = frames.stack[frames.chosen[1] :] if frames.chosen else []
        is_own = module == frames.module
        line = frames.line if is_own else next((each.line for each in callers if each.module == module), None)
        source, text = halted.run.source_of(module), tab.text
        if not (line and (shown := same_line(source, text, line))):
            return None
        code = code_at(source, line)
        return Arrow(
            shown, halted.past, is_own and not frames.elsewhere, code * (code != code_at(text, shown))
        )
