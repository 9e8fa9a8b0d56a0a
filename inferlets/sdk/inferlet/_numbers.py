"""Turns nested lists of numbers into the bytes of an array, and back."""

import base64
import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

MOST = 1 << 22  # So many values can cross in one call.

_CODES = {"float32": "f", "int64": "q", "bool": "B"}
_MOST_AXES = 16


class HoldsArrays(Exception):
    """The lists hold arrays, which only the engine can join."""


def taken(values: Iterable[Any]) -> list[Any]:
    """Lists an iterable's items. It stops where there are too many for an array."""
    return list(itertools.islice(values, MOST + 1))


def spelled(number: float) -> str:
    return repr(
        number if isinstance(number, bool) else int(number) if isinstance(number, int) else float(number)
    )


def encoded(values: Any, array_type: type) -> tuple[str, list[int], str]:
    """Returns the type, the shape and the bytes in base64."""
    shape: list[int] = []
    level = [values]
    while True:
        types = set(map(type, level))
        if any(issubclass(each, array_type) for each in types):
            raise HoldsArrays
        if not any(nesting := [issubclass(each, list | tuple | range) for each in types]):
            break
        if not all(nesting) or len(lengths := set(map(len, level))) > 1:
            raise ValueError(f"the lists on axis {len(shape)} differ in length")
        shape.append(lengths.pop())
        if len(shape) > _MOST_AXES or math.prod(shape) > MOST:
            raise ValueError(f"an array can be made from {MOST:,} numbers, in {_MOST_AXES} axes")
        level = list(itertools.chain.from_iterable(level))
    for each in types:
        if not issubclass(each, int | float):
            raise TypeError(f"an array holds numbers, not {each.__name__}")
    whole = types and all(issubclass(each, int) for each in types)
    dtype = "bool" if types == {bool} else "int64" if whole else "float32"
    try:
        return dtype, shape, base64.b64encode(array(_CODES[dtype], level)).decode()
    except OverflowError:
        raise ValueError(f"a number is too large for {dtype}") from None


def decoded(dtype: str, data: str) -> list[Any]:
    values = array(_CODES[dtype], base64.b64decode(data)).tolist()
    return list(map(bool, values)) if dtype == "bool" else values


def nested(flat: list[Any], shape: Sequence[int]) -> Any:
    for axis in range(len(shape) - 1, 0, -1):
        length = shape[axis]
        flat = [flat[row * length : (row + 1) * length] for row in range(math.prod(shape[:axis]))]
    return flat if shape else flat[0]
