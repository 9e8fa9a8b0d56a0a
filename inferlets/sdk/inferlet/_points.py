"""Checks the point, layers, positions and heads that a program names."""

import json
from collections.abc import Iterable
from typing import Any

from inferlet import _checks
from inferlet._arrays import Array

Index = int | Iterable[int] | slice | Array | None

_MOST = 1 << 20


def _place(name: str, value: Any) -> int:
    return _checks.integer(name, value, -(2**31), 2**31 - 1)


def _index(name: str, index: Any) -> Any:
    if isinstance(index, slice):
        parts = {"start": index.start, "stop": index.stop, "step": index.step}
        return {
            key: each if each is None else _place(f"the {key} of {name}", each) for key, each in parts.items()
        }
    if isinstance(index, Array):
        index = index.tolist()
    if index is None or isinstance(index, str) or not isinstance(index, Iterable):
        return index if index is None else _place(name, index)
    listed = [_place(f"an item of {name}", each) for _, each in zip(range(_MOST + 1), index, strict=False)]
    if len(listed) > _MOST:
        raise ValueError(f"{name} can have {_MOST:,} items")
    return listed


class Address:
    def __init__(self, point: Any, layer: Any, positions: Any, head: Any) -> None:
        self._point = _checks.text("point", point)
        self._positions, self._head = _index("positions", positions), _index("head", head)
        self.text = json.dumps([self._point, _index("layer", layer), self._positions, self._head])

    def counts_positions(self, value: Any) -> bool:
        """Whether a patch with this value depends on the context's length."""
        after_positions = 1 + (self._point == "z" and not isinstance(self._head, int))
        return self._positions is not None or (isinstance(value, Array) and value.ndim > after_positions)
