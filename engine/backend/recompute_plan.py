"""Checks a recipe, and finds where its inputs can be cut into chunks."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.protocol.examination import Recipe
from engine.protocol.points import Edits
from engine.scheduler.work import BATCH_TOKENS, EMBEDDED, TILE, Mask, Vector


def _first_change(ours: Sequence[tuple[int, Any]], theirs: Sequence[tuple[int, Any]], end: int) -> int:
    """Returns the first input at which two lists of (input, change) differ, or `end` if they do not."""
    pairs = itertools.zip_longest(ours, theirs, fillvalue=(end, None))
    return next((min(one[0], other[0]) for one, other in pairs if one != other), end)


class Plan:
    """A checked recipe. The constructor raises ValueError for a malformed one."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.count = count = len(recipe.tokens)
        if not count or len(recipe.positions) != count:
            raise ValueError("a recipe needs inputs, and a position for each")
        for changes in (
            recipe.flips,
            recipe.adapters,
            recipe.vectors,
            recipe.tiled,
            recipe.edits,
            recipe.given,
        ):
            starts = [start for start, _ in changes]
            if starts != sorted({start for start in starts if 0 <= start < count}):
                raise ValueError("a recipe's changes must be in the order of its inputs")
        self.tokens, self.positions = np.array([recipe.tokens, recipe.positions], np.int32)
        self.sources = dict(recipe.vectors)
        embedded = (self.tokens == EMBEDDED).nonzero()[0].tolist()
        self.given = {index: Vector(np.frombuffer(data, "<f4")) for index, data in recipe.given}
        earlier = all(0 <= source < own for own, source in recipe.vectors)
        if embedded != sorted([*self.sources, *self.given]) or not earlier:
            raise ValueError("each embedding of a recipe needs an earlier input as its source, or its values")
        self.tiled = np.zeros(count, bool)
        for start, end in recipe.tiled:
            self.tiled[start : max(end, 0)] = True
        # No chunk may end between an input and a later one that it sees.
        self._can_cut = np.ones(count + 1, bool)
        for start, edges in recipe.flips:
            if len(edges) % 2 or edges != sorted({edge for edge in edges if 0 <= edge <= count}):
                raise ValueError("a recipe's mask must have rising pairs of edges")
            self._can_cut[start + 1 : max(edges, default=0)] = False

    def shared_with(self, other: "Plan") -> int:
        """Returns how many of the first inputs give the same keys and values in both plans."""
        count = min(self.count, other.count)
        differs = self.tokens[:count] != other.tokens[:count]
        differs |= self.positions[:count] != other.positions[:count]
        differs |= self.tiled[:count] != other.tiled[:count]
        ours, theirs = self.recipe, other.recipe
        shared = min(
            int(differs.argmax()) if differs.any() else count,
            _first_change(ours.flips, theirs.flips, count),
            _first_change(ours.adapters, theirs.adapters, count),
            _first_change(ours.edits, theirs.edits, count),
            _first_change(ours.given, theirs.given, count),
            _first_change(ours.vectors, theirs.vectors, count),
        )
        while not (self._can_cut[shared] and other._can_cut[shared]):
            shared -= 1
        return shared

    def cut_before(self, index: int) -> int:
        return index - int(self._can_cut[index::-1].argmax())

    def cut_after(self, index: int) -> int:
        return index + 1 + int(self._can_cut[index + 1 :].argmax())

    def chunk_end(self, low: int, end: int) -> int:
        """Returns where the chunk that starts at `low` ends.

        A chunk has one kernel, one adapter and one set of edits. It is all tokens, or all vectors whose sources have run.
        """
        adapter, embedded, high = self.adapter(low), self.tokens[low] == EMBEDDED, low + 1
        while (
            high < min(low + TILE, end)
            and self.tiled[high] == self.tiled[low]
            and self.adapter(high) == adapter
            and self.edits(high) == self.edits(low)
            and (self.tokens[high] == EMBEDDED) == embedded
            and self.sources.get(high, -1) < low
        ):
            high += 1
        high = self.cut_after(high - 1)
        if high - low > BATCH_TOKENS and (high := self.cut_before(high - 1)) <= low:
            raise ValueError(f"more than {BATCH_TOKENS} inputs of a recipe see each other")
        return high

    def adapter(self, index: int) -> tuple[int, int] | None:
        found = bisect_right(self.recipe.adapters, index, key=lambda change: change[0])
        return self.recipe.adapters[found - 1][1] if found else None

    def edits(self, index: int) -> Edits:
        found = bisect_right(self.recipe.edits, index, key=lambda change: change[0])
        return self.recipe.edits[found - 1][1] if found else ()

    def mask(self, low: int, high: int, width: int) -> Mask:
        mask, flips = np.tri(high - low, width, low, dtype=bool), self.recipe.flips
        for row, index in zip(mask, range(low, high), strict=True):
            if found := bisect_right(flips, index, key=lambda change: change[0]):
                edges = flips[found - 1][1]
                for first, end in zip(edges[::2], edges[1::2], strict=True):
                    row[first:end] ^= True
        if not mask.any(1).all():
            raise ValueError("an input of the recipe sees nothing")
        return mask
