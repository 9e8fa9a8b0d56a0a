"""The key-value store, in which each space has its own keys. It lasts as long as the engine."""

from engine.protocol.events import StoreChanged
from engine.protocol.spaces import Name
from engine.protocol.values import check_text
from engine.resources.named import Named
from engine.resources.pool import MAX_NAME, Exhausted

MAX_KEYS = 262_144
MAX_CHARACTERS = 128 << 20
_SHOWN = 256  # characters of a value that its event carries


class Store(Named[str]):
    def __init__(self) -> None:
        super().__init__(MAX_KEYS, MAX_CHARACTERS)

    def write(self, space: str, key: str, value: str | None) -> StoreChanged:
        """Sets a key, or deletes it if `value` is None. Returns the event, which the caller emits."""
        name = Name.used_in(space, key)
        if value is None:
            self.remove(name)
            return StoreChanged(key[:MAX_NAME], None, 0, name.space)
        check_text(key, "key", MAX_NAME)
        check_text(value, "value")
        if not self.put(space, key, value, len(key) + len(value)):
            raise Exhausted(f"the store is full: it holds {MAX_KEYS:,} keys or {MAX_CHARACTERS:,} characters")
        return StoreChanged(key, value[:_SHOWN], len(value), name.space)
