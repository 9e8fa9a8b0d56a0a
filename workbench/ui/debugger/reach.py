"""Works out which breakpoints cannot be hit and why, for the editor's gutter and the Breakpoints panel."""

import sys

from PySide6.QtCore import QObject

from workbench.state.session.run_state import RunState
from workbench.ui.debugger.controller import Debugger
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub


class Reach(QObject):
    def __init__(self, hub: Hub, debugger: Debugger, editors: Editors) -> None:
        super().__init__(hub)
        self._hub, self._debugger, self._editors = hub, debugger, editors
        self._sources = debugger.sources
        for signal in (hub.changed, editors.edited, editors.breakpoints_changed):
            signal.connect(self._review)

    def _review(self) -> None:
        for tab in self._editors.tabs:
            unreached = self._unreached(tab) if tab.spots.by_line else {}
            if unreached != tab.unreached:
                tab.unreached = unreached
                tab.gutter.update()
                self._hub.touch()

    def _unreached(self, tab: Tab) -> dict[int, str]:
        """A breakpoint is within reach if any debugged run can hit it. If not, the first run gives the reason."""
        hub, halted = self._hub, self._debugger.halted
        selected = hub.selection.run
        runs = [run for run in hub.session.live.values() if run.debugged and not run.component]
        runs += [halted.run] if halted and halted.past and not halted.run.component else []
        runs.sort(key=lambda run: (self._sources.module_in(tab, run) is None, run is not selected))
        if not runs:
            reason = self._outside_debugging(tab, selected) if selected else ""
            return dict.fromkeys(tab.spots.by_line, reason) if reason else {}
        first, *others = (self._missed_by(tab, run) for run in runs)
        return {line: reason for line, reason in first.items() if all(line in each for each in others)}

    def _missed_by(self, tab: Tab, run: RunState) -> dict[int, str]:
        module = self._sources.module_in(tab, run)
        if module is None or (module and not (tab.is_module or run.source_of(module))):
            if self._hub.session.debugs_requests:  # The next request may run this file.
                return {}
            return dict.fromkeys(tab.spots.by_line, f"Run #{run.number} has not used {tab.title}.")
        waiting = {}
        if module and not run.source_of(module):
            waiting = dict.fromkeys(tab.spots.by_line, _not_imported(run, module))
        newer = tab.spots.missing_from(self._sources.source_for(tab, run, module))
        return waiting | dict.fromkeys(newer, "This line is newer than the source that runs.")

    def _outside_debugging(self, tab: Tab, run: RunState) -> str:
        """Explains why the selected run goes, or went, past all the breakpoints of a tab."""
        if (module := self._sources.module_in(tab, run)) is None or run.built_in:
            return ""
        used = not module or run.source_of(module)
        if run.controllable and used:
            return f"Run #{run.number} was started without the debugger. Use Debug (F6), or attach to it."
        missed = run.debugged and not run.live and tab.is_module and not used
        return _not_imported(run, module) if missed else ""


def _not_imported(run: RunState, module: str) -> str:
    if (name := module.partition("/")[0].removesuffix(".py")) in sys.stdlib_module_names:
        return f"`import {name}` finds the standard library's module first. Give {module} another name."
    if run.live:
        return f"Run #{run.number} has not imported {module} so far. The breakpoint holds once it does."
    return f"Run #{run.number} did not import {module}."
