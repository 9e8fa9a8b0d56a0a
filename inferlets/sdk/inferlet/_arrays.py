"""`Array`: numbers that stay in the engine, which does the arithmetic on them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Self

from wit_world.imports import values as host_values

from inferlet import _checks, _host, _loop, _numbers, _random
from inferlet._files import File, source_of
from inferlet._model import Model, checked_model

if TYPE_CHECKING:
    from inferlet._logits import Logits

DType = Literal["float32", "int64", "bool"]
Axes = int | Sequence[int] | None
Described = tuple[int, str, list[int]]  # This is a handle, a type and a shape.

_SHOWN = 8  # A `repr` has so many values.
_INT64 = 2**63 - 1


class Handle:
    """Keeps something alive in the engine, for as long as it is referred to."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self) -> None:
        _host.dead_values.append(self.number)

    def __deepcopy__(self, _: object) -> "Handle":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("what stays in the engine cannot be pickled; use tolist()")


class TopK(NamedTuple):
    values: "Array"
    indices: "Array"


def _binary(op: str, swapped: bool = False) -> Callable[["Array", Any], "Array"]:
    def method(self: "Array", other: Any) -> "Array":
        if not isinstance(other, Array | int | float | list | tuple | range):
            return NotImplemented  # type: ignore[no-any-return]
        return _compute(op, *((other, self) if swapped else (self, other)))

    return method


