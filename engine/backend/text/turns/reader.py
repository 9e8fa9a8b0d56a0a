"""Parses a turn from its tokens. Where a marker is a token, other tokens that spell it are only text."""

import codecs
import itertools
from collections.abc import Sequence
from typing import Any

from engine.backend.text.tokenizer import Tokenizer, unguarded
from engine.backend.text.turns import scanner
from engine.backend.text.turns.format import TurnFormat
from engine.backend.text.turns.parser import Part, TurnParser
from engine.backend.text.turns.schemas import Tools

_QUICK_TOKENS = 4096  # Parsing a turn of this length takes about as long as a trip to another thread.


class TurnReader:
    """Reads the tokens that follow `before`. It does no work until then. Two threads must not use it at once."""

    def __init__(self, turns: TurnFormat, tokenizer: Tokenizer, tools: Tools, before: Sequence[int]) -> None:
        self.repeated = 0  # So many of the next bytes have been read already, in other tokens.
        self.tools = tools  # They can be changed until the first tokens are read.
        self._turns, self._tokenizer, self._before = turns, tokenizer, before
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # This may be the start of a marker's spelling.
        self._length = len(before)
        self._prefix: str | None = None
        self._parser: TurnParser | None = None

    @property
    def prefix(self) -> str:
        """The guarded text of the tokens before."""
        if self._prefix is None:
            self._prefix = self._text(self._before, 0, True)
        return self._prefix

    @property
    def thinking(self) -> bool:
        """Whether the text ended inside the reasoning at the latest `read`."""
        return bool(self._parser and self._parser.thinking)

    def is_quick(self, count: int) -> bool:
        """Returns whether the event loop can afford to read so many more tokens itself."""
        return self._length + count <= _QUICK_TOKENS and scanner.is_loaded()

    def read(self, tokens: Sequence[int], ends: bool) -> list[Part]:
        """Returns the parts that the tokens have made certain. If the turn `ends`, that is all the rest."""
        self._parser = parser = self._parser or self._turns.parser(self.prefix, self.tools)
        self._length += len(tokens)
        skipped = min(self.repeated, len(self._tokenizer.to_bytes(tokens))) if self.repeated else 0
        self.repeated -= skipped
        parts = parser.feed(self._text(tokens, skipped, ends))
        return [(kind, _unguarded(value)) for kind, value in (parts + parser.finish() if ends else parts)]

    def _text(self, tokens: Sequence[int], skipped: int, ends: bool) -> str:
        tokenizer, certain = self._tokenizer, ""
        for is_added, group in itertools.groupby(tokens, tokenizer.is_added):
            data = tokenizer.to_bytes(group)
            text, skipped = self._decoder.decode(data[skipped:]), max(skipped - len(data), 0)
            if is_added:
                certain, self._held = certain + tokenizer.guard(self._held, self._turns.markers) + text, ""
            else:
                self._held += text
        held = self._held
        starts = range(len(held) if ends else max(len(held) - self._longest_marker, 0), len(held))
        cut = next((start for start in starts if self._may_be_marker(held[start:])), len(held))
        self._held = held[cut:]
        return certain + tokenizer.guard(held[:cut], self._turns.markers)

    @property
    def _longest_marker(self) -> int:
        return max(map(len, self._turns.markers), default=0)

    def _may_be_marker(self, text: str) -> bool:
        return any(marker.startswith(text) and marker != text for marker in self._turns.markers)


def _unguarded(value: Any) -> Any:
    if isinstance(value, dict):
        return {unguarded(key): _unguarded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_unguarded, value))
    return unguarded(value) if isinstance(value, str) else value
