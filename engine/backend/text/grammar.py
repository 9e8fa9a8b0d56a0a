"""Constrains decoding to a grammar, through llguidance."""

import json
from functools import cached_property
from typing import Any, Literal

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import is_lark_syntax

from engine.backend.text import lark
from engine.backend.text.tokenizer import Tokenizer
from engine.scheduler.work import Mask

Kind = Literal["regex", "json_schema", "grammar", "choices"]

# If whitespace were free, a small model could go on generating it for ever.
_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Impasse(ValueError):
    """No token may come next."""


class _Vocabulary:
    """Our tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = tokenizer.pieces
        self.bos_token_id = tokenizer.bos
        self.eos_token_id = tokenizer.stop_ids[0]
        self.special_token_ids = sorted({*tokenizer.special, *tokenizer.stop_ids})
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.spell(self._tokenizer.guard(text), None, prefixed=False)


class Matcher:
    def __init__(self, matcher: llguidance.LLMatcher, kind: Kind, size: int) -> None:
        self._matcher = matcher
        self._kind = kind
        self._size = size

    def allowed(self) -> Mask:
        """Returns the tokens that may come next. Once the text is complete, those are the stop tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise Impasse(f"the {self._kind} cannot go on: {_reason(self._matcher)}")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """Compiles grammars for one tokenizer. That is slow, so call it off the event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        if not self._tokenizer.stop_ids:
            raise ValueError("this model has no stop token, so constrained text could not end")
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
        return llguidance.LLTokenizer(wrapper, eos_token=self._tokenizer.stop_ids)

    def matcher(self, kind: Kind, text: str) -> Matcher:
        """`text` is JSON for a schema or choices, and Lark or GBNF for a grammar."""
        vocabulary = self._vocabulary
        try:
            matcher = llguidance.LLMatcher(vocabulary, _definition(kind, text, self._tokenizer), log_level=0)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{kind} is not valid: {error}") from None
        if matcher.is_error():
            raise ValueError(f"{kind} is not valid: {_reason(matcher)}")
        return Matcher(matcher, kind, len(self._tokenizer.pieces))


def _definition(kind: Kind, text: str, tokenizer: Tokenizer) -> str:
    if kind == "json_schema":
        return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_JSON)
    if kind == "choices":
        return "start: " + " | ".join(map(lark.literal, json.loads(text)))
    if kind == "grammar" and is_lark_syntax(text):
        return lark.with_markers(text, tokenizer)
    return llguidance.grammar_from(kind, text)


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().split("<state>")[0].strip()[:2000]
