"""Tracks which waiting work must run before which."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from engine.scheduler.work import PAGE_SIZE, Pass, Work

_TABLE = 1 << 14  # Pages are hashed into this many entries. A collision only costs an exact check.


class _Links(NamedTuple):
    reads: list[Hashable]
    writes: Sequence[Hashable]
    needs: list[Work]  # This work must be over before it starts.
    ahead: list[Work]  # This is the previous work in its queue, if any. The two may share a batch.


def _entries(keys: Sequence[Hashable]) -> list[int]:
    return [key % _TABLE for key in keys if isinstance(key, int)]


def are_independent(passes: list[Pass]) -> bool:
    """Returns whether it is plain that the passes can run in any order, as a batch of decode steps usually can.

    Each must have a queue of its own, and write only to its last page, which no other pass has.
    """
    if len(passes) == 1:
        return True
    lists, written = [], []
    for work in passes:
        pages = work.inputs.pages
        if work.writes or work.inputs.start // PAGE_SIZE != len(pages) - 1:
            return False
        lists.append(pages)
        written.append(pages.item(-1))
    if len({work.queue for work in passes}) < len(passes):
        return False
    return bool(np.bincount(np.concatenate(lists)).take(written).sum() == len(passes))


class Dependencies:
    """Makes work see every earlier write to what it touches and no later one, whatever its queue or priority.

    A pass's history is listed page by page only once a write overlaps it, which is rare for a decode step.
    Until then, the hashed tables `_read` and `_writes` detect an overlap.
    """

    def __init__(self) -> None:
        self._links: dict[Work, _Links] = {}
        self._writer: dict[Hashable, Work] = {}
        self._readers: dict[Hashable, set[Work]] = {}  # These have read a key since its last write.
        self._last: dict[int, Work] = {}  # This has the latest work of each queue.
        self._unlisted: set[Work] = set()
        self._read = np.zeros(_TABLE, bool)  # True means that unlisted work may read such a page.
        self._writes = np.zeros(_TABLE, np.int32)

    def __contains__(self, work: Work) -> bool:
        return work in self._links

    def add(self, work: Work) -> None:
        """Adds work. Call this in the order of submission."""
        (touched, writes), history = work.touches(), work.history
        reads, pages = list(touched), _entries(writes)
        if any(map(self._read.item, pages)):
            self._list_histories()
        if self._writes.take(history, mode="wrap").any():
            reads += history.tolist()
        elif len(history):
            self._read.put(history, True, mode="wrap")
            self._unlisted.add(work)
        for page in pages:
            self._writes[page] += 1
        needs = {self._writer[key] for key in self._writer.keys() & {*reads, *writes}}
        for key in writes:
            needs.update(self._readers.pop(key, ()))
            self._writer[key] = work
        self._note_reads(work, reads)
        ahead = [self._last[work.queue]] if work.queue in self._last else []
        self._last[work.queue] = work
        self._links[work] = _Links(reads, writes, list(needs), ahead)
        self._promote(work)

    def remove(self, work: Work) -> None:
        """Removes work. Call this only after all that it needs has been removed."""
        reads, writes, _, _ = self._links.pop(work)
        for page in _entries(writes):
            self._writes[page] -= 1
        if work in self._unlisted:
            self._unlisted.remove(work)
            if not self._unlisted:
                self._read.fill(False)
        for key in writes:
            if self._writer.get(key) is work:
                del self._writer[key]
        for key in reads:
            if readers := self._readers.get(key):
                readers.discard(work)
                if not readers:
                    del self._readers[key]
        if self._last[work.queue] is work:
            del self._last[work.queue]

    def is_free(self, work: Work) -> bool:
        needs = self._links[work].needs
        while needs and needs[-1] not in self._links:
            needs.pop()
        return not needs

    def ahead(self, work: Work) -> Work | None:
        links = self._links.get(work)
        return links.ahead[0] if links and links.ahead and links.ahead[0] in self._links else None

    def _note_reads(self, work: Work, keys: Sequence[Hashable]) -> None:
        for key in keys:
            self._readers.setdefault(key, set()).add(work)

    def _list_histories(self) -> None:
        for work in self._unlisted:
            self._links[work].reads.extend(history := work.history.tolist())
            self._note_reads(work, history)
        self._unlisted.clear()
        self._read.fill(False)

    def _promote(self, work: Work) -> None:
        """Raises the priority of everything that `work` waits for to that of `work`."""
        pending = [work]
        while pending:
            _, _, needs, ahead = self._links[pending.pop()]
            for earlier in (*needs, *ahead):
                if earlier.priority < work.priority and earlier in self._links:
                    earlier.priority = work.priority
                    pending.append(earlier)
