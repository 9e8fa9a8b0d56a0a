"""Defines the private frames that a client and a server exchange besides requests, replies and events.

`Hello` is one WebSocket message. Later frames are cut into pieces, so that pings pass during a large one.
"""

from collections.abc import Iterator
from importlib import metadata

import msgspec
from blake3 import blake3
from msgspec import Struct

from engine.protocol import commands, debugging, events, examination, values, wire

HELLO = "workbench"
PIECE = 256 << 10
# This prefix keeps a server from having a key sign something for another use.
SIGNED_PREFIX = b"pie-workbench login\0"
_MORE, _LAST = b"\1", b"\0"


class Hello(Struct, tag=HELLO):
    protocol: str
    user: str
    token: str | None = None
    own_only: bool = False  # The client follows only the runs that it launches, and they end with it.
    session: str | None = None  # A client that reconnects names its session, and the position to resume from.
    resume: int = 0
    claim: str = ""  # Without a login, the client's runs belong to whoever presents this secret.


class Challenge(Struct, tag=True):
    """Asks the client to sign `data`. The answer is the bare signature."""

    data: bytes


class Welcome(Struct, tag=True):
    session: str
    user: str
    admin: bool
    time: float
    locked: bool = False  # The server requires logins.


class Farewell(Struct, tag=True):
    """Ends the session for good, so the client must not reconnect."""

    reason: str


decode = msgspec.msgpack.Decoder(Challenge | Welcome | Farewell | wire.Reply | wire.EventBatch).decode


def protocol() -> str:
    """Returns the release and a hash of the protocol's structs. Both sides must have the same."""
    modules = (commands, debugging, events, examination, values, wire)
    shapes = {
        (name, kind.__struct_fields__)
        for module in modules
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, Struct)
    }
    return f"{metadata.version('pie-workbench')} ({blake3(repr(sorted(shapes)).encode()).hexdigest(4)})"


def pieces(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), PIECE):
        yield (_MORE if start + PIECE < len(data) else _LAST) + data[start : start + PIECE]


class Joiner:
    def __init__(self) -> None:
        self.size = 0  # This counts the bytes of the unfinished frame.
        self._pieces: list[bytes] = []

    def add(self, piece: bytes) -> bytes | None:
        """Returns the whole frame if this piece is its last."""
        self._pieces.append(piece[1:])
        self.size += len(piece)
        if piece[:1] == _MORE:
            return None
        frame, self._pieces, self.size = b"".join(self._pieces), [], 0
        return frame
