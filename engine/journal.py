"""Numbers the engine's events and sends them in batches. No event is ever dropped."""

import asyncio
import time
from collections.abc import Callable

from msgspec import Raw

from engine.protocol import wire
from engine.protocol.events import Event

# Each delivery wakes the client's process, which takes a core from the model.
_FLUSH_SECONDS, _BUSY_WAIT, _LONGEST_WAIT = 0.05, 0.1, 0.25


class Journal:
    """Use it only on the event loop's thread."""

    def __init__(self, send: Callable[[wire.EventBatch], None]) -> None:
        self._send = send
        self._epoch = time.time() - time.perf_counter()
        self.seq = 0  # This is the number of the last event.
        # While this is set, events tell of the past. It is the value that `perf_counter` had then.
        self.past: float | None = None
        self.latest = 0.0  # The last event has this value of `perf_counter`. A flush does not change it.
        self._wait = _FLUSH_SECONDS
        self._fresh: list[Event] = []
        self._timer: asyncio.TimerHandle | None = None
        self._before_flush: list[Callable[[], None]] = []

    def emit(self, event: Event) -> int:
        """Gives the event its number and time, and returns the number."""
        self.seq += 1
        event.seq = self.seq
        self.latest = max(self.past, self.latest) if self.past else time.perf_counter()
        event.time = self._epoch + self.latest
        self._fresh.append(event)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._wait, self.flush)
        return self.seq

    def before_flush(self, callback: Callable[[], None]) -> None:
        """The callback is called once, in time for its events to be sent with the next ones."""
        self._before_flush.append(callback)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._wait, self.flush)

    def flush_ahead(self, batch_seconds: float) -> None:
        """Call this when a short batch ends. A delivery during the next batch would stall all its threads."""
        timer, loop = self._timer, asyncio.get_running_loop()
        if timer and batch_seconds <= _FLUSH_SECONDS and timer.when() - loop.time() < 1.5 * batch_seconds:
            self.flush()

    def pace(self, batch_seconds: float) -> None:
        """Call this when a batch ends, and with 0 when no other follows. Between long batches a core is free."""
        if batch_seconds > _FLUSH_SECONDS or self._wait > _BUSY_WAIT:
            self.flush()
        self._wait = (
            min(max(2 * batch_seconds, _BUSY_WAIT), _LONGEST_WAIT) if batch_seconds else _FLUSH_SECONDS
        )

    def flush(self) -> None:
        if self._timer is None:
            return
        callbacks, self._before_flush = self._before_flush, []
        # These events take the latest time so far. A later one would delay the events that tell of the past.
        past, self.past = self.past, self.latest
        for callback in callbacks:
            callback()
        self.past = past
        self._timer.cancel()
        fresh, self._fresh, self._timer = self._fresh, [], None
        if fresh:
            self._send(wire.EventBatch(Raw(wire.encode(fresh))))
