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
_LOG2_E = float(np.float32(1 / math.log(2)))
_TAME = 64.0  # A row with a larger maximum is shifted first, or its entropy would lose more than 1e-5.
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
    """A tensor to compute in, since new memory is slow."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)
        self._views: dict[tuple[int, ...], torch.Tensor] = {}

    def of(self, shape: tuple[int, ...]) -> torch.Tensor:
        if shape not in self._views:
            if (size := math.prod(shape)) > len(self._memory):
                self._memory, self._views = torch.empty(size), {}
            self._views[shape] = self._memory[:size].view(shape)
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
    maxima = source.amax(2).numpy()
    peaks = np.maximum.reduce(maxima, 1).tolist()
    if any(shifts := [0.0 if abs(peak) <= _TAME else peak for peak in peaks]):
        source, peaks = source - _column(shifts), [a - b for a, b in zip(peaks, shifts, strict=True)]
    # These passes are bound by memory. So one of them both shifts and scales, and all use one buffer.
    offsets, weights = _column([-peak * _LOG2_E for peak in peaks]), _scratch.of(blocks.shape)
    sums = torch.add(offsets, source, alpha=_LOG2_E, out=weights).exp2_().sum(2).numpy()
    weights.mul_(source)
    if size % BLOCK:
        weights[:, -1, size % BLOCK :] = 0
    products = add_up(weights.sum(2).numpy())
    if math.isnan(sum(products)):  # A token at minus infinity gives 0 times infinity.
        products = add_up(weights.nan_to_num_(0).sum(2).numpy())
    totals, means = [], []
    for total, product, peak, (offset,) in zip(
        add_up(sums), products, peaks, offsets[:, 0].tolist(), strict=True
    ):
        unit = math.exp2(offset + peak * _LOG2_E)  # The offset's rounding gave the maximum this weight.
        totals.append(max(total / unit, 1.0))
        means.append(min(product - peak * total, 0.0) / unit)
    masses = None
    if max(temperatures) >= GREEDY_BELOW:
        scales = _column([scale(max(each, GREEDY_BELOW)) for each in temperatures])
        masses = torch.sub(source, _column(peaks), out=weights).mul_(scales).exp2_().sum(2).numpy()
    return Sums(blocks, maxima, totals, means, masses)


def _column(values: list[float]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.float32).reshape(-1, 1, 1))


def add_up(blocks: Floats) -> list[float]:
    """Returns each row's sum. Single precision hides the last bit in which two ways to take an exponential differ."""
    sums: list[float] = np.add.reduce(blocks, 1, np.float64).astype(np.float32).tolist()
    return sums


def _kth(values: Floats, k: int) -> float:
    """Returns the k-th highest value, but no less than the lowest finite number."""
    (ordered := values.copy()).partition(-k)
    return max(ordered.item(-k), _LOWEST)


def best(blocks: Floats, maxima: Floats, k: int) -> Ids:
    """Returns the ids of one row's k highest logits, best first. Among the leaders, the lower id wins a tie."""
    logits = blocks.ravel()
    if k <= len(maxima) // 2:
        # The k-th highest logit is at least the k-th highest maximum, which leaves little more than k candidates.
        places = (maxima >= (floor := _kth(maxima, k))).nonzero()[0]
        found = (blocks.take(places, 0).ravel() >= floor).nonzero()[0]
        candidates: Ids = places[found // BLOCK] * BLOCK + found % BLOCK
    else:
        candidates = (logits >= _kth(logits, k)).nonzero()[0]
    if len(candidates) < k:  # Most tokens are barred, and sorting them would be slow.
        barred = (logits[:k] == -np.inf).nonzero()[0][: k - len(candidates)]
        candidates = np.concatenate([candidates, barred])
    # NumPy vectorises only the sort that is not stable.
    order = (-logits[candidates]).argsort(kind="stable" if k <= LEADERS else None)
    return candidates[order[:k]]
