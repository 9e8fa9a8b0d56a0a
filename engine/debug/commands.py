"""Carries out the debugger's commands."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.debug import model_breakpoints
from engine.debug.debugger import LINE_STEPS, BaseDebugger
from engine.debug.live import LiveDebugger
from engine.debug.replay import ReplayDebugger
from engine.protocol import commands, debugging
from engine.protocol.debugging import Breakpoints, Moment, Origin, TapedRun, Visit
from engine.protocol.errors import EngineError, NoReplay
from engine.protocol.values import Program, Sender
from engine.runtime.reporting import tape
from engine.runtime.runs.manager import RunManager
from engine.runtime.runs.run import Run
from engine.runtime.shared.programs import LinkedProgram
from engine.sandbox.interface import Interface

MAX_VISITS = 4  # Each client can have this many.
MAX_SOURCE = 100_000  # An expression can have this many characters.
_UNSTOPPABLE = {"runtime.get-launch", "runtime.finish", "debugger.resume", "experiments.import-module"}


def _labels(interfaces: Iterable[Interface]) -> set[str]:
    return {each.label(name) for each in interfaces for name, it in each.functions.items() if it.replay.taped}


def _checked(source: str) -> str:
    if len(source) > MAX_SOURCE:
        raise EngineError(f"The debugger takes at most {MAX_SOURCE:,} characters of code.")
    return source


async def _converse(debugger: BaseDebugger, command: commands.Command[Any]) -> Any:
    """Carries out a command that talks to the guest. A debugger takes one such command at a time."""
    async with debugger.turn:
        match command:
            case commands.Resume():
                return await debugger.resume(command)
            case commands.ReadTasks():
                return await debugger.ask(list[debugging.TaskStack], "tasks")
            case commands.ReadScopes(_, frame):
                return await debugger.ask(debugging.Scopes, "scopes", frame=frame)
            case commands.ReadChildren(_, reference, start):
                ask = partial(debugger.ask, list[debugging.Variable], "children")
                return await ask(reference=reference, start=max(start, 0), count=debugging.MAX_CHILDREN)
            case commands.Evaluate(_, where, code):
                return await debugger.ask(debugging.Variable, "evaluate", frame=where, source=_checked(code))
            case commands.Execute(_, where, code):
                return await debugger.execute(where, _checked(code))


class DebugCommands:
    def __init__(
        self, runs: RunManager, for_runner: Iterable[Interface], for_components: Iterable[Interface]
    ) -> None:
        self._runs = runs
        own = _labels(each for each in for_runner if not each.name.startswith("wasi:"))
        # The key says whether the guest is a component. Python stops only at calls that the SDK makes for it.
        self._calls = {False: own - _UNSTOPPABLE, True: _labels(for_components)}
        self._all_calls = self._calls[False] | self._calls[True]
        self._visits: dict[int, ReplayDebugger] = {}
        self._numbers = itertools.count(-1, -1)
        self._shunned: defaultdict[str, set[str]] = defaultdict(set)  # The key is a program's digest.
        runs.on_child = self._inherit

    async def launch(self, command: commands.Launch, cause: int, sender: Sender | None) -> int:
        run = await self._runs.prepare(command, cause)
        run.sender = sender
        run.take_array_files(needed=True)
        debugger = self._debugger_of(run) if command.debug else None
        if debugger:
            debugger.begin(command.step)
        self._runs.start(run, cause, command.id, request=command.request)
        if debugger and command.debug:
            debugger.set_breakpoints(command.debug)
            if not debugger.is_python and command.step in LINE_STEPS:
                debugger.pause()
        return run.id

    def stop(self, number: int, hung_up: bool = False, reason: str = "") -> None:
        if visit := self._visits.pop(number, None):
            visit.close()
        self._runs.stop(number, hung_up, reason)

    async def execute(self, command: commands.Command[Any], cause: int) -> Any:
        match command:
            case commands.CheckBreakpoint(point):
                try:
                    model_breakpoints.parse(point, self._all_calls)
                except ValueError as error:
                    text = str(error)
                    raise EngineError(f"{text[0].upper()}{text[1:]}{'.' * (text[-1] != '?')}") from None
            case commands.ListHostCalls(component):
                return sorted(self._calls[component])
            case commands.SetBreakpoints(number, breakpoints) if number < 0:
                self._find(number).set_breakpoints(breakpoints)
            case commands.SetBreakpoints(number, breakpoints):
                top = self._runs.get(number)
                for run in top.family():
                    self._debugger_of(run).set_breakpoints(_for(run, top, breakpoints))
            case commands.Pause(number):
                self._debugger_of(self._runs.get(number)).pause()
            case commands.ReadCalls(number, first):
                return self._find(number).interceptor.log.since(first)
            case commands.PauseEngine(paused):
                self._runs.pause.set(paused, cause)
            case commands.StepEngine():
                self._runs.pause.step(cause)
            case (
                commands.Resume(number)
                | commands.ReadTasks(number)
                | commands.ReadScopes(number)
                | commands.ReadChildren(number)
                | commands.Evaluate(number)
                | commands.Execute(number)
            ):  # The guest will answer even if the command is cancelled, so the exchange is shielded.
                return await asyncio.shield(_converse(self._find(number), command))
            case _:
                raise NotImplementedError(type(command).__name__)
        return None

    def _find(self, number: int) -> BaseDebugger:
        if number < 0:
            if number not in self._visits:
                raise EngineError("That visit to the past has ended.")
            return self._visits[number]
        if not isinstance(debugger := self._runs.get(number).events.debugger, BaseDebugger):
            raise EngineError(f"Run {number} is not being debugged.")
        return debugger

    def _debugger_of(self, run: Run) -> LiveDebugger:
        if isinstance(run.events.debugger, LiveDebugger):
            return run.events.debugger
        return LiveDebugger(run, self._runs, self._shunned[run.program.digest], self._all_calls)

    def _inherit(self, child: Run) -> None:
        if (parent := child.parent) and isinstance(parent.events.debugger, LiveDebugger):
            self._debugger_of(child).set_breakpoints(_for(child, parent, parent.events.debugger.breakpoints))

    async def _open(
        self, record: TapedRun, moment: Moment | None, cause: int
    ) -> tuple[LinkedProgram, list[tape.Entry]]:
        try:
            entries = await asyncio.to_thread(tape.read, record.tape)
        except ValueError as error:
            raise NoReplay(f"The run's tape is damaged, or of another release: {error}.") from None
        if not (entries and isinstance(header := entries[0], tape.Header)):
            raise NoReplay("The run has no tape, so it cannot be replayed.")
        if moment and not 0 <= moment.entry <= len(entries):
            raise NoReplay("The run's tape does not reach that far.")
        digest = record.component.digest if record.component else None
        try:
            source = Program(record.program, record.source.encode("utf-8-sig"), digest)
            program = await self._runs.engine.programs.prepare(source, cause)
        except EngineError as error:
            raise EngineError(f"{error} Open {record.program} first." if digest else str(error)) from None
        if header != tape.Header(tape.VERSION, program.build):
            raise NoReplay("The run cannot be replayed, since it ran in the sandbox of another release.")
        return program, entries

    async def revisit(self, command: commands.Revisit, cause: int, sender: Sender | None) -> Visit:
        program, entries = await self._open(command.record, command.moment, cause)
        own = [number for number, visit in self._visits.items() if visit.run.sender == sender]
        for number in own[: 1 - MAX_VISITS]:
            self.stop(number)
        number = next(self._numbers)
        past = self._visits[number] = ReplayDebugger(
            number, command.record, program, entries, self._runs, self._shunned[program.digest]
        )
        past.run.sender = sender
        past.set_breakpoints(command.breakpoints)
        go = {None: past.go_to, "line": past.go_back_a_line, "token": past.go_back_a_token}[command.back]
        try:
            return await go(command.moment)
        except BaseException:
            self.stop(number)
            raise

    async def start_what_if(self, command: commands.StartWhatIf, cause: int, sender: Sender | None) -> int:
        record, moment, engine = command.record, command.moment, self._runs.engine
        program, entries = await self._open(record, moment, cause)
        for entry in entries[: moment.entry + 1]:
            if isinstance(entry, tape.Witness) and entry.kind == "model":
                if (name := entry.name) not in engine.models:
                    text = f"To go on from there, the run needs its model, {name}. Load that first."
                    raise EngineError(text)
                if engine.models[name].info.digest != entry.fingerprint:
                    raise EngineError(f"The model {name} is not the same file as when the run used it.")
        run = Run(self._runs, record.program, program, record.arguments, record.seed)
        uploaded = [file for file in command.supplies.files if file.digest]
        run.sender, run.launcher.supplies = sender, replace(command.supplies, files=uploaded)
        run.take_array_files(needed=False)  # The run may never load them.
        debugger = self._debugger_of(run)
        debugger.repeat(entries, moment)
        arrived = debugger.next_halt()
        self._runs.start(run, cause, 0, Origin(record.run, record.started, moment))
        debugger.set_breakpoints(command.breakpoints)
        try:
            await arrived
        except asyncio.CancelledError:
            self._runs.stop(run.id)
            raise
        return run.id


def _for(run: Run, owner: Run, breakpoints: Breakpoints) -> Breakpoints:
    """Returns `owner`'s breakpoints for `run`. A run of another program shares only the owner's modules."""
    if run.program.source == owner.program.source:
        return breakpoints
    return replace(breakpoints, lines=[each for each in breakpoints.lines if each.module])
