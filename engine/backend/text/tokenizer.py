"""Turns text into tokens, and tokens into text."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Protocol

# This mark inside a special token's spelling keeps it plain text. No valid string holds a lone surrogate.
_GUARD = "\udfff"
_COMPOSING = {
    "qwen2",
    "qwen35",
    "deepseek-r1-qwen",
}  # Their own tokenizers apply NFC, and llama.cpp does not.


class RawVocabulary(Protocol):
    @property
    def bos(self) -> int | None: ...
    @property
    def eos(self) -> int | None: ...
    @property
    def wants_bos(self) -> bool: ...
    @property
    def pre_tokenizer(self) -> str: ...
    def is_special(self, token: int) -> bool: ...
    def swallows_space(self, token: int) -> bool: ...
    def ends_generation(self, token: int) -> bool: ...
    def pieces(self) -> list[bytes]: ...
    def tokenize(self, text: str) -> list[int]: ...


def unguarded(text: str) -> str:
    return text.replace(_GUARD, "")


def without_last_bytes(text: str, count: int) -> str:
    """Cuts `count` bytes off guarded text. Half a character becomes U+FFFD, as it does in `decode`."""
    end = len(text)
    while end and count > 0:
        end -= 1
        count -= len(unguarded(text[end]).encode())
    return text[:end] + "\ufffd" * (count < 0)


class Tokenizer:
    """A model's tokenizer. It is safe to use from any thread."""

    def __init__(self, raw: RawVocabulary) -> None:
        self._raw = raw
        self.pieces = raw.pieces()
        every = range(len(self.pieces))
        self.special = frozenset(filter(raw.is_special, every))
        self.stop_ids = list(filter(raw.ends_generation, every))
        self.bos, self.eos = raw.bos, raw.eos
        self.leading_bos = raw.bos if raw.wants_bos else None  # Every context must start with this token.
        self._spellings = {self.decode([token]): token for token in self.special if self.pieces[token]}
        longest_first = sorted(self._spellings, key=len, reverse=True)
        self._spelled = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._spelling_start = re.compile(f"(?={self._spelled.pattern}).", re.DOTALL)
        swallowing = [re.escape(text) for text in longest_first if raw.swallows_space(self._spellings[text])]
        self._swallowed = re.compile(rf"({'|'.join(swallowing)})\s+", re.ASCII) if swallowing else None
        self._adds_space = self.decode(raw.tokenize("a")) != "a"

    def guard(self, text: str) -> str:
        """Marks `text` so that `encode` finds no special token in it."""
        return self._spelling_start.sub(lambda match: match[0] + _GUARD, text)

    def normalized(self, text: str) -> str:
        """Returns `text` as the model's tokenizer reads it.

        Some special tokens, such as Phi-3's, swallow the whitespace after them. Qwen's composes accents.
        """
        text = self._swallowed.sub(r"\1", text) if self._swallowed else text
        if self._raw.pre_tokenizer not in _COMPOSING or unicodedata.is_normalized("NFC", text):
            return text
        parts = self._spelled.split(text)
        parts[::2] = [self.guard(unicodedata.normalize("NFC", unguarded(part))) for part in parts[::2]]
        return "".join(parts)

    def spelling_start(self, text: str, index: int) -> int:
        """Returns `index`, or the start of the special token whose spelling it would cut in two."""
        spans = (match.span() for match in self._spelled.finditer(text))
        return next((start for start, end in spans if start < index < end), index)

    def text_size(self, token: int, previous: int | None) -> int:
        """Returns how many bytes of text a token covers, not counting a space that SentencePiece added."""
        piece = self.pieces[token]
        starts_text = previous is None or previous in self.special
        return len(piece) - (self._adds_space and starts_text and piece.startswith(b" "))

    def continues_character(self, token: int) -> bool:
        return b"\x80" <= self.pieces[token][:1] < b"\xc0"

    def encode(self, text: str, continues: bool = False, verbatim: bool = False) -> list[int]:
        """Returns the text's tokens. Spellings of special tokens become their ids, and no BOS is added.

        SentencePiece puts a space before any text. `continues` omits it, for text that extends other text.
        With `verbatim`, the text is not normalized, so the tokens spell exactly its bytes.
        """
        tokens: list[int] = []
        for index, part in enumerate(self._spelled.split(text if verbatim else self.normalized(text))):
            if index % 2:
                tokens.append(self._spellings[part])
            elif part := unguarded(part):
                joined = continues and index == 0 and self._adds_space
                tokens += self._continuation(part) if joined else self._raw.tokenize(part)
        return tokens

    def _continuation(self, text: str) -> list[int]:
        lead = self._raw.tokenize("\0")  # NUL takes the added space, and merges with nothing.
        return self._raw.tokenize("\0" + text)[len(lead) :]

    def vocabulary(self, special: bool) -> tuple[list[int], list[bytes]]:
        """Returns the ids and bytes of the special tokens, or of the ordinary ones. Padding is neither."""
        spelled = (token for token, piece in enumerate(self.pieces) if piece)
        ids = [token for token in spelled if (token in self.special) == special]
        return ids, [self.pieces[token] for token in ids]

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        return self.to_bytes(tokens).decode(errors="replace")
