"""Carries out Run, Debug and Stop for the program in the editor, and keeps the launch form up to date."""

import asyncio
import copy
import secrets
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from engine.protocol.commands import Describe, Launch, SendBlob, SendMessage, Stop
from engine.protocol.debugging import Step
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Failure, Parameter, Program
from workbench.client import planning
from workbench.client.environment import RunEnvironment
from workbench.client.programs import find_tools
from workbench.client.settings import Axis, Setting
from workbench.client.threads import in_thread
from workbench.state.provenance import Provenance
from workbench.state.session.run_state import RunState
from workbench.state.workspace.documents import moved_line
from workbench.state.workspace.launch_form import COMMAND_LINE
from workbench.state.workspace.modules import defines_main
from workbench.ui.debugger.controller import Debugger
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Alert, Hub
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.environments import Environments
from workbench.ui.services.importers import Importers
from workbench.ui.services.launches import Launches, Order
from workbench.ui.services.models import Models
from workbench.ui.services.run_again import Repeater
from workbench.ui.services.source_links import Sources
from workbench.ui.widgets.basic import single_shot

_TYPING_PAUSE_MS = 400
_RANDOM_SEEDS = 10**9


def _start_folder(tab: Tab) -> Path:
    """Returns the folder where the relative paths in a tab's form begin."""
    return tab.path.parent if tab.path and not tab.example else Path.cwd()


