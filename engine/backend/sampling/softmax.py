"""The model's own distribution over one row of logits.

A `Softmax` begins as a summary of its row. Usual draws need no more than that. It looks at the whole row only
when it is asked about a token outside the likeliest ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch

from engine.backend.sampling import summary
from engine.backend.sampling.summary import BLOCK, LEADERS, Doubles, Ids, Summaries, Sums
from engine.protocol.values import GREEDY_BELOW, RECORDED, Distribution
from engine.scheduler.work import Floats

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
        self._fetch, self.size, self._leaders, self.top = fetch, size, leaders, leaders[:top_k]
        self.peak = peak = logits.item(0)
        self._leading: Doubles = np.subtract(logits, peak, dtype=np.float64)
        self._log_total = log_total = math.log(total)
        probs = np.exp(self._leading[:top_k] - log_total).tolist()
        entropy = abs(log_total - mean / total)
        self.distribution = Distribution(self.top.tolist(), probs, entropy, peak + log_total)
        self._masses = {1.0: total}  # The key is a temperature, as in the next two.
        self._block_masses: dict[float, Floats] = {}
        self._weights: dict[float, Floats] = {}
        self._blocks: tuple[Floats, Floats] | None = None  # These are the row's blocks and their maxima.

    @classmethod
    def of(cls, row: "Floats | Softmax", top_k: int = RECORDED, temperature: float = 0) -> "Softmax":
        """If the mass at a `temperature` will be wanted, naming it here saves a pass."""
        if isinstance(row, Softmax):
            return row
        sums = summary.reduce(row[None], [temperature]) if len(row) else None
        if not (found := sums and cls._of_sums(row, sums, 0, temperature, top_k)):
            raise ArithmeticError(_NOT_NUMBERS)
        return found

    @classmethod
    def _of_sums(
        cls, row: Floats, sums: Sums, index: int, temperature: float, top_k: int = RECORDED
    ) -> "Softmax | None":
        if not math.isfinite(total := sums.totals[index]):
            return None
        blocks = sums.blocks[index], sums.maxima[index]
        ids = summary.best(*blocks, min(max(top_k, LEADERS), len(row)))
        self = cls(lambda: row, len(row), ids, row[ids], total, sums.means[index], top_k)
        self._blocks = blocks
        if sums.masses is not None and temperature >= GREEDY_BELOW:
            self._block_masses[temperature] = sums.masses[index]
        return self

    @cached_property
    def row(self) -> Floats:
        return self._fetch()

    @cached_property
    def logits(self) -> Floats:
        """The row, shifted so that its largest logit is 0."""
        return self.row - self.peak

    def leading(self, k: int, temperature: float) -> tuple[Ids, Doubles]:
        """Returns the k likeliest tokens, and their weights. The likeliest has the weight 1."""
        if k <= len(self._leaders):
            return self._leaders[:k], np.exp2(self._leading[:k] * summary.scale(temperature))
        return (ids := self.best(k)), self.weights_of(ids, temperature)

    def best(self, k: int) -> Ids:
        if (k := min(k, self.size)) <= len(self._leaders):
            return self._leaders[:k]
        ids = summary.best(*(self._blocks or self._reduce(0)), k)
        if len(self._leaders) == LEADERS and not np.array_equal(ids[:LEADERS], self._leaders):
            ids = ids[np.lexsort((ids, -self.row[ids]))]  # Ties keep the order that the record has.
        return ids

    def weights_of(self, ids: Ids | slice, temperature: float) -> Doubles:
        weights: Doubles = np.exp2(
            np.subtract(self.row[ids], self.peak, dtype=float) * summary.scale(temperature)
        )
        return weights

    def mass(self, temperature: float) -> float:
        """Returns the sum of all tokens' weights."""
        if temperature not in self._masses:
            self._masses[temperature] = summary.add_up(self._by_block(temperature)[None])[0]
        return self._masses[temperature]

    def weights(self, temperature: float) -> Floats:
        if temperature not in self._weights:
            scaled = torch.from_numpy(self.logits) * summary.scale(temperature)
            self._weights[temperature] = scaled.exp2_().numpy()
        return self._weights[temperature]

    def draw(self, temperature: float, uniform: float) -> int:
        """Draws among all tokens, in the order of their ids. It finds the block first, and then the token in it."""
        block, rest = find(self._by_block(temperature).cumsum(dtype=np.float64), uniform)
        inside = self.weights_of(slice(block * BLOCK, (block + 1) * BLOCK), temperature)
        return block * BLOCK + find(inside.cumsum(), rest)[0]

    def logprob(self, token: int) -> float:
        return self._shifted(token) - self._log_total

    def weight(self, token: int, temperature: float) -> float:
        return math.exp2(self._shifted(token) * summary.scale(temperature))

    def rank(self, token: int) -> int:
        ids = self.distribution.ids
        if token in ids:
            return ids.index(token) + 1
        is_leader = token in self._leaders
        above = self._leading > self._shifted(token) if is_leader else self.row > self.row[token]
        return max(int(np.count_nonzero(above)), len(ids)) + 1

    def _shifted(self, token: int) -> float:
        if token in (ids := self.distribution.ids):
            return self._leading.item(ids.index(token))
        if len(places := (self._leaders == token).nonzero()[0]):
            return self._leading.item(places.item())
        return self.row.item(token) - self.peak

    def _by_block(self, temperature: float) -> Floats:
        if temperature not in self._block_masses:
            self._reduce(temperature)
        return self._block_masses[temperature]

    def _reduce(self, temperature: float) -> tuple[Floats, Floats]:
        sums = summary.reduce(self.row[None], [temperature])
        if sums.masses is not None:
            self._block_masses[temperature] = sums.masses[0]
        self._blocks = sums.blocks[0], sums.maxima[0]
        return self._blocks


def find(cumulative: Doubles, uniform: float) -> tuple[int, float]:
    """Returns the index that a uniform number picks among cumulative weights, and where it falls in that weight."""
    total = cumulative.item(-1)
    point = min(uniform * total, math.nextafter(total, 0))
    index = int(cumulative.searchsorted(point, "right"))
    low = cumulative.item(index - 1) if index else 0.0
    return index, (point - low) / (cumulative.item(index) - low)


def survey(rows: Floats, temperatures: Sequence[float], threads: int) -> list[Softmax | None]:
    """Returns each row's softmax, or None for a row without a finite maximum. A batch changes no probability."""
    found: list[Softmax | None] = []
    step = max(_GROUP_VALUES // rows.shape[1], 1)
    if shares := threads > 1 and rows.size >= _SHARED_VALUES:
        torch.set_num_threads(threads)  # torch shares ggml's OpenMP threads, which are still awake.
    try:
        groups = [
            (low, summary.reduce(rows[low : low + step], temperatures[low : low + step]))
            for low in range(0, len(rows), step)
        ]
    finally:
        if shares:
            torch.set_num_threads(1)
    for low, sums in groups:
        for index in range(len(sums.totals)):
            found.append(Softmax._of_sums(rows[low + index], sums, index, temperatures[low + index]))
    return found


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
