"""Computes the model's own distribution from rows of logits.

torch does the sums, and the exponentials in base 2, which takes half the time of a softmax. For a single row, the other
steps use NumPy views of the same memory. The reason is that a decode step empties the processor's caches,
after which every further kind of torch call costs tens of microseconds.
"""

import math
import timeit
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from engine.protocol.values import GREEDY_BELOW, RECORDED, Distribution
from engine.scheduler.work import Floats

Ids = NDArray[np.intp]

_GROUPS = 1024
_LEADERS = 2 * RECORDED  # So many of the likeliest are sorted at once, which serves a usual top-k too.
_LOG2_E = 1 / math.log(2)
_NOT_NUMBERS = "the model's logits are not numbers"
_LOWEST = float(np.finfo(np.float32).min)
_BLOCK_VALUES = 1 << 21  # A Surveyor handles at most this many logits at once.


@dataclass(init=False, repr=False, eq=False, slots=True)
class Softmax:
    """The softmax of one row. `logits` are shifted so that the largest is 0, for the entropy's precision."""

    logits: Floats
    peak: float  # This was the largest logit before the shift.
    top: Ids
    distribution: Distribution
    _leaders: Ids
    _floors: Floats | None
    _log_total: float
    _weights: Floats
    _temperature: float
    _total: float

    @classmethod
    def of(cls, row: "Floats | Softmax", top_k: int = RECORDED) -> "Softmax":
        if isinstance(row, Softmax):
            return row
        self = cls()
        self._floors = floors = _floors(row)
        self._leaders = _top(row, max(top_k, _LEADERS), floors)
        self.top = top = self._leaders[:top_k]
        self.peak = peak = float(row[top[0]]) if len(top) else math.nan
        if not math.isfinite(peak):
            raise ArithmeticError(_NOT_NUMBERS)
        self.logits = logits = row - peak
        if floors is not None:
            floors -= peak
        self._weights, self._temperature = np.empty_like(row), math.nan
        weights, total = self.at(1.0)
        if math.isnan(total):
            raise ArithmeticError(_NOT_NUMBERS)
        leading, self._temperature = weights[top], math.nan
        with np.errstate(invalid="ignore"):
            weights *= logits
        if math.isnan(mean := _sum(weights)):  # A token at minus infinity gives 0 times infinity.
            mean = _sum(np.fmin(weights, 0, weights))
        self._describe(leading, total, mean)
        return self

    def _describe(self, leading: Floats, total: float, mean: float) -> None:
        """Sets `distribution`, from weights at temperature 1. `mean` sums each weight times its logit."""
        self._log_total = log_total = math.log(total)
        probs = np.divide(leading, total, dtype=np.float64).tolist()
        entropy = abs(log_total - mean / total)
        self.distribution = Distribution(self.top.tolist(), probs, entropy, self.peak + log_total)

    def at(self, temperature: float) -> tuple[Floats, float]:
        """Returns the weights and their sum. The next call overwrites them, because new memory is slow."""
        if temperature != self._temperature:
            self._temperature = temperature
            np.multiply(self.logits, _scale(temperature), self._weights)
            self._total = torch.from_numpy(self._weights).exp2_().sum().item()
        return self._weights, self._total

    def weights_of(self, ids: Ids, temperature: float) -> Floats:
        weights: Floats = np.exp2(self.logits[ids] * _scale(temperature))
        return weights

    def best(self, k: int) -> Ids:
        return self._leaders[:k] if k <= len(self._leaders) else _top(self.logits, k, self._floors)

    def logprob(self, token: int) -> float:
        return self.logits.item(token) - self._log_total

    def rank(self, token: int) -> int:
        ids = self.distribution.ids
        if token in ids:
            return ids.index(token) + 1
        return max(int(np.count_nonzero(self.logits > self.logits[token])), len(ids)) + 1


