"""Decodes a request's body into a Struct. A wrong body raises an ApiError that names the field."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from workbench.server.endpoint.errors import ApiError

_T = TypeVar("_T")

_PLACE = re.compile(r"(?P<problem>.*?)(?: - at (?P<key>`key` in )?`\$(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
_STEP = re.compile(r"\.(\w+)|\[\d+\]")
_NOT_FINITE = re.compile(rb"-?(?:NaN|Infinity)")
_ENDS_IN_HALF = re.compile(rb'\\ud[89ab]..[^\\]*"', re.IGNORECASE)  # msgspec calls such a body truncated.
_described: Callable[[Any], inspect.Type] = cache(inspect.type_info)
_SHOWN = 200  # An error repeats at most so many characters of the client's own text.


def wrong(field: str, problem: str) -> ApiError:
    """Returns the error for one field. `problem` goes on from the field's name, as in "must be positive"."""
    return ApiError(400, f"`{field}` {problem}.", field)


def decode(body: bytes, kind: type[_T]) -> _T:
    """In a Struct, null counts as absent, and unknown fields are ignored. A plain dict keeps its nulls."""
    return convert(parse(body), kind)


def parse(text: bytes | str, field: str | None = None) -> Any:
    """Decodes JSON, which is the body unless it is the text of a `field`."""
    data = text.encode() if isinstance(text, str) else text
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        subject = f"`{field}`" if field else "The body"
        raise ApiError(400, f"{subject} is not valid JSON: {_flaw(data, error)}.", field) from None


def convert(value: Any, kind: type[_T], field: str = "") -> _T:
    """Like `decode`, for a value that has been parsed. It stands at `field` in the body."""
    try:
        return msgspec.convert(_tidied(value, _described(kind)), kind, str_keys=True)
    except msgspec.ValidationError as error:
        place = _PLACE.fullmatch(str(error))
        assert place
        path, problem = field + (place["path"] or "").removesuffix("[...]"), place["problem"][:_SHOWN]
    if missing := _MISSING.fullmatch(problem):
        raise wrong(f"{path}.{missing[1]}".lstrip("."), "is required")
    if not path:
        raise ApiError(400, "The body must be a JSON object.")
    if place["key"]:  # Only `logit_bias` has keys that are not just strings.
        raise wrong(
            path.lstrip("."), 'must have token ids as its keys, as in {"1234": 5}. /tokenize gives them'
        )
    if problem.startswith("Invalid") and (valid := _values_at(_described(kind), place["path"] or "")):
        problem += f"; the values are {', '.join(map(repr, valid))}"
    raise wrong(path.lstrip("."), f"is wrong: {problem[:1].lower()}{problem[1:].replace(' | null', '')}")


def _options(kind: inspect.Type) -> tuple[inspect.Type, ...]:
    return kind.types if isinstance(kind, inspect.UnionType) else (kind,)


def _values_at(kind: inspect.Type, path: str) -> list[object]:
    """Returns the values that may stand at a path such as `.messages[0].role`, if they are a fixed few."""
    step = _STEP.match(path)
    found: list[object] = []
    for each in _options(kind):
        match each:
            case inspect.LiteralType() if not step:
                found += each.values
            case inspect.ListType() if step:
                found += _values_at(each.item_type, path[step.end() :])
            case inspect.StructType() if step:
                found += [each.tag] * (step[0] == path == f".{each.tag_field}")
                for field in each.fields:
                    found += (
                        _values_at(field.type, path[step.end() :]) if field.encode_name == step[1] else []
                    )
    return list(dict.fromkeys(found))


def _flaw(data: bytes, error: Exception) -> str:
    at = re.search(r"\(byte (\d+)\)", str(error))
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        return f"it is {encoding[:6].upper()}, and must be UTF-8"
    if "utf-8" in str(error).lower():
        return "it is not UTF-8"
    if at and _NOT_FINITE.match(data, int(at[1])):
        return f"JSON has no NaN or Infinity {at[0]}"
    if "surrogate" in str(error) or _ENDS_IN_HALF.search(data[-16:]):
        return f"a string has a lone surrogate, which is half of a character {at[0] if at else ''}".strip()
    return str(error).removeprefix("JSON is malformed: ")[:_SHOWN].lower()


def _tidied(value: Any, kind: inspect.Type) -> Any:
    """Drops a Struct's nulls, and takes 2.0 for the integer 2, as JSON Schema does."""
    for each in _options(kind):
        match each, value:
            case inspect.IntType(), float() if value.is_integer() and abs(value) < 2**63:
                return int(value)
            case inspect.ListType(item_type=inner), list():
                return [_tidied(item, inner) if type(item) is dict else item for item in value]
            case inspect.StructType(), dict() if value.get(each.tag_field, each.tag) == each.tag:
                fields = {field.encode_name: field.type for field in each.fields}
                return {
                    name: _tidied(item, fields[name]) if name in fields else item
                    for name, item in value.items()
                    if item is not None
                }
    return value
