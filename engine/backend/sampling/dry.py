"""Computes the DRY penalty, which weakens each token that would go on with a repeat of earlier text.

A *match* is an earlier stretch of the context that equals the context's end. The matches are kept from one
token to the next, so a step costs one vectorised comparison with the context and no Python loop over it.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.protocol.values import Dry


class Repeats:
    """Follows the matches of one context. A match does not reach back past the token that ends a breaker."""

    def __init__(self, dry: Dry, breakers: list[str], pieces: list[bytes], context: Sequence[int]) -> None:
        self._dry, self._pieces = dry, pieces
        self._breakers = spelled = [breaker.encode() for breaker in breakers]
        self._longest = max(map(len, spelled), default=0)
        self._breaks = functools.cache(lambda token: any(each in pieces[token] for each in spelled))
        self._tokens, self._count = np.array([*context, 0], np.int32), len(context)
        # Each match ends just before one of these positions. The positions rise.
        self._ends = np.flatnonzero(self._tokens[: max(self._count - 1, 0)] == self._tokens[-2:][0]) + 1
        self._lengths = np.array(_match_lengths(context, self._ends.tolist()), np.intp)
        for back in range(self._lengths.max(initial=0)):
            if self._ends_breaker(self._count - 1 - back):
                self._lengths.clip(max=back, out=self._lengths)
                break

    def add(self, token: int) -> None:
        if self._count == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * self._count)
        self._tokens[self._count] = token
        places = np.flatnonzero(self._tokens[: self._count] == token)
        lengths = np.ones(len(places), np.intp)
        extended = np.flatnonzero(self._tokens[self._ends] == token)
        lengths[places.searchsorted(self._ends[extended])] += self._lengths[extended]
        self._ends, self._lengths = places + 1, lengths * (not self._ends_breaker(self._count))
        self._count += 1

    def penalties(self) -> tuple[list[int], NDArray[np.float64]]:
        """Returns the tokens that would extend a match, and what to take off their logits. That may be inf."""
        dry = self._dry
        long = self._lengths >= dry.allowed_length
        longest = np.zeros(len(self._pieces) if long.any() else 0, np.intp)
        np.maximum.at(longest, self._tokens[self._ends[long]], self._lengths[long])
        tokens = [token for token in np.flatnonzero(longest > 0).tolist() if not self._breaks(token)]
        with np.errstate(over="ignore"):
            return tokens, dry.multiplier * np.power(float(dry.base), longest[tokens] - dry.allowed_length)

    def _ends_breaker(self, position: int) -> bool:
        """A breaker may lie inside the token at this position, or begin in the tokens before it."""
        *before, last = self._tokens[max(position - self._longest, 0) : position + 1].tolist()
        head = b"".join(self._pieces[token] for token in before)
        text = head + self._pieces[last]
        return any(text.find(each, max(len(head) - len(each) + 1, 0)) >= 0 for each in self._breakers)


def _match_lengths(tokens: Sequence[int], ends: list[int]) -> list[int]:
    """Returns the length of the match at each of `ends`. This is the Z algorithm, so it takes linear time."""
    size = len(tokens)
    lengths: dict[int, int] = {}
    low = high = size  # `tokens[low:high]` is the match that reaches furthest back so far.
    for end in reversed(ends):
        length = min(lengths.get(end + size - high, 0), end - low) if end > low else 0
        while length < end and tokens[end - 1 - length] == tokens[size - 1 - length]:
            length += 1
        lengths[end] = length
        if end - length < low:
            low, high = end - length, end
    return [lengths[end] for end in ends]
