"""Where a guest sleeps until something that it waits for has happened."""

import asyncio
from collections.abc import Callable
from typing import Any

from engine.sandbox.interface import Later

# Gives the outcome, or None while there is none. Its argument says that the time is up.
Check = Callable[[bool], Any]


class Waiter:
    """A guest has one thread, so it waits for one thing at a time."""

    def __init__(self) -> None:
        self._sleep: tuple[Later, Check] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def asleep(self) -> bool:
        return self._sleep is not None

    @property
    def timed(self) -> bool:
        return self._timer is not None

    def until(self, check: Check, seconds: float | None = None) -> Any:
        """The outcome, now or as a `Later`."""
        if (outcome := check(seconds is not None and not seconds > 0)) is not None:
            return outcome
        if seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.notify, True)
        return self.sleep(check)

    def sleep(self, check: Check = lambda _: None) -> Later:
        """By default, only `wake` ends it."""
        self._sleep = (later := Later()), check
        later.cancel = self._reset
        return later

    def notify(self, expired: bool = False) -> None:
        """Something has changed."""
        if self._sleep and (outcome := self._sleep[1](expired)) is not None:
            self.wake(outcome)

    def wake(self, outcome: Any) -> None:
        assert self._sleep
        later = self._sleep[0]
        self._reset()
        later.resolve(outcome)

    def _reset(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._sleep = self._timer = None
