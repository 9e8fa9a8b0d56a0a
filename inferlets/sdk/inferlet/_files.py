"""`File`: one that the user picked."""

from typing import Any

from inferlet import _checks, _tables


class File:
    """The type of a parameter of `main`. Its content is handed over at launch."""

    __module__ = "inferlet"

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self._data = data

    def __repr__(self) -> str:
        return f"<File {self.name} of {len(self._data):,} bytes>"

    def text(self) -> str:
        """Decoded, without a BOM, and with `\\n` line ends."""
        return _tables.decode(self.name, self._data)

    def rows(self, header_line: int | None = None) -> list[dict[str, Any]]:
        """Returns the rows of a CSV, TSV, JSON or JSON Lines file, in the file's order.

        `header_line` says which line of a CSV or TSV file is the header. By default, titles are skipped.
        """
        line = None if header_line is None else _checks.integer("header_line", header_line, 1, 2**31 - 1)
        return _tables.rows(self.name, self.text(), line)

    def bytes(self) -> bytes:
        """As it is."""
        return self._data
