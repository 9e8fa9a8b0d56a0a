"""Results that a guest has asked for and will collect on a later turn of its loop."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from engine.sandbox.interface import Later, Trap

MAX_OPEN = 100_000

_encode = msgspec.json.Encoder().encode


class Tickets:
    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._numbers = itertools.count(1)
        self._open: set[int] = set()
        self._ready: dict[int, Any] = {}
        self._waiter: Later | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __contains__(self, ticket: int) -> bool:
        return ticket in self._open

    def issue(self) -> int:
        if len(self._open) + len(self._ready) >= MAX_OPEN:
            raise Trap(f"the inferlet is waiting for more than {MAX_OPEN:,} results at once")
        ticket = next(self._numbers)
        self._open.add(ticket)
        return ticket

    def resolve(self, ticket: int, outcome: Any) -> None:
        """The guest sees this at the next `release`, so that a whole batch reaches it in one turn."""
        self._open.remove(ticket)
        self._ready[ticket] = outcome

    def cancel(self, ticket: int) -> None:
        self._open.discard(ticket)
        self._ready.pop(ticket, None)

    def release(self) -> None:
        if self._ready:
            self._wake()

    def wait(self, seconds: float | None) -> str | Later:
        if self._ready or not (seconds is None or seconds > 0):
            return self._turn()
        self._waiter = waiter = Later()
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._wake)
            waiter.cancel = self._timer.cancel
        return waiter

    def _wake(self) -> None:
        waiter, timer = self._waiter, self._timer
        self._waiter = self._timer = None
        if timer:
            timer.cancel()
        if waiter:
            waiter.resolve(self._turn())

    def _turn(self) -> str:
        ready, self._ready = self._ready, {}
        return _encode((self._clock() / 1e9, list(ready.items()))).decode()
