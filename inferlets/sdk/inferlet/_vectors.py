"""`Vector`: a weighted sum of hidden states that stay in the engine."""

import base64
import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

from wit_world.imports import values as host_values

from inferlet import _checks, _host, _loop, _random
from inferlet._logits import Handle, Logits, factor, leaf
from inferlet._model import Model, checked_model

Terms = list[tuple[int, float]]


class Vector:
    """A point of a model's residual stream. Get one from `Context.hidden`, or make one from its values.

    They can be added, subtracted, and multiplied or divided by a number.
    """

    __module__ = "inferlet"

    def __init__(self, values: Iterable[float], model: Model | None = None) -> None:
        self.model = checked_model(model)
        numbers = array(
            "f", [_checks.real("a value", each, -1e30, 1e30) for each in _checks.items("values", values)]
        )
        handle = _host.call(host_values.make_vector, self.model.name, base64.b64encode(numbers).decode())
        self._terms = {Handle(handle): 1.0}
        self._random = _random.run_stream.branch(_loop.next_name())

    def __repr__(self) -> str:
        return f"<Vector of {self.model.hidden_size} values>"

    def __add__(self, other: "Vector") -> "Vector":
        if not isinstance(other, Vector):
            return NotImplemented
        shared = {handle: self._terms.get(handle, 0.0) + weight for handle, weight in other._terms.items()}
        return _made(self._terms | shared, self.model, self._random)

    def __radd__(self, other: int) -> "Vector":
        return self if other == 0 else NotImplemented  # for `sum`

    def __sub__(self, other: "Vector") -> "Vector":
        return self + -other if isinstance(other, Vector) else NotImplemented

    def __mul__(self, number: float) -> "Vector":
        scale = factor(number)
        return _made(
            {handle: factor(scale * weight) for handle, weight in self._terms.items()},
            self.model,
            self._random,
        )

    __rmul__ = __mul__

    def __truediv__(self, number: float) -> "Vector":
        return self * (1 / factor(number))

    def __neg__(self) -> "Vector":
        return self * -1

    def dot(self, other: "Vector") -> float:
        """The scalar product."""
        return _host.call(host_values.dot, terms_of("it", self), terms_of("other", other))

    def norm(self) -> float:
        """The Euclidean length."""
        return math.sqrt(self.dot(self))

    def tolist(self) -> list[float]:
        """Its values."""
        return floats(_host.call(host_values.read_vector, terms_of("it", self)))

    def logits(self) -> Logits:
        """What the model would predict if this were its last layer's output."""
        return leaf(
            _host.call(host_values.head, self.model.name, terms_of("it", self)), self.model, self._random
        )


def _made(terms: dict[Handle, float], model: Model, random: _random.Stream) -> Vector:
    vector = object.__new__(Vector)
    vector._terms, vector.model, vector._random = terms, model, random
    return vector


def held(handle: int, model: Model, random: _random.Stream) -> Vector:
    return _made({Handle(handle): 1.0}, model, random)


def terms_of(name: str, vector: Any, scale: float = 1.0) -> Terms:
    if not isinstance(vector, Vector):
        raise TypeError(f"{name} must be a Vector, not {type(vector).__name__}")
    return [(handle.number, factor(scale * weight)) for handle, weight in vector._terms.items()]


def checked_layer(layer: Any) -> int:
    return _checks.integer("layer", layer, -(2**31), 2**31 - 1)


def checked_steering(steer: Any) -> list[tuple[int, Terms]]:
    if not isinstance(steer, Mapping):
        raise TypeError(f"steer must map layers to vectors, not be a {type(steer).__name__}")
    return [(checked_layer(layer), terms_of("a value of steer", vector)) for layer, vector in steer.items()]


def floats(data: str) -> list[float]:
    return array("f", base64.b64decode(data)).tolist()
