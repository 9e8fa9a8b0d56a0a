"""Keeps the arrays that a guest has handles to, and charges its run for them."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from engine.backend.arrays.requests import Values, checked_size
from engine.protocol.arrays import MAX_REPORTED, ArrayData, Path, spelled_shape
from engine.protocol.values import check_text
from engine.resources.memory_allowance import Charge
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import Floats

MAX_ENTRY = 1e6  # Far larger values would overflow in a norm, and spoil the pool for other runs.
MAX_LISTED = 1 << 22  # A guest can give or take so many values in one call.
OVERHEAD = 600  # A handle takes about this many bytes.
_UNFILLED = np.zeros(0, np.float32)

Operand = tuple[int, float]  # This is a handle and a factor. With the handle 0, it is just that number.
Described = tuple[int, str, list[int]]  # This is a handle, a type and a shape.
Origin = tuple[int, int, int]  # This is a context, its length and a layer.


@dataclass(eq=False, slots=True)
class HeldArray:
    handle: int
    charge: Charge
    values: Values = field(default_factory=lambda: _UNFILLED)
    shape: tuple[int, ...] = ()  # The values will have this shape, if they are still to come.
    origin: Origin | None = None
    base: object = None  # A view keeps alive whatever is charged for the memory that it shares.

    @property
    def described(self) -> Described:
        shape = self.shape if self.values is _UNFILLED else self.values.shape
        return self.handle, self.values.dtype.name, list(shape)


def _allot(run: Run, size: int) -> HeldArray:
    """Returns an array without values, for which `size` bytes are charged."""
    array = HeldArray(0, Charge(run.allowance, size + OVERHEAD))
    array.handle = run.keep(array)
    return array


def reserve(run: Run, shape: Sequence[int], origin: Origin | None = None) -> HeldArray:
    """Returns a float32 array whose `values` the caller sets later, on any thread."""
    array = _allot(run, 4 * checked_size(shape))
    array.shape, array.origin = tuple(shape), origin
    return array


def lookup(run: Run, handle: int) -> HeldArray:
    if not run.id and handle not in run.handles:
        raise ValueError("the past has only an array's shape; go on from here to compute its values again")
    if (array := run.lookup(handle, HeldArray)).values is _UNFILLED:
        raise ValueError("the array has not been computed")
    return array


def make(run: Run, dtype: str, shape: list[int], data: str) -> HeldArray:
    if dtype not in ("float32", "int64", "bool") or checked_size(shape) > MAX_LISTED:
        raise ValueError(f"an array can be made from {MAX_LISTED:,} floats, ints or bools")
    values = np.frombuffer(base64.b64decode(data), np.uint8 if dtype == "bool" else dtype)
    values = values.astype(dtype).reshape(shape)
    array = _allot(run, values.nbytes)
    array.values = values
    return array


def encoded(values: Values) -> str:
    return base64.b64encode(values.tobytes()).decode()


def listed(run: Run, handle: int, count: int) -> str:
    """Returns an array's first values."""
    if count > MAX_LISTED:
        raise ValueError(f"tolist() can give {MAX_LISTED:,} values, not {count:,}")
    values = lookup(run, handle).values
    return encoded(values if count >= values.size else values.flat[:count])


def reported(run: Run, places: str, what: str) -> list[ArrayData]:
    """Returns the arrays of a row or a value for its event. `places` is JSON: paths with handles."""
    check_text(places, "list of arrays")
    listing = msgspec.json.decode(places or "[]", type=list[tuple[Path, int]])
    found = [(path, lookup(run, handle).values) for path, handle in listing]
    if (size := sum(values.nbytes for _, values in found)) > MAX_REPORTED:
        raise ValueError(f"the arrays of {what} have {size:,} bytes; the limit is {MAX_REPORTED >> 20} MiB")
    return [ArrayData(path, each.dtype.name, list(each.shape), each.tobytes()) for path, each in found]  # type: ignore[arg-type]


def model_input(run: Run, operand: Operand) -> Floats:
    """Returns the operand's values, if a model can take them."""
    handle, factor = operand
    values = lookup(run, handle).values if handle else np.ones((), np.float32)
    peak = max(abs(float(values.min(initial=0))), abs(float(values.max(initial=0))))
    if not peak * abs(factor) <= MAX_ENTRY:
        found = peak * abs(factor)
        what = "NaN" if np.isnan(found) else f"a value of size {found:,.7g}"
        raise ValueError(
            f"values that go into a model must lie within ±{MAX_ENTRY:,.0f}, but there is {what}"
        )
    return np.asarray(values if factor == 1 else values * np.float64(factor), np.float32)


def model_vector(run: Run, model: ServedModel, operand: Operand) -> Floats:
    values, size = model_input(run, operand), model.backend.hidden_size
    if values.shape != (size,):
        found = values.size if values.ndim == 1 else f"the shape {spelled_shape(values.shape)}"
        raise ValueError(f"a vector of {model.name} has {size} values, not {found}")
    return values
