"""Defines the measures by which tokens can be coloured."""

import itertools
import math
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from workbench.state.session.run_state import RunState
from workbench.state.spelling import bits, percent
from workbench.state.tokens.branches import Token, logarithm

MEASURES = ("Probability", "Surprise", "Entropy", "Rank", "Latency")
UNCERTAIN_BELOW = 0.5

_MOST_BITS, _WORST_RANK, _SLOWEST = 6, 100, 8  # `_SLOWEST` is a multiple of the usual latency.
_RAREST = 1e-8  # The scale of surprise ends at this probability.


class Scale(NamedTuple):
    """`level` maps a token to a value from 0 (worth a look) to 1, or to None if the measure is unknown."""

    name: str
    low: str
    high: str
    level: Callable[[Token], float | None]
    steep: bool = False  # Few tokens get a low level, so those are painted strongly.


def is_uncertain(token: Token) -> bool:
    return bool(token.odds.distribution) and (token.probability or 0) < UNCERTAIN_BELOW


def surprise_level(logprob: float) -> float:
    """Each factor of ten in the probability takes the same step along the scale."""
    return _falling(max(logprob / math.log(_RAREST), 0))


def _surprise(token: Token) -> float | None:
    """A token outside the recorded ones counts as the last of them, which is at least as likely."""
    if not (distribution := token.odds.distribution):
        return None
    logprob = token.logprob
    return surprise_level(logarithm(distribution.probs[-1]) if logprob is None else logprob)


SURPRISE = Scale("Surprise", percent(_RAREST), "100%", _surprise, steep=True)


def scale_of(measure: str, run: RunState) -> Scale:
    if measure == "Surprise":
        return SURPRISE
    if measure == "Entropy":
        return Scale(measure, f"{_MOST_BITS}+ bits", "0", _entropy)
    if measure == "Rank":
        return Scale(measure, f"{_WORST_RANK}+", "1", _rank)
    if measure == "Latency":
        quick = _usual_milliseconds(run)

        def latency(token: Token) -> float | None:
            seconds = token.latency
            return None if seconds is None else _falling(math.log(max(seconds * 1e3 / quick, 1), _SLOWEST))

        return Scale(measure, f"{quick * _SLOWEST:,}+ ms", f"{quick:,} ms", latency)
    return Scale("Probability", "0", "1", _probability)


def _falling(share: float) -> float:
    return 1 - min(share, 1)


def _probability(token: Token) -> float | None:
    """Returns the probability. A token outside the 32 recorded ones has under 1/32, and counts as 0."""
    return (token.probability or 0.0) if token.odds.distribution else None


def _entropy(token: Token) -> float | None:
    distribution = token.odds.distribution
    return _falling(bits(distribution.entropy) / _MOST_BITS) if distribution else None


def _rank(token: Token) -> float | None:
    return _falling(math.log(token.rank or _WORST_RANK, _WORST_RANK)) if token.odds.distribution else None


def _usual_milliseconds(run: RunState) -> int:
    """Returns the median latency, rounded down to a power of two so that the scale is steady in a run."""
    tokens = (record.token for record in itertools.islice(reversed(run.passes), 200))
    latencies = [token.latency for token in tokens if token and token.latency]
    return 1 << int(math.log2(max(median(latencies or [0]) * 1e3, 1)))
