"""Constrains decoding to a regex, a JSON schema or a grammar through llguidance, or to a list of choices."""

import json
import re
from functools import cache, cached_property
from typing import Any, Literal, Protocol

import llguidance
import msgspec
import numpy as np

from engine.backend.text import gbnf, lark, schemas
from engine.backend.text.gbnf_to_lark import to_lark
from engine.backend.text.tokenizer import Tokenizer
from engine.backend.text.unique_items import TokenIndex, UniqueItems
from engine.scheduler.work import Mask

Kind = Literal["regex", "json_schema", "grammar", "choices"]

_GBNF = re.compile(r"(?:\s|#[^\r\n]*)*+[\w-]+[ \t]*::=")


class Impasse(ValueError):
    """No token may come next."""


class Matcher(Protocol):
    spaced: bool  # If the first token begins with a space, that space is no part of the constrained text.

    def allowed(self) -> Mask:
        """Returns the tokens that may come next. Once the text is complete, those are the stop tokens."""

    def consume(self, token: int) -> None: ...


class GrammarMatcher:
    def __init__(self, matcher: llguidance.LLMatcher, kind: Kind, size: int, spaced: bool) -> None:
        self._matcher = matcher
        self._kind = kind
        self._size = size
        self.spaced = spaced
        self.unique: UniqueItems | None = None

    def allowed(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise Impasse(f"the {self._kind} cannot go on: {_reason(self._matcher)}")
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        if self.unique:
            self.unique.bar_repeats(allowed)
            if not allowed.any():
                raise Impasse(
                    f"the {self._kind} cannot go on: it needs another unique item, and none is left"
                )
        return allowed

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        if self.unique:
            self.unique.consume(token)

    def admits(self, tokens: list[int]) -> bool:
        """Returns whether these tokens may come next. It consumes none."""
        return not tokens or self._matcher.validate_tokens(tokens) == len(tokens)


class _ChoiceMatcher:
    """Allows each choice only in the tokens that the tokenizer gives it, which are those that `score` rates."""

    def __init__(self, texts: list[str], tokenizer: Tokenizer, spaced: bool) -> None:
        self.spaced = spaced
        self._tokenizer = tokenizer
        self._left = [_spelled(text, tokenizer) for text in texts]
        self._count = 0

    def allowed(self) -> Mask:
        if not self._left:
            raise Impasse("the choices cannot go on: the text begins none of them")
        allowed = np.zeros(len(self._tokenizer.pieces), bool)
        allowed[[tokens[self._count] for tokens in self._left if len(tokens) > self._count]] = True
        allowed[self._tokenizer.stop_ids] = any(len(tokens) == self._count for tokens in self._left)
        return allowed

    def consume(self, token: int) -> None:
        if token not in self._tokenizer.stop_ids:
            self._left = [tokens for tokens in self._left if tokens[self._count : self._count + 1] == [token]]
            self._count += 1


class TextOrCalls:
    """Allows what either matcher does, until the tokens have settled which. `lead` must come before a text."""

    def __init__(self, lead: list[int], text: Matcher, calls: Matcher) -> None:
        self.spaced = text.spaced
        self._lead, self._text = lead, text
        self._masks: dict[Matcher, Mask | None] = {
            calls: None,
            text: None,
        }  # These matchers are still possible.

    def allowed(self) -> Mask:
        masks = {each: each.allowed() for each in self._masks}
        if self._lead and self._text in masks:
            masks[self._text] = np.arange(len(masks[self._text])) == self._lead[0]
        self._masks = dict(masks)
        either: Mask = np.logical_or.reduce(list(masks.values()))
        return either

    def consume(self, token: int) -> None:
        self._masks = {each: None for each, mask in self._masks.items() if mask is None or mask[token]}
        for each in self._masks:
            if each is self._text and self._lead:
                self._lead = self._lead[1:]
            else:
                each.consume(token)


class _Vocabulary:
    """Our tokenizer in the shape that llguidance asks for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = tokenizer.pieces
        self.bos_token_id = tokenizer.bos
        self.eos_token_id = tokenizer.stop_ids[0]
        self.special_token_ids = sorted({*tokenizer.special, *tokenizer.stop_ids})
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return _spelled(text, self._tokenizer)


class _Bytes:
    """A vocabulary of single bytes. UTF-8 has no byte 255, so that id is the stop token."""

    tokens = (*(bytes([code]) for code in range(255)), b"<stop>")
    bos_token_id, eos_token_id, special_token_ids = None, 255, (255,)

    def __call__(self, text: str) -> list[int]:
        return list(text.encode())


class Grammars:
    """Compiles grammars for one tokenizer. That is slow, so call it off the event loop."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
        return llguidance.LLTokenizer(wrapper, eos_token=self._tokenizer.stop_ids)

    @cached_property
    def _index(self) -> TokenIndex:
        return TokenIndex(self._tokenizer)

    def matcher(self, kind: Kind, text: str, lead: str = "", spaced: bool = False) -> Matcher:
        """`text` is JSON for a schema or choices, and Lark or GBNF for a grammar.

        The tokens must spell `lead` before the constrained text. `spaced` says that the chat template or the
        vocabulary puts a space before text at this place. That space is then given to the choices, and is
        allowed before any other constraint, unless they can begin with a space by themselves.
        """
        if not self._tokenizer.stop_ids:
            raise ValueError("this model has no stop token, so constrained text could not end")
        try:
            if kind != "choices":
                return self._grammar_matcher(kind, text, lead, spaced and not lead)
            choices = msgspec.json.decode(text, type=list[str])
            spaced = spaced and not lead and not any(choice.startswith(" ") for choice in choices)
            texts = [lead + " " * (spaced and bool(choice)) + choice for choice in choices]
            return _ChoiceMatcher(texts, self._tokenizer, spaced)
        except RecursionError:
            raise ValueError(f"{kind} is not valid: it is nested too deeply") from None
        except ValueError as error:
            verdict = "cannot be enforced" if isinstance(error, schemas.Unenforceable) else "is not valid"
            raise ValueError(f"{kind} {verdict}: {error}") from None

    def _grammar_matcher(self, kind: Kind, text: str, lead: str, spaced: bool) -> Matcher:
        main: dict[str, Any]
        unique = False
        if kind == "json_schema":
            schema = schemas.unwrapped(json.loads(text))
            enforced, unique = schemas.rewritten(schema)
            main = {"json_schema": schemas.on_one_line(enforced)}
        elif kind == "regex":
            (main,) = json.loads(llguidance.grammar_from(kind, text))["grammars"]
        elif _GBNF.match(text):
            main = {"lark_grammar": to_lark(gbnf.parse(text, self._tokenizer))}
        else:
            main = {"lark_grammar": lark.for_vocabulary(text, self._tokenizer)}
        start = lark.literal(lead) if lead else ""
        compiled = _compiled(self._vocabulary, start, main)
        if spaced := spaced and not compiled.validate_tokens(_spelled(" ", self._tokenizer)):
            compiled = _compiled(self._vocabulary, start := '" "?', main)
        matcher = GrammarMatcher(compiled, kind, len(self._tokenizer.pieces), spaced)
        if unique:
            speller = _compiled(_byte_vocabulary(), start, main)
            matcher.unique = UniqueItems(schema, speller, self._index, len(lead.encode()))
        return matcher


@cache
def _byte_vocabulary() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()), slices=[])


def _spelled(text: str, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.spell(tokenizer.guard(text), None, prefixed=False)


def _compiled(vocabulary: llguidance.LLTokenizer, start: str, main: dict[str, Any]) -> llguidance.LLMatcher:
    """Compiles the grammar `main`, with the Lark `start` before it if there is one."""
    grammars = [{"lark_grammar": f"start: {start} @main"}, main | {"name": "main"}] if start else [main]
    matcher = llguidance.LLMatcher(vocabulary, json.dumps({"grammars": grammars}), log_level=0)
    if matcher.is_error():
        raise schemas.refusal(_reason(matcher))
    return matcher


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().split("<state>")[0].strip()[:2000]
