"""Plans and runs every operation on arrays, vectors and logits. The arithmetic is torch's, with NumPy's rules."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from engine.backend.arrays import arranging
from engine.backend.arrays.plans import (
    BOOL,
    FLOAT,
    INT,
    Plan,
    Planner,
    cast_size,
    checked_axes,
    common_type,
    one_axis,
    shapes_of,
)
from engine.backend.arrays.requests import MAX_PRODUCTS, Options, Values, WrongType, checked_size

warnings.filterwarnings(
    "ignore", "The given NumPy array is not writable"
)  # No operation writes to an operand.

Function = Callable[..., torch.Tensor]

_TYPES = {FLOAT: torch.float32, INT: torch.int64, BOOL: torch.bool}
_SLOW, _SORT = 4, 64  # A value's logarithm, and its share of a sort, take as long as so many additions.
_PRODUCTS_PER_ADDITION = 16
_SHORT_SUM = 1 << 16  # A sum of so many squares is still accurate in float32.


def stay_on_one_thread() -> None:
    """Call this on each thread that computes. A second OpenMP team would slow every decode."""
    torch.get_num_threads()  # A thread's first use of torch takes over the count that any thread set last.
    torch.set_num_threads(1)


def _tensor(values: Values, dtype: np.dtype[Any]) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor if values.dtype == dtype else tensor.to(_TYPES[dtype])


def _broadcast(operands: Sequence[Values]) -> int:
    shapes = {each.shape for each in operands if each.ndim}
    try:
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"arrays of shapes {shapes_of(operands)} do not go together") from None
    return checked_size(shape)


def _elementwise(
    function: Function, count: int, least: np.dtype[Any], gives: np.dtype[Any] | None = None, cost: int = 1
) -> Planner:
    """The function takes `count` operands, which get their common type, or at least the type `least`."""

    def plan(operands: Sequence[Values], _: Options) -> Plan:
        if len(operands) != count:
            raise ValueError("the operation is malformed")
        size, dtype = _broadcast(operands), common_type(operands, least)

        def run() -> torch.Tensor:
            return function(*(_tensor(each, dtype) for each in operands))

        return Plan(size * (gives or dtype).itemsize, size * cost, run, cast_size(operands, dtype))

    return plan


def _logical(function: Function, count: int) -> Planner:
    def plan(operands: Sequence[Values], options: Options) -> Plan:
        if (dtype := common_type(operands)) != BOOL:
            raise WrongType(f"&, |, ^ and ~ take arrays of bools, not of {dtype}")
        return _elementwise(function, count, BOOL)(operands, options)

    return plan


def _dividing(function: Function) -> Function:
    """An int that is divided by zero, or the smallest by -1, would end the process."""

    def divide(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        if left.dtype == torch.int64 and not (right > 0).all():
            raise ValueError("// and % need a positive divisor for arrays of ints")
        return function(left, right)

    return divide


def _where(operands: Sequence[Values], _: Options) -> Plan:
    condition, chosen, other = operands
    if condition.dtype != BOOL:
        raise WrongType(f"the condition must hold bools, not {condition.dtype}")
    size, dtype = _broadcast(operands), common_type([chosen, other])

    def run() -> torch.Tensor:
        return torch.where(_tensor(condition, BOOL), _tensor(chosen, dtype), _tensor(other, dtype))

    return Plan(size * dtype.itemsize, size * _SLOW, run, cast_size([chosen, other], dtype))


def _astype(operands: Sequence[Values], options: Options) -> Plan:
    (array,), dtype = operands, np.dtype(options.dtype)

    def run() -> torch.Tensor:
        if (
            (array.dtype, dtype) == (FLOAT, INT)
            and array.size
            and not -9e18 < array.min() <= array.max() < 9e18
        ):
            raise ValueError("the array has a value that no int64 can hold")
        return _tensor(array, dtype)

    return Plan(0, 0, run) if array.dtype == dtype else Plan(array.size * dtype.itemsize, array.size, run)


def _matmul(operands: Sequence[Values], _: Options) -> Plan:
    left, right = operands
    try:
        if left.shape[-1] != right.shape[max(right.ndim - 2, 0)]:
            raise ValueError
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except (ValueError, IndexError):
        raise ValueError(f"arrays of shapes {shapes_of(operands)} cannot be multiplied with @") from None
    shape = *batch, *left.shape[-2:-1], *(right.shape[-1:] if right.ndim > 1 else ())
    size, inner = checked_size(shape), left.shape[-1]
    if size * inner > MAX_PRODUCTS:
        counts = f"{size * inner:,} multiplications; the limit is {MAX_PRODUCTS:,}"
        raise ValueError(f"@ on arrays of shapes {shapes_of(operands)} takes {counts}")
    if right.ndim <= 2:
        copied = 0 if left.ndim <= 2 or left.flags.c_contiguous else left.size
    else:  # torch may copy an operand for each matrix of the batch.
        spread = [each for each in operands if each.shape[:-2] != batch or not each.flags.c_contiguous]
        copied = sum(math.prod((*batch, *each.shape[-2:])) for each in spread)

    def run() -> torch.Tensor:
        rows, columns = _tensor(left, FLOAT), _tensor(right, FLOAT)
        return ((rows.flatten(0, -2) if right.ndim <= 2 < left.ndim else rows) @ columns).reshape(shape)

    work = size * inner // _PRODUCTS_PER_ADDITION + size + left.size + right.size + copied
    return Plan(size * FLOAT.itemsize, work, run, copied * FLOAT.itemsize + cast_size(operands, FLOAT))


def _reduction(name: str, operands: Sequence[Values], options: Options) -> Plan:
    (array,), keep = operands, options.keepdims
    function, least, gives = _REDUCTIONS[name]
    axes, dtype = checked_axes(array.shape, options.axes), common_type(operands, least)
    count = math.prod(array.shape[axis] for axis in axes)
    size = math.prod(length for axis, length in enumerate(array.shape) if axis not in axes)
    scratch, more = cast_size(operands, dtype), dict[str, Any]()
    if count <= options.count and name not in ("sum", "norm", "any", "all"):
        raise ValueError(f"an array of shape {shapes_of(operands)} has too few values for {name}")
    if name == "std":
        more = {"correction": options.count}
    elif name == "norm" and (count > _SHORT_SUM or array.size <= _SHORT_SUM):
        more, scratch = {"dtype": torch.float64}, scratch + 8 * (array.size + size)
    elif name in ("argmax", "argmin"):
        if options.axes is not None and len(axes) != 1:
            raise ValueError(f"{name} takes one axis, or None")
        scratch += array.size * dtype.itemsize * (options.axes is None and not array.flags.c_contiguous)

    def run() -> torch.Tensor:
        whole = None if name in ("argmax", "argmin") else axes
        dim = whole if options.axes is None else axes[0] if len(axes) == 1 else axes
        tensor = _tensor(array, dtype)
        if not size:  # torch would warn of the missing values.
            return tensor.sum(axes, keep).to(_TYPES[gives or dtype])
        return function(tensor, dim=dim, keepdim=keep, **more).to(_TYPES[gives or dtype])

    return Plan(size * (gives or dtype).itemsize, _SLOW * (array.size + size), run, scratch)


def _along(function: Function, least: np.dtype[Any], operands: Sequence[Values], options: Options) -> Plan:
    (array,), dtype = operands, common_type(operands, least)
    axis, size = one_axis(array.shape, options), array.size * dtype.itemsize
    scratch = cast_size(operands, dtype) + size * (not array.flags.c_contiguous)
    return Plan(size, _SLOW * array.size, lambda: function(_tensor(array, dtype), axis), scratch)


def _top_indices(operands: Sequence[Values], options: Options) -> Plan:
    (array,), k, dtype = operands, options.count, common_type(operands, INT)
    axis = one_axis(array.shape, options)
    if not 0 <= k <= (length := array.shape[axis]):
        raise ValueError(f"k must be from 0 to {length} for an array of shape {shapes_of(operands)}, not {k}")
    size = array.size // (length or 1) * k
    scratch = cast_size(operands, dtype) + size * dtype.itemsize + 16 * length
    work = _SLOW * array.size + _SORT * size
    return Plan(size * INT.itemsize, work, lambda: _tensor(array, dtype).topk(k, axis).indices, scratch)


# Each has its function, the least type that it computes in, and the type of its result if that differs.
_REDUCTIONS: dict[str, tuple[Function, np.dtype[Any], np.dtype[Any] | None]] = {
    "sum": (torch.sum, INT, None),
    "mean": (torch.mean, FLOAT, None),
    "std": (torch.std, FLOAT, None),
    "norm": (torch.linalg.vector_norm, FLOAT, None),
    "max": (torch.amax, BOOL, None),
    "min": (torch.amin, BOOL, None),
    "argmax": (torch.argmax, INT, INT),
    "argmin": (torch.argmin, INT, INT),
    "any": (torch.any, BOOL, BOOL),
    "all": (torch.all, BOOL, BOOL),
}

_PLANNERS: dict[str, Planner] = {
    **arranging.PLANNERS,
    **{name: partial(_reduction, name) for name in _REDUCTIONS},
    **{name: _elementwise(getattr(torch, name), 2, INT) for name in ("add", "sub", "mul")},
    **{name: _elementwise(getattr(torch, name), 2, BOOL) for name in ("maximum", "minimum")},
    **{
        name: _elementwise(getattr(torch, name), 2, BOOL, BOOL)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: _elementwise(getattr(torch, name), 1, INT) for name in ("neg", "abs", "relu")},
    **{
        name: _elementwise(getattr(torch, name), 1, FLOAT, cost=_SLOW)
        for name in ("exp", "log", "sqrt", "sigmoid", "tanh")
    },
    "div": _elementwise(torch.div, 2, FLOAT),
    "pow": _elementwise(torch.pow, 2, FLOAT, cost=4 * _SLOW),
    "floordiv": _elementwise(_dividing(torch.floor_divide), 2, INT, cost=4 * _SLOW),
    "mod": _elementwise(_dividing(torch.remainder), 2, INT, cost=4 * _SLOW),
    "and": _logical(torch.logical_and, 2),
    "or": _logical(torch.logical_or, 2),
    "xor": _logical(torch.logical_xor, 2),
    "not": _logical(torch.logical_not, 1),
    "where": _where,
    "astype": _astype,
    "matmul": _matmul,
    "softmax": partial(_along, torch.softmax, FLOAT),
    "log_softmax": partial(_along, torch.log_softmax, FLOAT),
    "cumsum": partial(_along, torch.cumsum, INT),
    "top_indices": _top_indices,
}


def plan(op: str, operands: Sequence[Values], options: Options) -> Plan:
    """Raises ValueError if the operation is not possible. The plan's `run` may do so too."""
    if op not in _PLANNERS or not operands or options.count < 0:
        raise ValueError("the operation is malformed")
    return _PLANNERS[op](operands, options)


def result_of(planned: Plan) -> Values:
    result = planned.run()
    checked_size(result.shape)
    return result.numpy() if isinstance(result, torch.Tensor) else np.asarray(result)


def apply(op: str, *operands: Values) -> Values:
    """Runs an operation whose operands are known to be small."""
    return result_of(plan(op, operands, Options()))
