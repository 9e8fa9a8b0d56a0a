"""What the tokens of a context see of those before them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.scheduler.work import Ints, Mask, Ranges, Sight, Steering


def joined(pieces: Iterable[tuple[int, int]]) -> Ranges:
    """From ranges in order, which may be empty or touch."""
    ranges: list[tuple[int, int]] = []
    for low, high in pieces:
        if low < high:
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low else low, high))
    return tuple(ranges)


class Visibility(NamedTuple):
    """The conditions under which a token is computed."""

    hidden: Ranges = ()  # of tokens
    adapter: tuple[Adapter | FileAdapter, int] | None = None  # with its seed
    steering: Steering | None = None

    @property
    def wiring(self) -> object:
        """What all tokens of a pass must have in common."""
        return self.adapter, self.steering

    def with_range(self, start: int, end: int, hidden: bool) -> "Visibility":
        pieces = [(low, min(high, start)) for low, high in self.hidden] + [(start, end)] * hidden
        pieces += [(max(low, end), high) for low, high in self.hidden]
        return self._replace(hidden=joined(pieces))

    def changes_to(self, other: "Visibility") -> list[tuple[int, int]]:
        """The ranges that one hides and the other does not."""
        edges = sorted({*itertools.chain(*self.hidden)} ^ {*itertools.chain(*other.hidden)})
        return list(zip(edges[::2], edges[1::2], strict=True))

    def clipped(self, length: int) -> "Visibility":
        return (
            self.with_range(length, self.hidden[-1][1], False)
            if self.hidden and self.hidden[-1][1] > length
            else self
        )

    def visible(self, indices: Ints) -> Mask:
        """For tokens given by their rising indices."""
        flags = np.ones(len(indices), bool)
        for low, high in indices.searchsorted(self.hidden):
            flags[low:high] = False
        return flags


class Trial(NamedTuple):
    """Tokens that a pass runs after the context's own: a tree, in which parents come first."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()  # -1: the context's last token

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Trial":
        return cls(tokens, range(-1, len(tokens) - 1))

    @property
    def is_chain(self) -> bool:
        return all(parent == index - 1 for index, parent in enumerate(self.parents))

    def depths(self) -> list[int]:
        """0 for a child of the context's last token."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def lineage(self) -> Mask:
        """Which of them each one sees."""
        sees = np.eye(len(self.tokens), dtype=bool)
        for index, parent in enumerate(self.parents):
            if parent >= 0:
                sees[index] |= sees[parent]
        return sees


def sight_of(indices: Ints, start: int, views: list[tuple[int, Visibility]], trial: Trial) -> Sight:
    """The mask of a pass whose inputs begin at slot `start`.

    `indices` gives the token in each slot but the trial's. Each view holds for the inputs up to its number.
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
        mask[np.arange(high - low), np.arange(start + low, start + high)] = True  # even if it is hidden
        return mask

    return sight
