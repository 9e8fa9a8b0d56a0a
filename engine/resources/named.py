"""Defines a table of named values in which each space has its own names and its own limits."""

from collections import Counter
from typing import Generic, TypeVar

from engine.protocol.spaces import Name

_T = TypeVar("_T")


class Named(Generic[_T]):
    """An entry counts against the space that last wrote it, even if its name is a shared one."""

    def __init__(self, most_entries: int, most_size: int) -> None:
        self.entries: dict[Name, _T] = {}
        self._most_entries, self._most_size = most_entries, most_size
        self._charges: dict[Name, tuple[str, int]] = {}  # Each entry has its writer and its size.
        self._counts, self._sizes = Counter[str](), Counter[str]()

    def get(self, space: str, text: str) -> _T | None:
        return self.entries.get(Name.used_in(space, text))

    def open_to(self, space: str) -> dict[str, _T]:
        return {name.text: value for name, value in self.entries.items() if name.is_open_to(space)}

    def written_by(self, space: str) -> list[Name]:
        return [name for name, (writer, _) in self._charges.items() if writer == space]

    def put(self, space: str, text: str, value: _T, size: int) -> bool:
        """Adds or replaces an entry. Returns False, and changes nothing, if the space has no room for it."""
        name, count, total = Name.used_in(space, text), self._counts[space] + 1, self._sizes[space] + size
        if (old := self._charges.get(name)) and old[0] == space:
            count, total = count - 1, total - old[1]
        if count > self._most_entries or total > self._most_size:
            return False
        self._refund(name)
        self.entries[name], self._charges[name] = value, (space, size)
        self._counts[space], self._sizes[space] = count, total
        return True

    def remove(self, name: Name) -> None:
        self._refund(name)
        self.entries.pop(name, None)

    def _refund(self, name: Name) -> None:
        if charge := self._charges.pop(name, None):
            self._counts[charge[0]] -= 1
            self._sizes[charge[0]] -= charge[1]
