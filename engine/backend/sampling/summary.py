"""Reduces rows of logits to the few numbers that a draw and its record need.

A row is seen as blocks of 128 logits. Their maxima lead to the likeliest tokens without a second look at the
whole row, and their sums lead a draw to its block. torch does the passes over whole rows. It takes the
exponentials in base 2, which is twice as fast. Every sum is taken block by block, so neither the other rows
nor the number of threads changes it.
"""

import functools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from engine.protocol.values import GREEDY_BELOW, RECORDED
from engine.scheduler.work import Floats

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]

BLOCK = 128
LEADERS = 2 * RECORDED  # So many of the likeliest are sorted at once, which serves a usual top-k too.
_LOG2_E = float(np.float32(1 / math.log(2)))
_TAME = 64.0  # A row with a larger maximum is shifted first, or its entropy would lose more than 1e-5.
_SAFE_EXPONENT = 96.0  # Up to this power of 2, and down to its inverse, sums of weights fit single precision.
_LOWEST = float(np.finfo(np.float32).min)


class Summaries(NamedTuple):
    """The reduction of some rows on a device. Below, `x` is a logit minus the highest one of its row."""

    ids: Ids  # These are each row's `LEADERS` likeliest tokens, best first. The lower id wins a tie.
    logits: Floats  # These are their logits.
    totals: Doubles  # This is the sum of exp(x).
    means: Doubles  # This is the sum of x * exp(x).
    masses: Doubles  # This is the sum of exp(x / temperature).


class Reduced(Struct, gc=False):
    """The reduction of one row on the host. Its first fields are those of `Summaries`."""

    ids: Ids
    logits: Floats
    total: float
    mean: float
    mass: float
    shares: Floats | None  # These are proportional to the blocks' masses. None means that nobody asked.
    blocks: Floats  # These are the logits by block and place. Minus infinity fills the last block.
    maxima: Floats  # Each block has its maximum here.


class _Buffers:
    """The tensors in which rows of one shape are reduced. Making a tensor or a view takes as long as a short pass."""

    def __init__(self, memory: torch.Tensor, planes: int, rows: int, blocks: int) -> None:
        """The first plane of weights is for temperature 1. The last one is for each row's own temperature."""
        self.weights = memory[: planes * rows * blocks * BLOCK].view(planes, rows, blocks, BLOCK)
        self.plain, self.weight_at = self.weights[0], self.weights.flatten(2).numpy().item
        by_block = torch.empty(planes + 2, rows, blocks)
        self.maxima, self.products = by_block[:2]
        self.masses, self.sums, self.by_block = by_block[2:], by_block[1:], by_block.numpy()


class _Scratch(threading.local):
    def __init__(self) -> None:
        self._memory = torch.empty(0)
        self._buffers: dict[tuple[int, ...], _Buffers] = {}
        self._last: tuple[Floats, Floats, torch.Tensor] | None = None

    def of(self, *shape: int) -> _Buffers:
        if shape not in self._buffers:
            if (size := math.prod(shape) * BLOCK) > len(self._memory):
                self._memory, self._buffers = torch.empty(size), {}
            self._buffers[shape] = _Buffers(self._memory, *shape)
        return self._buffers[shape]

    def in_blocks(self, rows: Floats) -> tuple[Floats, torch.Tensor]:
        """Returns views of the rows. It keeps those of a lone row, since each step of a stream brings the same array."""
        if self._last and self._last[0] is rows:
            return self._last[1:]
        blocks = rows.reshape(len(rows), -1, BLOCK)
        views = blocks, torch.from_numpy(blocks)
        self._last = (rows, *views) if len(rows) == 1 else None
        return views


_scratch = _Scratch()


def scale(temperature: float) -> float:
    """Returns the factor that turns a logit into an exponent of 2."""
    return max(_LOG2_E / temperature, 1e-30)


@functools.lru_cache(64)
def _scales(temperatures: tuple[float, ...]) -> tuple[torch.Tensor, list[list[float]]]:
    """Returns the factors by plane and row, as a tensor and as lists. A greedy row gets temperature 1."""
    own = [scale(each) if each >= GREEDY_BELOW else _LOG2_E for each in temperatures]
    planes = [[_LOG2_E] * len(own)] * (set(own) != {_LOG2_E}) + [own]
    return torch.tensor(planes, dtype=torch.float32)[:, :, None, None], planes


