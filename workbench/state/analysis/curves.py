"""Computes entropy, surprise and running perplexity along one path of tokens."""

import numpy as np
from numpy.typing import NDArray

from workbench.state.analysis.token_path import Trail
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token

Values = NDArray[np.float64]

NAMES = ("Entropy, bits", "Surprise, bits", "Running perplexity")


class Curves:
    """Each curve is indexed by token position, and holds NaN where the value is not known."""

    def __init__(self) -> None:
        self.trail = Trail()
        self.entropy = self.surprise = self.perplexity = np.empty(0)  # Entropy and surprise are in bits.
        self._scorings = 0

    def follow(self, tip: Token | None) -> bool:
        """Updates the curves for the path that ends at `tip`, and returns whether they have changed."""
        length, kept = len(self.trail.tokens), self.trail.follow(tip)
        if self._scorings != (scorings := RunState.of(tip.branch.run).tree.scorings if tip else 0):
            self._scorings, kept = scorings, 0
        if length == kept == len(self.trail.tokens):
            return False
        added = (token.odds for token in self.trail.tokens[kept:])
        new = [(odds.distribution and odds.distribution.entropy, odds.logprob) for odds in added]
        entropy, logprob = np.array(new, np.float64).reshape(-1, 2).T / np.log(2)
        self.entropy = np.concatenate([self.entropy[:kept], entropy])
        self.surprise = np.concatenate([self.surprise[:kept], 0 - logprob])
        known = ~np.isnan(self.surprise)
        with np.errstate(all="ignore"):
            self.perplexity = np.where(known, np.exp2(np.nancumsum(self.surprise) / known.cumsum()), np.nan)
        return True


def thinned(values: Values, low: int, high: int, most: int) -> tuple[Values, Values]:
    """Returns positions and values from `low` up to `high`. Above `most`, only local extremes are kept."""
    part = np.where(np.isinf(values[low:high]), np.nan, values[low:high])
    if len(part) <= most:
        return np.arange(low, low + len(part), dtype=np.float64), part
    starts = np.linspace(0, len(part), most // 2, endpoint=False).astype(int)
    extremes = np.stack([np.fmin.reduceat(part, starts), np.fmax.reduceat(part, starts)], 1)
    return (low + starts).repeat(2).astype(np.float64), extremes.ravel()
