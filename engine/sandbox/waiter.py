"""Where a guest sleeps until something that it waits for has happened."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from engine.sandbox.interface import Later

# A check returns the outcome, or None while there is none. Its argument says whether the time is up.
Check = Callable[[bool], Any]


class Waiter:
    """A guest has one thread, so it waits for one thing at a time."""

    def __init__(self) -> None:
        self._sleep: tuple[Later, Check] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._seconds: float | None = None  # The timer has this long left, while it is held.
        self._due = 0.0  # The time is up at this value of `perf_counter`, while the timer runs.
        self._held = False
        self.on_change: Callable[[], None] | None = None

    @property
    def asleep(self) -> bool:
        return self._sleep is not None

    @property
    def timed(self) -> bool:
        return self._timer is not None

    def until(self, check: Check, seconds: float | None = None) -> Any:
        """Returns the check's outcome if it has one already, and otherwise a `Later` for it."""
        if (outcome := check(seconds is not None and not seconds > 0)) is not None:
            return outcome
        if seconds is not None:
            self._seconds = seconds
            self.hold_timer(self._held)
        return self.sleep(check)

    def hold_timer(self, held: bool) -> None:
        self._held = held
        if held and self._timer:
            self._timer.cancel()
            self._seconds, self._timer = self._due - time.perf_counter(), None
        elif not held and self._seconds is not None:
            self._due = time.perf_counter() + self._seconds
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._ring)
            self._seconds = None

    def _ring(self) -> None:
        """On Windows before Python 3.13, the loop's clock ticks every 16 ms, and its timers fire early."""
        if (left := self._due - time.perf_counter()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._ring)
        else:
            self.notify(True)

    def sleep(self, check: Check = lambda _: None) -> Later:
        """Returns a `Later` that ends when the check has an outcome. Without a check, only `wake` ends it."""
        self._sleep = (later := Later(cancel=self._reset)), check
        return later

    def notify(self, expired: bool = False) -> None:
        """Runs the check again, because something has changed."""
        if self._sleep and (outcome := self._sleep[1](expired)) is not None:
            self.wake(outcome)
        if self.on_change:
            self.on_change()

    def wake(self, outcome: Any) -> None:
        assert self._sleep
        later = self._sleep[0]
        self._reset()
        later.resolve(outcome)

    def _reset(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._sleep = self._timer = self._seconds = None
