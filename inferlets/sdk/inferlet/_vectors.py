"""`Vector`: an array that is a point of a model's residual stream."""

from collections.abc import Iterable, Mapping
from typing import Any

from inferlet import _arrays, _checks, _loop, _numbers, _random
from inferlet._arrays import Array, Described
from inferlet._model import Model, checked_model


class Vector(Array):
    """A point of a model's residual stream. Get one from `Context.hidden`, or make one from its values.

    It is an `Array` of one axis. An operation on it gives a Vector if the result has the same shape and type.
    """

    __module__ = "inferlet"

    model: Model

    def __init__(self, values: Iterable[float] | Array, model: Model | None = None) -> None:
        if isinstance(values, Array):
            self.model, array = checked_model(model or values._model), values.astype("float32")
        else:
            numbers = [_checks.real("a value", each, -1e30, 1e30) for each in _checks.items("values", values)]
            self.model, array = checked_model(model), Array(numbers)
            array._random = _random.run_stream.branch(_loop.next_name())
        if array.shape != (size := self.model.hidden_size,):
            found = array.size if array.ndim == 1 else f"the shape {list(array.shape)}"
            raise ValueError(f"a vector of {self.model.name} has {size} values, not {found}")
        vars(self).update(vars(array), model=self.model, _model=self.model)

    def __repr__(self) -> str:
        return f"<Vector of {self.size} values>"

    # A vector can be a key, and stand in `if vector:`. `Array(vector) == other` compares values.
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return True

    def dot(self, other: Array) -> float:
        """Returns the scalar product."""
        operand("other", other)
        return float(self @ other)

    def norm(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        """Returns the Euclidean length, as a float."""
        length = super().norm(axis, keepdims=keepdims)
        return length if keepdims else float(length)

    def _adopt(self, result: Array) -> Array:
        if type(result) is not Array or (result.shape, result.dtype) != (self.shape, self.dtype):
            return result
        return _vector(result, self.model, self._random)


def _vector(array: Array, model: Model, random: _random.Stream | None) -> Vector:
    vector = object.__new__(Vector)
    vars(vector).update(vars(array), model=model, _model=model, _random=random)
    return vector


def held(described: Described, model: Model, random: _random.Stream) -> Vector:
    return _vector(_arrays.held(described), model, random)


def operand(name: str, vector: Any, scale: float = 1.0) -> tuple[int, float]:
    if not isinstance(vector, Array):
        raise TypeError(f"{name} must be a Vector or an Array, not {type(vector).__name__}")
    if vector.ndim != 1:
        raise ValueError(f"{name} must have one axis, not the shape {list(vector.shape)}")
    return _arrays.operand(name, vector, scale)


def checked_layer(layer: Any) -> int:
    return _checks.integer("layer", layer, -(2**31), 2**31 - 1)


def checked_steering(steer: Any) -> list[tuple[int, tuple[int, float]]]:
    if not isinstance(steer, Mapping):
        raise TypeError(f"steer must map layers to vectors, not be a {type(steer).__name__}")
    return [(checked_layer(layer), operand("a value of steer", vector)) for layer, vector in steer.items()]


def floats(data: str) -> list[float]:
    return _numbers.decoded("float32", data)
