"""An operation that has been checked and measured, but has taken no memory yet."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.backend.arrays.requests import BadIndex, Options, Values
from engine.protocol.arrays import spelled_shape

FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.bool_)


class Plan(NamedTuple):
    size: int  # The result takes so many new bytes. A view of the first operand takes none.
    work: int  # It takes about as long as so many additions of two arrays' values.
    run: Callable[[], Any]  # It returns a tensor or an array.
    scratch: int = 0  # So many more bytes may be taken while it runs.


Planner = Callable[[Sequence[Values], Options], Plan]


def shapes_of(operands: Sequence[Values]) -> str:
    return " and ".join(spelled_shape(each.shape) for each in operands[:8])


def common_type(operands: Sequence[Values], least: np.dtype[Any] = BOOL) -> np.dtype[Any]:
    types = {least, *(each.dtype for each in operands)}
    return FLOAT if FLOAT in types else INT if INT in types else BOOL


def cast_size(operands: Sequence[Values], dtype: np.dtype[Any]) -> int:
    """Returns the bytes that the operands' copies take, when those of another type are converted."""
    return sum(each.size * dtype.itemsize for each in operands if each.dtype != dtype)


def checked_axes(shape: Sequence[int], axes: list[int] | None, added: int = 0) -> tuple[int, ...]:
    """Returns the axes, counted from 0. None means all. `added` is the number of axes that the result gains."""
    count = len(shape) + added
    if axes is None:
        return tuple(range(count))
    for axis in axes:
        if not -count <= axis < count:
            raise BadIndex(f"an array of shape {spelled_shape(shape)} has no axis {axis}")
    found = tuple(axis % count for axis in axes)
    if len(set(found)) < len(found) or (count and not found):
        raise ValueError(f"name at least one axis, and each only once, not {spelled_shape(axes)}")
    return found


def one_axis(shape: Sequence[int], options: Options, added: int = 0) -> int:
    (axis,) = checked_axes(shape, options.axes or [-1], added)
    return axis
