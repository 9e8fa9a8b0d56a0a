"""Chooses the range of an axis."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench.figures.data import Axis

_MARGIN = 0.05


def range_of(axis: Axis, values: Sequence[ArrayLike]) -> tuple[float, float]:
    """Returns the axis' own bounds, or else the values' range with a margin.

    The margin crosses 0 only if the values do. If they lie from 0 to 1, it does not pass 1 either.
    """
    numbers = np.concatenate([np.ravel(np.asarray(each, float)) for each in values] or [np.empty(0)])
    numbers = numbers[np.isfinite(numbers)]
    least, most = (float(numbers.min()), float(numbers.max())) if len(numbers) else (0.0, 1.0)
    least, most = least if axis.low is None else axis.low, most if axis.high is None else axis.high
    margin = _MARGIN * (most - least) if most - least > 1e-12 * abs(most) else abs(most) / 10 or 1
    low = max(least - margin, 0) if least >= 0 else least - margin
    ceiling = 0 if least < 0 >= most else 1 if 0 <= least < most <= 1 else np.inf
    return low if axis.low is None else axis.low, min(
        most + margin, ceiling
    ) if axis.high is None else axis.high
