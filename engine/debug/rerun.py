"""Makes a tape's calls again for real, so that the engine ends up as it was and the run can go on live.

The guest gets the recorded results. Draws are pinned to the recorded tokens, and they and the incoming messages
take effect in the recorded order. Nothing that others could notice is done again.
"""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from engine.debug import calls
from engine.debug.holds import Holds
from engine.debug.own_exports import OwnExports
from engine.debug.player import Diverged, Player
from engine.protocol.debugging import Moment
from engine.resources.allowance import Charge
from engine.resources.pool import Exhausted
from engine.runtime import tape
from engine.runtime.held import Draw
from engine.runtime.run import Run
from engine.runtime.shortages import Request
from engine.runtime.topics import Subscription
from engine.sandbox.interface import Later, Refusal, Trap
from engine.sandbox.native.fiber import Import

_IDLE_SECONDS = 1
_AHEAD = 128  # tokens that one pass computes before they are drawn
_DRAWING = {
    f"contexts.{verb}"
    for verb in ("sample", "sample-again", "unfinished-character", "shape", "distribution", "append")
}
_NAMING = calls.EXPORTS | calls.IMPORTS | calls.RELEASES


class Rerun(Player):
    def __init__(
        self,
        run: Run,
        entries: list[tape.Entry],
        moment: Moment,
        holds: Holds,
        go_live: Callable[[Draw], None],
    ) -> None:
        super().__init__(run, entries)
        self.exports = OwnExports(run)
        self._holds = holds
        self._go_live = go_live
        self._end = moment.entry
        self._passing = False  # the pick at the cursor is taking effect
        self._changed = asyncio.Event()
        self._started: Any = None  # a `sample-again` that is under way
        self._stand_ins: dict[int, str] = {}  # tickets of calls that were not made
        self._tool_calls: dict[int, list[Any]] = {}  # the arguments of those among them
        self._under_way: dict[int, list[tape.Arrived]] = {}  # messages that the original's debugger held
        self._expected: tape.Witness | None = None
        self._pick: int | None = None  # the entry of the draw to go live at
        run.waiter.on_change = self.notify
        if moment.place in (None, "wait") and type(self.at(moment.entry)) is tape.Pick:
            self._pick = moment.entry
        else:
            self.aim(moment)

    def notify(self) -> None:
        self._changed.set()

    def finish(self) -> None:
        """The run goes live."""
        self._run.waiter.on_change = None
        for arrivals in self._under_way.values():
            for arrival in arrivals:
                self._send_again(arrival)
        for ticket, verb in self._stand_ins.items():
            if ticket in self._run.tickets and verb == "start-run":
                raise Trap(
                    "a run that it had launched was still going at that moment, and cannot be repeated"
                )
            if ticket in self._run.tickets and verb == "call-tool":  # its answer came after that moment
                _, name, arguments, caller = self._tool_calls[ticket]
                try:
                    self._run.asks.call_tool(name, arguments, self._run.caller(caller), ticket)
                except ValueError as error:
                    self._run.tickets.resolve(ticket, ("null", str(error)))
            elif ticket in self._run.tickets:
                self._run.tickets.resolve(ticket, None)  # there may be room by now

    def check(self, found: tape.Witness) -> None:
        wanted = self._expected
        if found.kind == "model" or found.name in self.exports.aliases.values():
            return
        if wanted != found:
            raise Trap(f"the {found.kind} {found.name!r} has changed since the run used it")

    def foresee(self, handle: int) -> list[int]:
        """Up to a call that may change a context in another way."""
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
        """The draw of a `sample-again` is on the tape before the call itself."""
        if import_.label == "contexts.sample-again" and self._started is None:
            later = (self.entries[index] for index in range(self.cursor, len(self.entries)))
            entry = next(
                (each for each in later if type(each) is tape.Call and each.label == import_.label), None
            )
            if not (isinstance(entry, tape.Call) and entry.outcome == "null"):
                self._started = import_.function(*values)

    def live(self, import_: Import, values: list[Any]) -> Any:
        """Make a call of the present."""
        if import_.label == "contexts.sample-again" and self._started is not None:
            started, self._started = self._started, None
            return started
        if self.exports.aliases and calls.short(import_.label) in _NAMING | calls.LISTINGS:
            return self.exports.call(import_, values, repeating=False)
        return import_.function(*values)

    def call(self, import_: Import, values: list[Any]) -> Later:
        return Later.of(self._repeat(import_, values))

    async def free(self, import_: Import, values: list[Any]) -> None:
        """The last draws of a context may still be due."""
        limits = [self.next_call, self._pick, self.goal and self.goal.after and self.goal.moment.entry]
        end = min(limit for limit in limits if limit)
        while self.cursor < end and not isinstance(entry := self.entries[self.cursor], tape.Edit):
            if isinstance(entry, tape.Pick) and entry.lane > self._run.lanes:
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
        outcome = (
            Refusal(entry.outcome)
            if entry.how == tape.REFUSED
            else await self._make(import_, values, entry.outcome)
        )
        self.cursor = index + 1
        self._run.clock.set(entry.clock or self._run.clock())
        return outcome

    async def _make(self, import_: Import, values: list[Any], recorded: Any) -> Any:
        label, verb, tickets = import_.label, calls.short(import_.label), self._run.tickets
        if verb in calls.OUTWARD or verb in calls.OUTDATED:
            return recorded
        if verb in ("await-room", "start-run", "call-tool"):
            self._stand_ins[ticket := tickets.issue()] = verb
            if verb == "call-tool":
                self._tool_calls[ticket] = values
        elif label == "runtime.wait":
            for ticket, _ in json.loads(recorded)[1]:
                if not self._stand_ins.pop(ticket, None):
                    await self._until(lambda: tickets.is_ready(ticket))  # noqa: B023
                tickets.cancel(ticket)
        elif label == "contexts.sample-again":
            if (started := self._started) is not None:
                self._started = None
                await self._until(lambda: type(started) is not Later or started.done)
        elif label in ("poll.poll", "pollable.block", "pollable.ready"):
            polled = (
                [values[1][index] for index in recorded]
                if verb == "poll"
                else []
                if recorded is False
                else values[1:]
            )
            await self._until(lambda: all(source is None or source.ready for source, _ in polled))
        elif verb not in calls.GETTERS or recorded is not None:
            if verb in calls.GETTERS:
                await self._until(lambda: bool(values[1].ready))
            outcome = await self._perform(import_, [*values[:-1], None] if verb in calls.SAVES else values)
            if import_.makes and (outcome is None) == (recorded is None):
                return outcome
            exact = import_.writer and verb not in calls.INEXACT and label not in calls.INEXACT
            if exact and (import_.makes or not tape.is_same(outcome, recorded)):
                raise Diverged(f"{label} gives another result than it did")
        return recorded

    async def _perform(self, import_: Import, values: list[Any]) -> Any:
        run, verb = self._run, calls.short(import_.label)
        while True:
            try:
                naming = verb in _NAMING
                return await Later.settled(
                    self.exports.call(import_, values, True) if naming else import_.function(*values)
                )
            except (ValueError, Exhausted) as error:
                reason = str(error)
            except Refusal as refusal:
                problem, reason = refusal.payload or ("", "it is refused")
                if problem == "shortfall" and run.shortfall:
                    run.commons.shortages.wait(Request(run, *run.shortfall, run.waiter.wake))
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
                    run.receive(box == "blobs", content, run.cause or 0)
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
        """None, if garbage has been collected sooner than in the original."""
        return [each for each in self._run.subscriptions if each.number == number]

    def _send_again(self, arrival: tape.Arrived) -> None:
        run, box, content = self._run, arrival.box, arrival.content
        if isinstance(box, int):
            for subscription in self._subscriptions(box):
                subscription.offer(content, Charge(run.allowance, len(content)), run.cause or 0)
        elif content is None:
            run.close_input(box == "blobs")
        else:
            run.post(content, run.cause or 0)

    async def _pinned(self, pick: tape.Pick) -> Draw:
        await self._until(lambda: self._holds.first_draw(pick.lane) is not None)
        draw = self._holds.first_draw(pick.lane)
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
                if not condition() and not any(run.id in model.owners for model in run.used_models):
                    raise Diverged("a result that it had does not come; the pool may be too full") from None
