"""One context's pages, shared with its forks until one of them writes."""

import itertools
from typing import NamedTuple

import numpy as np

from engine.protocol.values import WriteId
from engine.resources.pages import PagePool
from engine.scheduler.work import PAGE_SIZE, Ints, Mask, pages_for


class Growth(NamedTuple):
    keep: int
    copy: tuple[int, int, int] | None  # source cell, target cell, slots


class PageTable:
    """`pages` is replaced, never changed in place, so that passes can keep it without a copy."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: Ints = np.empty(0, np.int32)
        self.length = 0

    @property
    def last_write(self) -> WriteId | None:
        return self._pool.write_at(self.pages, self.length - 1) if self.length else None

    @property
    def shared_end(self) -> int:
        """The last page, if it is partly filled and others hold it too. Otherwise 0."""
        page = self.pages.item(-1) if self.length % PAGE_SIZE else 0
        return page if page and self._pool.holders(page) > 1 else 0

    def share(self, pages: Ints, length: int) -> None:
        """Start from the pages of another table."""
        self.pages, self.length = pages, length
        self._pool.retain(pages.tolist())

    def reuse(self, cached: list[int], length: int) -> None:
        """Adds pages of the prefix cache, and then has `length` slots. The table must end with a full page."""
        self._pool.reuse(cached)
        self.pages = np.concatenate([self.pages, np.array(cached, np.int32)])
        self.length = length

    def lacks(self, count: int) -> int:
        """Returns how many free pages `grow` would take."""
        return pages_for(self.length + count) - len(self.pages) + bool(self.shared_end)

    def keep(self, kept: Mask) -> None:
        """Releases the pages that are not `kept`. They must be full."""
        self._pool.release(self.pages[~kept].tolist())
        self.length -= PAGE_SIZE * (len(kept) - int(kept.sum()))
        self.pages = self.pages[kept]

    def compact(self, kept: Mask) -> tuple[int, list[tuple[int, int, int]]]:
        """Close up the slots that are not kept, or raise Shortfall and change nothing.

        Returns how many pages stay in place, and the copies to make in their order, each within two pages.
        """
        pool, old, slots = self._pool, self.pages, kept.nonzero()[0]
        pages, places = old[: pages_for(len(slots))].copy(), np.arange(len(slots))
        written = np.unique(places[slots != places] // PAGE_SIZE).tolist()
        shared = [index for index in written if pool.holders(old.item(index)) > 1]
        pages[shared] = pool.allocate(len(shared)) if shared else []
        sources = old[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        targets = pages[places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE
        starts = (np.diff(slots, prepend=-2) > 1) | (slots % PAGE_SIZE == 0) | (places % PAGE_SIZE == 0)
        borders = [*starts.nonzero()[0].tolist(), len(slots)]
        stretches = itertools.pairwise(borders)
        moves = [(sources.item(low), targets.item(low), high - low) for low, high in stretches]
        moves = [move for move in moves if move[0] != move[1]]
        for move in moves:
            pool.note_copy(*move)
        pool.release([*old[shared].tolist(), *old[len(pages) :].tolist()])
        self.pages, self.length = pages, len(slots)
        return min(shared, default=len(pages)), moves

    def grow(self, count: int, borrowed: bool = False) -> Growth | None:
        """Add `count` writable slots, or raise Shortfall and change nothing. None: same pages.

        A `borrowed` last page is copied even if nobody else holds it.
        """
        filled = self.length % PAGE_SIZE
        shared = borrowed or bool(self.shared_end)
        keep = len(self.pages) - shared
        needed = pages_for(self.length + count) - keep
        growth = None
        if needed:
            added = self._pool.allocate(needed)
            copy = (self.pages.item(-1) * PAGE_SIZE, added[0] * PAGE_SIZE, filled) if shared else None
            if copy:
                self._pool.note_copy(*copy)
                self._pool.release([self.pages.item(-1)])
            self.pages = np.concatenate([self.pages[:keep], np.array(added, np.int32)])
            growth = Growth(keep, copy)
        self.length += count
        return growth

    def truncate(self, length: int) -> bool:
        """Keep at most `length` slots, and say whether that let go of a page."""
        self.length = min(self.length, length)
        keep = pages_for(self.length)
        if keep == len(self.pages):
            return False
        self._pool.release(self.pages[keep:].tolist())
        self.pages = self.pages[:keep]
        return True
