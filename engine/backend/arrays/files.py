"""Reads arrays from the bytes of `.npy` and safetensors files. It never unpickles anything."""

import difflib
import io
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from engine.backend.arrays.plans import BOOL, FLOAT, INT, Plan
from engine.backend.arrays.requests import Values, checked_size
from engine.protocol.array_files import NPY_MAGIC, is_safetensors, why_unreadable

_LONGEST_HEADER = 16 << 20
_LONGEST_NPY_HEADER = 10_000
_NAMES_SHOWN = 8
_SAFETENSORS_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


class _Entry(Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class _Stored(NamedTuple):
    """Where and how a file has an array."""

    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False
    bfloat: bool = False


def _cut_off(data: memoryview, needed: int) -> ValueError:
    return ValueError(f"it is cut off: it has {len(data):,} bytes, and needs {needed:,}")


def _npy(data: memoryview) -> _Stored:
    width = 2 if bytes(data[6:7]) == b"\x01" else 4
    if (end := 8 + width + int.from_bytes(data[8 : 8 + width], "little")) > len(data):
        raise _cut_off(data, end)
    read = np.lib.format.read_array_header_1_0 if width == 2 else np.lib.format.read_array_header_2_0
    try:
        shape, fortran, dtype = read(io.BytesIO(data[8 : min(end, _LONGEST_NPY_HEADER)]))
    except Exception:  # NumPy's parser can raise nearly anything.
        raise ValueError("its header is damaged") from None
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which could run code. Save an array of numbers")
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise ValueError(f"it holds {str(dtype)[:80]}, and an array holds floats, ints or bools")
    return _Stored(end, dtype, shape, fortran)


def _entries(data: memoryview) -> tuple[int, dict[str, _Entry]]:
    """Returns where a safetensors file's values start, and its tensors."""
    if not is_safetensors(bytes(data[:16])):
        raise ValueError(why_unreadable(bytes(data[:64])))
    if (start := 8 + int.from_bytes(data[:8], "little")) > len(data):
        raise _cut_off(data, start)
    if start > _LONGEST_HEADER:
        raise ValueError(f"its header passes the limit of {_LONGEST_HEADER >> 20} MiB")
    try:
        listed = msgspec.json.decode(data[8:start], type=dict[str, msgspec.Raw])
        listed.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(each, type=_Entry) for name, each in listed.items()}
    except (ValueError, RecursionError):
        raise ValueError("its header is damaged") from None
    if (end := start + max((each.data_offsets[1] for each in entries.values()), default=0)) > len(data):
        raise _cut_off(data, end)
    return start, entries


def _tensor(data: memoryview, name: str | None) -> _Stored:
    start, entries = _entries(data)
    if name is None and len(entries) == 1:
        (name,) = entries
    if name is None or name not in entries:
        names = list(entries)
        close = difflib.get_close_matches(
            (name or "")[:200], [each[:200] for each in names[:2000]], _NAMES_SHOWN
        )
        shown = names if len(names) <= _NAMES_SHOWN else close or names[:_NAMES_SHOWN]
        listed = ", ".join(repr(each[:200]) for each in shown) + ", …" * (len(shown) < len(names))
        lead = "name one of its tensors" if name is None else f"it has no tensor {name[:200]!r}"
        raise ValueError(f"{lead}; it has {listed or 'none'}")
    entry = entries[name]
    if entry.dtype not in _SAFETENSORS_TYPES:
        raise ValueError(f"the tensor has the type {entry.dtype[:20]}. Save it as BF16, F16 or F32")
    dtype, (first, last) = np.dtype(_SAFETENSORS_TYPES[entry.dtype]), entry.data_offsets
    if first < 0 or last - first != checked_size(entry.shape) * dtype.itemsize:
        raise ValueError("its header is damaged")
    return _Stored(start + first, dtype, tuple(entry.shape), bfloat=entry.dtype == "BF16")


def tensors(data: memoryview) -> dict[str, list[int]]:
    """Returns the shape of each tensor of a safetensors file. Raises ValueError."""
    if data[:6] == NPY_MAGIC:
        raise ValueError("an .npy file has one array, without a name")
    return {name: entry.shape for name, entry in _entries(data)[1].items()}


def plan(data: memoryview, name: str | None) -> Plan:
    """The array is a view of `data` if it needs no conversion. Raises ValueError, and so may the plan's `run`."""
    if (is_npy := data[:6] == NPY_MAGIC) and name is not None:
        raise ValueError("an .npy file has one array, without a name")
    stored = _npy(data) if is_npy else _tensor(data, name)
    size = checked_size(stored.shape)
    if (end := stored.start + size * stored.dtype.itemsize) > len(data):
        raise _cut_off(data, end)
    raw = np.frombuffer(data[stored.start : end], stored.dtype)
    raw = raw.reshape(stored.shape, order="F" if stored.fortran else "C")
    dtype = FLOAT if stored.bfloat else {"f": FLOAT, "b": BOOL}.get(raw.dtype.kind, INT)
    if raw.dtype == dtype != BOOL and raw.flags.aligned:
        return Plan(0, 0, lambda: raw)

    def convert() -> Values:
        if stored.bfloat:  # It is the upper half of a float32.
            return np.asarray(np.left_shift(raw, 16, dtype=np.uint32)).view(FLOAT)
        if dtype == BOOL:  # A file may have bytes other than 0 and 1.
            return np.asarray(raw.view(np.uint8) != 0)
        try:
            if raw.dtype.kind == "u" and int(raw.max(initial=0)) >= 2**63:
                raise FloatingPointError
            with np.errstate(all="ignore", over="raise"):
                return raw.astype(dtype)
        except FloatingPointError:
            raise ValueError(f"it has a value that is too large for {dtype}") from None

    return Plan(size * dtype.itemsize, size, convert)
