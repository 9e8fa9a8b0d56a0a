"""Makes a tape's calls again for real, so that the engine ends up as it was and the run can go on live.

The guest gets the recorded results. Draws are pinned to the recorded tokens. Draws and incoming messages take
effect in the recorded order. Nothing that other runs or clients could notice is done again.
"""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from engine.debug.held_items import HeldItems
from engine.debug.player import Diverged, Player
from engine.debug.what_if_exports import WhatIfExports
from engine.protocol.debugging import Moment
from engine.protocol.events import ModuleRead
from engine.resources.memory_allowance import Charge
from engine.resources.pool import Exhausted
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingDraw
from engine.runtime.runs.run import Run
from engine.runtime.shared.topics import Subscription
from engine.sandbox.interface import Later, Refusal, Trap
from engine.sandbox.native.fiber import Import
from engine.sandbox.replay import Replay

_IDLE_SECONDS = 1
_AHEAD = 128  # One pass computes this many tokens before they are drawn.
_DRAWING = {
    f"contexts.{verb}"
    for verb in ("sample", "sample-again", "begin", "read-turn", "shape", "distribution", "append")
}
_NAMING = Replay.EXPORT, Replay.IMPORT, Replay.RELEASE


class WhatIfPlayer(Player):
    def __init__(
        self,
        run: Run,
        entries: list[tape.Entry],
        moment: Moment,
        holds: HeldItems,
        go_live: Callable[[PendingDraw], None],
    ) -> None:
        super().__init__(run, entries)
        self.exports = WhatIfExports(run)
        self._holds = holds
        self._go_live = go_live
        self._end = moment.entry
        self._passing = False  # The draw at the cursor is taking effect.
        self._changed = asyncio.Event()
        self._started: Any = None  # This is the outcome of a `sample-again` that is under way.
        self._stand_ins: dict[int, tuple[Replay, list[Any]]] = {}  # These calls were skipped, by ticket.
        self._under_way: dict[int, list[tape.Arrived]] = {}  # The original's debugger held these messages.
        self._expected: tape.Witness | None = None
        self._pick: int | None = None  # The run goes live at the draw with this tape index.
        run.waiter.on_change = self.notify
        if moment.place in (None, "wait") and type(self.at(moment.entry)) is tape.Pick:
            self._pick = moment.entry
        else:
            self.aim(moment)

    def notify(self) -> None:
        self._changed.set()

    def finish(self) -> None:
        """Makes the run live: it resends held messages, and settles the calls that were skipped."""
        self._run.waiter.on_change = None
        for arrivals in self._under_way.values():
            for arrival in arrivals:
                self._send_again(arrival)
        for ticket, (replay, values) in self._stand_ins.items():
            if ticket not in self._run.tickets:
                continue
            if replay is Replay.LAUNCH:
                reason = "a run that it had launched was still going at that moment, and cannot be repeated"
                raise Trap(reason)
            if replay is Replay.TOOL:  # Its answer came after that moment.
                _, name, arguments, caller = values
                try:
                    self._run.launcher.call_tool(name, arguments, self._run.caller(caller), ticket)
                except ValueError as error:
                    self._run.tickets.resolve(ticket, ("null", str(error)))
            else:
                self._run.tickets.resolve(ticket, None)  # There may be room by this time.

    def check(self, found: tape.Witness) -> None:
        wanted = self._expected
        if found.kind == "model" or found.name in self.exports.aliases.values():
            return
        if wanted != found:
            raise Trap(f"the {found.kind} {found.name!r} has changed since the run used it")

    def foresee(self, handle: int) -> list[int]:
        """Returns a context's recorded next tokens, up to a call that may change a context otherwise."""
        tokens: list[int] = []
        for index in range(self.cursor + self._passing, self._end):
            match self.entries[index]:
                case tape.Pick(token=int(token), handle=own) | tape.Appended(own, token) if own == handle:
                    tokens.append(token)
                case tape.Call(label=str(label)) if label.startswith("contexts.") and label not in _DRAWING:
                    break
            if len(tokens) == _AHEAD:
                break
        return tokens

    def prepare(self, import_: Import, values: list[Any]) -> None:
        """Starts a `sample-again` early, since its draw is on the tape before the call itself."""
        if import_.replay is Replay.DRAW and self._started is None:
            later = (self.entries[index] for index in range(self.cursor, len(self.entries)))
            calls = (each for each in later if type(each) is tape.Call and each.label == import_.label)
            entry = next(calls, None)
            if not (isinstance(entry, tape.Call) and entry.outcome == "null"):
                self._started = import_.function(*values)

    def live(self, import_: Import, values: list[Any]) -> Any:
        """Makes a live call, as opposed to a repeated one."""
        if import_.replay is Replay.DRAW and self._started is not None:
            started, self._started = self._started, None
            return started
        if self.exports.aliases and import_.replay in (*_NAMING, Replay.LIST_EXPORTS):
            return self.exports.call(import_, values, repeating=False)
        return import_.function(*values)

    def call(self, import_: Import, values: list[Any]) -> Later:
        return Later.of(self._repeat(import_, values))

    async def free(self, import_: Import, values: list[Any]) -> None:
        """Frees something after the draws that are still due, since they may need the freed context."""
        limits = [self.next_call, self._pick, self.goal and self.goal.after and self.goal.moment.entry]
        end = min(limit for limit in limits if limit)
        while self.cursor < end and not isinstance(entry := self.entries[self.cursor], tape.Edit):
            if isinstance(entry, tape.Pick) and entry.draw_id > self._run.draw_requests:
                break
            await self._advance(self.cursor + 1)
        import_.function(*values)

    async def _repeat(self, import_: Import, values: list[Any]) -> Any:
        if self._pick is not None and self._pick < self.next_call:
            await self._advance(self._pick)
            pick = self.entries[self._pick]
            assert isinstance(pick, tape.Pick)
            self._go_live(await self._pinned(pick))
            return await Later.settled(self.live(import_, values))
        entry, index = self._recorded(import_, values), self.next_call
        await self._advance(index)
        if entry.how == tape.ENDED:
            raise Trap("the run had ended by that moment")
        refused = entry.how == tape.REFUSED
        outcome = Refusal(entry.outcome) if refused else await self._make(import_, values, entry.outcome)
        self.cursor = index + 1
        self._run.clock.set(entry.clock or self._run.clock())
        return outcome

    async def _make(self, import_: Import, values: list[Any], recorded: Any) -> Any:
        tickets = self._run.tickets
        match import_.replay:
            case Replay.SKIP if import_.label == "experiments.import-module" and recorded:
                # The window and the recording learn a module's source only from this event.
                self._run.events.emit(ModuleRead(values[1], *recorded))
            case Replay.SKIP | Replay.LIST_EXPORTS:
                pass
            case Replay.ROOM | Replay.LAUNCH | Replay.TOOL:
                self._stand_ins[tickets.issue()] = import_.replay, values
            case Replay.WAIT:
                for ticket, _ in json.loads(recorded)[1]:
                    if not self._stand_ins.pop(ticket, None):
                        await self._until(partial(tickets.is_ready, ticket))
                    tickets.cancel(ticket)
            case Replay.DRAW:
                started, self._started = self._started, None
                await self._until(lambda: type(started) is not Later or started.done)
            case Replay.POLL if recorded is not False:
                polled = [values[1][index] for index in recorded] if type(values[1]) is list else values[1:]
                await self._until(lambda: all(source is None or source.ready for source, _ in polled))
            case Replay.FETCH | Replay.FETCH_INEXACT if recorded is not None:
                await self._until(lambda: bool(values[1].ready))
                return await self._compare(import_, values, recorded)
            case Replay.POLL | Replay.FETCH | Replay.FETCH_INEXACT:
                pass  # Nothing was ready then.
            case Replay.SAVE:
                return await self._compare(import_, [*values[:-1], None], recorded)
            case _:
                return await self._compare(import_, values, recorded)
        return recorded

    async def _compare(self, import_: Import, values: list[Any], recorded: Any) -> Any:
        """Makes the call, and checks its result against the recorded one."""
        outcome = await self._perform(import_, values)
        if import_.makes and (outcome is None) == (recorded is None):
            return outcome
        exact = import_.writer and import_.replay not in (Replay.INEXACT, Replay.FETCH_INEXACT)
        if exact and (import_.makes or not tape.is_same(outcome, recorded)):
            raise Diverged(f"{import_.label} gives another result than it did")
        return recorded

    async def _perform(self, import_: Import, values: list[Any]) -> Any:
        run = self._run
        while True:
            try:
                if import_.replay in _NAMING:
                    return await Later.settled(self.exports.call(import_, values, repeating=True))
                return await Later.settled(import_.function(*values))
            except (ValueError, Exhausted) as error:
                reason = str(error)
            except Refusal as refusal:
                problem, reason = refusal.payload or ("", "it is refused")
                if problem == "shortfall" and run.resources.shortfall:
                    run.manager.wait_for_room(run, run.resources.shortfall, run.waiter.wake)
                    await Later.settled(run.waiter.sleep())
                    continue
            raise Trap(f"{import_.label} cannot be repeated: {reason}")

    async def _advance(self, end: int) -> None:
        run = self._run
        while self.cursor < end:
            match entry := self.entries[self.cursor]:
                case tape.Pick():
                    draw, self._passing = await self._pinned(entry), True
                    self._holds.release(draw)
                    self._passing = False
                case tape.Arrived(int(number), str(text)):
                    for subscription in self._subscriptions(number):
                        subscription.receive(text, Charge(run.allowance, len(text)), None)
                case tape.Arrived(box, content):
                    run.mail.receive(box == "blobs", content, run.events.cause or 0)
                case tape.Held(arrivals):
                    self._under_way[self.cursor] = arrivals
                case tape.Passed(held):
                    self._under_way.pop(held, None)
                case tape.Witness() if entry.kind != "model":
                    self._expected = entry
                case tape.Edit():
                    raise Diverged("the program did not come to a place where it had stood")
            self.cursor += 1

    def _subscriptions(self, number: int) -> list[Subscription]:
        """Returns the subscription with that number, in a list. It is empty if that was collected early."""
        return [each for each in self._run.topics.subscriptions if each.number == number]

    def _send_again(self, arrival: tape.Arrived) -> None:
        run, box, content = self._run, arrival.box, arrival.content
        if isinstance(box, int):
            for subscription in self._subscriptions(box):
                subscription.offer(content, Charge(run.allowance, len(content)), run.events.cause or 0)
        else:
            run.mail.post(box == "blobs", content, run.events.cause or 0)

    async def _pinned(self, pick: tape.Pick) -> PendingDraw:
        await self._until(lambda: self._holds.first_draw(pick.draw_id) is not None)
        draw = self._holds.first_draw(pick.draw_id)
        assert draw
        self._holds.waiting.remove(draw)
        if pick.token is not None:
            try:
                draw.replace(pick.token)
            except (ValueError, IndexError) as error:
                raise Diverged(f"token {pick.token} cannot be drawn again: {error}") from None
        draw.forced = pick.forced
        return draw

    async def _until(self, condition: Callable[[], bool]) -> None:
        run = self._run
        while not condition():
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), _IDLE_SECONDS)
            except TimeoutError:
                if not condition() and not any(run.id in model.owners for model in run.resources.models):
                    raise Diverged("a result that it had does not come; the pool may be too full") from None
