"""Finds the characters of a text that each of its tokens stands for."""

import codecs
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workbench.state.tokens.branches import Token

# A Qt text box would take each of these for a line end, and would not give it back.
_EDITABLE = str.maketrans({"\r": "", "\u2028": "\n", "\u2029": "\n", "\ufdd0": "\ufffd", "\ufdd1": "\ufffd"})


class Span(NamedTuple):
    """Whole characters, and their tokens. There are several tokens only if they share a character."""

    start: int
    end: int
    tokens: list[Token]

    @property
    def logprob(self) -> float | None:
        known = [logprob for token in self.tokens if (logprob := token.logprob) is not None]
        return sum(known) if len(known) == len(self.tokens) else None


def editable(text: str) -> str:
    return text.translate(_EDITABLE)


def rarest(tokens: Iterable[Token]) -> Token:
    return min(tokens, key=lambda token: token.logprob or 0)


def whole_characters(tokens: Iterable[Token]) -> Iterator[tuple[list[Token], str]]:
    """Yields groups of tokens with their text. Last tokens that end inside a character are left out."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    group, text = list[Token](), ""
    for token in tokens:
        group.append(token)
        text += decoder.decode(token.piece)
        if not decoder.getstate()[0]:
            yield group, editable(text)
            group, text = [], ""


def end_of(piece: str, text: str, start: int) -> int:
    """Returns where a piece ends that begins at `start`. Its tokenizer may have changed spaces and accents."""
    if text.startswith(piece, start):
        return start + len(piece)
    end, wanted = start, _weight(piece)
    while wanted > 0 and end < len(text):
        wanted -= _weight(text[end])
        end += 1
    return end


def _weight(text: str) -> int:
    """Counts the characters that no tokenizer adds or drops. SentencePiece takes U+2581 for a space."""
    return sum(not each.isspace() and each != "\u2581" for each in unicodedata.normalize("NFD", text))
