"""`File`: one that the user picked."""

import base64
import json
from typing import Any

from wit_world.imports import values

from inferlet import _checks, _host, _tables


class File:
    """The type of a parameter of `main`. Its content is handed over at launch. A file of arrays stays in the engine."""

    __module__ = "inferlet"

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self._data, self._size = data, len(data)
        self._digest = ""  # The engine keeps the file under this, and `_data` is then empty.

    def __repr__(self) -> str:
        return f"<File {self.name} of {self._size:,} bytes>"

    def text(self) -> str:
        """Decoded, without a BOM, and with `\\n` line ends."""
        return _tables.decode(self.name, self.bytes())

    def rows(self, header_line: int | None = None) -> list[dict[str, Any]]:
        """Returns the rows of a CSV, TSV, JSON or JSON Lines file, in the file's order.

        `header_line` says which line of a CSV or TSV file is the header. By default, titles are skipped.
        """
        line = None if header_line is None else _checks.integer("header_line", header_line, 1, 2**31 - 1)
        return _tables.rows(self.name, self.text(), line)

    def bytes(self) -> bytes:
        """As it is."""
        return base64.b64decode(_host.call(values.content, source_of(self))) if self._digest else self._data

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Returns the name and the shape of each tensor in a safetensors file."""
        listed = json.loads(_host.call(values.tensors, source_of(self)))
        return {name: tuple(shape) for name, shape in listed.items()}


def given(name: str, data: str, digest: str, size: int) -> File:
    """Returns a file of the launch. Its `data` is in base64."""
    file = File(name, base64.b64decode(data))
    if digest:
        file._digest, file._size = digest, size
    return file


def source_of(file: File) -> tuple[str, str, str]:
    """Returns the file as a host call takes it."""
    data = base64.b64encode(_checks.blob("the file", file._data)).decode()
    return _checks.text("the file's name", file.name), file._digest, data
