"""The two ends of a connection."""

from pathlib import Path
from typing import NamedTuple

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8080


class Target(NamedTuple):
    """A server, and how to get in."""

    url: str
    user: str | None = None  # None: the name of this account
    key: Path | None = None
    token: str | None = None
    authority: Path | None = None  # a certificate to trust for wss://, in place of the system's

    def __repr__(self) -> str:
        return f"Target({self.url!r})"  # never the token


class Address(NamedTuple):
    """Where to listen, and for whom."""

    host: str = LOOPBACK
    port: int = DEFAULT_PORT  # 0: any free one
    auth: bool = False  # it is on anyway beyond loopback
    certificate: Path | None = None
    key: Path | None = None  # None: it is in the certificate's file


class Link(NamedTuple):
    """The state of a connection once the server has accepted the login."""

    user: str
    admin: bool
    trouble: str | None = None  # It is set while the connection is lost.
