"""Values as the debugger shows them: a line of bounded length, and children a page at a time."""

import dataclasses
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from inferlet._arrays import Array
from inferlet._context import Context
from inferlet._debugger import guard
from inferlet._host import OutOfResources
from inferlet._model import Distribution
from inferlet._vectors import Vector

_ROOM = 200  # characters
_DEPTH = 3
_BUDGET = 50_000  # lines of a `repr`
_CONTEXT_TOKENS = 2048
_MOST_IDS = _MOST_HOLDERS = 64
_LAST_SHARED_INT = 256  # CPython has one object for each integer up to this one.
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", set: "{}", frozenset: "{}", deque: "[]", dict: "{}"}
_ADDRESS = re.compile(" at 0x[0-9a-f]+")  # it differs in a replay
_SCALARS = (type(None), bool, float, complex, range)
DEFINITIONS = (ModuleType, FunctionType, BuiltinFunctionType, MethodType, type)


class _Child(NamedTuple):
    name: str
    value: Any
    path: str = ""  # what follows its parent's expression
    assignable: bool = True


def _base(value: Any) -> Any:
    """We use the built-in type's own methods, since a subclass's may do anything."""
    return next((base for base in (*_BRACKETS, str, bytes, bytearray) if issubclass(type(value), base)), None)


def _attributes(value: Any) -> list[_Child]:
    kind = type(value)
    if issubclass(kind, DEFINITIONS) or kind in _BRACKETS:
        return []
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for owner in kind.__mro__:
        for name, slot in vars(owner).items():
            if isinstance(slot, MemberDescriptorType) and "__slots__" in vars(owner):
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    private = "_" if str(kind.__module__).startswith("inferlet") else "__"
    own = [
        _Child(name, each, f".{name}")
        for name, each in found.items()
        if isinstance(name, str) and not name.startswith(private)
    ]
    if issubclass(kind, Context) and "_sequence" in found:
        own[:0] = [_Child("tokens", found["_sequence"].tokens[:]), _Child("model", found["_sequence"].model)]
    return own


def _row(array: Array, index: int) -> Any:
    """Returns a row, or a number. If the engine cannot give it, it returns the reason."""
    try:
        if array._few is not None:
            return array.tolist()[index]
        return array[index] if array.ndim > 1 else array[index].item()
    except (ValueError, OutOfResources) as error:
        return str(error)