def reduce(rows: Floats, temperatures: Sequence[float], leaders: int = LEADERS) -> list[Reduced | None]:
    """Returns None for a row without a finite maximum. A temperature of 0 says that a row needs no mass."""
    count, size = rows.shape
    if size % BLOCK or not rows.flags.carray:
        given, rows = rows, np.empty((count, size + -size % BLOCK), np.float32)
        rows[:, :size], rows[:, size:] = given, -np.inf
    scales, factors = _scales(tuple(temperatures))
    buffers = _scratch.of(len(factors), count, rows.shape[1] // BLOCK)
    blocks, source = _scratch.in_blocks(rows)
    torch.amax(source, 2, out=buffers.maxima)
    maxima, leaders = buffers.by_block[0].copy(), min(leaders, size)
    tops = [best(blocks[row], maxima[row], leaders) for row in range(count)]
    peaks = [logits.item(0) if len(logits) else math.nan for _, logits in tops]
    # Usual logits need no shift, which saves a pass. Scaling rounds them no more than the model's last step did.
    if any(shifts := [0.0 if abs(peak) <= _TAME else peak for peak in peaks]):
        source = source - torch.tensor(shifts)[:, None, None]
        peaks = [peak - shift for peak, shift in zip(peaks, shifts, strict=True)]
    torch.mul(source, scales, out=buffers.weights)
    for row, factor in enumerate(factors[-1]):
        if abs(peaks[row] * factor) > _SAFE_EXPONENT:
            torch.sub(source[row], peaks[row], out=buffers.weights[-1, row]).mul_(factor)
    torch.sum(buffers.weights.exp2_(), 3, out=buffers.masses)
    firsts = [ids.item(0) if len(ids) else 0 for ids, _ in tops]
    units = [(buffers.weight_at(0, *at), buffers.weight_at(-1, *at)) for at in enumerate(firsts)]
    products, totals, *_ = sums = _add_up(buffers, source, size % BLOCK)

    found: list[Reduced | None] = []
    for row, (unit, own_unit) in enumerate(units):  # These are the weights of the row's likeliest token.
        if not math.isfinite(totals[row] + peaks[row]):
            found.append(None)
            continue
        total, mass = max(totals[row] / unit, 1.0), max(sums[-1][row] / own_unit, 1.0)
        mean = min(products[row] - peaks[row] * totals[row], 0.0) / unit
        shares = buffers.by_block[-1, row].copy() if temperatures[row] >= GREEDY_BELOW else None
        found.append(Reduced(*tops[row], total, mean, mass, shares, blocks[row], maxima[row]))
    return found


def _add_up(buffers: _Buffers, source: torch.Tensor, last_block: int) -> list[list[float]]:
    """Returns each row's sum of weights times logits, and then its sum of weights in each plane."""
    products = buffers.plain.mul_(source)
    if last_block:  # So many of its places hold tokens.
        products[:, -1, last_block:] = 0
    torch.sum(products, 2, out=buffers.products)
    sums: list[list[float]] = torch.sum(buffers.sums, 2).tolist()
    if math.isnan(sum(sums[0])):  # A token at minus infinity gives 0 times infinity.
        sums[0] = products.nan_to_num_(0).sum(2).sum(1).tolist()
    return sums


def _kth(values: Floats, k: int) -> float:
    """Returns the k-th highest value, but no less than the lowest finite number."""
    (ordered := values.copy()).partition(-k)
    return max(ordered.item(-k), _LOWEST)


def best(blocks: Floats, maxima: Floats, k: int) -> tuple[Ids, Floats]:
    """Returns the ids and logits of a row's k best tokens, in order. Among the leaders, the lower id wins a tie."""
    if 2 * k <= len(maxima):
        # The k-th highest logit is at least the k-th highest maximum, which leaves little more than k candidates.
        places = (maxima >= (floor := _kth(maxima, k))).nonzero()[0]
        logits = blocks.take(places, 0).ravel()
    else:
        floor = _kth(logits := blocks.ravel(), k)
        places = None
    found = (logits >= floor).nonzero()[0]
    # NumPy vectorises only the sort that is not stable.
    found = found.take(np.negative(logits.take(found)).argsort(kind="stable" if k <= LEADERS else None)[:k])
    ids = found if places is None else places.take(found // BLOCK) * BLOCK + found % BLOCK
    if len(ids) < k:  # Most tokens are barred, and sorting them would be slow.
        barred = (blocks.ravel()[:k] == -np.inf).nonzero()[0][: k - len(ids)]
        return (ids := np.concatenate([ids, barred])), blocks.take(ids)
    return ids, logits.take(found)
