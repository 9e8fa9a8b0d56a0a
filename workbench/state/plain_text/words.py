"""Adds up the surprise of a text's tokens by word."""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import regex

from workbench.state.plain_text.spans import Span
from workbench.state.tokens.branches import Token

_WORD = regex.compile(r"(?w)\w.*?\b")  # The flag gives Unicode's boundaries, which keep "don't" whole.


class Word(NamedTuple):
    text: str
    spans: list[Span]
    logprob: float  # This is the sum over its tokens.

    @property
    def tokens(self) -> list[Token]:
        return [token for span in self.spans for token in span.tokens]


def most_surprising(text: str, spans: list[Span], count: int) -> list[Word]:
    return heapq.nsmallest(count, _words(text, spans), key=lambda word: word.logprob)


def stretches(text: str, spans: list[Span]) -> list[tuple[int, int, float]]:
    """Returns the start, end and log-probability of each word, and of each known token between the words."""
    words = list(_words(text, spans))
    taken = {span.start for word in words for span in word.spans}
    found = [(word.spans[0].start, word.spans[-1].end, word.logprob) for word in words]
    others = (span for span in spans if span.start not in taken)
    return found + [(span.start, span.end, value) for span in others if (value := span.logprob) is not None]


def perplexity(spans: list[Span]) -> tuple[float, int]:
    """Returns the perplexity of the tokens whose probability is known, and their number."""
    known = [logprob for span in spans for token in span.tokens if (logprob := token.logprob) is not None]
    return math.exp(min(-sum(known) / max(len(known), 1), 700)), len(known)


def _words(text: str, spans: list[Span]) -> Iterator[Word]:
    """Leaves out a word if the probability of one of its tokens is unknown."""
    for start, end, first, last in _places(text, spans) if spans else ():
        known = [logprob for span in spans[first:last] if (logprob := span.logprob) is not None]
        if len(known) == last - first:
            yield Word(text[start:end], spans[first:last], sum(known))


def _places(text: str, spans: list[Span]) -> Iterator[tuple[int, int, int, int]]:
    """Yields each word's range of characters and its range of spans. Words that share a token count as one."""
    place = None
    for word in _WORD.finditer(text, spans[0].start):
        start, end = word.span()
        if end > spans[-1].end:
            break
        first = bisect_right(spans, start, key=lambda span: span.end)
        if place and first < place[3]:
            start, first = place[0], place[2]
        elif place:
            yield place
        place = start, end, first, bisect_left(spans, end, key=lambda span: span.start)
    if place:
        yield place
