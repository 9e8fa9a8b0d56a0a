"""Leaves a turn free until the model begins a call, and holds it to a grammar of calls from there on."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import regex

from engine.backend.text.grammar import GrammarMatcher
from engine.backend.text.tokenizer import MID_TEXT, Tokenizer
from engine.backend.text.turns.format import TurnFormat
from engine.backend.text.turns.reader import TurnReader
from engine.backend.text.turns.triggers import FIRST, Trigger
from engine.scheduler.work import Mask


class CallWatch:
    """A matcher for the answer that `reader` is about to read. The answer has the tokens `begun` already.

    A token may complete a trigger and reach past it. It is barred unless the grammar can go on from its end.
    """

    spaced = False

    def __init__(
        self,
        turns: TurnFormat,
        tokenizer: Tokenizer,
        calls: GrammarMatcher,
        reader: TurnReader,
        begun: Sequence[int],
    ) -> None:
        self._tokenizer, self._calls, self._is_calling = tokenizer, calls, False
        self._end = (turns.end_thinking or "")[-1:].encode()
        self._reader = reader if self._end else None  # It only has to tell whether the model is thinking.
        self._by_token: dict[int, Trigger] = {}
        self._by_text: list[Trigger] = []
        for each in turns.triggers(reader.tools):
            if each.text in turns.markers:
                self._by_token[tokenizer.spell(each.text, MID_TEXT)[0]] = each
            else:
                self._by_text.append(each)
        self._pattern = regex.compile(b"|".join(b"(%b)" % each.pattern for each in self._by_text) or b"(?!)")
        self._tail = FIRST  # The text ends with this, which may be the start of a trigger.
        self._closers: dict[bytes, list[int]] = defaultdict(list)  # The key is their first byte.
        if lasts := {each.text.encode()[-1:] for each in self._by_text}:
            has_last = regex.compile(b"|".join(map(regex.escape, lasts))).search
            for token, piece in enumerate(tokenizer.pieces):
                if has_last(piece):
                    self._closers[piece[:1]].append(token)
        anywhere = [*self._by_token, *(token for tokens in self._closers.values() for token in tokens)]
        self._always_barred = [token for token in anywhere if self._is_barred(b"", token)]
        self._barred: dict[bytes, list[int]] = {}  # The key is a tail.
        self._thinks([])
        for index, token in enumerate(begun):
            self.consume(token, begun[index + 1 :])

    def allowed(self) -> Mask:
        if self._is_calling:
            return self._calls.allowed()
        allowed = np.ones(len(self._tokenizer.pieces), bool)
        if not (self._reader and self._reader.thinking):
            allowed[self._always_barred + self._barred_after(self._tail)] = False
        return allowed

    def consume(self, token: int, later: Sequence[int] = ()) -> None:
        """A program may have written a call in another way than the grammar, with `later`. That stays free."""
        if self._is_calling:
            self._calls.consume(token)
            return
        piece, was_thinking = self._tokenizer.pieces[token], self._reader and self._reader.thinking
        if self._thinks([token]):
            return
        if was_thinking:
            self._tail, piece = FIRST, piece.partition(self._end)[2]
        trigger, rest = self._completed(self._tail, token, piece)
        if not trigger:
            text = self._tail + piece
            partial = self._pattern.search(text, partial=True)
            self._tail = FIRST if text.rstrip() == FIRST else partial[0] if partial else b""
        elif (lead := self._lead(trigger, rest)) is not None and self._calls.admits([*lead, *later]):
            self._is_calling = True
            for each in lead:
                self._calls.consume(each)
        else:
            self._tail = b""

    def _thinks(self, tokens: list[int]) -> bool:
        if self._reader:
            self._reader.read(tokens, False)
        return bool(self._reader and self._reader.thinking)

    def _completed(self, tail: bytes, token: int, piece: bytes) -> tuple[Trigger | None, bytes]:
        """Returns the trigger that the token completes, if any, and the token's bytes after that."""
        if token in self._by_token:
            return self._by_token[token], b""
        found = self._pattern.search(text := tail + piece)
        return (self._by_text[found.lastindex - 1], text[found.end() :]) if found else (None, b"")

    def _lead(self, trigger: Trigger, rest: bytes) -> list[int] | None:
        """Returns the tokens that bring the grammar to the place where the model is."""
        text = rest.decode(errors="ignore")
        if trigger.lead is None or text.encode() != rest:
            return None
        return self._tokenizer.spell(trigger.lead + self._tokenizer.guard(text), MID_TEXT)

    def _is_barred(self, tail: bytes, token: int) -> bool:
        trigger, rest = self._completed(tail, token, self._tokenizer.pieces[token])
        if not trigger:
            return False
        return (lead := self._lead(trigger, rest)) is None or not self._calls.admits(lead)

    def _barred_after(self, tail: bytes) -> list[int]:
        if tail not in self._barred:
            self._barred[tail] = [
                token
                for first, tokens in self._closers.items()
                if (found := self._pattern.search(tail + first, partial=True)) and found.start() < len(tail)
                for token in tokens
                if self._is_barred(tail, token)
            ]
        return self._barred[tail]
