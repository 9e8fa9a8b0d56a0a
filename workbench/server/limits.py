"""What clients may ask of a server. docs/serving.md states the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from engine.protocol.values import MAX_BLOB, MAX_MESSAGE

MAX_FRAME = MAX_MESSAGE + 4096
MAX_TRANSFER = MAX_BLOB + (1 << 20)  # a blob or a component, with what comes around it
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)  # what decoding a client's bytes can raise


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes, and times in seconds. One address or user may take half of a shared limit."""

    connections: int = 512
    runs: int = 512
    incoming: int = 2 << 30  # uploads under way, and what waits for runs to read it
    outgoing: int = 2 << 30  # what waits for clients to read it
    requests: int = 256  # unanswered ones of one connection
    unread: int = 10_000  # messages, or blobs, that wait for one instance
    kept_output: int = 1 << 20  # of each stream of a detached instance
    finished: int = 256  # detached instances of one user that have ended
    programs: int = 8 << 30
    backlog: int = 64 << 20
    login: float = 30
    stall: float = (
        30  # A run with a full inbox may take so long to read, and so may a client that is being closed.
    )
    upload_pause: float = 60
    absence: float = 600  # after which a lost window's visits end, and the runs of a lost `run --connect`


class Refused(Exception):
    """The text is for the client."""


class Budget:
    """Bytes that users share."""

    def __init__(self, size: int, purpose: str) -> None:
        self._size = size
        self._purpose = purpose
        self._taken: dict[str, int] = {}

    def take(self, user: str, size: int) -> None:
        own = self._taken.get(user, 0) + size
        if own > self._size // 2 or sum(self._taken.values()) + size > self._size:
            raise Refused(
                f"The server has no room for more {self._purpose}: "
                f"it keeps {self._size >> 20:,} MiB, and half of that for one user."
            )
        self._taken[user] = own

    @contextmanager
    def holding(self, user: str, size: int) -> Iterator[None]:
        self.take(user, size)
        try:
            yield
        finally:
            self.give(user, size)

    def give(self, user: str, size: int) -> None:
        if left := self._taken.pop(user, 0) - size:
            self._taken[user] = left
