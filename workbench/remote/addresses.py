"""Describes where a client connects, where a server listens, and the state of their connection."""

from pathlib import Path
from typing import NamedTuple

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 8080


class Target(NamedTuple):
    """A server's URL, and the credentials for logging in to it."""

    url: str
    user: str | None = None  # None means the name of this account.
    key: Path | None = None
    token: str | None = None
    authority: Path | None = None  # wss:// trusts this certificate in place of the system's.
    window: bool = False  # Without a login, a window still finds the runs of this account's earlier windows.

    def __repr__(self) -> str:
        return f"Target({self.url!r})"  # The token must not reach a log.


class Address(NamedTuple):
    """Where a server listens, and whether it requires logins and TLS."""

    host: str = LOOPBACK
    port: int = DEFAULT_PORT  # 0 takes any free port.
    auth: bool = False  # Any address but loopback requires logins anyway.
    certificate: Path | None = None
    key: Path | None = None  # None means that the key is in the certificate's file.
    origins: tuple[str, ...] = ()  # Web pages get in only from these, spelled as browsers send them.


class Link(NamedTuple):
    """The state of a connection once the server has accepted the login."""

    user: str
    admin: bool
    trouble: str | None = None  # It is set while the connection is lost.
    locked: bool = False  # The server requires logins.
    base_url: str = ""  # This is the address of the server's endpoint.
