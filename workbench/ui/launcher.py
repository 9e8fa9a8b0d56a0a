"""From the editor to a run: the launch form, Run, Debug and Stop."""

import asyncio
import weakref
from contextlib import suppress

from PySide6.QtCore import QObject

from engine.protocol.commands import Describe, Launch, SendBlob, SendMessage, Stop
from engine.protocol.debugging import Step
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Failure, Parameter, Program
from workbench.state.documents import moved_line
from workbench.state.runs import RunState
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.engine_link import EngineLink
from workbench.ui.hub import Hub
from workbench.ui.models import Models
from workbench.ui.panels.launch import COMMAND_LINE, LaunchPanel, arguments_for
from workbench.ui.sources import Sources
from workbench.ui.widgets import single_shot

_TYPING_PAUSE_MS = 400


class Launcher(QObject):
    def __init__(
        self,
        hub: Hub,
        link: EngineLink,
        models: Models,
        editors: Editors,
        sources: Sources,
        form: LaunchPanel,
    ) -> None:
        super().__init__(hub)
        self._hub = hub
        self._link = link
        self._models = models
        self._editors = editors
        self._sources = sources
        self._form = form
        self._starting: asyncio.Task[None] | None = None
        self._describing: asyncio.Task[None] | None = None
        self._parameters: weakref.WeakKeyDictionary[Tab, list[Parameter]] = weakref.WeakKeyDictionary()
        pause = single_shot(editors, _TYPING_PAUSE_MS, self._update_form)
        editors.edited.connect(pause.start)
        editors.current_changed.connect(self._update_form)
        link.started.connect(self._update_form)
        hub.stop_requested.connect(lambda run: hub.spawn(self._stop([run])))
        hub.message_entered.connect(lambda run, content: hub.spawn(self._send(run, content)))

    @property
    def starting(self) -> bool:
        """Run was pressed, but the run has not begun: it may be waiting for its model."""
        return bool(self._starting and not self._starting.done())

    @property
    def own(self) -> list[RunState]:
        """The live runs that are not another user's."""
        return [run for run in self._hub.session.live.values() if run.own]

    @property
    def stoppable(self) -> list[RunState]:
        return [run for run in self._hub.session.live.values() if run.own or run is self._hub.selection.run]

    def run(self, debug: Step | None = None) -> None:
        """With `debug`, under the debugger, which lets it go that far at first."""
        if (tab := self._editors.current) and not self.starting:
            self._starting = self._hub.spawn(self._run(tab, debug))
            self._starting.add_done_callback(lambda _: self._hub.touch())
            self._hub.touch()

    def stop(self) -> None:
        """Stops the selected run. If that has ended: the top-level run above it, or else the newest one.

        It also leaves that run's past. Another user's run stops only if it is the selected one.
        """
        live, selected = self.stoppable, self._hub.selection.run
        if away := self._hub.debugger.away:
            self._hub.debugger.return_to_present()
        if self._starting and self.starting:
            self._starting.cancel()
        elif live and not (away and selected and not selected.controllable):
            if not (selected and selected.controllable):
                tops = [run for run in live if not any(above.live for above in run.lineage()[1:])]
                family = selected.lineage() if selected else []
                selected = next((run for run in tops if run in family), tops[-1])
            self._hub.spawn(self._stop([selected]))

    def stop_all(self) -> None:
        self._hub.spawn(self._stop(self.own))

    async def _stop(self, runs: list[RunState]) -> None:
        with suppress(EngineDied):
            for run in runs:
                await self._link.request(Stop(run.id))

    async def _send(self, run: RunState, content: str | bytes) -> None:
        command = SendMessage(run.id, content) if isinstance(content, str) else SendBlob(run.id, content)
        try:
            await self._link.deliver(command)
        except EngineError as error:
            what = repr(content) if isinstance(content, str) else "The file"
            run.transcript.add("notice", f"{what} was not delivered. {error}")
            self._hub.touch()

    async def _run(self, tab: Tab, debug: Step | None) -> None:
        self._link.start()
        self._hub.notice_ended.emit("run")
        try:
            seed = int(self._form.seed.text()) if self._form.seed.text() else None
            source, program = tab.text, await tab.program()
            # The first start fetches the model while the sandbox is being built.
            model = self._hub.spawn(self._models.ensure())
            broken = await self._describe(tab, program)
            arguments = arguments_for(self._parameters.get(tab, []), tab.launch_values)
            if not broken:  # a broken program runs at once, to show its traceback
                if failure := (await self._link.request(Describe(program, arguments))).failure:
                    self._form.show_problem(failure.message)
                    if not self._form.on_screen:
                        self._hub.complain("run", f"{program.name}: {failure.message}")
                    return
                if not await model:
                    return
            for copy in range(int(self._form.copies.value())):
                breakpoints = self._hub.debugger.breakpoints.of(tab, source) if debug else None
                own_seed = None if seed is None else seed + copy
                with self._sources.expecting():
                    number = await self._link.request(
                        Launch(program, arguments, own_seed, breakpoints, debug or "continue")
                    )
                if run := next((run for run in reversed(self._hub.session.runs) if run.id == number), None):
                    self._sources.note(run, tab)
                    if not copy:
                        self._hub.select(run)
        except EngineDied:
            return
        except (EngineError, ValueError) as error:
            self._hub.complain("run", str(error))

    def _update_form(self) -> None:
        if self._describing:
            self._describing.cancel()
        if (tab := self._editors.current) is None:
            self._form.clear()
            return
        if tab.is_component:
            self._parameters[tab] = COMMAND_LINE
        if tab in self._parameters:
            self._form.show_parameters(tab.name, self._parameters[tab], tab.launch_values)
        else:
            self._form.clear("The parameters of main() appear here once the engine has read them.")
        self._describing = self._hub.spawn(self._describe_quietly(tab))

    async def _describe_quietly(self, tab: Tab) -> None:
        with suppress(EngineError, ValueError):  # Run reports these
            await self._describe(tab, await tab.program())

    async def _describe(self, tab: Tab, program: Program) -> Failure | None:
        """While the text is broken, the form keeps the last parameters that it had."""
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
        if tab in self._editors.tabs:
            if failure and failure.kind == "syntax" and failure.site:
                line = min(failure.site.line, text.count("\n") + 1)
                tab.show_problem(moved_line(text, tab.text, line), failure.message)
            else:
                tab.show_problem(None)
        if description.signature:
            self._parameters[tab] = description.signature.parameters
        if tab is self._editors.current:
            self._form.show_parameters(tab.name, self._parameters.get(tab, []), tab.launch_values)
            place = f"Line {failure.site.line}: " if failure and failure.site else ""
            self._form.show_problem(place + failure.message if failure else "")
        return failure
