"""What a run's console shows."""

import itertools
from collections import deque
from typing import Literal, NamedTuple

KEPT_CHARACTERS = 200_000

Kind = Literal[
    "stdout",
    "stderr",
    "sent",
    "received",
    "blob",
    "broadcast",
    "notice",
    "value",
    "error",
    "status",
    "logged",
    "intervention",
    "tool",
    "tool error",
]


class Entry(NamedTuple):
    kind: Kind
    text: str
    blob: int | None = None  # its number in the run


class Transcript:
    """Keeps the latest entries. They are numbered from 0, so that a view can ask for the new ones."""

    def __init__(self) -> None:
        self.end = 0
        self.clipped = False
        self._entries: deque[Entry] = deque()
        self._size = 0

    @property
    def start(self) -> int:
        return self.end - len(self._entries)

    def add(self, kind: Kind, text: str, blob: int | None = None) -> None:
        self.clipped |= len(text) > KEPT_CHARACTERS
        self._entries.append(entry := Entry(kind, text[-KEPT_CHARACTERS:], blob))
        self._size += len(entry.text) + 1
        self.end += 1
        while self._size > KEPT_CHARACTERS and len(self._entries) > 1:
            self._size -= len(self._entries.popleft().text) + 1
            self.clipped = True

    def since(self, first: int) -> list[Entry]:
        return list(itertools.islice(reversed(self._entries), self.end - first))[::-1]
