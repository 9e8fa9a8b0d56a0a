"""Turns a user's Python values into JSON values. It knows NumPy, pandas and their like only by their methods."""

import datetime
import enum
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

_SIMPLE = {str, int, float, bool, type(None)}
_MISSING = "NAType", "NaTType"  # These are the types of pandas's NA and NaT.
_ROW_METHODS = "to_dicts", "to_pylist"  # They belong to Polars and to Arrow.


def is_frame(value: Any) -> bool:
    """The class is asked, because a pandas Series has an attribute for each of its labels."""
    return hasattr(type(value), "columns") and not isinstance(value, Mapping | tuple)


def plain(value: Any) -> Any:
    """A data frame gives a dict for each row, and a date its ISO text. Raises ValueError."""
    try:
        return _plain(value)
    except RecursionError:
        raise ValueError("it holds itself, or is nested too deep") from None


def _plain(value: Any) -> Any:
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, Mapping):
        return _mapping(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value).__name__ in _MISSING:
        return None
    if is_frame(value):
        return [
            {name: None if cell != cell else cell for name, cell in _mapping(row).items()}
            for row in _rows(value)
        ]
    match value:
        case enum.Enum():
            return _plain(value.value)
        case str():
            return str.__str__(value)
        case os.PathLike():
            return os.fspath(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
    if hasattr(type(value), "to_pylist"):  # It is a column of Arrow.
        return _plain(value.to_pylist())
    if hasattr(value, "tolist") and type(listed := _listed(value)) is not type(value):
        return _plain(listed)
    if isinstance(value, Real | Decimal):
        return int(value) if isinstance(value, int) else float(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    if isinstance(value, Iterable) and not isinstance(value, bytes | bytearray):
        return list(map(_plain, value))
    raise ValueError(f"it holds a value of the type {type(value).__name__}, which JSON lacks")


def _mapping(value: Mapping[Any, Any]) -> dict[str, Any]:
    result = {key if type(key) is str else _key(key): _plain(each) for key, each in value.items()}
    if len(result) < len(value):
        raise ValueError("two of its keys are the same as texts")
    return result


def _key(key: Any) -> str:
    if not isinstance(name := _plain(key), str | int | float):
        raise ValueError(f"it has the key or column {key!r:.60}, which is neither a text nor a number")
    return str(name)


def _rows(frame: Any) -> Any:
    for method in _ROW_METHODS:
        if hasattr(type(frame), method):
            return getattr(frame, method)()
    if not hasattr(frame, "to_dict"):
        raise ValueError(f"the rows of a {type(frame).__name__} cannot be read. Make it a list of dicts")
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # A named index is data, as after `groupby` or `set_index`.
    if len(set(names := list(frame.columns))) < len(names):
        raise ValueError(f"it has two columns called {max(names, key=names.count)!r}")
    return frame.to_dict("records")


def _listed(value: Any) -> Any:
    """NumPy's own `tolist` drops the names of a record's fields, and gives fine times as bare integers."""
    if type(value).__module__.startswith("numpy"):
        if names := value.dtype.names:
            return list(value) if value.ndim else {name: value[name] for name in names}
        if value.dtype.kind in "mM" and value.dtype.name.endswith(("[ns]", "[ps]", "[fs]", "[as]")):
            return value.astype(f"{value.dtype.kind}8[us]").tolist()
    return value.tolist()
