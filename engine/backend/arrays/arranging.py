"""Plans the operations that pick or move values. They use NumPy, whose rules for indices torch only nearly has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.backend.arrays.plans import (
    BOOL,
    FLOAT,
    INT,
    Plan,
    Planner,
    checked_axes,
    common_type,
    one_axis,
    shapes_of,
)
from engine.backend.arrays.requests import BadIndex, Options, Values, WrongType, checked_size
from engine.protocol.arrays import spelled_shape

_GATHER = 4  # Copying a value from a scattered place takes about as long as so many additions.


def _picks(indices: Values) -> Values:
    if indices.dtype == FLOAT and indices.size:
        raise WrongType("an index must hold ints or bools, not float32")
    return indices.astype(INT) if indices.dtype == FLOAT else indices


def _index(operands: Sequence[Values], options: Options) -> Plan:
    """The result is a copy, so a small part does not keep the whole alive."""
    array, given = operands[0], [_picks(each) for each in operands[1:]]
    if options.index.count("array") != len(given):
        raise ValueError("the index is malformed")
    parts: list[Any] = []
    outline: list[Any] = []  # It has one place for each axis that an array picks from.
    picked: list[tuple[int, ...]] = []
    scratch = 0
    for part in options.index:
        if part != "array":
            parts.append(slice(*part) if isinstance(part, tuple) else ... if isinstance(part, str) else part)
            outline.append(parts[-1])
            continue
        parts.append(indices := given[len(picked)])
        is_mask = indices.dtype == BOOL
        picked.append((int(np.count_nonzero(indices)),) if is_mask else indices.shape)
        outline += [slice(1)] * (indices.ndim if is_mask else 1)
        scratch += is_mask * picked[-1][0] * indices.ndim * INT.itemsize if picked[-1] else 0

    def pick(index: list[Any]) -> Any:
        try:
            return array[tuple(index)]
        except IndexError as error:
            raise BadIndex(f"{str(error).strip()}; the array has shape {shapes_of([array])}") from None

    try:
        spread = np.broadcast_shapes(*picked)
    except ValueError:
        listed = " and ".join(map(spelled_shape, picked))
        raise BadIndex(f"indices of shapes {listed} do not go together") from None
    size = checked_size([*spread, *(length for length in np.shape(pick(outline)) if length != 1)])

    def run() -> Values:
        return np.array(pick(parts), order="C", copy=None if any(picked) else True)

    return Plan(size * array.itemsize, _GATHER * size + sum(each.size for each in given), run, scratch)


def _take_along(operands: Sequence[Values], options: Options) -> Plan:
    array, indices = operands
    axis = one_axis(array.shape, options)
    if indices.dtype != INT:
        raise WrongType(f"the indices must be ints, not {indices.dtype}")
    try:
        shape = np.broadcast_shapes((*array.shape[:axis], 1, *array.shape[axis + 1 :]), indices.shape)
    except ValueError:
        shape = None
    if shape is None or indices.ndim != array.ndim:
        raise ValueError(f"an array and indices of shapes {shapes_of(operands)} do not go together")

    def run() -> Values:
        try:
            return np.take_along_axis(array, indices, axis)
        except IndexError as error:
            raise BadIndex(f"{error}; the array has shape {shapes_of([array])}") from None

    size = checked_size(shape)
    return Plan(size * array.itemsize, _GATHER * size, run, sum(array.shape) * INT.itemsize)


def _transpose(operands: Sequence[Values], options: Options) -> Plan:
    (array,) = operands
    axes = checked_axes(array.shape, options.axes)[:: -1 if options.axes is None else 1]
    if len(axes) != array.ndim:
        raise ValueError(f"transpose needs all {array.ndim} axes of an array of shape {shapes_of(operands)}")
    return Plan(0, 0, lambda: array.transpose(axes))


def _reshape(operands: Sequence[Values], options: Options) -> Plan:
    (array,), wanted = operands, options.shape
    known = checked_size([1 if length == -1 else length for length in wanted])
    shape = [array.size // known if length == -1 and known else length for length in wanted]
    if wanted.count(-1) > 1 or -1 in shape or math.prod(shape) != array.size:
        raise ValueError(
            f"an array of shape {shapes_of(operands)} cannot take the shape {spelled_shape(wanted)}"
        )
    if array.flags.c_contiguous:
        return Plan(0, 0, lambda: array.reshape(shape))
    return Plan(array.nbytes, _GATHER * array.size, lambda: array.flatten().reshape(shape))


def _concatenate(operands: Sequence[Values], options: Options) -> Plan:
    first, dtype = operands[0], common_type(operands)
    axis = one_axis(first.shape, options)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for each in operands:
        if each.ndim != first.ndim or (each.shape[:axis], each.shape[axis + 1 :]) != (before, after):
            raise ValueError(
                f"arrays of shapes {shapes_of([first, each])} cannot be joined along axis {axis}"
            )
    size = checked_size([*before, sum(each.shape[axis] for each in operands), *after])
    return Plan(size * dtype.itemsize, _GATHER * size, lambda: np.concatenate(operands, axis, dtype=dtype))


def _stack(operands: Sequence[Values], options: Options) -> Plan:
    first = operands[0]
    axis = one_axis(first.shape, options, added=1)
    for each in operands:
        if each.shape != first.shape:
            raise ValueError(f"arrays of shapes {shapes_of([first, each])} cannot be stacked")
    return _concatenate([np.expand_dims(each, axis) for each in operands], Options([axis]))


def _full(operands: Sequence[Values], options: Options) -> Plan:
    (value,), size = operands, checked_size(options.shape)
    if value.ndim:
        raise ValueError(f"the value must be one number, not an array of shape {shapes_of(operands)}")
    return Plan(size * value.itemsize, size, lambda: np.full(options.shape, value))


PLANNERS: dict[str, Planner] = {
    "index": _index,
    "take_along": _take_along,
    "transpose": _transpose,
    "reshape": _reshape,
    "concatenate": _concatenate,
    "stack": _stack,
    "full": _full,
}
