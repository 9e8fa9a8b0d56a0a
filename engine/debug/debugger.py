"""Halts a guest and asks it questions. The debuggers of live runs and of replays both build on this."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

from engine.debug.guest_channel import Arrival, GuestChannel, Stuck
from engine.debug.interceptor import Interceptor
from engine.protocol.commands import Resume
from engine.protocol.debugging import Breakpoints, Executed, FrameId, Halt, Moment, Reason
from engine.protocol.errors import EngineError
from engine.runtime.reporting import tape
from engine.runtime.runs.manager import RunManager
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Trap
from engine.sandbox.native.fiber import Fiber, Import

LINE_STEPS = ("into", "over", "out")

_T = TypeVar("_T")


class Cause(NamedTuple):
    reason: Reason
    text: str
    task: int | None = None


class BaseDebugger:
    def __init__(self, run: Run, runs: RunManager, shunned: set[str]) -> None:
        """`shunned` names the code that once left a guest stuck in the debugger. It is not run again."""
        self.run = run
        self.breakpoints = Breakpoints()
        self.halt: Halt | None = None
        self.turn = asyncio.Lock()  # This lets one command at a time talk to the guest.
        self.guest = GuestChannel(self._arrived, self._stuck)
        self.interceptor = Interceptor(run, self.guest, self)
        self._runs = runs
        self._shunned = shunned
        self._cause: Cause | None = None  # It is set from the decision to stop until the guest goes on.
        self._move: Resume | None = None  # The guest gets this step when it is next sent on.
        self._seeking = False  # The guest is being replayed to a moment, so breakpoints do not stop it.
        self._halted: asyncio.Future[Halt] | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_python(self) -> bool:
        return self.run.program.info is None

    def adopt(self, fiber: Fiber) -> None:
        def on_turn(seconds: float, preempted: bool) -> None:
            if not self.guest.arrival:
                self.run.events.note_turn(seconds, preempted)
            self.guest.note_turn(seconds)

        fiber.on_turn = on_turn
        self.interceptor.adopt(fiber)

    def set_breakpoints(self, breakpoints: Breakpoints) -> None:
        self.breakpoints = breakpoints
        if self.is_python and not self.guest.arrival:
            self.interceptor.summon()

    def next_halt(self) -> asyncio.Future[Halt]:
        """Returns a future for the next halt. The future fails if the run ends first."""
        self._halted = self._halted or asyncio.get_running_loop().create_future()
        return asyncio.shield(self._halted)

    async def ask(self, kind: type[_T], op: str, taped: bool = False, **fields: Any) -> _T:
        while True:
            if not self.standing().inspectable:
                raise EngineError(
                    "Its variables cannot be shown at this point."
                    if self.is_python
                    else "A component has no variables to show."
                )
            try:
                return await self.guest.ask(kind, op, taped, **fields)
            except Stuck:
                await self.next_halt()

    def standing(self) -> Halt:
        if not self.halt:
            raise EngineError("The run is not paused.")
        return self.halt

    async def resume(self, move: Resume) -> Any:
        raise NotImplementedError

    async def execute(self, frame: FrameId | None, source: str) -> Executed:
        raise NotImplementedError

    def perform(self, import_: Import, values: list[Any]) -> Any:
        raise NotImplementedError

    async def component_due(self) -> None:
        raise NotImplementedError

    def _reached(self) -> None:
        """Is called when the player has reached its goal."""
        raise NotImplementedError

    def _heard(self, arrival: Arrival) -> None:
        """Is called when the guest enters the debugger for a reason of its own, such as a breakpoint."""
        raise NotImplementedError

    async def _announce(self, cause: Cause, arrival: Arrival) -> None:
        raise NotImplementedError

    def _revive(self, arrival: Arrival) -> None:
        """Replaces a stuck guest with a new one that is replayed to where the old one stood."""
        raise NotImplementedError

    def _fail(self, reason: str) -> None:
        raise NotImplementedError

    def _check_move(self, move: Resume) -> Halt:
        if not self.is_python and (move.step in LINE_STEPS or move.to_line):
            raise EngineError("A component has no lines. Step by token, pass or message.")
        return self.standing()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, Stuck):
                expected = isinstance(error, Trap | EngineError)
                self._fail(str(error) if expected else f"the debugger failed: {error!r}")

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)

    def _arrived(self, arrival: Arrival) -> None:
        self.interceptor.wanted = False
        if arrival.reason:
            self._heard(arrival)
        self._spawn(self._attend(arrival))

    async def _attend(self, arrival: Arrival) -> None:
        """Handles the player's appointments that are due here. Then it halts the guest or sends it on."""
        while (
            (player := self.interceptor.player)
            and not self._cause
            and (due := player.due(arrival.place, arrival.tick))
        ):
            await player.keep(due)
            if due.edit:
                await self._redo(due.edit, arrival)
            else:
                self._reached()
            arrival = self.guest.arrival or arrival
        if self._cause:
            await self._announce(self._cause, arrival)
        else:
            self._dismiss()

    async def _redo(self, edit: tape.Edit, arrival: Arrival) -> None:
        if edit.source is None:
            await self._rebase(arrival)
        else:
            frame, source = edit.frame, edit.source
            await self.guest.ask(Executed, "execute", True, changing=True, frame=frame, source=source)

    async def _rebase(self, arrival: Arrival) -> None:
        """Restarts the count of lines at a fixed number. Nobody counted them before the debugger attached."""
        tick = await self.guest.ask(int, "rebase")
        self.guest.arrival = Arrival(arrival.place, tick, None, "", arrival.line, arrival.module)

    def _dismiss(self, **more: Any) -> None:
        move, self._move, player = self._move, None, self.interceptor.player
        self.interceptor.wanted = False
        self.guest.dismiss(
            lines=self.breakpoints.lines,
            move=move and (move.step, move.frame, move.to_module, move.to_line),
            quiet=self._seeking,
            ticks=player.ticks if player else [],
            shunned=sorted(self._shunned),
            **more,
        )

    async def _located(self, cause: Cause, moment: Moment, **fields: Any) -> Halt:
        task, module, line = await self.guest.ask(tuple[int, str, int | None], "locate", task=cause.task)
        return Halt(cause.reason, cause.text, moment, True, task, line, module=module, **fields)

    def _settle(self, outcome: Halt | EngineError) -> None:
        self.halt = outcome if isinstance(outcome, Halt) else None
        halted, self._halted = self._halted, None
        if halted and isinstance(outcome, Halt):
            halted.set_result(outcome)
        elif halted and isinstance(outcome, EngineError):
            halted.set_exception(outcome)
            halted.exception()  # This marks the error as seen, since its waiter may have been cancelled.

    def _stuck(self) -> None:
        name, tick = self.guest.risk
        self._shunned.add(name)
        self._revive(self.guest.arrival or Arrival("line", tick, "problem", f"{name} did not return.", 0))

    def _shut(self, error: EngineError) -> None:
        self.interceptor.close()
        self.guest.lose(error)
        for task in self._tasks:
            task.cancel()
        self._settle(error)
