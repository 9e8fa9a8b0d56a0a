"""Entropy, surprise and running perplexity along one path."""

import numpy as np
from numpy.typing import NDArray

from workbench.state.analysis.trail import Trail
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token

Values = NDArray[np.float64]


class Curves:
    """Each is indexed by position, and NaN where the value is not known."""

    def __init__(self) -> None:
        self.trail = Trail()
        self.entropy = self.surprise = self.perplexity = np.empty(0)  # the first two in bits
        self._scorings = 0

    def follow(self, tip: Token | None) -> bool:
        """Says whether they have changed."""
        length, kept = len(self.trail.tokens), self.trail.follow(tip)
        if self._scorings != (scorings := RunState.of(tip.branch.run).tree.scorings if tip else 0):
            self._scorings, kept = scorings, 0
        if length == kept == len(self.trail.tokens):
            return False
        new = [
            (token.distribution and token.distribution.entropy, token.logprob)
            for token in self.trail.tokens[kept:]
        ]
        entropy, logprob = np.array(new, np.float64).reshape(-1, 2).T / np.log(2)
        self.entropy = np.concatenate([self.entropy[:kept], entropy])
        self.surprise = np.concatenate([self.surprise[:kept], 0 - logprob])
        known = ~np.isnan(self.surprise)
        with np.errstate(all="ignore"):
            self.perplexity = np.where(known, np.exp2(np.nancumsum(self.surprise) / known.cumsum()), np.nan)
        return True


def thinned(values: Values, low: int, high: int, most: int) -> tuple[Values, Values]:
    """Positions and values from `low` up to `high`. Of too many, each stretch keeps its extremes."""
    part = np.where(np.isinf(values[low:high]), np.nan, values[low:high])
    if len(part) <= most:
        return np.arange(low, low + len(part), dtype=np.float64), part
    starts = np.linspace(0, len(part), most // 2, endpoint=False).astype(int)
    extremes = np.stack([np.fmin.reduceat(part, starts), np.fmax.reduceat(part, starts)], 1)
    return (low + starts).repeat(2).astype(np.float64), extremes.ravel()
