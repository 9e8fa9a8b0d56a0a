"""Carries out a visit: a replay that stops at a moment of a run's past."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from engine.debug.debugger import LINE_STEPS, BaseDebugger, Cause
from engine.debug.guest_channel import Arrival, Stuck
from engine.debug.player import Diverged, TapeEnded, VisitPlayer
from engine.protocol.commands import Resume
from engine.protocol.debugging import Breakpoints, Executed, FrameId, Halt, Moment, Step, TapedRun, Visit
from engine.protocol.errors import EngineError, NoReplay
from engine.runtime.reporting import tape
from engine.runtime.runs.manager import RunManager, failure_of
from engine.runtime.runs.run import Run
from engine.runtime.shared.programs import LinkedProgram
from engine.sandbox.native.fiber import Fiber
from engine.sandbox.replay import Trait
from engine.sandbox.wasi import Stream

_SHOWN_OUTPUT = 200_000
_NEAR_TICKS = 20_000  # Noting where each line ran is slow, so the first look back goes only this far.


class _Ghost(Run):
    """The run of a replay. It has the id 0, and emits no events."""

    output: bytearray  # This is the end of what the guest has printed.

    def write(self, stream: Stream, data: bytes) -> None:
        del self.output[:-_SHOWN_OUTPUT]
        self.output += data


def _is_subject(entry: tape.Entry, step: Step, traits: Mapping[str, Trait]) -> bool:
    """Says whether a step of that kind stops at the entry."""
    if step == "message" and isinstance(entry, tape.Call) and entry.how == tape.RETURNED:
        own = traits.get(str(entry.label), Trait.NONE)
        return Trait.SENDS in own or (Trait.RECEIVES in own and entry.outcome is not None)
    return (step, type(entry)) in (("token", tape.Pick), ("pass", tape.Submitted))


_HAPPENED: dict[type, str] = {
    tape.Pick: "a token has been drawn",
    tape.Scored: "a token has been scored",
    tape.Submitted: "a pass has been submitted",
}


def _horizon(entries: list[tape.Entry]) -> Moment:
    """Returns the last moment that the run is known to have reached."""
    last = next((each for each in reversed(entries) if isinstance(each, tape.Call | tape.Stood)), None)
    if isinstance(last, tape.Stood):
        return Moment(len(entries), last.place, last.tick)
    return Moment(len(entries))


class ReplayDebugger(BaseDebugger):
    crowded, needs_guest, stopping = False, True, True

    def __init__(
        self,
        number: int,
        record: TapedRun,
        program: LinkedProgram,
        entries: list[tape.Entry],
        runs: RunManager,
        shunned: set[str],
    ) -> None:
        self._ghost = _Ghost(runs, record.program, program, record.arguments, record.seed, live=False)
        super().__init__(self._ghost, runs, shunned)
        self._number = number
        self._entries = entries
        self._goal = self._horizon = _horizon(entries)
        self._subject: int | None = None
        self._scout: int | None = None  # From this tick on, the guest notes where its lines run.
        self._ended: Fiber | None = None
        self._leave: asyncio.Future[None] | None = None  # A halted component waits for this.

    async def go_to(self, moment: Moment | None) -> Visit:
        """Replays the run from its start up to the moment."""
        self._restart(moment or self._horizon)
        return self._visit(await self.next_halt())

    async def go_back_a_token(self, moment: Moment | None) -> Visit:
        end = moment.entry if moment else len(self._entries)
        earlier = (index for index in reversed(range(end)) if type(self._entries[index]) is tape.Pick)
        if (index := next(earlier, None)) is None:
            raise EngineError("No token was drawn before this.")
        return await self.go_to(Moment(index))

    async def go_back_a_line(self, moment: Moment | None) -> Visit:
        """Goes to the line that the same task ran before, in the same call or in one that led to it."""
        if not self.is_python:
            raise EngineError("A component has no lines. Step back by token.")
        for self._scout in dict.fromkeys((max(moment.tick - _NEAR_TICKS, 0) if moment else 0, 0)):
            await self.go_to(moment)
            if tick := await self.ask(int, "previous"):
                self._scout = None
                return await self.go_to(Moment(0, "line", tick))
        raise EngineError("No line ran before this.")

    async def resume(self, move: Resume) -> Visit:
        halt, player = self._check_move(move), self.interceptor.player
        if move.force is not None or move.drop or move.message is not None:
            raise EngineError("The past cannot be changed. Continue live from here first.")
        if halt.reason == "end" or not player:
            raise EngineError("The record ends here.")
        first = halt.moment.entry if halt.subject is None else halt.subject + 1
        wanted = partial(_is_subject, step=move.step, traits=self.run.program.component.traits)
        found = (index for index in range(first, len(self._entries)) if wanted(self._entries[index]))
        self._aim(next(map(Moment, found), self._horizon))
        if not self._horizon.place and (move.step in LINE_STEPS or move.to_line):
            player.aim(None)  # The guest may run on for as long as it needs nothing from the engine.
        self.halt, self._cause, self._move, self._seeking = None, None, move, False
        halted = self.next_halt()
        if self.guest.arrival:
            self._spawn(self._attend(self.guest.arrival))
        elif self._leave:
            self._leave.set_result(None)
        return self._visit(await halted)

    async def execute(self, frame: FrameId | None, source: str) -> Executed:
        kind = await self.ask(str, "classify", source=source)
        if kind == "statement":
            return Executed(needs_present=True)
        executed = await self.ask(Executed, "execute", changing=False, frame=frame, source=source)
        if kind == "harmless":
            return executed
        await self.go_to(self.standing().moment)  # The call may have changed the guest's state.
        return replace(executed, value=executed.value and replace(executed.value, children=0, reference=0))

    def set_breakpoints(self, breakpoints: Breakpoints) -> None:
        self.breakpoints = breakpoints

    def close(self) -> None:
        if fiber := self.run.fiber:
            self._runs.fibers.kill(fiber)
        self.run.fiber = self.run.events.debugger = None
        self._shut(EngineError("That visit to the past has ended."))

    def offer(self, _: object) -> None:
        """Does nothing, since no draws, messages or events reach a replay."""

    observe = witness = offer

    def foresee(self, handle: int) -> list[int]:
        return []

    async def component_due(self) -> None:
        if (player := self.interceptor.player) and (goal := player.goal):
            await player.keep(goal)
            self._reached()
        assert self._cause
        self._leave = asyncio.get_running_loop().create_future()
        moment = Moment(self.interceptor.position, "wait") if self._subject is None else self._goal
        self._settle(Halt(self._cause.reason, self._cause.text, moment, subject=self._subject))
        await self._leave

    def _restart(self, goal: Moment) -> None:
        self.guest.lose(Stuck())
        self.interceptor.log.clear()
        self.interceptor.player = VisitPlayer(self.run, self._entries)
        self.interceptor.parked, self.interceptor.wanted = None, self.is_python
        self.halt = self._cause = self._move = self._ended = None
        self._seeking, self._ghost.output, self.run.events.debugger = True, bytearray(), self
        self._aim(goal)
        self.run.clock.stop("past", True)
        self._runs.instantiate(self.run, self._on_end)

    def _aim(self, goal: Moment) -> None:
        assert self.interceptor.player
        self._goal, self._subject = goal, None
        last = self._entries[-1]
        runs_out = isinstance(last, tape.Call) and (last.how == tape.ENDED or not self.is_python)
        is_end = goal.entry == len(self._entries) and not goal.place
        self.interceptor.player.aim(None if is_end and runs_out else goal)

    def _reached(self) -> None:
        goal = self._goal
        if goal is self._horizon or (not goal.place and goal.entry == len(self._entries)):
            self._cause = Cause("end", "The record ends here.")
        elif goal.place:
            self._cause = Cause("past", "This is the past.")
        else:
            self._subject, entry = goal.entry, self._entries[goal.entry]
            what = _HAPPENED.get(type(entry))
            if isinstance(entry, tape.Pick) and entry.token is None:
                what = "a distribution is ready"
            elif isinstance(entry, tape.Call):
                what = f"it calls {entry.label}"
            text = f"This is the past: {what}." if what else "This is the past."
            self._cause = Cause("past", text, getattr(entry, "task", None))

    def _heard(self, arrival: Arrival) -> None:
        if arrival.reason and arrival.reason != "log":
            self._cause = Cause(arrival.reason, arrival.text)

    def _dismiss(self, **more: Any) -> None:
        super()._dismiss(scout=self._scout)

    async def _announce(self, cause: Cause, arrival: Arrival) -> None:
        moment = Moment(self.interceptor.position, arrival.place, arrival.tick)
        if self._subject is not None:
            moment = Moment(self._subject, None, arrival.tick)
        self._settle(await self._located(cause, moment, subject=self._subject))

    def _on_end(self, fiber: Fiber) -> None:
        player, self._ended = self.interceptor.player, fiber
        assert player
        missed_goal = self._seeking and self._goal.place in ("line", "call", "exception")
        if isinstance(fiber.error, Diverged):
            self._fail(str(fiber.error))
        elif player.next_call < len(self._entries) or missed_goal:
            failure = failure_of(self.run, fiber)
            self._fail(str(Diverged("the program ended early" + (f": {failure.message}" if failure else ""))))
        else:
            text = "The record ends here." if isinstance(fiber.error, TapeEnded) else "The run ends here."
            self._settle(Halt("end", text, Moment(len(self._entries))))

    def _visit(self, halt: Halt) -> Visit:
        visit, fiber = Visit(self._number, halt, self._ghost.output.decode(errors="replace")), self._ended
        if not fiber or isinstance(fiber.error, TapeEnded):
            return visit
        failure = failure_of(self.run, fiber)
        return replace(visit, value=None if failure else self.run.report.value, failure=failure)

    def _revive(self, arrival: Arrival) -> None:
        target = self._goal if self._seeking else Moment(0, "line", arrival.tick)
        moment = self.halt.moment if self.halt else target
        asyncio.get_running_loop().call_soon(lambda: self._restart(moment) if self.run.fiber else None)

    def _fail(self, reason: str) -> None:
        self._settle(NoReplay(f"The past cannot be shown: {reason}."))
        self.close()