class Array:
    """An array of float32, int64 or bool in the engine. It follows NumPy's rules, and never changes.

    Get one from `Context.read` or `Array.load`, or make one from a number, or from lists of numbers or arrays.
    """

    __module__ = "inferlet"

    shape: tuple[int, ...]
    dtype: DType
    _handle: Handle
    _few: list[Any] | None = None  # The engine has sent these values along.
    _model: Model | None = None  # These two belong to the context that the values come from.
    _random: _random.Stream | None = None

    def __init__(self, values: Any, dtype: DType | None = None) -> None:
        made = _from(values)
        vars(self).update(vars(made if dtype is None else made.astype(dtype)))
        vars(self).pop("model", None)  # Only a Vector has that.

    @staticmethod
    def load(file: File, name: str | None = None) -> "Array":
        """Returns the array of an `.npy` file, or the tensor of that name in a safetensors file."""
        if not isinstance(file, File):
            raise TypeError(
                f"file must be an inferlet.File, not {type(file).__name__}. "
                "Give main a parameter of the type inferlet.File or inferlet.Array, and pass the path to that"
            )
        name = None if name is None else _checks.text("name", name)
        return _answered(_host.call(host_values.load, source_of(file), name))

    @staticmethod
    def zeros(shape: int | Sequence[int]) -> "Array":
        """Returns a float32 array of zeros."""
        return _compute("full", 0.0, shape=_integers("shape", shape))

    @staticmethod
    def stack(arrays: Iterable[Any], axis: int = 0) -> "Array":
        """Joins arrays of one shape along a new axis."""
        return _compute("stack", *_several(arrays), axes=_axis(axis))

    @staticmethod
    def concatenate(arrays: Iterable[Any], axis: int = 0) -> "Array":
        """Joins arrays along an axis that they have."""
        return _compute("concatenate", *_several(arrays), axes=_axis(axis))

    @staticmethod
    def where(condition: "Array", chosen: Any, other: Any) -> "Array":
        """Takes each value from `chosen` where the condition holds, and from `other` elsewhere."""
        return _compute("where", condition, chosen, other)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of its values."""
        return math.prod(self.shape)

    @property
    def T(self) -> "Array":
        """The array with its axes reversed."""
        return self.transpose()

    def __repr__(self) -> str:
        shown = ""
        with suppress(ValueError):  # A visit to the past has only the values that were sent along.
            first = self._first(min(self.size, _SHOWN))
            shown = ", ".join(f"{each:.6g}" if isinstance(each, float) else str(each) for each in first)
        return (
            f"<Array {description(self)}{shown and ': '}{shown}{', …' * bool(shown and self.size > _SHOWN)}>"
        )

    def __str__(self) -> str:
        return repr(self) if self.shape else str(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.shape else repr(self)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length; use item()")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(_compute("eq", self, value).any())

    def __getitem__(self, index: Any) -> "Array":
        parts, arrays = checked_index(index)
        return _compute("index", self, *arrays, index=parts)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError("an array never changes; make a changed copy with Array.where or Array.concatenate")

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"an array of shape {list(self.shape)} is neither true nor false; use any() or all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype != "int64" or self.shape:
            raise TypeError(f"an array of {description(self)} is not an int")
        return int(self)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> "Array":
        return _compute("neg", self)

    def __pos__(self) -> Self:
        return self

    def __invert__(self) -> "Array":
        return _compute("not", self)

    def abs(self) -> "Array":
        return _compute("abs", self)

    __abs__ = abs

    def exp(self) -> "Array":
        return _compute("exp", self)

    def log(self) -> "Array":
        return _compute("log", self)

    def sqrt(self) -> "Array":
        return _compute("sqrt", self)

    def relu(self) -> "Array":
        return _compute("relu", self)

    def sigmoid(self) -> "Array":
        return _compute("sigmoid", self)

    def tanh(self) -> "Array":
        return _compute("tanh", self)

    def clip(self, low: Any = None, high: Any = None) -> "Array":
        """Raises values to `low`, and lowers them to `high`. Each is a number or an array."""
        raised = self if low is None else _compute("maximum", self, low)
        return raised if high is None else _compute("minimum", raised, high)

    def softmax(self, axis: int = -1) -> "Array":
        return _compute("softmax", self, axes=_axis(axis))

    def log_softmax(self, axis: int = -1) -> "Array":
        return _compute("log_softmax", self, axes=_axis(axis))

    def cumsum(self, axis: int = -1) -> "Array":
        return _compute("cumsum", self, axes=_axis(axis))

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._reduce("mean", axis, keepdims)

    def std(self, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> "Array":
        """Returns the standard deviation. The sum of squares is divided by the count less `ddof`."""
        return self._reduce("std", axis, keepdims, count=_checks.integer("ddof", ddof))

    def norm(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        """Returns the Euclidean length."""
        return self._reduce("norm", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return self._reduce("min", axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        """Returns the index of the first largest value. Without an axis, it counts through all values."""
        return self._reduce("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> "Array":
        return self._reduce("argmin", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return (self if self.dtype == "bool" else self.astype("bool"))._reduce("any", axis, keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> "Array":
        return (self if self.dtype == "bool" else self.astype("bool"))._reduce("all", axis, keepdims)

    def topk(self, k: int, axis: int = -1) -> TopK:
        """Returns the k largest values along an axis, largest first, and their indices."""
        indices = _compute("top_indices", self, axes=_axis(axis), count=_checks.integer("k", k))
        return TopK(self.take_along(indices, axis), indices)

    def take_along(self, indices: Any, axis: int = -1) -> "Array":
        """Picks values along one axis, as NumPy's `take_along_axis` does."""
        return _compute("take_along", self, indices, axes=_axis(axis))

    def transpose(self, *axes: int | Sequence[int]) -> "Array":
        """Returns the array with its axes in this order. By default they are reversed."""
        return _compute("transpose", self, axes=_integers("axes", *axes) if axes else None)

    def reshape(self, *shape: int | Sequence[int]) -> "Array":
        """Returns the same values in another shape. One length may be -1, which takes the rest."""
        return _compute("reshape", self, shape=_integers("shape", *shape))

    def astype(self, dtype: DType) -> "Array":
        return _compute("astype", self, dtype=_checks.one_of("dtype", dtype, ("float32", "int64", "bool")))

    def tolist(self) -> Any:
        """Returns its values in nested lists. An array without axes gives a number."""
        if math.prod(length or 1 for length in self.shape) > _numbers.MOST:
            raise ValueError(
                f"tolist() can give {_numbers.MOST:,} values, not an array of shape {list(self.shape)}"
            )
        return _numbers.nested(self._first(self.size), self.shape)

    def item(self) -> Any:
        """Returns its only value."""
        if self.size != 1:
            raise ValueError(f"an array of shape {list(self.shape)} is not one number")
        return self._first(1)[0]

    def logits(self, model: Model | None = None) -> "Logits":
        """Returns what the model would predict if this vector were its last layer's output."""
        from inferlet._logits import leaf  # Logits are built on arrays.

        model = checked_model(model or self._model)
        return leaf(_host.call(host_values.head, model.name, self._handle.number), model, stream_of(self))

    def _first(self, count: int) -> list[Any]:
        if self._few is not None:
            return self._few[:count]
        return _numbers.decoded(self.dtype, _host.call(host_values.read, self._handle.number, count))

    def _reduce(self, op: str, axis: Axes, keepdims: bool, **options: Any) -> "Array":
        axes = None if axis is None else _integers("axis", axis)
        return _compute(op, self, axes=axes, keepdims=bool(keepdims), **options)

    def _adopt(self, result: "Array") -> "Array":
        """Returns the result of an operation on this array. A subclass may make it one of its own."""
        return result


