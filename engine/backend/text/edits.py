"""Turns a change of a conversation's text into the smallest change of its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from engine.backend.text.tokenizer import MID_TEXT, Tokenizer, unguarded

Span = tuple[int, int]


class ChatTokens(NamedTuple):
    """A context's tokens. `picked` is 1 for each that was drawn or appended rather than tokenized."""

    tokens: Sequence[int]
    picked: Sequence[int]


class Content(NamedTuple):
    """This range holds a message's own text."""

    start: int
    end: int
    role: str


class Drawn(NamedTuple):
    """The model generated these tokens for the text that begins at `start`."""

    start: int
    tokens: Sequence[int]
    text: str


class TokenEdit(NamedTuple):
    keep: int
    added: list[int]
    contents: Sequence[Content] = ()  # These ranges count within `added`, and are in order.
    picked: Sequence[Span] = ()  # The model generated the tokens in these ranges of `added`.

    @property
    def length(self) -> int:
        return self.keep + len(self.added)


def common_length(one: str, other: str) -> int:
    if other.startswith(one):
        return len(one)
    low, high = 0, min(len(one), len(other))
    while low < high:  # Comparing halves keeps the work on each character out of Python.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(one[low:middle], low) else (low, middle - 1)
    return low


def _size(text: str) -> int:
    return len(unguarded(text).encode())


class Editor:
    """Computes token edits. `markers` are the ordinary tokens that a user's text must not become."""

    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, ...]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        # These tokens never merge with the text beside them.
        self.borders = tokenizer.special | {tokenizer.spell(each, MID_TEXT)[0] for each in markers}

    def edit(
        self,
        transcript: ChatTokens,
        old: str,
        new: str,
        contents: Sequence[Content] = (),
        drawn: Sequence[Drawn] = (),
    ) -> TokenEdit:
        """Returns the edit that turns the tokens of the text `old` into those of the text `new`.

        `contents` and `drawn` count in the characters of `new`, and are in order.
        """
        tokenizer, tokens = self._tokenizer, transcript.tokens
        done = min(tokenizer.spelling_start(text, common_length(old, new)) for text in (old, new))
        keep, kept_text = self._cut(transcript, _size(old[done:]))
        if tokens and not old and tokenizer.leading_bos is not None:  # Raw text came first, and has the BOS.
            done = len(new) - len(new.removeprefix(tokenizer.decode([tokenizer.leading_bos])))
        before = tokens[keep - 1] if keep else None
        added: list[int] = []
        picked, pending = [], tokenizer.guard(kept_text, self._markers)
        for turn in drawn:
            if turn.start < done:
                continue
            head = tokenizer.spell(pending + new[done : turn.start], added[-1] if added else before)
            previous = (head or added)[-1] if head or added else before
            if tokenizer.text_of(turn.tokens, previous) == unguarded(turn.text).encode():
                added += [*head, *turn.tokens]
                picked.append((len(added) - len(turn.tokens), len(added)))
                pending, done = "", turn.start + len(turn.text)
        added += tokenizer.spell(pending + new[done:], added[-1] if added else before)
        spelled, added = len(added), added if keep else self.with_bos(added)
        shift = len(added) - spelled
        same = 0
        while same < len(added) and keep + same < len(tokens) and added[same] == tokens[keep + same]:
            same += 1
        located = self._located(added[same:], added[same - 1] if same else before, new, contents)
        shifted = [(max(start + shift - same, 0), max(end + shift - same, 0)) for start, end in picked]
        return TokenEdit(keep + same, added[same:], located, shifted)

    def with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._tokenizer.leading_bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def _located(
        self, tokens: list[int], previous: int | None, text: str, contents: Sequence[Content]
    ) -> list[Content]:
        """Turns ranges of `text` into ranges of `tokens`. The two end together, so bytes count from the end."""
        ends = list(accumulate(map(len, map(self._tokenizer.covered, tokens, [previous, *tokens]))))
        located: list[Content] = []
        position, offset = len(text), ends[-1] if ends else 0
        for start, end, role in reversed(contents):
            high = offset - _size(text[end:position])
            position, offset = start, high - _size(text[start:end])
            last = min(bisect_left(ends, high) + 1, located[-1].start if located else len(tokens))
            if high > 0 and (first := bisect_right(ends, offset)) < last:
                located.append(Content(first, last, role))
        return located[::-1]

    def _cut(self, transcript: ChatTokens, outdated: int) -> tuple[int, str]:
        """Takes off the last `outdated` bytes, and the plain text before them, which may merge with new text.

        Returns how many tokens are left, and the text to write again.
        """
        tokenizer, (tokens, picked) = self._tokenizer, transcript
        keep, removed = len(tokens), 0
        while keep:
            last = tokens[keep - 1]
            mid_character = outdated and keep < len(tokens) and tokenizer.continues_character(tokens[keep])
            if removed >= outdated and not mid_character and (last in self.borders or picked[keep - 1]):
                break
            keep -= 1
            removed += len(tokenizer.covered(last, tokens[keep - 1] if keep else None))
        data = tokenizer.text_of(tokens[keep:], tokens[keep - 1] if keep else None)
        return keep, data[: max(removed - outdated, 0)].decode(errors="replace")
