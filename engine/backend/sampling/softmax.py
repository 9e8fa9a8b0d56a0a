"""The model's own distribution over one row of logits.

A `Softmax` begins as a summary of its row. Usual draws need no more than that. It looks at the whole row only
when it is asked about a token outside the likeliest ones.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from engine.backend.sampling import summary
from engine.backend.sampling.summary import BLOCK, LEADERS, Doubles, Ids, Reduced, Summaries
from engine.protocol.values import GREEDY_BELOW, RECORDED, Distribution
from engine.scheduler.work import Floats

# A usual draw concerns a few dozen tokens, for which lists are quicker than arrays.
Tokens = list[int] | Ids
Weights = list[float] | Doubles

_NOT_NUMBERS = "the model's logits are not numbers"
_GROUP_VALUES = 1 << 21  # So many logits are reduced at once, which bounds the scratch memory.
_SHARED_VALUES = 1 << 17  # Fewer logits than this are not worth splitting among threads.


class Softmax:
    """It is valid for as long as its row is."""

    def __init__(
        self,
        fetch: Callable[[], Floats],
        size: int,
        leaders: Ids,
        logits: Floats,
        total: float,
        mean: float,
        top_k: int = RECORDED,
    ) -> None:
        """`fetch` returns the row. The arguments after its `size` are one row of `Summaries`."""
        self._fetch, self.size = fetch, size
        self._leaders: list[int] = leaders.tolist()
        self._leading: list[float] = logits.tolist()
        peak, log_total, exp = self._leading[0], math.log(total), math.exp
        self.peak: float = peak
        self._log_total = log_total
        probs = [exp(logit - peak - log_total) for logit in self._leading[:top_k]]
        entropy = abs(log_total - mean / total)
        self.distribution = Distribution(self._leaders[:top_k], probs, entropy, peak + log_total)
        self._masses = {1.0: total}  # The key is a temperature, as in the next one.
        self._shares: dict[float, Floats] = {}
        self._reduced: Reduced | None = None

    @classmethod
    def of(cls, row: "Floats | Softmax", top_k: int = RECORDED, temperature: float = 0) -> "Softmax":
        """If the mass at a `temperature` will be wanted, naming it here saves a pass."""
        if isinstance(row, Softmax):
            return row
        reduced = summary.reduce(row[None], [temperature], max(top_k, LEADERS))[0] if len(row) else None
        if not reduced:
            raise ArithmeticError(_NOT_NUMBERS)
        return cls._of_reduced(row, reduced, temperature, top_k)

    @classmethod
    def _of_reduced(
        cls, row: Floats, reduced: Reduced, temperature: float, top_k: int = RECORDED
    ) -> "Softmax":
        self = cls(lambda: row, len(row), reduced.ids, reduced.logits, reduced.total, reduced.mean, top_k)
        self._keep(reduced, temperature)
        return self

    @cached_property
    def row(self) -> Floats:
        return self._fetch()

    @cached_property
    def logits(self) -> Floats:
        """The row, shifted so that its largest logit is 0."""
        return self.row - self.peak

    def leading(self, k: int, temperature: float) -> tuple[Tokens, Weights]:
        """Returns the k likeliest tokens, and their weights. The likeliest has the weight 1."""
        if min(k, self.size) <= len(self._leaders):
            peak, scale, exp2 = self.peak, summary.scale(temperature), math.exp2
            return self._leaders[:k], [exp2((logit - peak) * scale) for logit in self._leading[:k]]
        return (ids := self.best(k)), self.weights_of(ids, temperature)

    def best(self, k: int) -> Tokens:
        if (k := min(k, self.size)) <= len(self._leaders):
            return self._leaders[:k]
        reduced = self._reduced or self._reduce(0)
        ids, logits = summary.best(reduced.blocks, reduced.maxima, k)
        if len(self._leaders) == LEADERS and ids[:LEADERS].tolist() != self._leaders:
            ids = ids[np.lexsort((ids, -logits))]  # Ties keep the order that the record has.
        return ids

    def weights_of(self, ids: Tokens | slice, temperature: float) -> Doubles:
        weights: Doubles = np.exp2(
            np.subtract(self.row[ids], self.peak, dtype=float) * summary.scale(temperature)
        )
        return weights

    def mass(self, temperature: float) -> float:
        """Returns the sum of all tokens' weights."""
        if temperature not in self._masses:
            self._reduce(temperature)
        return self._masses[temperature]

    def draw(self, temperature: float, uniform: float) -> int:
        """Draws among all tokens, in the order of their ids. It finds the block first, and then the token in it."""
        if temperature not in self._shares:
            self._reduce(temperature)
        block, rest = find(self._shares[temperature].cumsum(dtype=np.float64), uniform)
        inside = self.weights_of(slice(block * BLOCK, (block + 1) * BLOCK), temperature)
        return block * BLOCK + find(inside.cumsum(), rest)[0]

    def logprob(self, token: int) -> float:
        return self._shifted(token) - self._log_total

    def weight(self, token: int, temperature: float) -> float:
        return math.exp2(self._shifted(token) * summary.scale(temperature))

    def rank(self, token: int) -> int:
        if token in (top := self.distribution.ids):
            return top.index(token) + 1
        if token in self._leaders:
            above = self._leading.index(self._leading[self._leaders.index(token)])
        else:
            above = int(np.count_nonzero(self.row > self.row[token]))
        return max(above, len(top)) + 1

    def _shifted(self, token: int) -> float:
        leaders = self._leaders
        return (self._leading[leaders.index(token)] if token in leaders else self.row.item(token)) - self.peak

    def _reduce(self, temperature: float) -> Reduced:
        (reduced,) = summary.reduce(self.row[None], [temperature], 1)
        assert reduced
        self._keep(reduced, temperature)
        return reduced

    def _keep(self, reduced: Reduced, temperature: float) -> None:
        self._reduced = reduced
        if reduced.shares is not None:
            self._shares[temperature] = reduced.shares
            self._masses.setdefault(temperature, reduced.mass)


