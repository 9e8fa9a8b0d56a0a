"""Defines the operations on arrays that a guest asks for, and their limits."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from numpy.typing import NDArray

from engine.protocol.arrays import MAX_AXES, DType, spelled_shape

MAX_VALUES = 1 << 28
MAX_PRODUCTS = 1 << 37  # One `@` can have so many multiplications. They take a core a few seconds.

Values = NDArray[Any]  # Its type is float32, int64 or bool. Nothing changes it once it is made.


class WrongType(ValueError):
    """The guest gets a TypeError."""


class BadIndex(ValueError):
    """The guest gets an IndexError."""


# One part of an index. A tuple is a slice, and None is a new axis. A text is "..." or "array", which stands for
# the next operand.
IndexPart = int | tuple[int | None, int | None, int | None] | str | None


class Options(Struct, frozen=True):
    axes: list[int] | None = None
    keepdims: bool = False
    count: int = 0  # This is the `k` of `topk`, or the `ddof` of `std`.
    shape: list[int] = []
    index: list[IndexPart] = []
    dtype: DType = "float32"


class Request(Struct, array_like=True):
    """An operand is an array's handle, or a number in Python's spelling. JSON's numbers lack infinity."""

    op: str
    operands: list[int | str]
    options: Options = Options()


def checked_size(shape: Sequence[int]) -> int:
    """Returns the number of values in an array of this shape. Raises ValueError if that is past a limit."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"an array can have {MAX_AXES} axes, not {len(shape)}")
    if min(shape, default=0) < 0:
        raise ValueError(f"{spelled_shape(shape)} is not a shape")
    if math.prod(length or 1 for length in shape) > MAX_VALUES:
        raise ValueError(
            f"an array of shape {spelled_shape(shape)} passes the limit of {MAX_VALUES:,} values"
        )
    return math.prod(shape)
