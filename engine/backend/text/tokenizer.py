"""Turns text into the tokens that the model's Hugging Face tokenizer gives, and tokens into text.

A SentencePiece vocabulary may put a space before text, in one of three forms:

- "legacy": at the start and after each added token, even if the text there begins with a space.
- "always": in the same places, unless the text there begins with a space.
- "first": only at the start, and unless the text begins with a space.

The last two are a step of `normalized`. In the first, a token has one byte more than the text that it covers.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Protocol

from engine.backend.text.template import ChatError, ChatTemplate

MID_TEXT = -1  # As the token before some text, this stands for any ordinary one.

# This mark inside a token's spelling keeps it plain text. No valid string holds a lone surrogate.
_GUARD = "\udfff"
_ESCAPED_GUARD = re.compile(r"(.)\\udfff")
_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=[\W_])")
# The tokenizers of these families apply NFC, and llama.cpp does not.
_COMPOSING = ("qwen2", "qwen35", "deepseek-r1-qwen", "command-r", "mpt", "olmo")


class RawVocabulary(Protocol):
    pre_tokenizer: str
    space_prefix: str  # This is one of the three forms, or "" if the file does not say.

    @property
    def bos(self) -> int | None: ...
    @property
    def eos(self) -> int | None: ...
    @property
    def wants_bos(self) -> bool: ...
    @property
    def chat_template(self) -> str | None: ...
    def is_special(self, token: int) -> bool: ...
    def is_added(self, token: int) -> bool: ...
    def swallows_space(self, token: int) -> bool: ...
    def ends_generation(self, token: int) -> bool: ...
    def pieces(self) -> list[bytes]: ...
    def tokenize(self, text: str) -> list[int]: ...


def unguarded(text: str) -> str:
    return text.replace(_GUARD, "")


def guard_positions(text: str) -> list[int]:
    return [match.start() for match in re.finditer(_GUARD, text)]


def without_last_bytes(text: str, count: int) -> str:
    """Cuts `count` bytes off guarded text. Half a character becomes U+FFFD, as it does in `decode`."""
    end = len(text)
    while end and count > 0:
        end -= 1
        count -= len(unguarded(text[end]).encode())
    return text[:end] + "\ufffd" * (count < 0)


def _any_of(spellings: Iterable[str]) -> str:
    return f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})"


@cache
def _starts_of(spellings: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"(?={_any_of(spellings)}).", re.DOTALL)


class Tokenizer:
    """A model's tokenizer. It is safe to use from any thread.

    A parameter called `previous` is the token before the text, or None if the text is the first.
    """

    def __init__(self, raw: RawVocabulary) -> None:
        self._raw = raw
        self.pieces = raw.pieces()
        self._texts = [*self.pieces, b""]  # The id -1 stands for a vector, which spells nothing.
        every = range(len(self.pieces))
        self.special = frozenset(filter(raw.is_special, every))
        self.stop_ids = list(filter(raw.ends_generation, every))
        self.bos, self.eos = raw.bos, raw.eos
        self.leading_bos = raw.bos if raw.wants_bos else None  # Every context must start with this token.
        added = (token for token in every if token in self.special or raw.is_added(token))
        self._spellings = {self.decode([token]): token for token in added if self.pieces[token]}
        self._added = frozenset(self._spellings.values())
        self._swallowing = frozenset(filter(raw.swallows_space, self._added))
        self._spelled = re.compile(_any_of(self._spellings))
        self._longest = max(map(len, self._spellings), default=0)
        self._special = re.compile(
            _any_of(text for text, token in self._spellings.items() if token in self.special)
        )
        self._special_start = re.compile(f"(?={self._special.pattern}).", re.DOTALL)
        self._marks_spaces = self.decode(raw.tokenize("a\u2581")).endswith(" ")
        self._form = ""
        if self.decode(raw.tokenize("a")) != "a":
            self._form = raw.space_prefix or ("first" if self._template_writes_spaces() else "legacy")

    def _template_writes_spaces(self) -> bool:
        """A template that puts a space after special tokens, as Mistral's do, counts on getting none there."""
        markers = (self.decode([] if token is None else [token]) for token in (self.bos, self.eos))
        messages = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        try:
            text = ChatTemplate(self._raw.chat_template, *markers).render(messages, False, {})
        except ChatError:
            return False
        return any(part.startswith(" ") for part in self._special.split(text)[2::2])

    def guard(self, text: str, markers: tuple[str, ...] = ()) -> str:
        """Marks `text` so that `encode` finds no special token in it, and none of these added tokens."""
        for starts in (self._special_start, *[_starts_of(markers)] * bool(markers)):
            text = starts.sub(lambda match: match[0] + _GUARD, text)
        return text

    def with_guards_unescaped(self, text: str) -> str:
        """Restores the guards that a template has escaped, as it does when it prints a list of texts."""

        def restored(match: re.Match[str]) -> str:
            spelled = self._spelled.match(match[1] + text[match.end() : match.end() + 100])
            return match[1] + _GUARD if spelled and spelled.end() > 1 else match[0]

        return _ESCAPED_GUARD.sub(restored, text) if "\\" in text and "\\udfff" in text else text

    def is_added(self, token: int) -> bool:
        """Returns whether the token is special, or was added to the vocabulary as a whole."""
        return token in self._added

    def spells_special(self, text: str) -> bool:
        return bool(self._special.search(text))

    def ends_special(self, text: str) -> bool:
        return any(match.end() == len(text) for match in self._special.finditer(text))

    def normalized(self, text: str, previous: int | None = None) -> str:
        """Returns `text` as the model's tokenizer reads it."""
        if not (self._swallowing or self._form == "always" or self._has_other_characters(text)):
            # Only the text before the first added token can change, so a long chat need not be split.
            end = found.start() if (found := self._spelled.search(text)) else len(text)
            head = self._normalized(text[:end], previous)
            return text if head == text[:end] else head + text[end:]
        parts = self._spelled.split(text)
        before = [previous, *map(self._spellings.__getitem__, parts[1::2])]
        parts[::2] = map(self._normalized, parts[::2], before)
        return "".join(parts)

    def _has_other_characters(self, text: str) -> bool:
        """Returns whether the tokenizer would read some of the text's characters as others."""
        composes = self._raw.pre_tokenizer in _COMPOSING and not unicodedata.is_normalized("NFC", text)
        return composes or (self._marks_spaces and "\u2581" in text)

    def _normalized(self, text: str, previous: int | None) -> str:
        if previous in self._swallowing:  # Phi-3's special tokens do this.
            text = text.lstrip(" \t\n\r\f\v")
        if self._raw.pre_tokenizer in _COMPOSING and not unicodedata.is_normalized("NFC", text):
            text = self.guard(unicodedata.normalize("NFC", text))
        if self._marks_spaces:  # SentencePiece cannot tell a space from its own mark for one.
            text = text.replace("\u2581", " ")
        due = (self._form == "first" and previous is None) or (
            self._form == "always" and self._starts(previous)
        )
        return f" {text}" if due and text and not text.startswith(" ") else text

    def _starts(self, previous: int | None) -> bool:
        return previous is None or previous in self._added

    def split_added(self, text: str) -> list[str | int]:
        """Returns the ids of the special and added tokens that `text` spells, and the text between them."""
        parts = enumerate(self._spelled.split(text))
        return [self._spellings[part] if index % 2 else part for index, part in parts if part]

    def spelling_start(self, text: str, index: int) -> int:
        """Returns `index`, or the start of the added token whose spelling it would cut in two."""
        border = (
            index  # No spelling lies across this place, so a search from here finds what one from 0 would.
        )
        while (earlier := self._spelling_across(text, border)) is not None:
            border = earlier
        spans = (match.span() for match in self._spelled.finditer(text, border, index + self._longest))
        return next((start for start, end in spans if start < index < end), index)

    def _spelling_across(self, text: str, index: int) -> int | None:
        """Returns the start of the first spelling that lies across `index`, even if another overlaps it."""
        start = max(index - self._longest, 0)
        while (match := self._spelled.search(text, start, index + self._longest)) and match.start() < index:
            if match.end() > index:
                return match.start()
            start = match.start() + 1
        return None

    def covered(self, token: int, previous: int | None) -> bytes:
        """Returns the bytes of normalized text that a token covers."""
        has_prefix = self._form == "legacy" and self._starts(previous) and token not in self._added
        return self._texts[token].removeprefix(b" ") if has_prefix else self._texts[token]

    def text_of(self, tokens: Sequence[int], previous: int | None) -> bytes:
        """This is the inverse of `spell`."""
        return b"".join(map(self.covered, tokens, [previous, *tokens]))

    def continues_character(self, token: int) -> bool:
        return b"\x80" <= self._texts[token][:1] < b"\xc0"

    def encode(self, text: str, previous: int | None = None) -> list[int]:
        """Returns the text's tokens. Spellings of special tokens become their ids, and no BOS is added."""
        return self.spell(self.normalized(text, previous), previous)

    def spell(self, text: str, previous: int | None, prefixed: bool = True) -> list[int]:
        """Encodes text that is normalized already. Unless `prefixed`, the tokens have exactly its bytes."""
        tokens: list[int] = []
        for index, part in enumerate(self._spelled.split(text)):
            if index % 2:
                tokens.append(previous := self._spellings[part])
            elif part:
                tokens += self._plain(part, prefixed and self._form == "legacy" and self._starts(previous))
        return tokens

    def _plain(self, text: str, prefixed: bool) -> list[int]:
        tokens = self._raw.tokenize(unguarded(text)) if prefixed else self._bare(unguarded(text))
        if _GUARD not in text or self._added.isdisjoint(tokens):
            return tokens
        # llama.cpp finds an ordinary added token in any text. So each guarded spelling is cut in two, where
        # its last word ends. Most vocabularies split a text there anyway.
        plain, cuts = unguarded(text), set()
        for count, guard in enumerate(guard_positions(text)):
            if spelled := self._spelled.match(plain, start := max(guard - count - 1, 0)):
                word = _TO_LAST_WORD_END.match(spelled[0])
                cuts.add(start + (word.end() if word else 1))
        parts = (plain[low:high] for low, high in itertools.pairwise([0, *sorted(cuts), None]))
        return [
            token for index, part in enumerate(parts) for token in self._plain(part, prefixed and not index)
        ]

    def _bare(self, text: str) -> list[int]:
        """Tokenizes without llama.cpp's leading space. A NUL takes that space, and merges with nothing."""
        if not self._form:
            return self._raw.tokenize(text)
        return self._raw.tokenize("\0" + text)[len(self._raw.tokenize("\0")) :]

    def detokenize(self, tokens: Sequence[int], previous: int | None = None) -> str:
        """This is the inverse of `encode`, as far as there is one: it leaves out the spaces that were added."""
        if self._form == "legacy":
            return self.text_of(tokens, previous).decode(errors="replace")
        bare = (text := self.decode(tokens)).removeprefix(" ")
        return (
            bare
            if self._form and self.normalized(bare, previous) == self.normalized(text, previous)
            else text
        )

    def vocabulary(self, special: bool) -> tuple[list[int], list[bytes]]:
        """Returns the ids and bytes of the special tokens, or of the ordinary ones. Padding is neither."""
        spelled = (token for token, piece in enumerate(self.pieces) if piece)
        ids = [token for token in spelled if (token in self.special) == special]
        return ids, [self.pieces[token] for token in ids]

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self._texts.__getitem__, tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns all that the tokens spell."""
        return self.to_bytes(tokens).decode(errors="replace")
