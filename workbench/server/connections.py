"""Counts the port's connections, and closes those that only take up room."""

import asyncio
import logging
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from aiohttp import web

from workbench.server.gateway import Gateway

_TURNED_AWAY = 64  # This many connections past the limit get an answer. Any more are cut off.
_GRACE_SECONDS = 1  # A connection that has been idle for less may have a request on its way.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# The usual logger would print a traceback for each junk request, with its headers and so its key.
_MUTE = logging.Logger("aiohttp", logging.CRITICAL)
logging.getLogger(
    "aiohttp.websocket"
).disabled = True  # It quotes subprotocols, in which some clients put keys.


def keep_alive(connected: Any) -> None:
    """Makes the system notice a vanished peer within half a minute. A ping would also drop a busy script."""
    with suppress(OSError):
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def allow_open_files(count: int) -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = max(soft, count if hard < 0 else min(count, hard))
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Connection(web.RequestHandler):
    """It is idle while no request of it is being answered, also while a request's headers trickle in."""

    def __init__(self, server: web.Server, connections: "Connections") -> None:
        loop = asyncio.get_running_loop()
        # Bodies stay compressed, because aiohttp would also unpack those that we have refused.
        super().__init__(server, loop=loop, logger=_MUTE, tcp_keepalive=False, auto_decompress=False)
        self.host = ""
        self.welcome = False  # Otherwise the connection is past the limit, and its request is refused.
        self.idle_since: float | None = time.monotonic()
        self._connections = connections
        self._wire: asyncio.Transport | None = None  # aiohttp forgets its transport before that has closed.
        self._unsent = 0

    @staticmethod
    def of(request: web.Request) -> "Connection":
        return cast(Connection, request.protocol)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._wire = cast(asyncio.Transport, transport)
        self.host = (transport.get_extra_info("peername") or [""])[0]
        keep_alive(transport.get_extra_info("socket"))
        self._connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._wire = None
        self._connections.discard(self)

    def handle_error(self, request: web.BaseRequest, status: int = 400, *_: Any, **__: Any) -> web.Response:
        """Answers bytes that are not HTTP. aiohttp's own answer would quote them."""
        text = "The request is not valid HTTP/1.1, or its headers are too large.\n"
        response = web.Response(status=status, text=text, headers={"Server": ""})
        response.force_close()
        return response

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.idle_since = None
        try:
            yield
        finally:
            self.idle_since = time.monotonic()

    def note_progress(self) -> None:
        """A client that is still reading a long response is not idle."""
        if self.idle_since is not None and self._wire and not self._wire.is_closing():
            unsent = self._wire.get_write_buffer_size()
            if unsent and unsent != self._unsent:
                self.idle_since = time.monotonic()
            self._unsent = unsent

    def abort(self) -> None:
        self._connections.discard(self)
        if self._wire:
            with suppress(AttributeError):  # asyncio takes a TLS transport apart once it is closed twice.
                self._wire.abort()


class Connections:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._open: set[Connection] = set()
        self._by_host = Counter[str]()

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Connection]:
        return iter(list(self._open))

    def add(self, connection: Connection) -> None:
        """At the limit, the connection that has been idle for longest makes room."""
        self._open.add(connection)
        self._by_host[host := connection.host] += 1
        most = self._gateway.limits.connections

        def excess() -> tuple[int, int]:
            return self._by_host[host] - most // 2, len(self._open) - most

        if max(excess()) > 0:
            for idle in self._idle_for(_GRACE_SECONDS):
                own, overall = excess()
                if (own > 0 and idle.host == host) or (own <= 0 and overall > 0):
                    idle.abort()
        connection.welcome = max(excess()) <= 0
        if max(excess()) > _TURNED_AWAY:
            connection.abort()

    def discard(self, connection: Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            self._by_host -= Counter([connection.host])

    def sweep(self) -> None:
        for connection in self._open:
            connection.note_progress()
        for connection in self._idle_for(self._gateway.limits.idle):
            connection.abort()

    def _idle_for(self, seconds: float) -> list[Connection]:
        """Returns them with the oldest first."""
        since = {each: each.idle_since for each in self._open if each.idle_since is not None}
        limit = time.monotonic() - seconds
        return sorted((each for each in since if since[each] < limit), key=since.__getitem__)
