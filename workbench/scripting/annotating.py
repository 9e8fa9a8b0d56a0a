"""Annotates the bare parameters of a notebook's function with the types of their values.

A run's arguments are words, so only an annotation tells the guest that `3` is a number.
"""

import ast
import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from workbench.client.plain_values import is_frame
from workbench.scripting.attachments import is_numeric

Given = Mapping[str, Iterable[Any]]  # A parameter has one value, or all those of a sweep.


def annotated(source: str, entry: str, given: Given) -> str:
    """Returns the source with annotations in its function `entry`. Every line keeps its number."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):  # The sandbox reports it, unless its newer Python accepts it.
        return source
    functions = (each for each in reversed(body) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
    if not (main := next((each for each in functions if each.name == entry), None)):
        return source
    lines = source.encode().splitlines(keepends=True)  # Columns count bytes.
    for parameter in reversed(main.args.args + main.args.kwonlyargs):
        if not parameter.annotation and (text := _annotation(given.get(parameter.arg, ()))):
            line, end = lines[parameter.lineno - 1], parameter.end_col_offset
            lines[parameter.lineno - 1] = line[:end] + f": {text}".encode() + line[end:]
    return b"".join(lines).decode()


def _annotation(values: Iterable[Any]) -> str:
    """Returns nothing if the values have no type in common."""
    types = set(map(_type_of, values))
    nullable = " | None" * ("None" in types)
    types -= {"None", "int"} if "float" in types else {"None"}
    if len(types) > 1 or "" in types:
        return ""
    return (types.pop() if types else "str" if nullable else "") + nullable


def _type_of(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    match value:
        case None:
            return "None"
        case bool():
            return "bool"
        case Integral():
            return "int"
        case Real():
            return "float"
        case str() | os.PathLike():
            return "str"
        case bytes():
            return "'inferlet.File'"
        case Mapping():  # JSON would turn whole keys, such as token ids, into texts.
            whole = value and all(isinstance(key, Integral) for key in value)
            return "dict[int, object]" if whole else "dict"
    if is_frame(value):
        return "list[dict]"
    if is_numeric(value) and not hasattr(type(value), "to_list"):  # A frame's column is a list.
        return "'inferlet.Array'"
    return "list" if isinstance(value, Iterable) else ""
