"""Sends the breakpoints of the editor and the Breakpoints panel to the runs that are being debugged."""

import weakref
from contextlib import suppress

from PySide6.QtCore import QObject, Signal

from engine.protocol import commands
from engine.protocol.debugging import Breakpoints, LineBreakpoint
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.source import source_digest
from engine.protocol.values import Program
from workbench.client.environment import RunEnvironment
from workbench.state.session.run_state import HaltedRun, RunState
from workbench.state.workspace.breakpoints import Rule
from workbench.state.workspace.documents import moved_line
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.source_links import Sources, author_of


class BreakpointBook(QObject):
    revised = Signal()  # The breakpoints may have changed.

    def __init__(self, hub: Hub, link: EngineLink, editors: Editors, sources: Sources) -> None:
        super().__init__(hub)
        self._link = link
        self.editors = editors
        self._hub = hub
        self._sources = sources
        self._checked: dict[tuple[str, str], str] = {}  # Each rule or condition has its problem, or "".
        self._sent: weakref.WeakKeyDictionary[RunState, Breakpoints] = weakref.WeakKeyDictionary()
        editors.breakpoints_changed.connect(self.changed)
        editors.edited.connect(self._send)  # An edit can change which lines the running source has.
        sources.noted.connect(self._send)
        link.started.connect(self.changed)

    @property
    def rules(self) -> list[Rule]:
        return self._hub.settings.model_breakpoints

    def problem_of(self, rule: Rule) -> str:
        return self._checked.get((rule.trigger, rule.value), "")

    def of(self, tab: Tab | None, source: str, environment: RunEnvironment | None = None) -> Breakpoints:
        """Returns the breakpoints for a new run of `source`, which came from `tab`."""
        lines = tab.spots.for_source(source) if tab else []
        if environment and environment.folder:
            folder = self._sources.folder_at(environment.folder)
            for other in self.editors.tabs:
                if other is not tab and other.path and other.spots.by_line:
                    text, module = (
                        environment.texts.get(other.path, other.stored.text),
                        folder.file_of(other.path),
                    )
                    lines += other.spots.for_source(text, module) if module else []
        return self._with_rules(lines)

    def of_run(self, run: RunState) -> Breakpoints:
        lines, sources = list[LineBreakpoint](), self._sources
        for tab in (tab for tab in self.editors.tabs if tab.spots.by_line):
            if (module := sources.module_in(tab, run)) is not None:
                lines += tab.spots.for_source(sources.source_for(tab, run, module), module)
            elif tab.path and not (run.component or sources.folder_of(run)):
                # The run's modules come from elsewhere. It may yet import one that has this very text.
                lines += tab.spots.for_source(tab.stored.text, source_digest(tab.stored.text))
        return self._with_rules(lines)

    def _with_rules(self, lines: list[LineBreakpoint]) -> Breakpoints:
        model = []
        for rule in self.rules:
            with suppress(ValueError):  # The Breakpoints panel shows the error.
                model += [rule.for_engine()] if rule.enabled and not self.problem_of(rule) else []
        return Breakpoints(lines, model, self._hub.settings.break_on_exceptions)

    def attach(self, run: RunState) -> None:
        """Makes a run and its descendants stop at breakpoints."""
        if run.controllable and not run.debugged:
            for other in self._hub.session.live.values():
                other.debugged |= run in other.lineage()
            run.built_in &= not run.request  # The user now needs to see its source.
            self.changed()

    def changed(self) -> None:
        self._hub.spawn(self._check())
        self._send()
        self._hub.touch()

    def clear(self) -> None:
        self.rules.clear()
        for tab in self.editors.tabs:
            for line in list(tab.spots.by_line):
                tab.toggle_breakpoint(line)
        self.changed()

    def blame(self, halted: HaltedRun) -> None:
        """Marks the breakpoint that caused this halt's problem as broken, in the editor's gutter."""
        run, halt = halted.run, halted.halt
        tab, source = self._sources.tab_of(run, halt.module), run.source_of(halt.module)
        if not (tab and halt.line and (line := moved_line(source, tab.text, halt.line))):
            return
        # A breakpoint on a line without code takes effect further down, so it may be above the halt's line.
        # A problem that names no breakpoint comes from a pattern or a `repr`.
        above = [each for each, spot in tab.spots.by_line.items() if each <= line and spot.terms]
        if above and "breakpoint" in halt.text:
            tab.spots.problems[max(above)] = halt.text
            tab.gutter.update()

    def _send(self) -> None:
        """Sends the breakpoints that changed. A command also reaches descendants, so parents go first."""
        self.revised.emit()
        reached: set[RunState] = set()
        for run in self._hub.session.live.values() if not self._sources.expected else ():
            if run.debugged and (author_of(run) is run or not (run.parent and run.parent.debugged)):
                breakpoints = self.of_run(run)
                if self._sent.get(run) != breakpoints or reached.intersection(run.lineage()):
                    self._sent[run] = breakpoints
                    reached.add(run)
                    self._hub.spawn(self._set(run, breakpoints))

    async def _set(self, run: RunState, breakpoints: Breakpoints) -> None:
        try:
            await self._link.request(commands.SetBreakpoints(run.id, breakpoints))
        except EngineError as error:
            if run.live and not isinstance(error, EngineDied):
                self._hub.complain("debug", str(error))

    async def _check(self) -> None:
        with suppress(EngineError):  # They are checked again when the engine starts.
            for rule in self.rules[:]:
                if (key := (rule.trigger, rule.value)) not in self._checked:
                    self._checked[key] = await self._fault_of_rule(rule)
            spots = [(tab, spot) for tab in self.editors.tabs for spot in tab.spots.by_line.values()]
            for tab, spot in spots:
                if spot.condition and ("if", spot.condition) not in self._checked:
                    self._checked["if", spot.condition] = await self._fault_of_condition(spot.condition)
                fault = self._checked.get(("if", spot.condition))
                if fault and tab in self.editors.tabs and tab.spots.by_line.get(spot.line) is spot:
                    tab.spots.problems[spot.line] = fault
                    tab.gutter.update()
        self.revised.emit()  # A rule that has proved broken is left out.
        self._hub.touch()

    async def _fault_of_rule(self, rule: Rule) -> str:
        try:
            await self._link.request(commands.CheckBreakpoint(rule.for_engine()))
        except EngineDied:
            raise
        except (EngineError, ValueError) as error:
            return str(error)
        return ""

    async def _fault_of_condition(self, condition: str) -> str:
        """Returns any syntax error. The sandbox's Python checks it, as it may be newer than the window's."""
        program = Program("condition.py", f"({condition}\n)\nasync def main(): ...".encode(errors="replace"))
        failure = (await self._link.request(commands.Describe(program))).failure
        return f"The condition is broken: {failure.message}" if failure and failure.kind == "syntax" else ""
