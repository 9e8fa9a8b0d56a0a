"""The key-value store that all runs share. It lasts as long as the engine."""

from engine.protocol.events import StoreChanged
from engine.protocol.values import check_text
from engine.resources.pool import MAX_NAME, Exhausted

MAX_KEYS = 262_144
MAX_CHARACTERS = 128 << 20
_SHOWN = 256  # characters of a value that its event carries


class Store:
    def __init__(self) -> None:
        self.entries: dict[str, str] = {}
        self._size = 0

    def write(self, key: str, value: str | None) -> StoreChanged:
        """None deletes the key. The caller tells viewers."""
        if value is None:
            self._delete(key)
            return StoreChanged(key[:MAX_NAME], None, 0)
        self._set(key, value)
        return StoreChanged(key, value[:_SHOWN], len(value))

    def _set(self, key: str, value: str) -> None:
        check_text(key, "key", MAX_NAME)
        check_text(value, "value")
        old = self.entries.get(key)
        size = self._size + len(value) + (len(key) if old is None else -len(old))
        if size > MAX_CHARACTERS or len(self.entries) + (old is None) > MAX_KEYS:
            raise Exhausted(f"the store is full: it holds {MAX_KEYS:,} keys or {MAX_CHARACTERS:,} characters")
        self.entries[key], self._size = value, size

    def _delete(self, key: str) -> None:
        if key in self.entries:
            self._size -= len(key) + len(self.entries.pop(key))
