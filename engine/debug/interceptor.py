"""Intercepts a debugged guest's host calls, to log, interrupt or replay them."""

import weakref
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from engine.debug.call_log import CallLog
from engine.debug.guest_channel import GuestChannel
from engine.debug.player import Player, VisitPlayer
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.run import Run
from engine.runtime.shared.topics import Subscription
from engine.sandbox.interface import Later, Trap
from engine.sandbox.native.fiber import Fiber, Import
from engine.sandbox.replay import Replay, Trait
from engine.sandbox.wasi import Pollable

_RESUME = "debugger.resume"


class Owner(Protocol):
    def perform(self, import_: Import, values: list[Any]) -> Any:
        """Makes a live call, as opposed to a replayed one."""

    def component_due(self) -> Awaitable[None]:
        """Returns an awaitable that is done once the component may go on."""


class Parked(NamedTuple):
    """A call that was interrupted so that the guest can answer the debugger."""

    import_: Import
    values: list[Any]
    outcome: Any  # It is None if the call has yet to be made.


class Interceptor:
    def __init__(self, run: Run, guest: GuestChannel, owner: Owner) -> None:
        self.player: Player | None = None
        self.wanted = False  # A Python guest should enter the debugger as soon as it can.
        self.parked: Parked | None = None
        self.log = CallLog(run)
        # These are the queues and subscriptions that calls have made. The key is the call's tape index.
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._run = run
        self._guest = guest
        self._owner = owner
        self._resumed: tuple[Import, list[Any]] | None = None
        self._own: dict[str, Callable[..., Any]] = {
            "debugger.poll": self._poll,
            "debugger.exchange": guest.exchange,
            "debugger.set-aside": guest.set_aside,
            "debugger.risk": guest.note_risk,
            _RESUME: self._resume,
        }

    @property
    def position(self) -> int:
        """The index of the guest's next entry on the run's tape."""
        return self.player.cursor if isinstance(self.player, VisitPlayer) else self._run.tape.length

    def adopt(self, fiber: Fiber) -> None:
        fiber.intercept, fiber.on_result = self._enter, self._leave

    def summon(self) -> None:
        self.wanted, fiber = True, self._run.fiber
        call = fiber.blocked_in if fiber else None
        if fiber and call and not self.parked and (call.label == _RESUME or call.interruptible):
            import_, values, outcome = fiber.interrupt("")
            if call.label == _RESUME and self._resumed:
                import_, values = self._resumed
            self.parked = Parked(import_, values, outcome)

    def close(self) -> None:
        if self.parked and type(self.parked.outcome) is Later:
            self.parked.outcome.cancel()

    def _poll(self, after_call: bool) -> bool:
        player = self.player
        return self.wanted or bool(player and player.due("call" if after_call else "line", -1))

    def _resume(self) -> Any:
        if not self.parked:
            raise Trap("the inferlet resumed a call that it had not left")
        (import_, values, outcome), self.parked = self.parked, None
        self._resumed = import_, values
        if outcome is None:
            return self._enter(import_, values)
        return self._unless_wanted(import_, values, outcome)

    def _is_aside(self, import_: Import) -> bool:
        return self._guest.aside or (self._guest.arrival is not None and Trait.SLEEPS in import_.traits)

    def _enter(self, import_: Import, values: list[Any]) -> Any:
        label, player = import_.label, self.player
        if own := self._own.get(label):
            return own(*values[1:])
        if not import_.taped:
            frees = import_.replay is Replay.FREE
            return player.free(import_, values) if player and frees else import_.function(*values)
        if self._is_aside(import_):
            return _aside(import_, values)
        waits = import_.interruptible
        if waits and self._guest.arrival:
            raise Trap("the inferlet waited for the engine while it stood in the debugger")
        if player:
            player.prepare(import_, values)
            if self._run.program.info and player.due("wait"):
                return Later.of(self._enter_when(self._owner.component_due(), import_, values))
            self.wanted = self.wanted or bool(waits and player.due("wait"))
        if waits and self.wanted:
            return self._unless_wanted(import_, values, None)
        outcome = player.call(import_, values) if player else self._owner.perform(import_, values)
        return self._unless_wanted(import_, values, outcome) if waits else outcome

    async def _enter_when(self, leave: Awaitable[None], import_: Import, values: list[Any]) -> Any:
        await leave
        return await Later.settled(self._enter(import_, values))

    def _unless_wanted(self, import_: Import, values: list[Any], outcome: Any) -> Any:
        if not self.wanted:
            return outcome
        self.parked = Parked(import_, values, outcome)
        return ""

    def _leave(self, import_: Import, values: list[Any], outcome: Any) -> None:
        if import_.label == _RESUME and self._resumed:
            import_, values = self._resumed
        if self._is_aside(import_) or (import_.interruptible and outcome == ""):
            return
        if not isinstance(self.player, VisitPlayer):
            self._run.tape.add_call(import_, values, outcome)
        if isinstance(outcome, Queue | Subscription):
            self.made[self.position - 1] = outcome
        if import_.label == "runtime.get-launch":
            self.log.clear()  # The earlier calls were only the interpreter's own start.
        if import_.label != "runtime.intern-site":  # Other calls show the lines that this one numbers.
            self.log.add(self.position - 1, import_, values, outcome)


def _aside(import_: Import, values: list[Any]) -> Any:
    """Answers a call made for the debugger. The SDK refuses the harmful ones, but a guest can bypass it."""
    if Trait.SLEEPS in import_.traits:  # The guest's clock stands still, so a sleep would never end.
        if import_.replay is not Replay.POLL:
            return Pollable()
        return list(range(len(values[1]))) if isinstance(values[1], list) else True
    if Trait.PRINTS in import_.traits:
        return None
    if Trait.HARMLESS in import_.traits:
        run: Run = values[0]
        own, run.handle_numbers = run.handle_numbers, run.aside_numbers  # A replay must get the same handles.
        try:
            return import_.function(*values)
        finally:
            run.handle_numbers = own
    raise Trap(f"the inferlet called {import_.label} on the debugger's behalf")
