"""The pool of KV pages, and what each slot contains."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.resources.pool import Pool
from engine.scheduler.work import PAGE_SIZE, Ints

WriteId = tuple[int, int]  # the pass that wrote a slot, and its row
Slots = NDArray[Any]

# `pass_id` is 0 until the slot is written. Only masking by position looks at `visible`.
_SLOT = np.dtype([("token", "i4"), ("position", "i4"), ("pass_id", "i8"), ("row", "i4"), ("visible", "?")])


class Slot(NamedTuple):
    token: int
    position: int
    write: WriteId


class PagePool(Pool):
    """Page 0 stays zero, because attention's padding reads it.

    Slots are noted when a command is submitted, an order that the scheduler upholds. For the same reason
    a page could be recycled while work on it still waits. Commands pin their pages all the same, unless
    they belong to a context, so that the page's next owner need not queue behind them.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__("pages", capacity)
        self._slots = np.zeros((capacity + 1, PAGE_SIZE), _SLOT)
        self._pins: Counter[int] = Counter()

    @property
    def draining(self) -> bool:
        return not all(map(self.holders, self._pins))

    def explain(self, count: int) -> str:
        advice = "Raise" if count > self.capacity else "Give back pages that are no longer needed, or raise"
        return (
            f"the KV pool is exhausted: {count} more {'page is' if count == 1 else 'pages are'} needed, "
            f"but only {self.free} of {self.capacity} are free ({PAGE_SIZE} tokens a page, "
            f"{self.capacity * PAGE_SIZE} in all). {advice} --kv-tokens."
        )

    def pin(self, pages: list[int]) -> None:
        self._pins.update(pages)

    def unpin(self, pages: list[int]) -> list[int]:
        """Returns those that this made free."""
        pins, freed = self._pins, []
        for page in pages:
            if pins[page] > 1:
                pins[page] -= 1
            elif pins.pop(page) and not self._holders[page]:
                freed.append(page)
        self._give_back(freed)
        return freed

    def note_write(self, pages: Ints, start: int, tokens: Ints, positions: Ints, pass_id: int) -> None:
        if len(tokens) == 1:
            page, offset = divmod(start, PAGE_SIZE)
            self._slots[pages.item(page), offset] = tokens.item(), positions.item(), pass_id, 0, True
            return
        new = np.ones(len(tokens), _SLOT)
        new["token"], new["position"], new["pass_id"] = tokens, positions, pass_id
        new["row"] = rows = np.arange(len(tokens))
        self._slots[pages[(start + rows) // PAGE_SIZE], (start + rows) % PAGE_SIZE] = new

    def note_copy(self, source: int, target: int, count: int) -> None:
        """`source` and `target` are cells: page * PAGE_SIZE + offset."""
        cells = self._slots.reshape(-1)
        cells[target : target + count] = cells[source : source + count].copy()

    def note_visible(self, page: int, flags: list[bool]) -> None:
        self._slots["visible"][page, : len(flags)] = flags

    def undo_write(self, pages: Ints, start: int, pass_id: int) -> None:
        """A pass has failed. Counting its slots as unwritten hides what their page's last owner left there."""
        written = pages[start // PAGE_SIZE :]
        self._slots["pass_id"][written] *= self._slots["pass_id"][written] != pass_id

    def slot(self, pages: Ints, index: int) -> Slot:
        page, offset = divmod(index, PAGE_SIZE)
        token, position, pass_id, row, _ = self._slots.item(pages.item(page), offset)
        return Slot(token, position, (pass_id, row))

    def slots(self, pages: Ints, count: int) -> Slots:
        """A copy of the first `count` slots, with the fields of `_SLOT`."""
        return self._slots.take(pages, 0).reshape(-1)[:count]

    def contains(self, cell: int, write: WriteId) -> bool:
        """Whether someone can still read that write there."""
        return bool(self._holders[cell // PAGE_SIZE]) and self._slots.item(cell)[2:4] == write

    def _open(self, numbers: list[int]) -> None:
        self._slots[numbers] = 0

    def _close(self, numbers: list[int]) -> None:
        self._give_back([page for page in numbers if page not in self._pins])
