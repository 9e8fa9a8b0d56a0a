"""Ties a sequence's pages to the pool's prefix cache."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from engine.protocol.values import WriteId
from engine.resources.pages import Slots, packed
from engine.resources.prefixes import ROOT, Content, PrefixCache, key_of
from engine.scheduler.work import PAGE_SIZE, Ints, Ranges


@dataclass
class Prefix:
    """What a sequence knows of its tokens' identity. Its methods take the sequence's tokens."""

    # A flag is set for each token that takes the tiled kernel. The flags end with the last such token.
    tiled: bytearray = field(default_factory=bytearray)
    keys: list[bytes] = field(default_factory=list)  # The first pages have their keys here.
    offered: int = 0  # So many of the first pages have been offered to the cache.
    # The slots of reused pages name the passes that first wrote them, which may be another run's. Events must
    # name the reusing pass instead. Each entry has that pass's first token, its end and its id.
    reused: list[tuple[int, int, int]] = field(default_factory=list)
    root: bytes = ROOT  # The first page's key follows from this.

    def copy(self) -> "Prefix":
        return Prefix(self.tiled[:], self.keys[:], self.offered, self.reused[:], self.root)

    def mark_tiled(self, start: int, end: int) -> None:
        self.tiled += bytes(start - len(self.tiled)) + b"\1" * (end - start)

    def tiled_within(self, start: int, end: int) -> Ranges:
        """Returns the tiled tokens between `start` and `end`, as ranges that count from `start`."""
        ranges, high = [], start
        while (low := self.tiled.find(1, high, end)) >= 0:
            high = self.tiled.find(0, low, end)
            high = min(len(self.tiled), end) if high < 0 else high
            ranges.append((low - start, high - start))
        return tuple(ranges)

    def cut_tokens(self, length: int) -> None:
        del self.tiled[length:], self.keys[length // PAGE_SIZE :]

    def cut_slots(self, length: int) -> None:
        """Call this when the tokens from `length` on have lost their slots."""
        self.offered = min(self.offered, length // PAGE_SIZE)
        if self.reused and self.reused[-1][1] > length:
            self.reused = [
                (low, min(high, length), number) for low, high, number in self.reused if low < length
            ]

    def content(self, tokens: "array[int]", index: int, count: int = PAGE_SIZE) -> Content:
        """Returns the first `count` tokens of the page with that index."""
        part = slice(index * PAGE_SIZE, index * PAGE_SIZE + count)
        return Content(tokens[part].tolist(), bytes(self.tiled[part]).ljust(PAGE_SIZE, b"\0"))

    def key(self, tokens: "array[int]", index: int) -> bytes:
        """Returns the key of the page with that index. The index -1 gives the root."""
        while len(self.keys) <= index:
            self.keys.append(
                key_of(self.keys[-1] if self.keys else self.root, self.content(tokens, len(self.keys)))
            )
        return self.keys[index] if index >= 0 else self.root

    def find(self, tokens: "array[int]", cache: PrefixCache, space: str, indices: range) -> list[int]:
        """Returns the cached pages for these indices, up to the first that is missing."""
        pages = []
        for index in indices:
            if (page := cache.find(space, self.key(tokens, index))) is None:
                break
            pages.append(page)
        return pages

    def offer(self, tokens: "array[int]", cache: PrefixCache, space: str, pages: Ints) -> list[int]:
        """Offers whole pages to the cache. Returns those that were not offered before, and are in it now."""
        indices, self.offered = range(self.offered, len(pages)), max(self.offered, len(pages))
        return [
            page
            for index in indices
            if cache.add(
                page := pages.item(index),
                space,
                self.key(tokens, index - 1),
                self.key(tokens, index),
                self.content(tokens, index),
            )
        ]

    def offer_part(self, tokens: "array[int]", cache: PrefixCache, space: str, page: int, end: int) -> bool:
        """Offers the partly filled page whose tokens stop at `end`. Returns whether it is in the cache now."""
        index, count = divmod(end, PAGE_SIZE)
        parent, content = self.key(tokens, index - 1), self.content(tokens, index, count)
        return cache.add(page, space, parent, key_of(parent, content), content)

    def write_of(self, index: int) -> WriteId | None:
        """Returns the write by which events know a token, if its page was reused."""
        for low, high, number in reversed(self.reused):
            if index >= low:
                return (number, index - low) if index < high else None
        return None

    def rename(self, slots: Slots, indices: Ints) -> Slots:
        """Gives reused slots the writes by which events know them. `indices` has each slot's token index."""
        indices, renamed = indices[: len(slots)], np.zeros(len(slots) + 1, bool)
        for low, high, number in self.reused:
            within = (low <= indices) & (indices < high)
            slots["pass_id"][within], slots["row"][within] = number, indices[within] - low
            renamed[:-1] |= within
        links = (renamed[1:-1] | renamed[:-2]) if len(slots) else renamed[:0]
        slots["before"][1:][links] = np.where(np.diff(indices) == 1, packed(slots[:-1]), -1)[links]
        return slots
