"""Decides what goes into the next batch."""

import numpy as np

from engine.scheduler.work import BATCH_TOKENS, Batch, Copy, Pass, Readout

# Long prefills and decodes are about twice as slow in one batch as in two, so they take turns.
SHORT_PASS = 8
SHARED_PREFILL_TOKENS = 64  # the chunk while decodes are waiting


class Scheduler:
    """Work sees every earlier-submitted write to its pages and no later one, whatever its queue.

    That rule also makes it safe to recycle a page that waiting work still names.
    One batch is in flight at a time: call `next_batch` again only when the last has finished.
    """

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._waiting: list[Pass | Copy] = []
        self._readouts: list[Readout] = []
        self._turn = 0
        self._prefilled_last = False

    @property
    def idle(self) -> bool:
        return not self._waiting and not self._readouts

    def submit(self, work: Pass | Copy | Readout) -> None:
        if isinstance(work, Readout):
            self._readouts.append(work)
            return
        if isinstance(work, Pass):
            work.turn = self._turn
        self._waiting.append(work)

    def drop(self, owner: int) -> None:
        self._waiting = [work for work in self._waiting if work.owner != owner]
        self._readouts = [readout for readout in self._readouts if readout.owner != owner]

    def next_batch(self) -> Batch:
        batch = Batch()
        # Readouts of cached rows go first and alone: their guests can then join the next real batch.
        if not any(readout.row.due for readout in self._readouts):
            self._turn += 1
            batch.copies, ready = self._ready()
            self._fill(batch, ready)
            copied = set(batch.copies)
            self._waiting = [
                work
                for work in self._waiting
                if (work.remaining if isinstance(work, Pass) else work not in copied)
            ]
        batch.readouts = [readout for readout in self._readouts if readout.row.due]
        self._readouts = [readout for readout in self._readouts if not readout.row.due]
        return batch

    def _ready(self) -> tuple[list[Copy], list[Pass]]:
        """The work that depends on nothing unfinished."""
        if len(self._waiting) == 1 and isinstance(only := self._waiting[0], Pass):
            return [], [only]
        copies, passes = [], []
        read, written = np.zeros((2, self._pages), bool)
        queues = set()
        for work in self._waiting:
            reads, writes = work.reads, work.writes
            free = not (written[reads].any() or written[writes].any() or read[writes].any())
            if isinstance(work, Pass):
                if free and work.queue not in queues:
                    passes.append(work)
                queues.add(work.queue)
            elif free:
                copies.append(work)
                continue  # it runs before this batch's passes, so it holds none of them up
            read[reads] = written[writes] = True
        return copies, passes

    def _fill(self, batch: Batch, ready: list[Pass]) -> None:
        short = [work for work in ready if work.remaining <= SHORT_PASS]
        long = [work for work in ready if work.remaining > SHORT_PASS]
        prefill = self._prefilled_last = bool(long) and not (short and self._prefilled_last)
        room = SHARED_PREFILL_TOKENS if prefill and short else BATCH_TOKENS
        for work in sorted(long if prefill else short, key=lambda work: work.turn):
            chunk, rows = work.advance(min(work.remaining, room))
            work.turn = self._turn + 1  # behind all that is waiting, or arrives during this batch
            for row in rows:
                row.due = True
            batch.passes.append(work)
            batch.chunks.append(chunk)
            batch.rows += rows
            room -= len(chunk.tokens)
            if not room:
                break
