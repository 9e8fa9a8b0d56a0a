"""Writes the arrays of a table's rows to a safetensors file beside it, as they come."""

import errno
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from engine.protocol.arrays import ArrayData, with_arrays
from engine.protocol.home import replacing

_DTYPES = {"float32": "F32", "int64": "I64", "bool": "BOOL"}
_FIRST_ROOM = 4096 - 8
_MOST_ROOM = 100_000_000  # Readers refuse a longer header.


def arrays_beside(table: Path) -> Path:
    return table.with_name(table.name + ".safetensors")


class ArrayFile:
    """The file is made for the first array, and is whole after each. So its header has room to grow."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.names: set[str] = set()
        self._file: BinaryIO | None = None
        self._room = 0
        self._used = 0  # This counts the header's bytes before its closing brace.
        self._size = 0  # This counts the bytes of all tensors.

    def save(self, prefix: str, value: Any, arrays: Iterable[ArrayData]) -> Any:
        """Returns a copy of a row or a value, with a tensor's name in each array's place. Raises OSError."""

        def named(name: str, item: Any) -> Any:
            if isinstance(item, dict):
                return {key: named(f"{name}.{key}", each) for key, each in item.items()}
            if isinstance(item, list):
                return [named(f"{name}.{index}", each) for index, each in enumerate(item)]
            return self._add(name, item) if hasattr(item, "dtype") else item

        try:
            return named(prefix, with_arrays(value, list(arrays)))
        except OSError as error:
            error.filename = str(self.path)
            raise

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _add(self, name: str, array: Any) -> str:
        while name in self.names:  # A key can have a dot.
            name += "_"
        end = self._size + array.nbytes
        facts = {"dtype": _DTYPES[array.dtype.name], "shape": array.shape, "data_offsets": [self._size, end]}
        entry = (("," if self.names else "{") + json.dumps({name: facts}, separators=(",", ":"))[1:]).encode()
        if self._used + len(entry) > self._room:
            self._grow(self._used + len(entry))
        file = self._file
        assert file
        start = 8 + self._room
        try:
            # Readers refuse a file whose length and header disagree. The slow write follows those two steps.
            file.truncate(start + end)
            _write(file, 8 + self._used, entry)
            _write(file, start + self._size, array.tobytes())
        except OSError:  # A full disk must leave the earlier tensors readable.
            file.truncate(start + self._size)
            _write(file, 8 + self._used, (b"}" if self.names else b"{}").ljust(len(entry)))
            raise
        self._used, self._size = self._used + len(entry) - 1, end
        self.names.add(name)
        return name

    def _grow(self, needed: int) -> None:
        if needed > _MOST_ROOM:
            raise OSError(errno.EFBIG, "it has as many arrays as a safetensors file can hold")
        room = min(max(_FIRST_ROOM, 8 * needed), _MOST_ROOM)
        self.close()  # Windows cannot replace an open file.
        with replacing(self.path) as draft, draft.open("wb") as new:
            new.write(room.to_bytes(8, "little"))
            if not self._room:
                new.write(b"{}".ljust(room))
            else:
                with self.path.open("rb") as old:
                    old.seek(8)
                    new.write(old.read(self._room).ljust(room))
                    shutil.copyfileobj(old, new)
        self._file, self._room = self.path.open("rb+", buffering=0), room


def _write(file: BinaryIO, offset: int, data: bytes) -> None:
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