def held(described: Described, model: Model | None = None, random: _random.Stream | None = None) -> Array:
    array = object.__new__(Array)
    handle, dtype, shape = described
    vars(array).update(_handle=Handle(handle), dtype=dtype, shape=tuple(shape), _model=model, _random=random)
    return array


def description(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def stream_of(array: Array) -> _random.Stream:
    """Returns the random numbers with which logits from this array are sampled."""
    return array._random or _random.run_stream.branch(_loop.next_name())


def operand(name: str, value: Any, scale: float = 1.0) -> tuple[int, float]:
    """Returns an array or a number as a host call takes it. The caller must keep `value` alive meanwhile."""
    if isinstance(value, Array):
        return value._handle.number, scale
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be an Array, a Vector or a number, not {_checks.kind(value)}")
    return 0, scale * _checks.real(name, value, -math.inf)


def checked_index(index: Any) -> tuple[list[Any], list[Array]]:
    """Returns the parts of an index as the engine takes them, and the arrays among them."""
    parts: list[Any] = []
    arrays = []
    for part in index if isinstance(index, tuple) else (index,):
        if part is None or part is ...:
            parts.append(part and "...")
        elif isinstance(part, slice):
            parts.append(
                [None if each is None else _place(each) for each in (part.start, part.stop, part.step)]
            )
        elif isinstance(part, Array | list | tuple | range):
            parts.append("array")
            arrays.append(_from(part))
        else:
            parts.append(_place(part))
    return parts, arrays


def _place(value: Any) -> int:
    return _checks.integer("an index", value, -_INT64, _INT64)


def _integers(name: str, *given: Any) -> list[int]:
    listed = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    return [_checks.integer(name, each, -(2**31), 2**31 - 1) for each in listed]


def _axis(axis: Any) -> list[int]:
    return _integers("axis", [axis])


def _several(arrays: Any) -> list[Any]:
    if not (listed := list(arrays) if isinstance(arrays, Array) else _checks.items("arrays", arrays)):
        raise ValueError("there must be at least one array")
    return listed


def _from(values: Any) -> Array:
    if isinstance(values, Array):
        return values
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | dict | list | tuple):
        values = _numbers.taken(values)
    try:
        dtype, shape, data = _numbers.encoded(values, Array)
    except _numbers.HoldsArrays:
        return Array.stack(values)
    return _answered(_host.call(host_values.make, dtype, shape, data))


def _answered(text: str, source: Array | None = None) -> Array:
    described, few = json.loads(text)
    array = held(described, source._model, source._random) if source is not None else held(described)
    if few is not None:
        array._few = _numbers.decoded(array.dtype, few)
    return array


def _compute(op: str, *given: Any, **options: Any) -> Array:
    # This list keeps the arrays that are made from lists alive during the call.
    operands = [_numbers.spelled(each) if isinstance(each, int | float) else _from(each) for each in given]
    arrays = [each for each in operands if isinstance(each, Array)]
    request = op, [each._handle.number if isinstance(each, Array) else each for each in operands], options
    source = next((each for each in arrays if each._model), None)
    result = _answered(_host.call(host_values.compute, json.dumps(request)), source)
    for each in arrays:
        result = each._adopt(result)
    return result
