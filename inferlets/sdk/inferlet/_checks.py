"""Argument checks. A wrong type must never reach a host call, where it would end the run uncatchably."""

import json
import math
import operator
from collections.abc import Iterable
from types import CoroutineType
from typing import Any

U32 = 2**32 - 1
_MOST_TOKENS = 1 << 20
_LARGEST_BLOB = 90 << 20  # as base64, it must fit what one host call can take


def kind(value: Any) -> str:
    """Names the type of a value that does not fit, at the end of a message."""
    return "a coroutine; is an `await` missing?" if isinstance(value, CoroutineType) else type(value).__name__


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {kind(value)}")
    try:
        return value.encode().decode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds a lone surrogate at index {error.start}") from None


def integer(name: str, value: Any, low: int = 0, high: int = U32) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {kind(value)}")
    number = int(operator.index(value))
    if not low <= number <= high:
        wanted = f"at least {low}" if number < low and high == U32 else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}")
    return number


def real(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    number = _number(name, value)
    if not (low <= number <= high and math.isfinite(number)):
        bound = "" if low == -math.inf else f" of at least {low}"
        wanted = f"a finite number{bound}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {wanted}, not {number:g}")
    return number


def score(name: str, value: Any) -> float:
    """Only its rank matters, so it may be a truth value or infinite."""
    number = float(value) if isinstance(value, bool) else _number(name, value)
    if math.isnan(number):
        raise ValueError(f"{name} is not a number")
    return number


def _plain(value: Any) -> Any:
    """An `Array` stands for its numbers."""
    return value.tolist() if hasattr(type(value), "_adopt") else value


def _number(name: str, value: Any) -> float:
    if type(value) is not float and getattr(value, "shape", None) == ():
        value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {kind(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None


def items(name: str, value: Any) -> list[Any]:
    if not isinstance(value := _plain(value), Iterable) or isinstance(value, str):
        raise TypeError(f"{name} must be a list, not {kind(value)}")
    return list(value)


def tokens(name: str, value: Any, vocab_size: int) -> list[int]:
    listed = items(name, value)
    if len(listed) > _MOST_TOKENS:
        raise ValueError(f"{name} has {len(listed):,} tokens; the limit is {_MOST_TOKENS:,}")
    if set(map(type, listed)) == {int} and 0 <= min(listed) <= max(listed) < vocab_size:
        return listed
    return [integer(f"a token id in {name}", token, 0, vocab_size - 1) for token in listed]


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def blob(name: str, value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"{name} must be bytes, not {kind(value)}")
    if len(data := bytes(value)) > _LARGEST_BLOB:
        raise ValueError(f"{name} has {len(data):,} bytes; the limit is {_LARGEST_BLOB >> 20} MiB")
    return data


def _as_numbers(value: Any) -> Any:
    if (numbers := _plain(value)) is value:
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return numbers


def as_json(name: str, value: Any) -> str:
    try:
        return text(name, json.dumps(value, ensure_ascii=False, default=_as_numbers))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be JSON values: {error}") from None
