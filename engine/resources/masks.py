"""What the inputs of a pass can see, from run lengths or from positions.

Runs alternate, and the first is the visible or allowed one. `start` counts the slots before the inputs.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from engine.protocol.values import Flips
from engine.scheduler.work import BATCH_TOKENS, Ints, Mask, Sight

MAX_EDGES = 1 << 17  # in the record of one pass's mask


def expand(runs: Sequence[int], size: int, rest: bool) -> Mask:
    """Runs past `size` are cut off, and what they leave out is `rest`."""
    ends = np.minimum(np.cumsum(runs, dtype=np.int64), size)
    flags = np.full(size, rest)
    covered = np.repeat(np.arange(len(ends)) % 2 == 0, np.diff(ends, prepend=0))
    flags[: len(covered)] = covered
    return flags


def _causal(start: int, low: int, high: int) -> Mask:
    return np.tri(high - low, start + high, start + low, dtype=bool)


def by_runs(rows: Sequence[Sequence[int]], start: int, known: Mask) -> Sight | None:
    """Row `i` covers the slots up to input `i`; no rows is causal. None if the result is plain causal."""
    if all(row and row[0] > slot for slot, row in enumerate(rows, start)):
        return None if known.all() else lambda low, high: _causal(start, low, high) & known[: start + high]

    def sight(low: int, high: int) -> Mask:
        mask = np.zeros((high - low, start + high), bool)
        for index in range(low, high):
            mask[index - low, : start + index + 1] = expand(rows[index], start + index + 1, False)
        return mask & known[: start + high]

    return sight


def by_position(positions: Ints, start: int, visible: Mask) -> tuple[Sight | None, list[int] | None]:
    """An input sees each visible slot whose position is no higher than its own, even a later slot.

    Also returns where the pass can be cut into chunks, if not everywhere.
    """
    own = positions[start:]
    rising = bool((own[1:] > own[:-1]).all())
    if rising and visible.all() and positions[:start].max(initial=0) <= own[0]:
        return None, None

    def sight(low: int, high: int) -> Mask:
        return visible[: start + high] & (positions[: start + high] <= own[low:high, None])

    if rising:
        return sight, None
    apart = np.maximum.accumulate(own)[:-1] < np.minimum.accumulate(own[::-1])[::-1][1:]
    cuts = [0, *(apart.nonzero()[0] + 1).tolist(), len(own)]
    if (longest := int(np.diff(cuts).max())) > BATCH_TOKENS:
        raise ValueError(
            f"by their positions, {longest} inputs have to run in one batch; the limit is {BATCH_TOKENS}"
        )
    return sight, cuts


def predecessors(sight: Sight, positions: Ints, start: int) -> list[int]:
    """For each input, the slot that it follows: the last earlier one in sight whose position is one lower,
    or else the one before it. Raises ValueError for an input that sees nothing.
    """
    count, found = len(positions) - start, []
    for low in range(0, count, BATCH_TOKENS):
        high = min(low + BATCH_TOKENS, count)
        mask, slots = sight(low, high), np.arange(start + low, start + high)
        if not (sees := mask.any(1)).all():
            raise ValueError(f"the mask hides every slot from input {low + int(sees.argmin())}")
        mask &= _causal(start, low, high) & (positions[: start + high] == positions[slots, None] - 1)
        found += np.where(mask.any(1), start + high - 1 - mask[:, ::-1].argmax(1), slots - 1).tolist()
    return found


def flips(sight: Sight, start: int, count: int, cuts: list[int] | None) -> Flips | None:
    """The mask as events record it. None if that would take more than MAX_EDGES numbers."""
    found: Flips = []
    size = 0
    for low, high in itertools.pairwise(cuts or [*range(0, count, BATCH_TOKENS), count]):
        opposite = sight(low, high) ^ _causal(start, low, high)
        for row in [0, *((opposite[1:] != opposite[:-1]).any(1).nonzero()[0] + 1).tolist()]:
            edges = np.diff(opposite[row], prepend=False, append=False).nonzero()[0].tolist()
            if edges != (found[-1][1] if found else []):
                found.append((low + row, edges))
                if (size := size + len(edges)) > MAX_EDGES:
                    return None
    return found
