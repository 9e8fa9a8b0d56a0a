"""Debugs a live run: pauses it, steps it and lets it go on."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from engine.debug.call_log import spell_arguments
from engine.debug.debugger import LINE_STEPS, BaseDebugger, Cause
from engine.debug.guest_channel import STUCK_SECONDS, Arrival, Stuck
from engine.debug.held_items import HeldItem, HeldItems, note_intervention, quote
from engine.debug.model_breakpoints import ModelBreakpoints, TooSlow
from engine.debug.player import VisitPlayer
from engine.debug.what_if import WhatIfPlayer
from engine.protocol import events
from engine.protocol.commands import Resume
from engine.protocol.debugging import Breakpoints, Executed, FrameId, Halt, Moment, Step
from engine.protocol.errors import EngineError, NoReplay
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingDraw, PendingMail
from engine.runtime.runs.manager import RunManager
from engine.runtime.runs.run import Run
from engine.sandbox.native.fiber import Import

_PAUSE = "debugger"
_PATIENCE_SECONDS = 1  # A Python guest has this long to reach a place where it can answer questions.


class LiveDebugger(BaseDebugger):
    """While the run is paused, the draws and messages that would reach or leave it wait in order."""

    def __init__(self, run: Run, runs: RunManager, shunned: set[str], host_calls: Collection[str]) -> None:
        super().__init__(run, runs, shunned)
        self._triggers = ModelBreakpoints(run, host_calls)
        self._step: Step = "continue"
        self._holds = HeldItems(run)
        self._timer: asyncio.Handle | None = None
        self._what_if: WhatIfPlayer | None = None
        self._revived: Callable[[], None] | None = None
        run.events.debugger = self
        if run.fiber:
            self.adopt(run.fiber)
        elif self.is_python:
            run.tape.kept, self.interceptor.wanted = [], True

    @property
    def crowded(self) -> bool:
        return self._holds.crowded

    @property
    def stopping(self) -> bool:
        return self.is_python and self._cause is not None

    @property
    def needs_guest(self) -> bool:
        return self.is_python and not self._seeking and (self._cause is not None or self._step in LINE_STEPS)

    def begin(self, step: Step) -> None:
        """Sets the first step. Call this before the run starts."""
        self._step, self._move = step, Resume(0, step)

    def repeat(self, entries: list[tape.Entry], moment: Moment) -> None:
        """Makes the run a what-if that repeats a tape up to `moment`. Call this before the run starts."""
        self._what_if = WhatIfPlayer(self.run, entries, moment, self._holds, self._go_live)
        self.interceptor.player = self._what_if
        self._seeking = True
        self.run.clock.stop(_PAUSE, True)

    def set_breakpoints(self, breakpoints: Breakpoints) -> None:
        self._triggers.set(breakpoints.model)
        if self._seeking:  # The guest gets them when it has caught up.
            self.breakpoints = breakpoints
        else:
            super().set_breakpoints(breakpoints)

    def pause(self) -> None:
        if self._seeking:
            raise EngineError("The run is still catching up, and will pause when it has.")
        self._stop_for(Cause("pause", "Paused."))

    async def resume(self, move: Resume) -> None:
        halt, holds = self._check_move(move), self._holds
        holds.intervene(move)
        self.halt = self._cause = None
        self._step, self._move = move.step, move
        self.run.events.emit(events.RunResumed())
        self._hold(False)
        holds.release_shown(move)
        while holds.waiting and not self._cause:
            self._admit(holds.waiting.popleft())
        if move.step in LINE_STEPS and not halt.inspectable:
            self._stop_for(Cause("step", "Stepped."))
        if self.guest.arrival:
            await self._attend(self.guest.arrival)

    async def execute(self, frame: FrameId | None, source: str) -> Executed:
        changing = await self.ask(str, "classify", source=source) != "harmless"
        if changing:
            self._note_edit(tape.Edit(self.standing().moment, frame, source))
        return await self.ask(Executed, "execute", changing, changing=changing, frame=frame, source=source)

    def offer(self, item: HeldItem) -> None:
        outgoing = isinstance(item, PendingMail) and item.message is not None and not item.message.incoming
        if outgoing and isinstance(self.interceptor.player, WhatIfPlayer):
            return  # A relay has sent it. The guest's own messages are not repeated either.
        if outgoing and self.halt:  # Code in the debugger's console has sent it.
            self._holds.release(item)
        elif self._cause or self._seeking:
            self._holds.add(item)
        else:
            self._admit(item, inline=True)
        if outgoing and self._cause and self.is_python and not self.guest.attached:
            self._halt_soon()  # Nothing else would keep the guest from ending.
        if self._what_if and self._seeking:
            self._what_if.notify()

    def foresee(self, handle: int) -> list[int]:
        player = self.interceptor.player
        return player.foresee(handle) if isinstance(player, WhatIfPlayer) else []

    def observe(self, event: events.Event) -> None:
        self._check(lambda: self._triggers.of_event(event), event.task, None)
        if self._step == "pass" and isinstance(event, events.PassSubmitted):
            count = len(event.tokens)
            text = f"Pass {event.pass_id} has been submitted, with {count:,} input{'s' * (count > 1)}."
            self._stop_for(Cause("step", text, event.task))

    def witness(self, witness: tape.Witness) -> None:
        if isinstance(player := self.interceptor.player, WhatIfPlayer):
            player.check(witness)

    def perform(self, import_: Import, values: list[Any]) -> Any:
        if self._triggers.is_call(import_.label):
            arguments = spell_arguments(self.run, import_, values)
            self._stop_for(Cause("breakpoint", f"It calls {import_.label}({arguments})."))
        return self._what_if.live(import_, values) if self._what_if else import_.function(*values)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._what_if:
            self._what_if.exports.close()
        self._holds.waiting.clear()
        reason = f": {failure.message}" if (failure := self.run.report.failure) else ""
        self._shut(
            (NoReplay if self._seeking and failure else EngineError)(f"Run {self.run.id} has ended{reason}.")
        )

    def _go_live(self, draw: PendingDraw | None = None) -> None:
        assert self._what_if
        self._what_if.finish()
        self.interceptor.player, self._seeking = None, False
        cause = Cause("step", "The run has caught up with its original.", draw.task if draw else None)
        self._stop_for(cause, draw)

    async def component_due(self) -> None:
        if (what_if := self._what_if) and what_if.goal:
            await what_if.keep(what_if.goal)
        self._go_live()

    def _reached(self) -> None:
        if revived := self._revived:
            self._revived, self.interceptor.player, self._seeking = None, None, False
            revived()
        else:
            self._go_live()

    def _admit(self, item: HeldItem, inline: bool = False) -> None:
        if isinstance(item, PendingDraw) and item.is_wanted():
            self._check(lambda: self._triggers.of_candidate(item.candidate), item.task, item)
            if self._step == "token":
                what = "A token has been drawn." if item.candidate.choice else "A distribution is ready."
                self._stop_for(Cause("step", what, item.task), item)
        elif isinstance(item, PendingMail) and (message := item.message):
            self._check(lambda: self._triggers.of_message(message), item.task, item)
            if self._step == "message":
                what = f"A message is {'arriving' if message.incoming else 'leaving'}."
                self._stop_for(Cause("step", what, item.task), item)
        if self._holds.shown is item:
            return
        if inline and isinstance(item, PendingMail):  # An error can still reach the message's sender.
            item.deliver(item.text)
        else:
            self._holds.release(item, notify=not inline)  # A batch notifies once, for all of its draws.

    def _check(self, trigger: Callable[[], str | None], task: int | None, item: HeldItem | None) -> None:
        try:
            if reason := trigger():
                self._stop_for(Cause("breakpoint", reason, task), item)
        except TooSlow as error:
            self._stop_for(Cause("problem", str(error), task), item)

    def _stop_for(self, cause: Cause, item: HeldItem | None = None) -> None:
        if self._cause or self._seeking:
            return
        self._cause = cause
        if item:
            self._holds.show(item)
        self._hold(True)
        if not self.is_python:
            self._halt_soon()
        elif not self.guest.arrival:
            self.interceptor.summon()
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._halt_soon)

    def _hold(self, on: bool) -> None:
        self.run.clock.stop(_PAUSE, on)
        self._runs.apply_pauses(self.run)
        if self.run.fiber and not on:
            self.run.fiber.freeze(_PAUSE, False)

    def _halt_soon(self) -> None:
        """Halts the guest wherever it is. A call that it is making gets onto the tape first."""
        if self._timer:
            self._timer.cancel()
        if self.run.fiber:
            self.run.fiber.freeze(_PAUSE, True)
        self._timer = asyncio.get_running_loop().call_soon(self._halt_blind)

    def _halt_blind(self) -> None:
        assert self._cause
        reason, text, task = self._cause
        if self.is_python:
            text += (
                " It is inside a built-in function, so its variables cannot be shown."
                if self.guest.attached
                else " It was started without the debugger, so its variables show only once it waits for the engine."
            )
        moment = Moment(self.interceptor.position, None if self.is_python else "wait")
        self._publish(Halt(reason, text, moment, False, task, **self._holds.halt_fields()))

    def _arrived(self, arrival: Arrival) -> None:
        if self._timer:
            self._timer.cancel()
        if arrival.place == "wait" and not self.guest.attached:
            self._spawn(self._attach(arrival))
        else:
            super()._arrived(arrival)

    async def _attach(self, arrival: Arrival) -> None:
        await self._redo(tape.Edit(Moment(0), None, None), arrival)
        await self._attend(self.guest.arrival or arrival)

    def _heard(self, arrival: Arrival) -> None:
        if arrival.reason == "log":
            self.run.events.emit(events.BreakpointLogged(arrival.text, arrival.line, arrival.module))
        elif arrival.reason and (arrival.reason != "exception" or self.breakpoints.exceptions):
            if self._cause and self._cause.reason == "pause":
                self._cause = None
            self._stop_for(Cause(arrival.reason, arrival.text))

    async def _announce(self, cause: Cause, arrival: Arrival) -> None:
        self.run.tape.add(tape.Stood(arrival.place, arrival.tick))
        moment = Moment(self.interceptor.position, arrival.place, arrival.tick)
        self._publish(await self._located(cause, moment, **self._holds.halt_fields()))

    def _publish(self, halt: Halt) -> None:
        self.run.tape.flush()
        self.run.events.emit(events.RunPaused(halt))
        self.run.events.flush()
        self._settle(halt)

    async def _redo(self, edit: tape.Edit, arrival: Arrival) -> None:
        if not self._revived:
            self._note_edit(tape.Edit(Moment(0, arrival.place, arrival.tick), edit.frame, edit.source))
        await super()._redo(edit, arrival)

    def _note_edit(self, edit: tape.Edit) -> None:
        if edit.source:
            note_intervention(self.run, "variable", f"The debugger ran {quote(edit.source)}.")
        self.run.tape.add(edit)

    def _revive(self, arrival: Arrival) -> None:
        run, interceptor = self.run, self.interceptor
        run.tape.flush()
        if run.tape.kept is None or run.tape.cut or self._seeking or not run.fiber:
            name = self.guest.risk[0]
            text = f"{name} ran for {STUCK_SECONDS} s in the debugger, in code that cannot be interrupted"
            asyncio.get_running_loop().call_soon(self._fail, text)
            return
        cause, parked, resources = self._cause, interceptor.parked, run.fiber.handles.objects

        def revived() -> None:
            resources.clear()  # Until here, this has kept the objects in `interceptor.made` alive.
            interceptor.parked, self._cause = parked, cause
            self._stop_for(Cause("problem", arrival.text))

        def replace() -> None:
            if run.fiber and run.tape.kept is not None:
                interceptor.player = VisitPlayer(run, tape.read(run.tape.kept), interceptor.made)
                interceptor.player.aim(Moment(run.tape.length, arrival.place, arrival.tick))
                interceptor.log.clear()
                interceptor.parked, interceptor.wanted, self._cause, self.halt = None, True, None, None
                self._revived, self._seeking = revived, True
                self.guest.lose(Stuck())
                self._runs.instantiate(run)

        asyncio.get_running_loop().call_soon(replace)

    def _fail(self, reason: str) -> None:
        self.run.fail(reason)
