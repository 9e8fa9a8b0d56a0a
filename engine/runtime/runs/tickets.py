"""Tracks the results that a guest has asked for, and will collect on a later turn of its loop."""

import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from engine.sandbox.interface import Trap
from engine.sandbox.waiter import Waiter

MAX_OPEN = 100_000

_encode = msgspec.json.Encoder().encode


class Tickets:
    def __init__(self, waiter: Waiter, clock: Callable[[], int]) -> None:
        self._waiter = waiter
        self._clock = clock
        self._numbers = itertools.count(1)
        self._open: dict[int, Callable[[], object] | None] = {}
        self._ready: dict[int, Any] = {}

    def __contains__(self, ticket: int) -> bool:
        return ticket in self._open

    def is_ready(self, ticket: int) -> bool:
        return ticket in self._ready

    def issue(self, on_cancel: Callable[[], object] | None = None) -> int:
        if len(self._open) + len(self._ready) >= MAX_OPEN:
            raise Trap(f"the inferlet is waiting for more than {MAX_OPEN:,} results at once")
        ticket = next(self._numbers)
        self._open[ticket] = on_cancel
        return ticket

    def resolve(self, ticket: int, outcome: Any) -> None:
        """Stores the outcome without notifying the waiter, so a whole batch reaches the guest in one turn."""
        del self._open[ticket]
        self._ready[ticket] = outcome

    def cancel(self, ticket: int) -> None:
        self._ready.pop(ticket, None)
        if on_cancel := self._open.pop(ticket, None):
            on_cancel()

    def wait(self, seconds: float | None) -> Any:
        return self._waiter.until(self._turn, seconds)

    def wait_for(self, ticket: int) -> Any:
        """Suspends the guest until this ticket is ready, and returns only its outcome."""
        return self._waiter.sleep(
            lambda _: _encode(self._ready.pop(ticket)).decode() if ticket in self._ready else None
        )

    def _turn(self, expired: bool) -> str | None:
        if not self._ready and not expired:
            return None
        ready, self._ready = self._ready, {}
        return _encode((self._clock() / 1e9, list(ready.items()))).decode()
