"""Decides what goes into the next batch."""

from collections.abc import Callable, Hashable

from engine.scheduler.dependencies import Dependencies, are_independent
from engine.scheduler.work import (
    BATCH_TOKENS,
    CPU_BATCHES,
    PAGE_SIZE,
    Batch,
    BatchSizes,
    Chunk,
    Pass,
    Readout,
    Task,
    Work,
)

# Long prefills and decodes are about twice as slow in one batch as in two, so they take turns.
SHORT_PASS = 8
_YIELDED_SHARE = 0.5  # Prefills of a lower priority may take this share of the time that the decodes take.
_USUAL_DECODE_SECONDS, _USUAL_PREFILL_SECONDS = 0.01, 0.05
_TENURE = 256  # Where seats are limited, a queue keeps its seat for so many decodes while others wait.


class Scheduler:
    """Forms batches. Only one is in flight at a time, so call `next_batch` only when the last has ended."""

    def __init__(self, seats: int = 0, sizes: BatchSizes = CPU_BATCHES) -> None:
        """A hybrid model has `seats`, the most passes in a batch. Queues that took turns would lose their states."""
        self._seats, self._sizes = seats, sizes
        self._seated: dict[int, int] = {}  # These queues were in the last decode, and in so many in a row.
        self._credit = 0.0  # Prefills of a lower priority may take this many seconds.
        self._earning = 0.0  # Each second of the batch in flight adds this much to the credit.
        self._waiting: list[Work] = []
        self._order = Dependencies()
        self._ordered = 0  # `_order` knows this many of the waiting. Independent passes need no order.
        self._readouts: list[Readout] = []
        self._turn = 0
        self._prefilled_last = False

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._readouts

    @property
    def only_reads_next(self) -> bool:
        """Returns whether cached rows have readouts. Those run first, so their guests can join a batch."""
        return any(readout.row.due for readout in self._readouts)

    @property
    def owners(self) -> set[int]:
        return {work.owner for work in self._waiting} | {readout.owner for readout in self._readouts}

    @property
    def queues(self) -> set[int]:
        return {work.queue for work in self._waiting}

    def will_change(self, chunks: list[Chunk]) -> bool:
        """Returns whether any waiting work writes to the pages or the adapters of these chunks."""
        written = {key for work in self._waiting for key in work.touches()[1]}
        return bool(written) and any(
            not written.isdisjoint([*chunk.pages.tolist(), *(chunk.adapter or ())[:1]]) for chunk in chunks
        )

    def submit(self, work: Work | Readout) -> None:
        if isinstance(work, Readout):
            self._readouts.append(work)
            return
        if isinstance(work, Pass):
            work.turn = self._turn
            if self._seats and work.remaining > 3 * PAGE_SIZE:
                # The next prompt or a rewind is likely to go on from one of the last whole pages.
                end = work.inputs.start + work.remaining - SHORT_PASS - 1
                work.checkpoint = end - end % PAGE_SIZE - work.inputs.start
        self._waiting.append(work)

    def set_priority(self, queue: int, priority: int) -> None:
        for work in self._waiting:
            if work.queue == queue:
                work.priority = priority
        self._order, self._ordered = Dependencies(), 0  # A new order promotes what the work waits for.

    def abandon(self, owner: int, is_held: Callable[[Hashable], bool]) -> list[Work]:
        """Drops and returns the work of an owner that has gone, unless someone can still see its effects."""
        self._readouts = [readout for readout in self._readouts if readout.owner != owner]
        if not any(work.owner == owner for work in self._waiting):
            return []
        kept, dropped = [], []
        needed: set[Hashable] = set()
        for work in reversed(self._waiting):
            reads, writes = work.touches()
            lasting = work.owner != owner or (isinstance(work, Task) and work.lasting)
            if lasting or not needed.isdisjoint(writes) or any(map(is_held, writes)):
                needed.update(reads, writes, work.history.tolist())
                kept.append(work)
            else:
                dropped.append(work)
        self._waiting, self._order, self._ordered = kept[::-1], Dependencies(), 0
        return dropped

    def clear(self) -> list[Work]:
        """Drops all that waits, and returns the work among it."""
        dropped = self._waiting
        self._waiting, self._readouts, self._order, self._ordered = [], [], Dependencies(), 0
        return dropped

    def note_batch(self, seconds: float, alone: bool) -> None:
        """Notes how long the last batch took. A run that is `alone` must get the same batches at any speed."""
        if alone:
            seconds = _USUAL_PREFILL_SECONDS if self._earning < 0 else _USUAL_DECODE_SECONDS
        self._credit += self._earning * seconds

    def next_batch(self) -> Batch:
        batch, self._earning = Batch(), 0
        if not self.only_reads_next:
            self._turn += 1
            passes = [work for work in self._waiting if type(work) is Pass]
            if not self._ordered and 0 < len(passes) == len(self._waiting) and are_independent(passes):
                self._fill(batch, passes)
            else:
                self._choose(batch)
            self._waiting = [work for work in self._waiting if not work.sent]
        batch.readouts = [readout for readout in self._readouts if readout.row.due]
        self._readouts = [readout for readout in self._readouts if not readout.row.due]
        return batch

    def _choose(self, batch: Batch) -> None:
        order = self._order
        for work in self._waiting[self._ordered :]:
            order.add(work)
        passes: dict[Pass, None] = {}
        slow: list[Task] = []
        for work in self._waiting:
            if not order.is_free(work):
                continue
            ahead = order.ahead(work)
            if isinstance(work, Pass) and (ahead is None or ahead in passes):
                passes[work] = None
            elif isinstance(work, Task) and ahead is None and work.quick:
                work.sent = True
                batch.tasks.append(work)
                order.remove(work)  # It runs before this batch's passes, so it holds none of them up.
            elif isinstance(work, Task) and ahead is None:
                slow.append(work)
        top = max((work.priority for work in (*passes, *slow)), default=0)
        if task := next((task for task in slow if task.priority == top), None):
            task.sent = True
            batch.tasks.append(task)
        if passes:
            self._fill(batch, list(passes))
        for work in (*batch.tasks, *batch.passes):
            if work.sent and work in order:
                order.remove(work)
        self._ordered = sum(not work.sent for work in self._waiting)

    def _fill(self, batch: Batch, ready: list[Pass]) -> None:
        """Fills the batch. The highest priority picks prefill or decode, and lower ones get the room left."""
        ready.sort(key=lambda work: (-work.priority, work.queue not in self._seated, work.turn))
        leading = [
            work.remaining > SHORT_PASS
            for work in ready
            if work.priority == ready[0].priority and not self._order.ahead(work)
        ]
        prefill = self._prefilled_last = True in leading and not (False in leading and self._prefilled_last)
        is_shared = prefill and leading.count(True) <= leading.count(False)
        room, free_rows = self._sizes.shared if is_shared else self._sizes.tokens, BATCH_TOKENS
        if True not in leading and any(
            work.remaining > SHORT_PASS and not self._order.ahead(work) for work in ready
        ):
            prefill = self._credit > 0
            room, self._earning = (self._sizes.yielded, -1) if prefill else (room, _YIELDED_SHARE)
        for work in ready:
            if (work.remaining > SHORT_PASS) != prefill:
                continue
            if (ahead := self._order.ahead(work)) and not ahead.sent:
                continue
            if not (count := work.fit(room, free_rows) or (0 if batch.passes else work.fit(BATCH_TOKENS))):
                continue
            chunk, rows = work.advance(count)
            work.turn = self._turn + 1  # It goes behind all work that waits or arrives during this batch.
            for row in rows:
                row.due = True
            batch.passes.append(work)
            batch.chunks.append(chunk)
            batch.rows.append(rows)
            room, free_rows = room - count, free_rows - chunk.most_rows
            if room <= 0 or free_rows <= 0 or len(batch.passes) == self._seats:
                break
        if self._seats and not prefill:
            tenures = {work.queue: self._seated.get(work.queue, 0) + 1 for work in batch.passes}
            self._seated = {queue: count for queue, count in tenures.items() if count < _TENURE}