class Values:
    """For one halt. It keeps what it has shown alive until then, and no longer."""

    def __init__(self, variables: Iterable[Any]) -> None:
        """An integer is a token id if it is the very object that a context or distribution of `variables` holds."""
        holders = {id(each): each for each in variables if issubclass(type(each), (Context, Distribution))}
        searched = itertools.islice(holders.values(), _MOST_HOLDERS)
        self._tokens = {id(token) for each in searched for token in _tokens_in(each)}
        self._shown: list[tuple[Any, str]] = []
        self._endless: dict[type, str] = {}  # or a list of such objects would use up a budget for each

    def describe(self, name: str, value: Any, path: str = "", assignable: bool = True) -> dict[str, Any]:
        described: dict[str, Any] = {
            "name": name,
            "type": type(value).__name__,
            "target": path if assignable else "",
        }
        try:
            described["text"] = self._line(value, _ROOM, [])
        except guard.Failed as failure:
            described |= {"text": f"Its repr failed. {failure}", "error": True}
        if count := len(_attributes(value)) + self._count(value):
            self._shown.append((value, path))
            described |= {"children": count, "reference": len(self._shown)}
        if ids := _possible_ids(value):
            taken = any(each > _LAST_SHARED_INT and id(each) in self._tokens for each in ids)
            described |= {"ids": ids, "from_tokens": taken}
        return described | _special(value)

    def children(self, reference: int, start: int, count: int) -> list[dict[str, Any]]:
        if not 1 <= reference <= len(self._shown):
            raise guard.Failed("That value is no longer there.")
        value, path = self._shown[reference - 1]
        attributes = _attributes(value)
        items = itertools.chain(attributes[start:], self._items(value, max(start - len(attributes), 0)))
        return [
            self.describe(
                child.name, child.value, path and child.path and path + child.path, child.assignable
            )
            for child in list(itertools.islice(items, count))
        ]

    def _count(self, value: Any) -> int:
        if type(value) in (Array, Vector):
            return len(value) if value.shape else 0
        length: int = base.__len__(value) if (base := _base(value)) else 0
        return length if base in _BRACKETS else -(-length // _ROOM) if length > _ROOM else 0

    def _items(self, value: Any, start: int) -> Iterator[_Child]:
        base = _base(value)
        if type(value) in (Array, Vector):
            for index in range(start, self._count(value)):
                yield _Child(str(index), _row(value, index), f"[{index}]", assignable=False)
        elif base is dict:
            for key, each in itertools.islice(dict.items(value), start, None):
                literal = (
                    type(key) in (bool, type(None))
                    or (type(key) is str and len(key) < _ROOM)
                    or (type(key) is int and key.bit_length() < 64)
                )
                yield _Child(self._part(key, _ROOM // 4, []), each, f"[{key!r}]" if literal else "")
        elif base in _BRACKETS:
            names = getattr(type(value), "_fields", ()) if base is tuple else ()
            for index, each in itertools.islice(enumerate(base.__iter__(value)), start, None):
                name = str(names[index]) if index < len(names) else str(index)
                yield _Child(name, each, "" if base in (set, frozenset) else f"[{index}]", base is not tuple)
        elif base:
            for low in range(start * _ROOM, self._count(value) * _ROOM, _ROOM):
                yield _Child(f"{low}:{low + _ROOM}", base.__getitem__(value, slice(low, low + _ROOM)))

    def _line(self, value: Any, room: int, within: list[int]) -> str:
        kind, base = type(value), _base(value)
        if kind in _SCALARS:
            return repr(value)
        if kind is int:
            return (
                repr(value)
                if value.bit_length() < 3 * _ROOM
                else f"<an integer of {value.bit_length():,} bits>"
            )
        # A `repr` that comes with Python would go through all of a huge container.
        own_repr = getattr(getattr(kind.__repr__, "__code__", None), "co_filename", "/").startswith(
            ("/", "<")
        )
        if base and not own_repr:
            base = None
        if base and base not in _BRACKETS:
            return repr(base.__getitem__(value, slice(room))) + ("…" if base.__len__(value) > room else "")
        if base is dict:
            pairs: Iterable[Any] = dict.items(value)
            return self._joined(
                value, pairs, "{}", room, within, lambda key: f"{self._part(key, room // 4, within)}: "
            )
        if base:
            return self._joined(
                value, ((None, each) for each in base.__iter__(value)), _BRACKETS[base], room, within
            )
        if (
            own_repr
            and (dataclasses.is_dataclass(kind) or getattr(kind.__repr__, "__objclass__", None) is object)
            and (fields := _attributes(value))
        ):
            return self._joined(
                value, (field[:2] for field in fields), "()", room, within, lambda name: f"{name}="
            )
        if kind in self._endless:
            raise guard.Failed(self._endless[kind])
        try:
            text: str = guard.attempt(f"the repr of {kind.__qualname__}", _BUDGET, repr, value)
        except guard.Failed as failure:
            if str(failure).startswith("It did not return"):
                self._endless[kind] = str(failure)
            raise
        return _ADDRESS.sub("", str.__getitem__(text, slice(room))).replace("\n", " ") + "…" * (
            len(text) > room
        )

    def _part(self, value: Any, room: int, within: list[int]) -> str:
        try:
            return self._line(value, room, within)
        except guard.Failed:
            return f"<{type(value).__name__}>"

    def _joined(
        self,
        whole: Any,
        pairs: Iterable[Any],
        brackets: str,
        room: int,
        within: list[int],
        label: Callable[[Any], str] = lambda _: "",
    ) -> str:
        kind, parts = type(whole), []
        if id(whole) in within or len(within) >= _DEPTH:
            parts, pairs = ["…"], ()
        within.append(id(whole))
        for key, each in list(itertools.islice(pairs, room // 3 + 2)):
            if room <= 0:
                parts.append("…")
                break
            parts.append(label(key) + self._part(each, room, within))
            room -= len(parts[-1]) + 2
        within.pop()
        text = brackets[0] + ", ".join(parts) + "," * (kind is tuple and len(whole) == 1) + brackets[1]
        if kind in (list, tuple, dict) or (kind is set and parts):
            return text
        return kind.__name__ + (text if brackets == "()" else f"({text if parts else ''})")


def _tokens_in(value: Any) -> list[Any]:
    if issubclass(type(value), Context) and (sequence := vars(value).get("_sequence")):
        return list(sequence.tokens[-_CONTEXT_TOKENS:])
    return value.ids[:_CONTEXT_TOKENS] if type(value) is Distribution and type(value.ids) is list else []


def _possible_ids(value: Any) -> list[int]:
    """Returns an integer, or the first items of a collection, if all of them could be token ids."""
    base = _base(value)
    is_collection = base in _BRACKETS and base is not dict
    items = list(itertools.islice(base.__iter__(value), _MOST_IDS)) if is_collection else [value]
    return items if all(type(each) is int and 0 <= each < 2**31 for each in items) else []


def _special(value: Any) -> dict[str, Any]:
    if issubclass(type(value), Context) and (sequence := vars(value).get("_sequence")):
        fields = (
            sequence.handle,
            sequence.model.name,
            len(sequence.tokens),
            sequence.tokens[-_CONTEXT_TOKENS:],
            sequence.closed,
        )
        return {"context": dict(zip(("handle", "model", "length", "tokens", "closed"), fields, strict=True))}
    if type(value) is Distribution and type(value.ids) is list and type(value.probs) is list:
        ids, probs = value.ids[:64], value.probs[:64]
        numbers = all(type(each) in (int, float) and math.isfinite(each) for each in (*probs, value.entropy))
        if (
            numbers
            and len(ids) == len(probs)
            and all(type(each) is int and 0 <= each < 2**31 for each in ids)
        ):
            return {"distribution": {"ids": ids, "probs": probs, "entropy": value.entropy}}
    return {}
