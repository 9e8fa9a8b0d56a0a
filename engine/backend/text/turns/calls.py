"""Reads the text of tool calls. Each reader raises ValueError if its text is not a call.

The patterns are possessive, and a string that never ends matches to the end. So their time is linear.
"""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, TypedDict

import regex

from engine.backend.text.tokenizer import unguarded
from engine.backend.text.turns.schemas import Schema, as_schema, choices, fits, is_bare_text


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


Schemas = Mapping[str, Schema]
Reading = tuple[list[ToolCall], str]  # These are the calls, and the text that follows them.
Reader = Callable[[str, Schemas], Reading]

GEMMA_QUOTE = '<|"|>'
NAME = r"\w[\w.:/-]*+"

_STRING = r'"(?:[^"\\]++|\\.?)*+(?:"|\Z)'
_PYTHON_STRING = rf"{_STRING}|'(?:[^'\\]++|\\.?)*+(?:'|\Z)"
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _finite(text: str) -> float:
    """JSON has no infinity, so a number that overflows becomes the largest one."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


# Models write line breaks in strings, which strict JSON forbids.
_JSON = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_refuse)
_NEXT_OBJECT = regex.compile(r'\s*+[;,]?\s*+(?=\{\s*+")')


def _match(pattern: str, text: str) -> Any:
    if not (match := regex.fullmatch(pattern, text, regex.DOTALL)):
        raise ValueError("the text is not a call")
    return match


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # Some models copy OpenAI's API, where the arguments are JSON text.
        arguments = _JSON.decode(arguments.strip() or "{}")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    unguarded(json.dumps([name, arguments], ensure_ascii=False)).encode()  # This refuses a lone surrogate.
    return {"name": name, "arguments": arguments}


def _listed(value: Any) -> list[ToolCall]:
    """Reads one object with a name and arguments, or a list of them."""
    calls = []
    for each in map(as_schema, value if isinstance(value, list) and value else [value]):
        given = [key for key in each if key not in ("name", "type", "id")]
        if given not in ([], ["arguments"], ["parameters"]):
            raise ValueError("the object is not a call")
        calls.append(_call(each.get("name"), each[given[0]] if given else {}))
    return calls


def json_objects(text: str, _: Schemas) -> Reading:
    """Reads `{"name": "f", "arguments": {...}}`, a list of such objects, or a series of them."""
    value, end = _JSON.raw_decode(text := text.lstrip())
    calls = _listed(value)
    with suppress(ValueError):
        while gap := _NEXT_OBJECT.match(text, end):
            value, after = _JSON.raw_decode(text, gap.end())
            calls += _listed(value)
            end = after
    return calls, text[end:]


def named_json(pattern: str) -> Reader:
    """Returns a reader for a name that is followed by JSON. `pattern` has the groups `name` and `json`."""

    def read(text: str, _: Schemas) -> Reading:
        match = _match(pattern, text)
        value, end = _JSON.raw_decode(body := match["json"].lstrip() or "{}")
        return [_call(match["name"], value)], body[end:]

    return read


def tagged(head: str, argument: str, tail: str = "") -> Reader:
    """Returns a reader for arguments that each stand between tags, with no quotes and no escapes.

    `head` has the group `name`. `argument` has `key` and `value`, and may have `string`, a stated type.
    """

    def read(text: str, schemas: Schemas) -> Reading:
        match = _match(rf"\s*+{head}(?>\s*+{argument})*+\s*+{tail}\s*+", text)
        schema, found = schemas.get(match["name"], {}), match.capturesdict()
        arguments = {}
        for index, (key, value) in enumerate(zip(found["key"], found["value"], strict=True)):
            if "string" not in found:
                value = _typed(value, schema, key)
            elif found["string"][index] == "false":
                value = _typed(value, {}, key)
            arguments[key] = value
        return [_call(match["name"], arguments)], ""

    return read


def _typed(text: str, schema: Schema, key: str) -> Any:
    """Returns a bare value as the type that the tool's schema gives it. What does not fit stays text."""
    try:
        wholes = choices(schema, schema)
        whole = next((each for each in wholes if key in as_schema(each.get("properties"))), schema)
        allowed = choices(
            as_schema(whole.get("properties")).get(key, whole.get("additionalProperties")) or {}, schema
        )
    except ValueError:
        return text
    if any(each.get("enum") == [text] for each in allowed):
        return text
    types = [each.get("type") for each in allowed if not is_bare_text(each)]
    if not types:
        return text
    try:
        value = _JSON.decode(_python_to_json(text))
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if any(fits(value, each) for each in types) else text


