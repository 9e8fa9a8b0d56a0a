"""Writes the Lark grammars that hold a model to calls of its tools, or keep it from them.

Where the arguments are JSON, llguidance enforces the tool's schema. Elsewhere the grammar spells out the keys
and the strings, and leaves each other value to llguidance.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex

from engine.backend.text.lark import json_value, literal, marker
from engine.backend.text.schemas import closed, single_properties
from engine.backend.text.tokenizer import Tokenizer
from engine.backend.text.turns.calls import NAME, Schemas
from engine.backend.text.turns.schemas import SHORT_TEXT, Schema, choices, is_bare_text, rules_of
from engine.backend.text.turns.spelling import SLOT, Members, Spelling

_MAX_RULES = 10_000
_MAX_SUSPECTS = 100  # Each is compiled, and a refusal should be quick.
_ANY = "(?s:.*)"
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_ANY_TAGGED_KEY = "/[A-Za-z0-9_.$@-]+/"  # Outside Python's syntax, a key such as `-i` can be read too.
_KEY = r'(?!\s)[^"<>{}[\],:\n]++(?<!\s)'
_OBJECT_RULES = frozenset({"properties", "required", "additionalProperties"})
_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
# An untyped value that begins in this way may be read as that type.
_BEGINNINGS = {
    "integer": "[-0-9]",
    "number": "[-0-9]",
    "boolean": "[tT]rue|[fF]alse",
    "array": r"\[",
    "object": r"\{|[\w.:-]+\s*\(",
    "string": "[\"']",
}


def call_grammar(spelling: Spelling, schemas: Schemas, several: bool, tokenizer: Tokenizer | None) -> str:
    """Returns the grammar. Raises ValueError for a schema that it cannot enforce."""
    rules: list[str] = []
    calls = []
    for name, schema in schemas.items():
        try:
            arguments = closed({**schema, "type": "object"}, is_function=True)
            calls.append(_call(spelling, name, arguments, rules, tokenizer))
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"a call of the tool {name!r} cannot be enforced{_blame(schema, error)}: {error}. "
                'Change the tool, or leave it unchecked: with tool_choice "auto", and without strict'
            ) from None
    more = f"({_fixed(spelling.between)} call)*" if several and spelling.between is not None else ""
    start = f"start: {_fixed(spelling.opening)} call {more} {_fixed(spelling.closing)}"
    return "\n".join([start, f"call: {' | '.join(calls)}", *rules])


def _blame(schema: Schema, error: Exception) -> str:
    """Names the first property that gives the same error by itself, if there is one."""
    with suppress(TypeError, AttributeError, RecursionError):  # The schema need not be valid.
        for key, alone in itertools.islice(single_properties(dict(schema)), _MAX_SUSPECTS):
            try:
                json_value(alone)
            except ValueError as own:
                if str(own) == str(error):
                    return f", because of its property {key!r}"
    return ""


def text_grammar(
    spelling: Spelling, starts: Sequence[str], is_first: bool, tokenizer: Tokenizer | None
) -> str:
    """Returns the grammar for text that holds none of `starts`.

    Where a call opens with ordinary text, a model that is stopped only at that text's end writes a near miss,
    such as `<tool_call_2>`. So the marker's stem is barred too, and its first character if the text `is_first`.
    """
    opening = (spelling.opening + spelling.head).lstrip()
    is_text = not tokenizer or isinstance(tokenizer.split_added(opening)[0], str)
    stems = [
        regex.sub(r"(?<=\w)\W+$", "", each) if is_text and opening.startswith(each) else each
        for each in starts
    ]
    barred = f"/{_ANY}/ ({' | '.join(map(literal, stems))})"
    if is_text and is_first:
        barred += rf" | /\s*/ {literal(opening[0])}"
    return f"start: TEXT?\nTEXT: /(?s:.+)/ & ~(({barred}) /{_ANY}/)"


def _call(
    spelling: Spelling, name: str, schema: Schema, rules: list[str], tokenizer: Tokenizer | None
) -> str:
    if not regex.fullmatch(NAME, name):
        raise ValueError("its name must begin with a letter or a digit, and have only those and _ . : / -")
    arguments = json_value(schema)  # This also refuses a schema that is not valid.
    if spelling.members:
        arguments = _Arguments(spelling.members, schema, rules, tokenizer).lark()
    return f"{_around(spelling.head, literal(name))} {arguments} {_fixed(spelling.tail)}"


def _fixed(text: str) -> str:
    return marker(text) if text else ""


def _around(frame: str, lark: str) -> str:
    before, _, after = frame.partition(SLOT)
    return f"{_fixed(before)} {lark} {_fixed(after)}"


def _regex(pattern: str) -> str:
    """Returns the Lark for a regex. In a JSON schema, the classes of digits and letters are ASCII."""
    changes = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return (
        "/" + str(regex.sub(r"(?s)\\.|[/\n]", lambda found: changes.get(found[0], found[0]), pattern)) + "/"
    )


def _count(least: int, most: int | None) -> str:
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def _searched(pattern: str) -> str:
    """Returns a regex for the strings in which a schema's `pattern` finds a match."""
    inner = regex.fullmatch(r"(?s)(\^?+)((?:\\.|[^\\])*?)(\$?)", pattern)
    return f"{'' if inner[1] else _ANY}(?:{inner[2]}){'' if inner[3] else _ANY}"


