"""Reduces rows of logits to the few numbers that a draw and its record need.

A row is seen as blocks of 128 logits. Their maxima lead to the likeliest tokens without a second look at the
whole row, and their sums lead a draw to its block. torch does the passes over whole rows. It takes the
exponentials in base 2, which is twice as fast. Every sum is taken block by block, so neither the other rows
nor the number of threads changes it.
"""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from engine.protocol.values import GREEDY_BELOW, RECORDED
from engine.scheduler.work import Floats

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]

BLOCK = 128
LEADERS = 2 * RECORDED  # So many of the likeliest are sorted at once, which serves a usual top-k too.
_LOG2_E = 1 / math.log(2)
_LOWEST = float(np.finfo(np.float32).min)


class Summaries(NamedTuple):
    """The reduction of some rows on a device. Below, `x` is a logit minus the highest one of its row."""

    ids: Ids  # These are each row's `LEADERS` likeliest tokens, best first. The lower id wins a tie.
    logits: Floats  # These are their logits.
    totals: Doubles  # This is the sum of exp(x).
    means: Doubles  # This is the sum of x * exp(x).
    masses: Doubles  # This is the sum of exp(x / temperature).


class Sums(NamedTuple):
    """The reduction of some rows on the host. A row that has no finite maximum gets no meaningful sums."""

    blocks: Floats  # These are the logits by row, block and place. Minus infinity fills the last block.
    maxima: Floats  # Each block has its maximum here.
    totals: list[float]
    means: list[float]
    masses: Floats | None  # Each block has its sum of exp(x / temperature) here, if any row asked for that.


class _Scratch(threading.local):
    """Two tensors to compute in, since new memory is slow."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)
        self._views: dict[tuple[int, ...], tuple[torch.Tensor, ...]] = {}

    def of(self, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
        if shape not in self._views:
            if (size := 2 * math.prod(shape)) > len(self._memory):
                self._memory, self._views = torch.empty(size), {}
            self._views[shape] = self._memory[:size].view(2, *shape).unbind()
        return self._views[shape]


_scratch = _Scratch()


def scale(temperature: float) -> float:
    """Returns the factor that turns a logit into an exponent of 2."""
    return max(_LOG2_E / temperature, 1e-30)


def reduce(rows: Floats, temperatures: Sequence[float]) -> Sums:
    """A temperature of 0 says that a row needs no masses."""
    count, size = rows.shape
    if size % BLOCK or not rows.flags.carray:
        given, rows = rows, np.empty((count, size + -size % BLOCK), np.float32)
        rows[:, :size], rows[:, size:] = given, -np.inf
    source = torch.from_numpy(blocks := rows.reshape(count, -1, BLOCK))
    shifted, weights = _scratch.of(blocks.shape)
    maxima = source.amax(2, keepdim=True)
    torch.sub(source, maxima.amax(1, keepdim=True), out=shifted)
    sums = torch.mul(shifted, _LOG2_E, out=weights).exp2_().sum(2).numpy()
    if size % BLOCK:
        shifted[:, -1, size % BLOCK :] = _LOWEST
    means = add_up(weights.mul_(shifted).sum(2).numpy())
    if math.isnan(sum(means)):  # A token at minus infinity gives 0 times infinity.
        means = add_up(weights.nan_to_num_(0).sum(2).numpy())
    masses = None
    if drawn := {each for each in temperatures if each >= GREEDY_BELOW}:
        masses = sums
        if drawn != {1}:
            shifted[:, -1, size % BLOCK or BLOCK :] = -math.inf
            scales = np.array([[[scale(max(each, GREEDY_BELOW))]] for each in temperatures], np.float32)
            masses = shifted.mul_(torch.from_numpy(scales)).exp2_().sum(2).numpy()
    return Sums(blocks, maxima.numpy()[:, :, 0], add_up(sums), means, masses)


def add_up(blocks: Floats) -> list[float]:
    """Returns each row's sum. Single precision hides the last bit in which two ways to take an exponential differ."""
    sums: list[float] = np.add.reduce(blocks, 1, np.float64).astype(np.float32).tolist()
    return sums


def best(blocks: Floats, maxima: Floats, k: int) -> Ids:
    """Returns the ids of one row's k highest logits, best first. Among the leaders, the lower id wins a tie."""
    logits = blocks.ravel()
    if k <= len(maxima) // 2:
        # The k-th highest logit is at least the k-th highest maximum, which leaves little more than k candidates.
        floor = np.partition(maxima, -k).item(-k)
        places = (maxima >= max(floor, _LOWEST)).nonzero()[0]
        found = (blocks.take(places, 0).ravel() >= max(floor, _LOWEST)).nonzero()[0]
        candidates: Ids = places[found // BLOCK] * BLOCK + found % BLOCK
    else:
        floor = np.partition(logits, -k).item(-k)
        candidates = (logits >= max(floor, _LOWEST)).nonzero()[0]
    if len(candidates) < k:  # Most tokens are barred, and sorting them would be slow.
        candidates = np.concatenate([candidates, (logits[: 2 * k] == -np.inf).nonzero()[0]])
    # NumPy vectorises only the sort that is not stable.
    order = (-logits[candidates]).argsort(kind="stable" if k <= LEADERS else None)
    return candidates[order[:k]]
