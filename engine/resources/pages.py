"""The pool of KV pages: who holds each one, and what each slot contains."""

from typing import NamedTuple

import numpy as np

from engine.scheduler.work import PAGE_SIZE, Ints

WriteId = tuple[int, int]  # the pass that wrote a slot, and its row


class Slot(NamedTuple):
    token: int
    position: int
    write: WriteId


class Exhausted(Exception):
    """Something has run out, and closing contexts may bring it back."""


class PagePool:
    """Pages are numbered from 1. Page 0 stays zero, because attention's padding reads it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity, 0, -1))
        self._holders = np.zeros(capacity + 1, np.int32)
        self._slots: dict[int, Slot] = {}  # by cell, which is page * PAGE_SIZE + offset

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            advice = (
                "Raise" if count > self.capacity else "Close contexts that are no longer needed, or raise"
            )
            raise Exhausted(
                f"the KV pool is exhausted: {count} more {'page is' if count == 1 else 'pages are'} needed, "
                f"but only {len(self._free)} of {self.capacity} are free ({PAGE_SIZE} tokens a page, "
                f"{self.capacity * PAGE_SIZE} in all). {advice} --kv-tokens."
            )
        pages = [self._free.pop() for _ in range(count)]
        self._holders[pages] = 1
        return pages

    def retain(self, pages: Ints) -> None:
        self._holders[pages] += 1

    def release(self, pages: Ints) -> None:
        self._holders[pages] -= 1
        self._free += pages[self._holders[pages] == 0][::-1].tolist()

    def is_shared(self, page: int) -> bool:
        return bool(self._holders[page] > 1)

    def note_write(self, pages: Ints, start: int, tokens: list[int], position: int, pass_id: int) -> None:
        """Record a pass's inputs. This happens at submission, whose order the scheduler upholds."""
        for row, token in enumerate(tokens):
            page, offset = divmod(start + row, PAGE_SIZE)
            self._slots[pages.item(page) * PAGE_SIZE + offset] = Slot(token, position + row, (pass_id, row))

    def note_copy(self, source: int, target: int, count: int) -> None:
        for offset in range(count):
            self._slots[target * PAGE_SIZE + offset] = self._slots[source * PAGE_SIZE + offset]

    def slot(self, pages: Ints, index: int) -> Slot:
        page, offset = divmod(index, PAGE_SIZE)
        return self._slots[pages.item(page) * PAGE_SIZE + offset]
