"""The pool of KV pages, and what each slot contains."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.protocol.values import WriteId
from engine.resources.pool import Pool
from engine.resources.prefixes import PrefixCache
from engine.scheduler.work import PAGE_SIZE, Ints, pages_for

Slots = NDArray[Any]
Spans = list[tuple[int, int, int]] | None

# `pass_id` is 0 until the slot is written. Only masking by position looks at `visible`. `before` is the
# packed write id that the previous slot held when this one was written, or -1.
_FIELDS = {"token": "i4", "position": "i4", "pass_id": "i8", "row": "i4", "visible": "?", "before": "i8"}
_SLOT = np.dtype(list(_FIELDS.items()))
_ROW_BITS = 21
_POSTPONED = 64  # A page waits behind at most so many others, since each page that is used takes memory.


def packed(slots: Slots) -> NDArray[np.int64]:
    """Returns the slots' write ids, in the form of their field `before`."""
    return np.asarray((slots["pass_id"] << _ROW_BITS) + slots["row"])


def _packed(write: WriteId) -> int:
    return (write[0] << _ROW_BITS) + write[1] if write[0] else -1


def spans(slots: Slots) -> Spans:
    """Cuts slots into stretches in which each was written after the one before; None if there is just one.

    Each is the write id of its last slot, and its length. Pass 0 stands for slots that were never written.
    """
    if not len(ends := (slots["before"][1:] != packed(slots[:-1])).nonzero()[0]):
        return None
    lasts = [-1, *ends.tolist(), len(slots) - 1]
    pairs = itertools.pairwise(lasts)
    return [(slots.item(last)[2], slots.item(last)[3], last - before) for before, last in pairs]


