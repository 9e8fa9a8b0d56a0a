"""Computes means and their 95% confidence intervals."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple

Kind = Literal["rate", "share", "amount"]  # A rate's values are 0 or 1, and a share's lie from 0 to 1.

_LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + _LEVEL) / 2)
_MOST_SUMMED = 100  # With more degrees of freedom, the series in `student` is right to nine digits.


class Interval(NamedTuple):
    low: float
    high: float


def kind_of(value: float) -> Kind:
    return "rate" if value in (0, 1) else "share" if 0 < value < 1 else "amount"


@dataclass(slots=True)
class Mean:
    count: int = 0
    total: float = 0.0
    _squares: float = 0.0  # This sums the squared deviations, by Welford's method.

    @property
    def value(self) -> float:
        return self.total / self.count

    def add(self, number: float) -> None:
        deviation = number - self.value if self.count else 0
        self.count += 1
        self.total += number
        self._squares += deviation * deviation * (self.count - 1) / self.count

    def interval(self, kind: Kind) -> Interval | None:
        """Returns Wilson's interval for a rate, and otherwise Student's, which needs two values."""
        count, mean = self.count, self.value
        if kind == "rate":
            weight = _Z**2 / count
            centre = (mean + weight / 2) / (1 + weight)
            half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
            return Interval(centre - half if mean > 0 else 0.0, centre + half if mean < 1 else 1.0)
        if count < 2 or not math.isfinite(self._squares):
            return None
        half = student(count - 1) * math.sqrt(self._squares / (count - 1) / count)
        if kind == "share":
            return Interval(max(mean - half, 0.0), min(mean + half, 1.0))
        return Interval(mean - half, mean + half)


@functools.lru_cache(1024)
def student(freedom: int) -> float:
    """Returns the t that 95% of Student's distribution lies within. Many degrees use the Cornish-Fisher series."""
    if freedom > _MOST_SUMMED:
        z = _Z
        terms = (
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
            (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
        )
        return z + sum(term / float(freedom) ** power for power, term in enumerate(terms, 1))
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _mass_within(middle, freedom) < _LEVEL else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _mass_within(angle: float, freedom: int) -> float:
    """Returns the probability that |t| is below sqrt(freedom) * tan(angle). It is a finite sum of cosines."""
    odd, cosine = freedom % 2, math.cos(angle)
    total, term = 0.0, cosine if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
