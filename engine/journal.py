"""Numbers events, batches them and keeps a bounded backlog for viewers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from engine.protocol import wire
from engine.protocol.events import Event, Gap

BACKLOG_BYTES = 64 << 20
# Each delivery wakes the viewer's process, which takes a core from the model.
_FLUSH_SECONDS, _BUSY_WAIT, _LONGEST_WAIT = 0.05, 0.1, 0.25


class _Batch(NamedTuple):
    first: int
    last: int
    data: bytes


class Journal:
    """Use from the event loop's thread only."""

    def __init__(self, capacity: int = BACKLOG_BYTES) -> None:
        self.on_flush: list[Callable[[], None]] = []
        self._capacity = capacity
        self._epoch = time.time() - time.perf_counter()
        self._seq = 0
        self._wait = _FLUSH_SECONDS
        self._fresh: list[Event] = []
        self._timer: asyncio.TimerHandle | None = None
        self._before_flush: list[Callable[[], None]] = []
        self._backlog: deque[_Batch] = deque()
        self._size = 0
        self._bulk_turn = asyncio.Lock()
        self._bulk: tuple[int, int, asyncio.Event] | None = (
            None  # its number and size, and whether it is read
        )

    def emit(self, event: Event) -> int:
        """Stamp and record an event, and return its number."""
        self._seq += 1
        event.seq = self._seq
        event.time = self._epoch + time.perf_counter()
        self._fresh.append(event)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._wait, self.flush)
        return self._seq

    def before_flush(self, callback: Callable[[], None]) -> None:
        """Call it once, in time for its events to join the next batch."""
        self._before_flush.append(callback)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._wait, self.flush)

    def flush_ahead(self, batch_seconds: float) -> None:
        """Call as a short batch ends. A delivery that fell into the next one would stall all its threads."""
        timer, loop = self._timer, asyncio.get_running_loop()
        if timer and batch_seconds <= _FLUSH_SECONDS and timer.when() - loop.time() < 1.5 * batch_seconds:
            self.flush()

    def pace(self, batch_seconds: float) -> None:
        """Call as a batch ends, and with 0 when no other follows. Between long batches a core is free."""
        if batch_seconds > _FLUSH_SECONDS or self._wait > _BUSY_WAIT:
            self.flush()
        self._wait = (
            min(max(2 * batch_seconds, _BUSY_WAIT), _LONGEST_WAIT) if batch_seconds else _FLUSH_SECONDS
        )

    async def emit_bulk(self, emit: Callable[[], int], size: int) -> None:
        """For an event that may be larger than the backlog. It gets room of its own until it has been read."""
        async with self._bulk_turn:
            if self._bulk:
                await self._bulk[2].wait()
            self._bulk = emit(), size, asyncio.Event()
            self.flush()

    def flush(self) -> None:
        if self._timer is None:
            return
        callbacks, self._before_flush = self._before_flush, []
        for callback in callbacks:
            callback()
        self._timer.cancel()
        self._timer = None
        if not self._fresh:
            return
        batch = _Batch(self._fresh[0].seq, self._seq, wire.encode(self._fresh))
        self._fresh = []
        self._backlog.append(batch)
        self._size += len(batch.data)
        capacity = self._capacity + (self._bulk[1] if self._bulk else 0)
        while self._size > capacity and len(self._backlog) > 1:
            self._size -= len(self._backlog.popleft().data)
        for listener in self.on_flush:
            listener()

    def read(self, first: int) -> tuple[list[bytes], int]:
        """The encoded batches from event `first` on, led by a gap if need be, and the next number."""
        batches = []
        for batch in reversed(self._backlog):
            if batch.last < first:
                break
            batches.append(batch)
        if not batches:
            return [], first
        if self._bulk and self._bulk[0] <= batches[0].last:
            self._bulk[2].set()
            self._bulk = None
        batches.reverse()
        oldest = batches[0]
        encoded = [batch.data for batch in batches]
        if first < oldest.first:
            gap = Gap(first, oldest.first - 1, seq=oldest.first - 1, time=time.time())
            encoded.insert(0, wire.encode([gap]))
        elif first > oldest.first:
            encoded[0] = wire.encode(wire.decode_events(oldest.data)[first - oldest.first :])
        return encoded, batches[-1].last + 1