class PagePool(Pool):
    """Page 0 stays zero, because attention's padding reads it.

    Slots are noted when a command is submitted, an order that the scheduler upholds. For the same reason
    a page could be recycled while work on it still waits. Commands pin their pages all the same, unless
    they belong to a context, so that the page's next owner need not queue behind them.

    A page in the prefix cache counts as free while nobody holds it. It is the last to be handed out.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__("pages", capacity)
        self._slots = np.zeros((capacity + 1, PAGE_SIZE), _SLOT)
        self.prefixes = PrefixCache()
        self.of_exported_contexts: set[int] = (
            set()
        )  # A guest can import these as bare pages, and write to them.
        self._pins: dict[int, int] = {}
        self.clock = 0
        self._changed = [0] * (capacity + 1)  # This has the clock's value at each page's last change.
        # For a last page, this has the arguments of `note_plain` and the clock's value at that call.
        self._plain: dict[int, tuple[list[int], int, int]] = {}

    @property
    def free(self) -> int:
        return len(self._free) + len(self.prefixes.unheld)

    def allocate(self, count: int) -> list[int]:
        if len(self._free) < count <= self.free:
            self._free[:0] = [self.prefixes.evict() for _ in range(count - len(self._free))]
        return super().allocate(count)

    def reuse(self, pages: list[int]) -> None:
        """Holds pages of the prefix cache."""
        self.retain(pages)
        for page in pages:
            self.prefixes.unheld.pop(page, None)

    def forget(self, pages: list[int]) -> None:
        """Takes pages out of the prefix cache."""
        for page in pages:
            if page in self.prefixes.entries:
                self._free += [page] * (page in self.prefixes.unheld)
                self.prefixes.remove(page)

    def is_only_held(self, page: int, count: int) -> bool:
        """Returns whether the page becomes free when so many holders release it."""
        return self._holders[page] == count and page not in self._pins

    def is_unchanged(self, pages: list[int], clock: int) -> bool:
        return max(map(self._changed.__getitem__, pages), default=0) <= clock

    @property
    def draining(self) -> bool:
        return not all(map(self.holders, self._pins))

    @property
    def blank(self) -> list[int]:
        """The free pages that the prefix cache does not keep. Only work that still waits may need them."""
        return self._free.copy()

    def next_blank(self, count: int) -> list[int]:
        """Returns up to so many of the blank pages. `allocate` will hand them out from the end."""
        return self._free[max(len(self._free) - count, 0) :]

    def postpone(self, pages: list[int]) -> None:
        """Hands out other blank pages before these, which have just been freed although a pass still needs them.

        Their next owner would have to queue behind that pass, and could not share its batch.
        """
        recent, late = self.next_blank(_POSTPONED), set(pages)
        self._free[len(self._free) - len(recent) :] = sorted(recent, key=lambda page: page not in late)

    def explain(self, count: int) -> str:
        advice = "Raise" if count > self.capacity else "Hold fewer pages at once, or raise"
        exported = len({page for each in self.exports.entries.values() for page in each.numbers})
        return (
            f"the KV pool is exhausted: {count} more {'page is' if count == 1 else 'pages are'} needed, "
            f"but only {self.free} of {self.capacity} are free ({PAGE_SIZE} tokens a page, "
            f"{self.capacity * PAGE_SIZE} in all). "
            + f"Exports hold {exported} until they are released. " * bool(exported)
            + f"{advice} --kv-tokens."
        )

    def explain_too_long(self, pages: int) -> str:
        return (
            f"the KV pool is exhausted: one context needs {pages} pages of {PAGE_SIZE} tokens, and the pool has "
            f"{self.capacity} ({self.capacity * PAGE_SIZE} tokens). Shorten the text, or raise --kv-tokens."
        )

    def pin(self, pages: list[int]) -> None:
        pins = self._pins
        for page in pages:
            pins[page] = pins.get(page, 0) + 1

    def unpin(self, pages: list[int]) -> list[int]:
        """Returns the pages that became free."""
        pins, freed = self._pins, []
        for page in pages:
            if pins[page] > 1:
                pins[page] -= 1
            elif pins.pop(page) and not self._holders[page]:
                freed.append(page)
        self._give_back(freed)
        return freed

    def note_plain(self, pages: list[int], length: int) -> None:
        """Notes that the pages' first `length` slots have all been written, each after the one before."""
        if len(pages) > 1:
            self._plain.pop(pages[-2], None)
        self._plain[pages[-1]] = pages, length, self.clock

    def is_plain(self, pages: list[int], length: int) -> bool:
        """Returns whether `note_plain` still holds. That spares a decode step a look at every slot."""
        pages = pages[: pages_for(length)]
        known = self._plain.get(pages[-1]) if pages else None
        if not known or known[:2] != (pages, length):
            return False
        return self.is_unchanged(pages, known[2])

    def note_write(self, pages: Ints, start: int, tokens: Ints, positions: Ints, pass_id: int) -> None:
        after = self.write_at(pages, start - 1) if start else (0, 0)
        if len(tokens) == 1:
            page, offset = divmod(start, PAGE_SIZE)
            self._change([page := pages.item(page)])
            self._slots[page, offset] = tokens.item(), positions.item(), pass_id, 0, True, _packed(after)
            return
        self._change(pages[start // PAGE_SIZE :].tolist())
        new = np.ones(len(tokens), _SLOT)
        new["token"], new["position"], new["pass_id"] = tokens, positions, pass_id
        new["row"] = rows = np.arange(len(tokens))
        new["before"][0], new["before"][1:] = _packed(after), (pass_id << _ROW_BITS) + rows[:-1]
        self._slots[pages[(start + rows) // PAGE_SIZE], (start + rows) % PAGE_SIZE] = new

    def note_copy(self, source: int, target: int, count: int) -> None:
        """`source` and `target` are cells: page * PAGE_SIZE + offset."""
        self._change([target // PAGE_SIZE])
        cells = self._slots.reshape(-1)
        cells[target : target + count] = cells[source : source + count].copy()

    def note_visible(self, page: int, flags: list[bool]) -> None:
        self._slots["visible"][page, : len(flags)] = flags

    def undo_write(self, pages: Ints, start: int, pass_id: int) -> None:
        """Marks a failed pass's slots as unwritten, which hides what the page's last owner left there."""
        written = pages[start // PAGE_SIZE :]
        self._change(written.tolist())
        slots = self._slots[written]
        slots[slots["pass_id"] == pass_id] = 0
        self._slots[written] = slots

    def write_at(self, pages: Ints, index: int) -> WriteId:
        page, offset = divmod(index, PAGE_SIZE)
        _, _, pass_id, row, _, _ = self._slots.item(pages.item(page), offset)
        return pass_id, row

    def slots(self, pages: Ints, count: int) -> Slots:
        """A copy of the first `count` slots, with the fields of `_SLOT`."""
        return self._slots.take(pages, 0).reshape(-1)[:count]

    def contains(self, cell: int, write: WriteId) -> bool:
        """Returns whether the cell still holds that write, in a page that someone holds."""
        return bool(self._holders[cell // PAGE_SIZE]) and self._slots.item(cell)[2:4] == write

    def _change(self, pages: list[int]) -> None:
        self.clock += 1
        for page in pages:
            self._changed[page] = self.clock
        self.forget(pages)

    def _open(self, numbers: list[int]) -> None:
        self._change(numbers)
        self._slots[numbers] = 0
        self.of_exported_contexts.difference_update(numbers)

    def _give_back(self, numbers: list[int]) -> None:
        """A context's last page is evicted from the cache first, since the earlier ones serve more prompts."""
        cached = [page for page in reversed(numbers) if page in self.prefixes.entries]
        self.prefixes.unheld.update(dict.fromkeys(cached))
        super()._give_back([page for page in numbers if page not in self.prefixes.entries])
        if cached:
            self.on_free()

    def _close(self, numbers: list[int]) -> None:
        self._give_back([page for page in numbers if page not in self._pins])