def _rebased(value: Any) -> Any:
    """Points each reference into the copy of the whole schema that `_Arguments._json` adds."""
    if isinstance(value, Mapping):
        inner = {key: _rebased(each) for key, each in value.items()}
        is_local = isinstance(value.get("$ref"), str) and value["$ref"].startswith("#")
        return inner | {"$ref": f"#/$defs/whole{value['$ref'][1:]}"} if is_local else inner
    return list(map(_rebased, value)) if isinstance(value, list) else value


class _Arguments:
    """Writes the grammar of one tool's arguments, and adds the rules that it needs to `rules`."""

    def __init__(self, members: Members, root: Schema, rules: list[str], tokenizer: Tokenizer | None) -> None:
        self._members, self._root, self._rules, self._tokenizer = members, root, rules, tokenizer
        self._values: dict[str, str] = {}

    def lark(self) -> str:
        objects = [each for each in choices(self._root, self._root) if each.get("type") == "object"]
        for each in objects:
            if reason := self._obstacle(each):
                raise ValueError(f"this model's form of calls has no way to express {reason}")
        return f"({' | '.join(map(self._object, objects))})"

    def _obstacle(self, schema: Schema) -> str:
        """Returns what keeps an object from being spelled as members, if anything does."""
        pattern = _KEY if self._members.text else NAME
        keys = [*schema.get("properties", ()), *schema.get("required", ())]
        unfit = [f"the key {key!r}" for key in keys if not regex.fullmatch(pattern, key)]
        return ", ".join([*sorted(rules_of(schema) - _OBJECT_RULES), *unfit])

    def _rule(self, body: Callable[[str], str], prefix: str = "part", options: str = "") -> str:
        """Adds a rule. `body` gets the rule's name, so that a schema can refer to itself."""
        if (index := len(self._rules)) >= _MAX_RULES:
            raise ValueError("the schemas are too large")
        self._rules.append("")
        name = f"{prefix}_{index}"
        self._rules[index] = f"{name}{options}: {body(name)}"
        return name

    def _named(self, body: str, prefix: str = "part", options: str = "") -> str:
        return self._rule(lambda _: body, prefix, options)

    def _object(self, schema: Schema) -> str:
        members, others = self._members, schema.get("additionalProperties", True)
        required, separator = schema.get("required", []), _fixed(members.separator)
        named = {**schema.get("properties", {})}
        named |= {key: others for key in required if key not in named}
        if not named and others is not False:
            any_key = _ANY_TAGGED_KEY if members.text else _ANY_KEY
            member = self._named(f"{_around(members.key, any_key)} {self._value(others)}")
            return f"({member} ({separator} {member})*)?"
        first = later = '""'  # These are the members from a key on: with none before them, and with some.
        for key in reversed(sorted(named, key=str.lower) if members.is_nested else list(named)):
            if named[key] is False:
                continue
            member = self._named(f"{_around(members.key, literal(key))} {self._value(named[key])}")
            first = self._named(f"{member} {later}" + ("" if key in required else f" | {first}"))
            later = self._named(f"({separator} {member}){'' if key in required else '?'} {later}")
        return first

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema)

        def body(name: str) -> str:
            self._values[key] = name
            return " | ".join(self._alternatives(schema))

        return self._values.get(key) or self._rule(body)

    def _alternatives(self, schema: Any) -> list[str]:
        members, allowed = self._members, choices(schema, self._root)
        if any("type" not in each and not rules_of(each) for each in allowed):
            types = ("string", "number", "boolean", "null", "array", "object")
            allowed = [{"type": each} for each in (types[:1] if members.is_untyped else types)]
        texts = [each for each in allowed if members.text and is_bare_text(each)]
        others = [each for each in allowed if not (members.text and is_bare_text(each))]
        values = [self._nested(each) or self._json(each) for each in others]
        if members.has_python_constants:
            kinds = [each.get("type") for each in others if not rules_of(each)]
            values += [lark for kind, lark in _CONSTANTS.items() if kind in kinds]
        found = [self._text(each, others) for each in texts]
        return [*found, _around(members.value, f"({' | '.join(values)})")] if values else found

    def _nested(self, schema: Schema) -> str | None:
        """Returns the Lark for an object or an array in the form's own spelling. The reader also takes JSON."""
        if not self._members.is_nested:
            return None
        if schema.get("type") == "object" and not self._obstacle(schema):
            return f'"{{" {self._object(schema)} "}}"'
        items, least, most = schema.get("items", True), int(schema.get("minItems", 0)), schema.get("maxItems")
        is_plain = rules_of(schema) <= {"items", "minItems", "maxItems"} and not isinstance(items, list)
        if schema.get("type") != "array" or not is_plain or items is False or most == 0:
            return None
        item, counts = self._value(items), f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
        more = "" if most == 1 else f"({_fixed(self._members.separator)} {item}){{{counts}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _json(self, schema: Schema) -> str:
        if '"$ref"' in json.dumps(schema):
            schema = {**_rebased(schema), "$defs": {"whole": _rebased(self._root)}}
        return self._named(json_value(schema))

    def _text(self, schema: Schema, others: list[Schema]) -> str:
        """Returns the Lark for a string without escapes. It must not hold its own end, or read as `others`."""
        before, _, after = (self._members.text or "").partition(SLOT)
        if "enum" in schema:
            return f"{_fixed(before)} {literal(schema['enum'][0])} {_fixed(after)}"
        least, most = (
            int(schema.get("minLength", 0)),
            int(schema["maxLength"]) if "maxLength" in schema else None,
        )
        end, parts = after.strip().replace("|", r"\|"), self._split(after)
        terms = [*self._unlike(others), "~" + _regex(_ANY + end + _ANY)]
        if "pattern" in schema:
            terms.append(_regex(_searched(schema["pattern"])))

        def fitting(least: int, most: int | None) -> str:
            return f"({' & '.join([_count(least, most), *terms])})"

        body, head = fitting(least, most), least + len(after)
        if most is not None and most > max(SHORT_TEXT, head):
            # llguidance cannot intersect a long count. So the terms hold for the text's head, and the text
            # stops at a special token or, by a lazy rule, at its first end.
            body = f"({fitting(least, head)} | {fitting(head, head)} {_count(0, most - head)})"
            if not (self._tokenizer and self._tokenizer.special.intersection(parts)):
                text = self._named(f"{body} {literal(after.rstrip())}", options="[lazy]")
                return f"{_fixed(before)} {text} {_fixed(after[len(after.rstrip()) :])}"
        # llguidance's lexer is greedy, so the plain text of the end must be in the same terminal.
        plain = parts[0] if isinstance(parts[0], str) else ""
        text = self._named(f"{body} {literal(plain) if plain else ''}", "TEXT")
        return f"{_fixed(before)} {text} {_fixed(after[len(plain) :])}"

    def _split(self, text: str) -> list[str | int]:
        return self._tokenizer.split_added(text) if self._tokenizer else [text]

    def _unlike(self, others: list[Schema]) -> Iterator[str]:
        """Yields terms that keep an untyped string from being read as a value that `others` forbid."""
        for other in others if self._members.is_untyped else ():
            if rules_of(other) or other.get("type") in ("array", "object"):
                kinds = [other["type"]] if "type" in other else _BEGINNINGS
                beginnings = (_BEGINNINGS[kind] for kind in kinds if kind in _BEGINNINGS)
                yield from ("~" + _regex(rf"\s*(?:{each}){_ANY}") for each in beginnings)
