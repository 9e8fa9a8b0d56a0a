"""Describes which earlier tokens each token of a context can see, and builds the masks for that."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.resources.patches import Steering
from engine.scheduler.work import Ints, Mask, Ranges, Sight


def _joined(pieces: Iterable[tuple[int, int]]) -> Ranges:
    """Drops the empty ranges and merges those that touch. The pieces must be in order."""
    ranges: list[tuple[int, int]] = []
    for low, high in pieces:
        if low < high:
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low else low, high))
    return tuple(ranges)


class Visibility(NamedTuple):
    """The conditions under which a token is computed."""

    hidden: Ranges = ()  # These are ranges of token indices.
    adapter: tuple[Adapter | FileAdapter, int] | None = None  # The number is the adapter's seed.
    steering: Steering | None = None

    @property
    def wiring(self) -> object:
        """The adapter and the steering, which all tokens of one pass must share."""
        return self.adapter, self.steering

    def with_range(self, start: int, end: int, hidden: bool) -> "Visibility":
        pieces = [(low, min(high, start)) for low, high in self.hidden] + [(start, end)] * hidden
        pieces += [(max(low, end), high) for low, high in self.hidden]
        return self._replace(hidden=_joined(pieces))

    def hidden_slots(self, slots_before: Callable[[int], int], end: int) -> Ranges:
        """Returns the hidden slots before slot `end`. `slots_before` maps a token index to a slot."""
        return _joined((slots_before(low), min(slots_before(high), end)) for low, high in self.hidden)

    def changes_to(self, other: "Visibility") -> list[tuple[int, int]]:
        """Returns the ranges that only one of the two hides."""
        edges = sorted({*itertools.chain(*self.hidden)} ^ {*itertools.chain(*other.hidden)})
        return list(zip(edges[::2], edges[1::2], strict=True))

    def clipped(self, length: int) -> "Visibility":
        end = self.hidden[-1][1] if self.hidden else 0
        return self.with_range(length, end, False) if end > length else self

    def visible(self, indices: Ints) -> Mask:
        """Flags which of the tokens are visible. Their indices must be in rising order."""
        flags = np.ones(len(indices), bool)
        for low, high in indices.searchsorted(self.hidden):
            flags[low:high] = False
        return flags


class Trial(NamedTuple):
    """Tentative tokens that a pass runs after the context's own. They form a tree, with parents first."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # -1 stands for the context's last token.
    tiled: bool = False  # They take the tiled attention kernel.

    @classmethod
    def chain(cls, tokens: Sequence[int], tiled: bool = False) -> "Trial":
        return cls(tokens, range(-1, len(tokens) - 1), tiled)

    @property
    def is_chain(self) -> bool:
        return all(parent == index - 1 for index, parent in enumerate(self.parents))

    def depths(self) -> list[int]:
        """Returns each token's depth. A child of the context's last token has depth 0."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def lineage(self) -> Mask:
        """Returns a mask in which each token sees itself and its ancestors."""
        sees = np.eye(len(self.tokens), dtype=bool)
        for index, parent in enumerate(self.parents):
            if parent >= 0:
                sees[index] |= sees[parent]
        return sees


def sight_of(indices: Ints, start: int, views: list[tuple[int, Visibility]], trial: Trial) -> Sight:
    """Returns the mask of a pass whose inputs begin at slot `start`.

    `indices` gives the token index in each slot, except for the trial's slots. Each of `views` comes with the
    index of the input at which it ends.
    """
    own, lineage = len(indices), None if trial.is_chain else trial.lineage()

    def sight(low: int, high: int) -> Mask:
        mask, first = np.tri(high - low, start + high, start + low, dtype=bool), 0
        for end, view in views:
            if first < high and end > low:
                mask[max(first - low, 0) : end - low, :own] &= view.visible(indices[: start + high])
            first = end
        if lineage is not None and start + high > own:
            rows = slice(max(start + low - own, 0), start + high - own)
            mask[max(own - start - low, 0) :, own:] = lineage[rows, : rows.stop]
        mask[np.arange(high - low), np.arange(start + low, start + high)] = True  # A hidden one sees itself.
        return mask

    return sight