def find(cumulative: Weights, uniform: float) -> tuple[int, float]:
    """Returns the index that a uniform number picks among cumulative weights, and where it falls in that weight."""
    total = float(cumulative[-1])
    point = min(uniform * total, math.nextafter(total, 0))
    index = bisect_right(cumulative, point)
    low = float(cumulative[index - 1]) if index else 0.0
    return index, (point - low) / (float(cumulative[index]) - low)


def survey(rows: Floats, temperatures: Sequence[float], threads: int) -> list[Softmax | None]:
    """Returns each row's softmax, or None for a row without a finite maximum. A batch changes no probability."""
    found: list[Reduced | None] = []
    step = max(_GROUP_VALUES // rows.shape[1], 1)
    if shares := threads > 1 and rows.size >= _SHARED_VALUES:
        torch.set_num_threads(threads)  # torch shares ggml's OpenMP threads, which are still awake.
    try:
        for low in range(0, len(rows), step):
            group = rows if step >= len(rows) else rows[low : low + step]
            found += summary.reduce(group, temperatures[low : low + step])
    finally:
        if shares:
            torch.set_num_threads(1)
    return [
        Softmax._of_reduced(rows[at], each, temperatures[at]) if each else None
        for at, each in enumerate(found)
    ]


def of_summaries(
    found: Summaries, fetch: Callable[[int], Floats], size: int, temperatures: Sequence[float]
) -> list[Softmax | None]:
    """Does the same for rows that a device has reduced. `fetch` brings one of them to the host."""
    each: list[Softmax | None] = []
    for index, (ids, logits, total, mean, mass) in enumerate(zip(*found, strict=True)):
        one = None
        if math.isfinite(total + mean):
            one = Softmax(partial(fetch, index), size, ids, logits, float(total), float(mean))
            if temperatures[index] >= GREEDY_BELOW:
                one._masses[temperatures[index]] = float(mass)
        each.append(one)
    return each