_ESCAPE = regex.compile(r'"|\\(?:x(?P<code>\p{AHex}{2})|U(?P<code>\p{AHex}{8})|u\p{AHex}{4}|.)', regex.DOTALL)


def _json_string(literal: str) -> str:
    """Rewrites a Python string as JSON. As in Python, an unknown escape keeps its backslash."""

    def rewrite(escape: Any) -> str:
        if escape["code"]:
            return json.dumps(chr(min(int(escape["code"], 16), sys.maxunicode + 1)))[1:-1]
        if len(escape[0]) > 2 or escape[0][1:] in (*'"\\/bfnrt',):
            return str(escape[0])
        return json.dumps(escape[0].replace("\\'", "'"))[1:-1]

    if len(literal) < 2 or literal[0] != literal[-1]:
        raise ValueError("a string does not end")
    return f'"{_ESCAPE.sub(rewrite, literal[1:-1])}"'


_PYTHON_TOKEN = regex.compile(
    rf"(?P<string>{_PYTHON_STRING})|(?P<word>{NAME})(?:\s*+(?P<sign>[(=]))?|\)|,(?=\s*+[)\]}}])", regex.DOTALL
)


def _python_to_json(text: str) -> str:
    """Rewrites Python's literals as JSON, and `f(a=1)` as an object with a name and arguments."""

    def rewrite(token: Any) -> str:
        if token["string"]:
            return _json_string(token[0])
        if token["sign"] == "(":
            return f'{{"name": "{token["word"]}", "arguments": {{'
        if token["sign"]:
            return f'"{token["word"]}":'
        return {**_CONSTANTS, ")": "}}", ",": ""}.get(token[0], token[0])

    return str(_PYTHON_TOKEN.sub(rewrite, text))


def python_list(text: str, _: Schemas) -> Reading:
    """Reads `[f(a=1), g()]`."""
    match = _match(rf"\s*+(?P<list>\[(?:{_PYTHON_STRING}|[^][\"']++|(?&list))*+\])(?P<rest>.*)", text)
    return _listed(_JSON.decode(_python_to_json(match["list"]))), match["rest"]


_GEMMA_TOKEN = regex.compile(
    rf'<\|"\|>(?P<string>.*?)(?:<\|"\|>|\Z)|{_STRING}|\w++'
    r'|(?P<lead>[{,])\s*+(?P<key>[^"<>{}[\],:]++)(?=:)',
    regex.DOTALL,
)


def gemma(text: str, _: Schemas) -> Reading:
    """Reads `call:f{a:1,b:<|"|>text<|"|>}`."""

    def rewrite(token: Any) -> str:
        if token["string"] is not None:
            return json.dumps(token["string"], ensure_ascii=False)
        if token["key"]:
            return str(token["lead"]) + json.dumps(token["key"].strip(), ensure_ascii=False)
        return str(_CONSTANTS.get(token[0], token[0]))

    match = _match(rf"\s*+call:(?P<name>{NAME})\s*+(?P<arguments>\{{.*)", text)
    return [_call(match["name"], _JSON.decode(_GEMMA_TOKEN.sub(rewrite, match["arguments"])))], ""


def either(*readers: Reader) -> Reader:
    """Returns a reader that takes the first of `readers` that succeeds."""

    def read(text: str, schemas: Schemas) -> Reading:
        for reader in readers[:-1]:
            try:
                return reader(text, schemas)
            except ValueError:
                continue
        return readers[-1](text, schemas)

    return read
