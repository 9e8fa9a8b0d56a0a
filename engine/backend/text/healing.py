"""Token healing: a prompt may end inside the token that the model would have used there."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property

from engine.backend.text.tokenizer import Tokenizer

MOST_HEALED = 4  # So many of a prompt's tokens can be drawn again.


class Healer:
    """Its first use sorts the vocabulary, so call it off the event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _sorted(self) -> list[int]:
        pieces = self._tokenizer.pieces
        return sorted(filter(self._is_text, range(len(pieces))), key=pieces.__getitem__)

    def count(self, tokens: Sequence[int]) -> int:
        """Returns how many of the last tokens spell the start of a longer token. They are whole characters."""
        for start in range(len(tokens)):
            tail = tokens[start:]
            text = self._tokenizer.to_bytes(tail)
            is_whole = text.decode(errors="ignore").encode() == text
            if is_whole and all(map(self._is_text, tail)) and any(True for _ in self._longer(text)):
                return len(tail)
        return 0

    def candidates(self, removed: Sequence[int]) -> list[int]:
        """Returns the tokens that may stand for the first of `removed`: itself, or one that outgrows them all.

        Any other start of their text would split it in a way that the model has never seen.
        """
        return [removed[0], *self._longer(self._tokenizer.to_bytes(removed))]

    def _longer(self, text: bytes) -> Iterator[int]:
        pieces = self._tokenizer.pieces
        first = bisect_left(self._sorted, text + b"\0", key=pieces.__getitem__)
        later = map(self._sorted.__getitem__, range(first, len(self._sorted)))
        return itertools.takewhile(lambda token: pieces[token].startswith(text), later)

    def _is_text(self, token: int) -> bool:
        return bool(self._tokenizer.pieces[token]) and not self._tokenizer.is_added(token)
