"""The arrays in a run's rows and in its value, as events carry them."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_AXES = 16
MAX_REPORTED = 32 << 20  # A row, or a run's value, can hold so many bytes of arrays.

DType = Literal["float32", "int64", "bool"]
Path = list[str | int]

_FORMS = {"float32": ("<f4", 4), "int64": ("<i8", 8), "bool": ("?", 1)}


def spelled_shape(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


class ArrayData(Struct, frozen=True):
    """`data` is little-endian, in C order. `path` has the keys and indices that lead to the array's place.

    The row or the value has a description in that place, such as "float32 [12, 12]".
    """

    path: Path
    dtype: DType
    shape: Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=MAX_AXES)]
    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) != math.prod(self.shape) * _FORMS[self.dtype][1]:
            raise ValueError("an array's data must fit its shape")

    def numpy(self) -> "NDArray[Any]":
        import numpy as np  # The command line starts sooner without it.

        return np.frombuffer(self.data, _FORMS[self.dtype][0]).reshape(self.shape).copy()


def with_arrays(value: Any, arrays: Iterable[ArrayData]) -> Any:
    """Returns a copy of a row or a value, with NumPy arrays in place of their descriptions."""
    for each in arrays:
        value = _placed(value, each.path, each)
    return value


def _placed(value: Any, path: Path, array: ArrayData) -> Any:
    """The guest wrote the path. One that leads to no description changes nothing."""
    if not path:
        return array.numpy() if isinstance(value, str) else value
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    if path[0] in keys:
        value = copy.copy(value)
        value[path[0]] = _placed(value[path[0]], path[1:], array)
    return value
