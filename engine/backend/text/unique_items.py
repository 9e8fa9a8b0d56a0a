"""Bars the tokens that would repeat an item of an array with `uniqueItems`.

A grammar cannot remember items, so this module follows the JSON as it is written. It also bars a token after
which the schema leaves nothing but a repeat, such as the comma after the last free value of an enum.
The keys of an object with `minProperties` are kept unique too, since a repeated key would count only once.
"""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import llguidance
import numpy as np

from engine.backend.text import schemas
from engine.backend.text.schemas import Schema
from engine.backend.text.tokenizer import Tokenizer
from engine.scheduler.work import Mask

_MOST_TRIES = 2000  # A search for a new item looks at no more texts than this.
_LONGEST_DETOUR = 1  # It follows another spelling of an earlier number, such as 1.00, for so many bytes.


class TokenIndex:
    """Finds the few tokens of a vocabulary that can matter to uniqueness."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.pieces = [b""] * len(tokenizer.pieces)
        self.by_piece: dict[bytes, list[int]] = defaultdict(list)
        for token, piece in zip(*tokenizer.vocabulary(special=False), strict=True):
            if token not in tokenizer.stop_ids:
                self.pieces[token] = piece
                self.by_piece[piece].append(token)
        self.longest = max(map(len, self.by_piece))
        self.quotes = np.array([b'"' in piece for piece in self.pieces])
        self.commas = np.array([b"," in piece for piece in self.pieces])


class _Container(NamedTuple):
    """An array or object that is still open. An *entry* is an array's item or an object's key."""

    schemas: list[Schema]
    is_array: bool
    unique: bool
    start: int | None  # The present entry begins at this index of the text. It is None in an object's value.
    place: int | str = 0  # This is the present item's index, or the present value's key.
    seen: dict[str | None, bytes] = {}  # noqa: RUF012  # It maps each entry's value to its text.


class _Json(NamedTuple):
    text: bytes = b""
    open: tuple[_Container, ...] = ()
    in_string: bool = False
    escaped: bool = False

    def entries(self) -> list[tuple[bytes, _Container]]:
        """Returns the text so far of each entry that must be new, with its container."""
        watched = (each for each in self.open if each.seen and each.start is not None)
        return [(self.text[each.start :].lstrip(), each) for each in watched]

    def retraces(self) -> bool:
        """Returns whether an entry so far is the start of an earlier one."""
        return any(old.startswith(text) for text, each in self.entries() for old in each.seen.values())

    def respells(self) -> bool:
        """Returns whether an entry equals an earlier one, or would after a zero, as `1.` does after `1`."""
        return any(_value(text + end) in each.seen for text, each in self.entries() for end in (b"", b"0"))


class UniqueItems:
    """`speller` matches the same grammar as the model's matcher, but its tokens are single bytes."""

    def __init__(self, schema: Schema, speller: llguidance.LLMatcher, index: TokenIndex, lead: int) -> None:
        self._root, self._speller, self._index = schema, speller, index
        self._lead = lead  # This many bytes come before the JSON.
        self._json = _Json()

    def bar_repeats(self, allowed: Mask) -> None:
        index, entries = self._index, self._json.entries()
        suspect = index.quotes if self._json.in_string else True if entries else index.commas
        tokens = set(np.flatnonzero(allowed & suspect).tolist())
        for text, container in entries:
            rests = (old[len(text) :] for old in container.seen.values() if old.startswith(text))
            starts = {rest[:size] for rest in rests for size in range(1, min(len(rest), index.longest) + 1)}
            tokens.update(token for start in starts for token in index.by_piece.get(start, ()))
        for token in tokens:
            if allowed[token] and not self._can_follow(index.pieces[token]):
                allowed[token] = False

    def consume(self, token: int) -> None:
        piece = self._index.pieces[token]
        self._json = self._after(self._json, piece) or self._json
        self._speller.consume_tokens(list(piece))

    def _can_follow(self, piece: bytes) -> bool:
        """Returns whether the piece repeats nothing, and some text after it gets clear of all repeats."""
        if not (after := self._after(self._json, piece)):
            return False
        if not (after.retraces() or after.respells()):
            return True
        pending = [(after, piece, 0)]
        for _ in range(_MOST_TRIES):
            if not pending:
                break
            before, path, detour = pending.pop()
            (speller := self._speller.deep_copy()).consume_tokens(list(path))
            for code in np.flatnonzero(np.frombuffer(speller.compute_logit_bias(), np.uint8)[:255]).tolist():
                if not (after := self._after(before, byte := bytes([code]))):
                    continue
                if after.retraces():
                    pending.append((after, path + byte, detour))
                elif not after.respells():
                    return True
                elif detour < _LONGEST_DETOUR:
                    pending.append((after, path + byte, detour + 1))
        return False

    def _after(self, state: _Json, piece: bytes) -> _Json | None:
        """Returns the state after the piece, or None if the piece ends a repeated entry."""
        text, stack, in_string, escaped = state.text + piece, list(state.open), *state[2:]
        for at in range(max(len(state.text), self._lead), len(text)):
            sign = text[at : at + 1]
            if in_string:
                in_string, escaped = escaped or sign != b'"', sign == b"\\" and not escaped
            elif sign == b'"':
                in_string = True
            elif sign in b"[{":
                stack.append(self._opened(stack[-1] if stack else None, sign == b"[", at + 1))
            elif sign in b",:]}" and stack:
                top = stack.pop()
                entry = b"" if top.start is None else text[top.start : at].strip()
                if top.unique and entry:
                    if (value := _value(entry)) in top.seen:
                        return None
                    top = top._replace(seen=top.seen | {value: entry})
                if sign == b":":
                    stack.append(top._replace(start=None, place=json.loads(entry)))
                elif sign == b",":
                    place = top.place + 1 if isinstance(top.place, int) else top.place
                    stack.append(top._replace(start=at + 1, place=place))
        return _Json(text, tuple(stack), in_string, escaped)

    def _opened(self, outer: _Container | None, is_array: bool, start: int) -> _Container:
        """Of a union, every option counts, whichever the text has taken."""
        inner = [each for schema in outer.schemas for each in _inside(schema, outer.place)] if outer else None
        found = schemas.applying(self._root, [self._root] if inner is None else inner)
        unique = any(each.get("uniqueItems" if is_array else "minProperties") for each in found)
        return _Container(found, is_array, unique, start)


def _inside(schema: Schema, place: int | str) -> list[Any]:
    """Returns the subschemas that may apply to an item or a property."""
    if isinstance(place, str):
        declared = schema.get("properties", {}).get(place, schema.get("additionalProperties"))
        return [declared, *schema.get("patternProperties", {}).values()]
    first, rest = schema.get("prefixItems", []), schema.get("items")
    if isinstance(rest, list):  # This is the form of drafts before 2020.
        first, rest = rest, schema.get("additionalItems")
    return [first[place] if place < len(first) else rest]


def _value(text: bytes) -> str | None:
    """Returns one spelling for all JSON that is equal, such as 1 and 1.0, or None if the text is no JSON."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number), sort_keys=True)
    except ValueError:
        return None
