"""Decodes a request's body into a Struct. A wrong body raises an ApiError that names the field."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from workbench.server.endpoint.errors import ApiError

_T = TypeVar("_T")

_PLACE = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>[^`]*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")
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
        return msgspec.convert(_without_nulls(value, _described(kind)), kind, str_keys=True)
    except msgspec.ValidationError as error:
        place = _PLACE.fullmatch(str(error))
        assert place
        path, problem = field + (place["path"] or "").removesuffix("[...]"), place["problem"][:_SHOWN]
    if missing := _MISSING.fullmatch(problem):
        raise wrong(f"{path}.{missing[1]}".lstrip("."), "is required")
    if not path:
        raise ApiError(400, "The body must be a JSON object.")
    raise wrong(path.lstrip("."), f"is wrong: {problem[:1].lower()}{problem[1:].replace(' | null', '')}")


def _flaw(data: bytes, error: Exception) -> str:
    at = re.search(r"\(byte (\d+)\)", str(error))
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if "utf-8" in str(error).lower():
        return "it is not UTF-8"
    if at and _NOT_FINITE.match(data, int(at[1])):
        return f"JSON has no NaN or Infinity {at[0]}"
    if "surrogate" in str(error) or _ENDS_IN_HALF.search(data[-16:]):
        return f"a string has a lone surrogate, which is half of a character {at[0] if at else ''}".strip()
    return str(error).removeprefix("JSON is malformed: ")[:_SHOWN].lower()


def _without_nulls(value: Any, kind: inspect.Type) -> Any:
    for each in kind.types if isinstance(kind, inspect.UnionType) else (kind,):
        match each, value:
            case inspect.ListType(item_type=inner), list():
                return [_without_nulls(item, inner) if type(item) is dict else item for item in value]
            case inspect.StructType(), dict() if value.get(each.tag_field, each.tag) == each.tag:
                fields = {field.encode_name: field.type for field in each.fields}
                return {
                    name: _without_nulls(item, fields[name]) if name in fields else item
                    for name, item in value.items()
                    if item is not None
                }
    return value
