"""Argument checks. A wrong type must never reach a host call, where it would end the run uncatchably."""

import math
import operator
from typing import Any

U32 = 2**32 - 1


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    try:
        return value.encode().decode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds a lone surrogate at index {error.start}") from None


def integer(name: str, value: Any, low: int = 0, high: int = U32) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    number = int(operator.index(value))
    if not low <= number <= high:
        wanted = f"at least {low}" if number < low and high == U32 else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}")
    return number


def real(name: str, value: Any, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (0 <= value <= high and math.isfinite(value)):
        wanted = "a finite number of at least 0" if high == math.inf else f"from 0 to {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return float(value)
