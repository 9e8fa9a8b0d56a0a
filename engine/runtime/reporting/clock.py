"""Keeps a run's own time, which stands still while the run is paused."""

import time

from engine.sandbox.waiter import Waiter


class Clock:
    def __init__(self, waiter: Waiter) -> None:
        self._waiter = waiter
        self._zero = time.perf_counter_ns()
        self._stopped_at = 0
        self._reasons: set[str] = set()

    def __call__(self) -> int:
        """Returns the run's time in nanoseconds."""
        return self._stopped_at if self._reasons else time.perf_counter_ns() - self._zero

    @property
    def stopped(self) -> bool:
        return bool(self._reasons)

    def set(self, now: int) -> None:
        self._zero, self._stopped_at = time.perf_counter_ns() - now, now

    def stop(self, reason: str, on: bool) -> None:
        """Adds or removes a reason to stand still. The clock runs again once no reason is left."""
        self.set(self())
        (self._reasons.add if on else self._reasons.discard)(reason)
        self._waiter.hold_timer(self.stopped)