class Surveyor:
    """Computes the `Softmax` of many rows in a few torch calls, which use all threads or a GPU."""

    def __init__(self, size: int, threads: int) -> None:
        self.capacity = _BLOCK_VALUES // size if size >= _GROUPS else 0
        self.device = torch.device("cpu")
        self._threads = threads
        self._logits, self._weights = torch.empty((2, self.capacity, size))

    def consider(self, device: torch.device) -> None:
        """Moves the work to `device` if a trial shows that it is quicker there, copies included."""
        if not self.capacity:
            return
        rows = np.random.default_rng(0).standard_normal(self._logits.shape, np.float32)

        def seconds(candidate: torch.device) -> float:
            self.device = candidate
            try:
                return min(timeit.repeat(lambda: self.survey(rows, [0.8] * len(rows)), number=1, repeat=4))
            except (RuntimeError, AssertionError):  # torch has no driver, kernels or memory for the device.
                return math.inf

        self.device = min((self.device, device), key=seconds)

    def survey(self, rows: Floats, temperatures: Sequence[float]) -> list[Softmax | None]:
        """Returns each row's softmax, valid until the next call, or None for a row that is not all finite.

        A temperature of 0 says that no weights are wanted for that row. With two rows or more, torch adds up each
        on one thread, in the same order as `Softmax.of`. So a batch changes no probability.
        """
        count, size = rows.shape
        source, logits, weights = torch.from_numpy(rows), self._logits[:count], self._weights[:count]
        whole = size - size % _GROUPS
        torch.set_num_threads(self._threads)  # torch shares ggml's OpenMP threads, which are still awake.
        try:
            floors = np.sort(source[:, :whole].view(count, -1, _GROUPS).amax(1).numpy())
            peaks = floors[:, -1:].copy()
            if whole < size:
                np.maximum(peaks, rows[:, whole:].max(1, keepdims=True), out=peaks)
            if not np.isfinite(peaks).all():
                return [None] * count
            floors -= peaks
            shifted = torch.sub(source, torch.from_numpy(peaks), out=logits).numpy()
            leaders = [_top(row, _LEADERS, own) for row, own in zip(shifted, floors, strict=True)]
            tops = [each[:RECORDED] for each in leaders]
            scores, ids = (torch.from_numpy(each).to(self.device) for each in (shifted, np.array(tops)))
            work = weights if self.device.type == "cpu" else torch.empty_like(scores)
            leading = torch.mul(scores, _LOG2_E, out=work).exp2_().gather(1, ids).cpu().numpy()
            totals, means = work.sum(1).tolist(), work.mul_(scores).sum(1).tolist()
            masses = totals
            if drawn := max(temperatures) >= GREEDY_BELOW:
                scales = np.array([[_scale(max(each, GREEDY_BELOW))] for each in temperatures], np.float32)
                factors = torch.from_numpy(scales).to(self.device)
                masses = torch.mul(scores, factors, out=work).exp2_().sum(1).tolist()
                weights.copy_(work)
        finally:
            torch.set_num_threads(1)  # A single row is too small to split among threads.
        found: list[Softmax | None] = []
        for index, own in enumerate(weights.numpy()):
            one = Softmax()
            one.logits, one.top, one._weights, one._floors = shifted[index], tops[index], own, floors[index]
            one._temperature, one._total = temperatures[index] if drawn else math.nan, masses[index]
            one.peak, one._leaders = peaks.item(index), leaders[index]
            one._describe(leading[index], totals[index], means[index])
            found.append(None if math.isnan(means[index]) else one)
        return found


def _sum(row: Floats) -> float:
    return torch.from_numpy(row).sum().item()


def _scale(temperature: float) -> float:
    return max(_LOG2_E / temperature, 1e-30)


def _floors(logits: Floats) -> Floats | None:
    """Returns the maxima of disjoint groups, rising. The k-th largest logit is at least the k-th of them."""
    size = len(logits)
    if size < _GROUPS:
        return None
    maxima: Floats = logits[: size - size % _GROUPS].reshape(-1, _GROUPS).max(0)
    maxima.sort()
    return maxima


def _top(logits: Floats, k: int, floors: Floats | None) -> Ids:
    """Returns the ids of the k highest logits, best first. In greedy decoding the lower id wins a tie."""
    # A floor leaves little more than k candidates, which is several times faster than `topk`.
    pool = floors if floors is not None and k <= _GROUPS // 2 else np.sort(logits)
    floor = pool.item(-min(k, len(logits)))
    candidates: Ids = (logits >= max(floor, _LOWEST)).nonzero()[0]
    if floor == -math.inf and len(candidates) < k:  # Most tokens are barred, and sorting them would be slow.
        candidates = np.concatenate([candidates, (logits == floor).nonzero()[0][:k]])
    # NumPy vectorises only the sort that is not stable.
    order = (-logits[candidates]).argsort(kind="stable" if k <= _LEADERS else None)
    return candidates[order[:k]]
