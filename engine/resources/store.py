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
        """Sets a key, or deletes it if `value` is None. Returns the event, which the caller emits."""
        old = self.entries.get(key)
        others = self._size - (0 if old is None else len(key) + len(old))
        if value is None:
            self.entries.pop(key, None)
            self._size = others
            return StoreChanged(key[:MAX_NAME], None, 0)
        check_text(key, "key", MAX_NAME)
        check_text(value, "value")
        size = others + len(key) + len(value)
        if size > MAX_CHARACTERS or len(self.entries) + (old is None) > MAX_KEYS:
            raise Exhausted(f"the store is full: it holds {MAX_KEYS:,} keys or {MAX_CHARACTERS:,} characters")
        self.entries[key], self._size = value, size
        return StoreChanged(key, value[:_SHOWN], len(value))
