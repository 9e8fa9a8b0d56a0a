"""`File`: one that the user picked."""

from typing import Any

from inferlet import _tables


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
        return _tables.decode(self.name, self._data).replace("\r\n", "\n").replace("\r", "\n")

    def rows(self) -> list[dict[str, Any]]:
        """Of a CSV, TSV, JSON or JSON Lines file, in its order."""
        return _tables.rows(self.name, _tables.decode(self.name, self._data))

    def bytes(self) -> bytes:
        """As it is."""
        return self._data
