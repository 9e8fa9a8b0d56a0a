"""Defines a server's limits, which docs/serving.md also states."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from engine.protocol.values import MAX_BLOB, MAX_MESSAGE

MAX_FRAME = MAX_MESSAGE + 4096
MAX_TRANSFER = MAX_BLOB + (1 << 20)  # This fits a blob or a component, with the request around it.
MAX_DEPTH = 64  # The JSON of an HTTP request may nest this many arrays and objects.
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)  # Decoding a client's bytes can raise these.


@dataclass(frozen=True)
class Limits:
    """Sizes are in bytes, and times in seconds. One address or user may take half of a shared limit."""

    connections: int = 512
    runs: int = 512
    incoming: int = 2 << 30  # This bounds uploads under way, and messages that runs have yet to read.
    outgoing: int = 2 << 30  # This bounds what clients have yet to read.
    body: int = 16 << 20  # This bounds an HTTP request's body, both packed and unpacked.
    requests: int = 256  # One connection may have this many unanswered requests.
    unread: int = 10_000  # This many texts, and as many blobs, may wait for one instance.
    kept_output: int = 1 << 20  # A detached instance keeps this much of each stream.
    finished: int = 256  # This many ended, detached instances are kept for one user.
    programs: int = 8 << 30
    versions: int = 4096  # One user may name this many versions of programs.
    backlog: int = 64 << 20
    login: float = 30
    idle: float = 30  # A connection has this long to send its next request's headers, and again for the body.
    stall: float = 30  # A run with a full inbox, or a client that is being closed, has this long to read.
    restart: float = 60  # A request waits this long for an engine that is loading its models.
    silence: float = 10  # After this, a request's connection gets something to keep it alive.
    upload_pause: float = 60
    absence: float = 600  # After this, a lost window's visits and a lost script's runs are stopped.


class Refused(Exception):
    """The server refuses a request. The exception's text is sent to the client."""


class Budget:
    """A number of bytes that all users share. One user may take half of them."""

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
