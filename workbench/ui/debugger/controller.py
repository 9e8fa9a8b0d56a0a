"""Pauses and steps the selected run, replays its past, and starts what-if runs from there."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace
from PySide6.QtCore import QObject, QTimer, Signal

from engine.protocol import commands
from engine.protocol.debugging import FrameId, Moment, Step, Visit
from engine.protocol.errors import EngineDied, EngineError, NoReplay
from workbench.client.uploads import uploaded
from workbench.state.session.run_state import HaltedRun, RunState
from workbench.state.session.tapes import NoTape
from workbench.state.tokens.branches import Token
from workbench.state.workspace.reproduction import array_files_of
from workbench.ui.debugger.breakpoints import BreakpointBook
from workbench.ui.debugger.frames import Frames
from workbench.ui.editor.editors import Editors
from workbench.ui.hub import Action, Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.environments import Environments
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Unavailable
from workbench.ui.services.source_links import Sources

Back = Literal["line", "token"]
Work = Callable[[], Coroutine[Any, Any, None]]

_SETTLING_MS = 350


class Seek(NamedTuple):
    """A replay that has not reached its moment yet."""

    run: RunState
    text: str
    task: asyncio.Task[None]


class Change(NamedTuple):
    """A statement that the past could not execute. A run that continues live from `halted` executes it."""

    halted: HaltedRun
    frame: FrameId | None
    statement: str


class Debugger(QObject):
    wanted = Signal()  # The user has begun to debug, and needs the debugger's panels.
    arrived = Signal(HaltedRun)

    def __init__(
        self,
        hub: Hub,
        link: EngineLink,
        inspector: Inspector,
        environments: Environments,
        editors: Editors,
        sources: Sources,
    ) -> None:
        super().__init__(hub)
        self._link, self._inspector, self._environments = link, inspector, environments
        self.breakpoints = BreakpointBook(hub, link, editors, sources)
        self.frames = Frames(hub, link, inspector)
        self._hub = hub
        self.sources = sources
        self._past: HaltedRun | None = None
        self._seeking: Seek | None = None
        self._change: Change | None = None
        self._heard: set[HaltedRun] = set()
        self._settling = QTimer(self, singleShot=True, interval=_SETTLING_MS)
        self._settling.timeout.connect(hub.changed)
        hub.changed.connect(self._follow)

    @property
    def halted(self) -> HaltedRun | None:
        """The halt at which the selected run is shown, in the present or in its past."""
        run = self._hub.selection.run
        if not run or self.seeking:
            return None
        if self._past and self._past.run is run:
            return self._past
        return run.halted if run.controllable and run.halted and not run.halted.left else None

    @property
    def seeking(self) -> Seek | None:
        return self._seeking if self._seeking and self._seeking.run is self._hub.selection.run else None

    @property
    def change(self) -> Change | None:
        """The change that is on offer at the moment that is shown."""
        return self._change if self._change and self._change.halted is self.halted else None

    @property
    def away(self) -> bool:
        """Whether the selected run is shown in its past, or is being replayed to get there."""
        return bool(self.seeking or (self.halted and self.halted.past))

    @property
    def settling(self) -> bool:
        """Whether the run has only just moved. Most steps end at once, so views hold still meanwhile."""
        return self._settling.isActive()

    @property
    def paused(self) -> list[RunState]:
        """The paused runs, except those that another user is debugging."""
        return [run for run in self._hub.session.live.values() if run.halted and (run.own or run.debugged)]

    def attach(self) -> None:
        if run := self._hub.selection.run:
            self.breakpoints.attach(run)
            self.wanted.emit()

    def pause(self) -> None:
        if (run := self._hub.selection.run) and run.controllable:
            self.attach()
            self._link.command(commands.Pause(run.id))

    def resume(self, step: Step = "continue", **changes: Any) -> None:
        """Continues the halted run by one `step`. `changes` are further fields of the `Resume` command."""
        if not (halted := self.halted):
            return
        frame = self.frames.chosen if self.frames.halted is halted and self.frames.elsewhere else None
        command = commands.Resume(halted.number, step, frame, **changes)
        if halted.past:
            self._travel(halted.run, "Replaying", partial(self._replay_on, halted, command))
        else:
            self._hub.spawn(self._go_on(halted, command))

    def step_back(self, by: Back) -> None:
        """Steps back from the selected run's halt, or from its end if it is not halted."""
        if run := self._hub.selection.run:
            moment = self.halted.halt.moment if self.halted else None
            self._travel(run, "Going back", partial(self._visit, run, moment, by))

    def go_to(self, run: RunState, moment: Moment | None, token: Token | None = None) -> None:
        """Replays a run up to `moment`, or to its end if that is None."""
        self._leave_past()  # If the replay fails, the old moment must not pass for the requested one.
        self._hub.select(run, token)
        self._travel(run, "Replaying", partial(self._visit, run, moment, None, token))

    def go_to_token(self, token: Token | None) -> None:
        if token and token.moment is not None:
            self.go_to(RunState.of(token.branch.run), Moment(token.moment), token)
        elif token:
            why = "is a rejected draft" if token.origin == "draft" else "was recorded before runs had tapes"
            self._hub.complain("debug", f"There is no moment to go to: this token {why}.")

    def return_to_present(self) -> None:
        """Leaves the run's past, and cancels any replay that is under way."""
        self.cancel()
        self._leave_past()
        self._hub.notice_ended.emit("debug")
        self._hub.select(self._hub.selection.run)

    def cancel(self) -> None:
        if self._seeking:
            self._seeking.task.cancel()
            self._seeking = None
            self._hub.touch()

    def offer_change(self, statement: str) -> None:
        """Keeps a statement of the chosen frame for `continue_live`. It replaces any earlier one."""
        if halted := self.halted:
            self._change = Change(halted, self.frames.chosen, statement)
            self._hub.changed.emit()

    def discard_change(self) -> None:
        self._change = None
        self._hub.changed.emit()

    def continue_live(self) -> None:
        """Starts a new live run from the past moment that is shown, with the change that is on offer."""
        if not ((halted := self.halted) and halted.past):
            return
        _, frame, statement = self.change or Change(halted, None, "")

        async def change() -> None:
            await self.frames.ready()
            if frame:
                self.frames.choose(frame)
            result = await self.frames.execute(statement)
            if result.value and result.value.error:
                raise EngineError(result.value.text)

        self._start_what_if(halted.run, halted.halt.moment, change if statement else None)

    def what_if(self, token: Token, rival: int, step: Step) -> None:
        """Starts a new run that has `rival` in the place of `token`."""

        async def force() -> None:
            if halted := self.halted:
                await self._go_on(halted, commands.Resume(halted.number, step, force=rival))

        if token.moment is not None:
            self._start_what_if(RunState.of(token.branch.run), Moment(token.moment), force)

    def _follow(self) -> None:
        hub, past = self._hub, self._past
        if past and (hub.session.engine != "ready" or past.run not in hub.runs):
            self._leave_past()
        if self.sources.expected:
            return
        # While the selected run may be about to end a step, no other paused run takes the selection.
        if self.halted or not (self.settling and (run := hub.selection.run) and run.live):
            halted_runs = {run.halted for run in self.paused if run.halted}
            news, self._heard = halted_runs - self._heard, halted_runs
            if news and not (self.halted or self.seeking):
                hub.select(min((each.run for each in news), key=lambda run: run.number))
        if (halted := self.halted) is not self.frames.halted:
            self.frames.follow(halted)
            self._settling.start()
            if halted:
                if halted.halt.reason == "problem":
                    self.breakpoints.blame(halted)
                self.arrived.emit(halted)

    async def _go_on(self, halted: HaltedRun, command: commands.Resume) -> None:
        if halted.left:
            return
        halted.left = True
        self._hub.notice_ended.emit("debug")
        self._hub.select(halted.run)
        try:
            await self._link.request(command)
        except EngineError as error:
            halted.left = False
            self._report(error)

    def _travel(self, run: RunState, text: str, work: Work) -> None:
        async def travel() -> None:
            try:
                await work()
            except Unavailable as error:
                self._report(error)
            except (EngineError, NoTape) as error:
                again = (
                    f"Run it again with seed {run.top.seed}",
                    partial(self._hub.repeat_requested.emit, run, False),
                )
                self._report(
                    error, again if isinstance(error, NoTape | NoReplay) and not run.top.origin else None
                )
            finally:
                if self._seeking and self._seeking.task is asyncio.current_task():
                    self._seeking = None
                    self._hub.touch()
            self._hub.changed.emit()

        self.cancel()
        self._link.start()
        self._hub.notice_ended.emit("debug")
        if not self.halted:
            self.wanted.emit()
        self._seeking = Seek(run, text, self._hub.spawn(travel()))
        self._hub.changed.emit()

    def _report(self, error: Exception, action: Action | None = None) -> None:
        if not isinstance(error, EngineDied):
            self._hub.noticed.emit(Alert("debug", str(error), True, getattr(error, "action", action)))
        self._hub.touch()

    async def _visit(
        self, run: RunState, moment: Moment | None, back: Back | None, token: Token | None = None
    ) -> None:
        record = run.tape.record(run, moment)
        visit = await self._link.request(commands.Revisit(record, moment, back))
        self._leave_past()
        self._arrive(run, visit, token)

    async def _replay_on(self, halted: HaltedRun, command: commands.Resume) -> None:
        request = self._link.request
        try:
            await request(commands.SetBreakpoints(halted.number, self.breakpoints.of_run(halted.run)))
            visit = await request(command)
        except BaseException:
            if self._past is halted:  # The replay has moved to an unknown moment.
                self._leave_past()
            raise
        assert visit
        self._arrive(halted.run, visit)

    def _arrive(self, run: RunState, visit: Visit, token: Token | None = None) -> None:
        self._past, self._seeking = HaltedRun(run, visit.halt, visit), None
        if self._hub.selection.run is run:
            self._hub.select(run, token or run.tree.moments.token(visit.halt.subject))

    def _leave_past(self) -> None:
        async def stop(number: int) -> None:
            with suppress(EngineError):  # The engine may have dropped the replay already.
                await self._link.request(commands.Stop(number))

        if past := self._past:
            self._past = None
            if self._hub.session.engine == "ready":
                self._hub.spawn(stop(past.number))

    def _start_what_if(self, run: RunState, moment: Moment, then: Work | None) -> None:
        hub = self._hub

        async def branch() -> None:
            record = run.tape.record(run, moment)
            for model in filter(None, (each.model for each in run.tree.vocabularies.values())):
                self._inspector.loaded(model)
            environment = await self._environments.like(run)
            files = await asyncio.to_thread(array_files_of, run)
            supplies = await uploaded(
                await asyncio.to_thread(environment.supplies, files), self._link.request
            )
            with self.sources.expecting():
                command = commands.StartWhatIf(record, moment, self.breakpoints.of_run(run), supplies)
                number = await self._link.request(command)
            if not (new := hub.session.live.get(number)):
                raise EngineError("The new run ended before it could be steered.")
            new.environment, new.tools, new.repeated_input = environment, run.tools, run.input
            if run.input is not None and not new.activity.posted:  # The request came after that moment.
                await self._link.request(commands.SendMessage(number, run.input))
            new.provenance = replace(new.provenance, folder=run.provenance.folder)  # Its files are there.
            self.sources.share(new, run)
            self._seeking = None
            hub.select(new)
            if then:
                await then()

        self._travel(run, "Repeating the run up to here", branch)