class Launcher(QObject):
    console_wanted = Signal()  # Run has started a run, or the user's run has failed.

    def __init__(
        self,
        hub: Hub,
        link: EngineLink,
        models: Models,
        editors: Editors,
        sources: Sources,
        form: LaunchPanel,
        launches: Launches,
        debugger: Debugger,
        environments: Environments,
    ) -> None:
        super().__init__(hub)
        self._hub, self._link, self._models, self._editors = hub, link, models, editors
        self._sources, self._form, self._debugger, self._environments = sources, form, debugger, environments
        self.launches = launches
        self.repeater = Repeater(hub, link, editors, models, sources, launches, environments)
        self._importers = Importers(hub, editors, sources)
        self._importers.changed.connect(self._follow_importer)
        self._importers.changed.connect(
            sources.noted
        )  # The module's source decides where its breakpoints are.
        self._starting: asyncio.Task[None] | None = None
        self._watched: RunState | None = None
        self._describing: asyncio.Task[None] | None = None
        self._parameters: weakref.WeakKeyDictionary[Tab, list[Parameter]] = weakref.WeakKeyDictionary()
        pause = single_shot(editors, _TYPING_PAUSE_MS, self._update_form)
        editors.edited.connect(pause.start)
        editors.current_changed.connect(self._update_form)
        link.started.connect(self._update_form)
        hub.changed.connect(self._watch_for_failure)
        hub.repeat_requested.connect(self.run_again)
        hub.resume_requested.connect(partial(self.repeat_sweep, resume=True))
        hub.stop_requested.connect(lambda run: hub.spawn(self._stop([run])))
        hub.message_entered.connect(lambda run, content: hub.spawn(self._send(run, content)))

    @property
    def starting(self) -> bool:
        """Whether Run was pressed and the run has not begun yet. It may be waiting for its model."""
        return bool(self._starting and not self._starting.done())

    @property
    def own(self) -> list[RunState]:
        """The live runs that do not belong to another user."""
        return [run for run in self._hub.session.live.values() if run.own]

    @property
    def stoppable(self) -> list[RunState]:
        return [run for run in self._hub.session.live.values() if run.own or run is self._hub.selection.run]

    def run(self, debug: Step | None = None) -> None:
        """Runs the current tab, or for a module the program that imports it.

        With `debug`, the run starts under the debugger and takes that step first.
        """
        if not (tab := self._editors.current):
            return
        if program := self._program_for(tab):
            self._start(program, debug)
        else:
            offers = tuple(
                (f"{'Debug' if debug else 'Run'} {other.name}", partial(self._start, other, debug))
                for other in self._importers.candidates_for(tab)
            )
            self._hub.noticed.emit(Alert("run", self._why_not_runnable(tab), True, offers=offers))

    def _start(self, tab: Tab, debug: Step | None) -> None:
        self._begin(partial(self._run, tab, debug))

    def _program_for(self, tab: Tab) -> Tab | None:
        """Returns the tab that Run starts while this one is in front. A closed program is opened behind it."""
        if not tab.is_module:
            return tab
        path = self._importers.program_for(tab)
        program = self._editors.open_behind(path) if path else None
        return program if program and not program.is_module else None

    def _why_not_runnable(self, tab: Tab) -> str:
        text = f"{tab.title} has no `async def main`, so it is a module. "
        if path := self._importers.program_for(tab):
            return (
                text
                + f"{path.name} last imported it, and can no longer be run. Run another program that imports it."
            )
        if not tab.path:
            return text + "Add `main` to run it, or save it beside a program that imports it."
        return (
            text + "No program has imported it yet. Run one that does, and Run here will start that program."
        )

    def run_again(self, run: RunState, summary: bool) -> None:
        self._begin(partial(self.repeater.run_again, run, summary))

    def repeat_sweep(self, run: RunState, resume: bool = False) -> None:
        self._begin(partial(self.repeater.repeat_sweep, run, resume))

    def stop(self) -> None:
        """Stops the selected run and its sweep, and returns the debugger to the present.

        If the selected run has ended, this stops the live top-level run above it, or else the newest one.
        Another user's run is stopped only if it is selected.
        """
        live, selected = self.stoppable, self._hub.selection.run
        if away := self._debugger.away:
            self._debugger.return_to_present()
        if self._starting and self.starting:
            self._starting.cancel()
        elif live and not (away and selected and not selected.controllable):
            if not (selected and selected.controllable):
                tops = [run for run in live if not any(above.live for above in run.lineage()[1:])]
                family = selected.lineage() if selected else []
                selected = next((run for run in tops if run in family), tops[-1])
            if sweep := self._hub.sweeps.get(selected.top.provenance.series):
                sweep.stop()
            else:
                self._hub.spawn(self._stop([selected]))
        elif not live:
            self._end_sweeps()

    def _end_sweeps(self) -> None:
        for sweep in self._hub.sweeps.values():
            sweep.stop()

    def stop_all(self) -> None:
        self._end_sweeps()
        self._hub.spawn(self._stop(self.own))

    async def _stop(self, runs: list[RunState]) -> None:
        with suppress(EngineDied):
            for run in runs:
                await self._link.request(Stop(run.id))

    async def _send(self, run: RunState, content: str | bytes) -> None:
        command = SendMessage(run.id, content) if isinstance(content, str) else SendBlob(run.id, content)
        try:
            await self._link.request(command)
        except EngineError as error:
            what = repr(content) if isinstance(content, str) else "The file"
            run.transcript.add("notice", f"{what} was not delivered. {error}")
            self._hub.touch()

    def _begin(self, work: Callable[[], Awaitable[None]]) -> None:
        async def attempt() -> None:
            self._link.start()
            for topic in ("run", "sweep"):
                self._hub.notice_ended.emit(topic)
            try:
                await work()
            except EngineDied:
                return
            except (EngineError, ValueError) as error:
                self._hub.complain("run", str(error))

        if not self.starting:
            self._starting = self._hub.spawn(attempt())
            self._starting.add_done_callback(lambda _: self._hub.touch())
            self._hub.touch()

    async def _run(self, tab: Tab, debug: Step | None) -> None:
        hub, source, program = self._hub, tab.text, await tab.program()
        # The first start fetches the model while the sandbox is being built.
        model = hub.spawn(self._models.ensure())
        broken = await self._describe(tab, program)
        parameters = self._parameters.get(tab, [])
        sweeps = [] if broken else tab.launch_form.sweeps(parameters)
        entered = copy.deepcopy(tab.launch_form)
        if broken:  # Its own error is the one to show.
            entered.table = ""
        try:
            reading = in_thread(partial(entered.settings, parameters, _start_folder(tab)), "table")
            settings = await asyncio.wrap_future(reading)
        except EngineError as error:
            self._refuse(program, str(error))
            return
        order, typed = await self._order(tab, sweeps, bool(debug)), tab.launch_form.seed
        seed = int(typed) if typed else secrets.randbelow(_RANDOM_SEEDS)
        if debug:
            order.breakpoints = partial(self._debugger.breakpoints.of, tab, source, order.environment)
            order.first_step = debug
        if broken:  # A broken program runs without waiting for the model, to show its traceback.
            launch = Launch(program, settings[0].arguments, seed, supplies=order.environment.supplies())
            await self._launch(order, planning.PlannedRun(Setting({}, launch.arguments), launch), debug)
            return
        folder, environment = Path(order.provenance.folder), order.environment
        try:
            steps = await planning.plan(self._link.connection, program, settings, environment, seed, folder)
        except planning.Unfit as error:
            self._refuse(program, str(error))
            return
        if not await model:
            return
        if sweeps:
            await self.launches.sweep(order, steps)
        else:
            await self._launch(order, steps[0], debug)

    async def _launch(self, order: Order, step: planning.PlannedRun, debug: Step | None) -> None:
        await self.launches.start(order, step)
        self._watched = order.shown
        if not debug:
            self.console_wanted.emit()

    def _watch_for_failure(self) -> None:
        """Watches the run that was last launched from the editor, or else the what-if that is selected."""
        run = self._hub.selection.run
        if run and run.live and run.own and run.origin:
            self._watched = run
        if (watched := self._watched) and not watched.live:
            self._watched = None
            if watched is run and watched.status == "failed":
                self.console_wanted.emit()

    def _refuse(self, program: Program, problem: str) -> None:
        self._form.show_problem(problem)
        if not self._form.on_screen:
            self._hub.complain("run", f"{program.name}: {problem}")

    async def _order(self, tab: Tab, sweeps: list[Axis], debug: bool) -> Order:
        """Builds the order for a launch. A module that is open in a tab runs as it is there now, saved or not."""
        entered = tab.launch_form
        folder = tab.path.parent if tab.path else None
        start = _start_folder(tab)
        path = start / await asyncio.to_thread(find_tools, name) if (name := entered.tools.strip()) else None
        provenance = Provenance(
            str(tab.path) if tab.path else None,
            str(start),
            str(path) if path else None,
            summary=entered.summary and not debug,
            sweeps=list(sweeps),
        )
        if path:
            await self._form.approve_tools(entered, path)
        tools = await self._environments.load_tools(path) if path else None
        environment = RunEnvironment(folder, tools, texts=self._editors.texts)
        on_start = partial(self._sources.note, tab=tab)
        return Order(provenance, environment, on_start, entered.copies)

    def _shown_program(self) -> Tab | None:
        """Returns the tab whose parameters the form shows. That of a module is its program's, if that is open."""
        tab = self._editors.current
        if not (tab and tab.is_module):
            return tab
        path = self._importers.program_for(tab)
        return next(
            (each for each in self._editors.tabs if path and each.path == path and not each.is_module), None
        )

    def _follow_importer(self) -> None:
        if (tab := self._editors.current) and tab.is_module:
            self._update_form()

    def _update_form(self) -> None:
        current, tab = self._editors.current, self._shown_program()
        if self._describing:
            self._describing.cancel()
        if current is None:
            self._form.clear()
            return
        path = self._importers.program_for(current) if current is not tab else None
        note = (
            f"{current.title} is a module. Run and Debug start {path.name}, which imports it." if path else ""
        )
        self._form.show_note(note)
        if tab is None:
            offer = (f"Open {path.name}", partial(self._hub.open_requested.emit, path)) if path else None
            self._form.clear(note or self._why_not_runnable(current), offer)
        else:
            self._show_form(tab)
        self._describing = self._hub.spawn(self._describe_quietly(current, tab or current))

    def _show_form(self, tab: Tab) -> None:
        self._form.show_example(None if tab.unsaved else tab.example)
        if tab.is_component:
            self._parameters[tab] = COMMAND_LINE
        if tab in self._parameters:
            self._form.show_parameters(tab.name, self._parameters[tab], tab.launch_form, _start_folder(tab))
        else:
            self._form.clear("The parameters of main() appear here once the engine has read them.")

    async def _describe_quietly(self, *tabs: Tab) -> None:
        for tab in dict.fromkeys(tabs):
            with suppress(EngineError, ValueError):  # Pressing Run reports these errors.
                if tab in self._editors.tabs:
                    await self._describe(tab, await tab.program())

    async def _describe(self, tab: Tab, program: Program) -> Failure | None:
        """Has the engine read the parameters, and returns any failure. Broken text keeps the last ones."""
        text = tab.text
        try:
            description = await self._link.request(Describe(program))
        except EngineError as error:
            if tab.is_component and tab in self._editors.tabs and not isinstance(error, EngineDied):
                tab.show_component(str(error))
            raise
        if description.component and tab in self._editors.tabs:
            tab.show_component(description.component)
        failure = description.failure
        if failure and not (failure.traceback or tab.is_component or defines_main(text)):
            failure = None  # Python has compiled the module. Only a program needs a signature.
        if tab in self._editors.tabs:
            if failure and failure.kind == "syntax" and failure.site:
                line = min(failure.site.line, text.count("\n") + 1)
                tab.show_problem(moved_line(text, tab.text, line), failure.message)
            else:
                tab.show_problem(None)
        if description.signature:
            self._parameters[tab] = description.signature.parameters
        if tab is self._shown_program():
            self._form.show_parameters(
                tab.name, self._parameters.get(tab, []), tab.launch_form, _start_folder(tab)
            )
            place = f"Line {failure.site.line}: " if failure and failure.site else ""
            self._form.show_problem(place + failure.message if failure else "")
        return failure
