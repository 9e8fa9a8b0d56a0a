"""Reads the text of tool calls. Each reader raises ValueError if its text is not a call."""

import ast
import json
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import regex

from engine.backend.text.turns.schemas import Schema, as_schema, choices, fits


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]


Schemas = Mapping[str, Schema]
Calls = tuple[list[ToolCall], str]  # These are the calls, and the text that follows them.
Reader = Callable[[str, Schemas], Calls]

STRING = r'"(?:[^"\\]++|\\.)*+"'
PYTHON_STRING = rf"{STRING}|'(?:[^'\\]++|\\.)*+'"
GEMMA_QUOTE = '<|"|>'
GEMMA_STRING = r'<\|"\|>(?>.*?<\|"\|>)'
NAME = r"[\w.:/-]+"

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


# Models write line breaks in strings, which strict JSON forbids.
_JSON = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)


def _match(pattern: str, text: str) -> Any:
    if not (match := regex.fullmatch(pattern, text, regex.DOTALL)):
        raise ValueError("the text is not a call")
    return match


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):  # Some models copy OpenAI's API, where the arguments are JSON text.
        arguments = _JSON.decode(arguments.strip() or "{}")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # This refuses an escaped lone surrogate.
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


def json_objects(text: str, _: Schemas) -> Calls:
    """Reads `{"name": "f", "arguments": {...}}`, a list of such objects, or a series of them."""
    calls: list[ToolCall] = []
    while not calls or regex.match(r'\s*[;,]?\s*\{\s*"', text):
        start = text.lstrip(" \t\r\n;," if calls else None)
        try:
            value, end = _JSON.raw_decode(start)
            calls += _listed(value)
        except ValueError:
            if calls:
                break
            raise
        text = start[end:]
    return calls, text


def named_json(pattern: str) -> Reader:
    """Returns a reader for a name that is followed by JSON. `pattern` has the groups `name` and `json`."""

    def read(text: str, _: Schemas) -> Calls:
        match = _match(pattern, text)
        value, end = _JSON.raw_decode(body := match["json"].lstrip() or "{}")
        return [_call(match["name"], value)], body[end:]

    return read


def tagged(head: str, argument: str, tail: str = "") -> Reader:
    """Returns a reader for arguments that each stand between tags, with no quotes and no escapes.

    `head` has the group `name`. `argument` has `key` and `value`, and may have `string`, a stated type.
    """

    def read(text: str, schemas: Schemas) -> Calls:
        match = _match(rf"\s*{head}(?>\s*{argument})*+\s*{tail}\s*", text)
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
    whole = next(iter(choices(schema, schema)), {})
    allowed = choices(as_schema(whole.get("properties")).get(key, whole.get("additionalProperties")), schema)
    if any(each.get("enum") == [text] for each in allowed):
        return text
    types = [each.get("type") for each in allowed if each.get("type") != "string"]
    if not types:
        return text
    try:
        value = _JSON.decode(_python_to_json(text))
    except ValueError:
        return text
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    return value if any(fits(value, each) for each in types) else text


def _python_string(literal: str) -> str:
    try:
        return str(_JSON.decode(literal))
    except ValueError:
        one_line = regex.sub(
            r"\\.(*SKIP)(*FAIL)|[\r\n]", lambda end: repr(end[0])[1:-1], literal, flags=regex.S
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            return str(ast.literal_eval(one_line))
    except SyntaxError as error:
        raise ValueError(str(error)) from None


_PYTHON_TOKEN = regex.compile(
    rf"(?P<string>{PYTHON_STRING})|(?P<word>[\w.-]++)(?:\s*(?P<sign>[(=]))?|\)|,(?=\s*[)\]}}])", regex.DOTALL
)


def _python_to_json(text: str) -> str:
    """Rewrites Python's literals as JSON, and `f(a=1)` as an object with a name and arguments."""

    def rewrite(token: Any) -> str:
        if token["string"]:
            return json.dumps(_python_string(token[0]))
        if token["sign"] == "(":
            return f'{{"name": "{token["word"]}", "arguments": {{'
        if token["sign"]:
            return f'"{token["word"]}":'
        return {**_CONSTANTS, ")": "}}", ",": ""}.get(token[0], token[0])

    return str(_PYTHON_TOKEN.sub(rewrite, text))


def python_list(text: str, _: Schemas) -> Calls:
    """Reads `[f(a=1), g()]`."""
    match = _match(rf"\s*(?P<list>\[(?:{PYTHON_STRING}|[^][\"']++|(?&list))*+\])(?P<rest>.*)", text)
    return _listed(_JSON.decode(_python_to_json(match["list"]))), match["rest"]


_GEMMA_TOKEN = regex.compile(
    rf"(?P<string>{GEMMA_STRING})|{STRING}|(?<=[{{,]\s*)(?P<key>[^\s\"<>{{}}[\],:][^\"<>{{}}[\],:]*+)(?=:)|\w+",
    regex.DOTALL,
)


def gemma(text: str, _: Schemas) -> Calls:
    """Reads `call:f{a:1,b:<|"|>text<|"|>}`."""

    def rewrite(token: Any) -> str:
        if token["string"]:
            return json.dumps(token[0][len(GEMMA_QUOTE) : -len(GEMMA_QUOTE)])
        return json.dumps(token[0].strip()) if token["key"] else _CONSTANTS.get(token[0], token[0])

    match = _match(rf"\s*call:(?P<name>{NAME})\s*(?P<arguments>\{{.*)", text)
    return [_call(match["name"], _JSON.decode(_GEMMA_TOKEN.sub(rewrite, match["arguments"])))], ""


def either(*readers: Reader) -> Reader:
    """Returns a reader that takes the first of `readers` that succeeds."""

    def read(text: str, schemas: Schemas) -> Calls:
        for reader in readers[:-1]:
            try:
                return reader(text, schemas)
            except ValueError:
                continue
        return readers[-1](text, schemas)

    return read
