"""Talks to a server's engine through the same interface as to a local one, and reconnects by itself."""

import getpass
import queue
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.sync.client import ClientConnection, connect
from websockets.uri import WebSocketURI, parse_uri

from engine.protocol import wire
from engine.protocol.client import Client
from engine.protocol.errors import EngineDied, EngineError, NotConnected
from engine.protocol.events import Event
from workbench.remote import frames, keys, secret_files
from workbench.remote.addresses import DEFAULT_PORT, Link, Target
from workbench.remote.tls import TlsSocket

_OPEN_SECONDS, _PING_SECONDS, _PONG_SECONDS = 10, 5, 15
_RETRY_SECONDS = (0.1, 0.5, 1, 2, 3)
_CLOCK_TOLERANCE = 0.5

_Outbox = queue.SimpleQueue[wire.Request | wire.Received | None]


def parsed(url: str) -> WebSocketURI:
    """Parses a server's address. One without a scheme gets ws://, and the default port if it has none."""
    port = "" if ":" in url.rpartition("]")[2] else f":{DEFAULT_PORT}"
    try:
        return parse_uri(url if "://" in url else f"ws://{url}{port}")
    except (InvalidURI, ValueError):
        example = f"ws://localhost:{DEFAULT_PORT}"
        raise EngineError(f"{url!r} is not a server's address, such as {example}.") from None


def _reason(error: Exception) -> str:
    if isinstance(error, InvalidStatus):
        return bytes(error.response.body).decode(errors="replace").strip()[:200].rstrip(".") or str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    return getattr(error, "strerror", None) or str(error) or "it does not answer"


class RemoteClient(Client):
    """While the connection is lost, requests wait. Each is carried out once, and no event comes twice."""

    def __init__(
        self,
        target: Target,
        on_events: Callable[[list[Event]], None],
        on_death: Callable[[str], None],
        on_link: Callable[[Link], None] = lambda _: None,
        own_only: bool = False,
        patience: float | None = None,
    ) -> None:
        """With `own_only`, it gets only the runs that it launches, and closing stops them.

        It gives up on a lost connection after `patience` seconds, or never.
        """
        super().__init__(on_events, on_death)
        self._target = target
        self._on_link = on_link
        self._patience = patience
        self._hello = frames.Hello(frames.protocol(), target.user or getpass.getuser(), own_only=own_only)
        self._link: Link | None = None
        self._socket: ClientConnection | None = None
        self._writer: threading.Thread | None = None
        self._clock_offset = 0.0
        threading.Thread(target=self._live, name="server reader", daemon=True).start()

    def close(self) -> None:
        self.closing.set()
        if self._socket:
            self._socket.close()

    def _live(self) -> None:
        report = ""
        try:
            self._keep_connected()
        except EngineError as error:
            report = str(error)
        except msgspec.DecodeError:
            report = f"{self._target.url} is not a server of Pie Workbench."
        self._die((EngineDied if self._link else NotConnected)(report))

    def _keep_connected(self) -> None:
        tries, lost = 0, 0.0
        while not self.closing.is_set():
            try:
                self._converse()
            except (OSError, EOFError, WebSocketException) as error:
                reason = _reason(error)
            except ValueError as error:
                if not isinstance(error.__cause__, InvalidStatus):
                    raise
                reason = "it redirects elsewhere"  # websockets cannot follow a redirect on our own socket.
            if self._link is None:
                raise EngineError(f"Cannot connect to {self._target.url}: {reason}.")
            if not (self._link.trouble or self.closing.is_set()):
                tries, lost = 0, time.monotonic()
                self._set_link(self._link._replace(trouble=f"The connection to {self._target.url} is lost."))
            if self._patience is not None and time.monotonic() - lost > self._patience:
                raise EngineError(f"The connection to {self._target.url} is lost: {reason}.")
            self.closing.wait(_RETRY_SECONDS[min(tries, len(_RETRY_SECONDS) - 1)])
            tries += 1

    def _converse(self) -> None:
        """Connects, and handles frames until the connection ends. It always ends with an exception."""
        uri, authority = parsed(self._target.url), self._target.authority
        try:
            trusted = authority.expanduser() if authority and uri.secure else None
            context = ssl.create_default_context(cafile=trusted) if uri.secure else None
        except OSError as error:
            raise EngineError(f"Cannot read the certificate {authority}: {_reason(error)}.") from None
        with socket.create_connection((uri.host, uri.port), _OPEN_SECONDS) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address, port = plain.getpeername()[:2]
            self._hello.claim = self._hello.claim or self._claim(address, port)
            hello = msgspec.structs.replace(self._hello, token=self._token(address, port))
            host = f"[{uri.host}]" if ":" in uri.host else uri.host
            carrier: Any = TlsSocket(plain, context, uri.host) if context else plain
            opening = connect(
                f"ws://{host}:{uri.port}{uri.resource_name}",
                sock=carrier,
                compression=None,
                ping_interval=_PING_SECONDS,
                ping_timeout=_PONG_SECONDS,
                close_timeout=1,
                max_queue=None,  # Pongs then arrive while `on_events` blocks. The server sends little ahead.
            )
            with opening as opened:
                self._socket = opened
                try:
                    opened.send(wire.encode(hello))
                    for data in self._frames(opened):
                        self._take(frames.decode(data), opened)
                finally:
                    self._outbox.put(None)
                    opened.close(1000 if self.closing.is_set() else 1011)  # The code 1000 says goodbye.

    def _claim(self, address: str, port: int) -> str:
        if self._target.window:
            return secret_files.window_claim(address, port, self._hello.user)
        return secrets.token_urlsafe()

    def _token(self, address: str, port: int) -> str | None:
        target = self._target
        if not (target.token or target.key or target.user):
            with suppress(OSError):  # A server of this account has left its secret in a file.
                return secret_files.secret_path(address, port).read_text("ascii").strip()
        return target.token

    def _frames(self, opened: ClientConnection) -> Iterator[bytes]:
        joiner = frames.Joiner()
        while not self.closing.is_set():
            greeted = self._link and not self._link.trouble
            piece = opened.recv(None if greeted else _OPEN_SECONDS, decode=False)
            if (frame := joiner.add(piece)) is not None:
                yield frame
        raise EOFError

    def _take(self, frame: object, opened: ClientConnection) -> None:
        match frame:
            case wire.Reply():
                self._resolve(frame)
            case wire.EventBatch():
                self._hello.resume, batch = frame.resume, wire.decode_events(frame.events)
                for event in batch if self._clock_offset else ():
                    event.time += self._clock_offset
                self._on_events(batch)
                if not self.closing.is_set():
                    self._outbox.put(wire.Received(frame.resume))
            case frames.Challenge(data):
                if not self._target.key:
                    raise EngineError(f"{self._target.url} wants a login: give a key or a token.")
                opened.send(keys.sign(self._target.key, frames.SIGNED_PREFIX + data))
            case frames.Welcome():
                self._begin(frame, opened)
            case frames.Farewell(reason):
                self._outbox.put(None)
                if self._writer:  # The server must hear what has been read, or it would send that again.
                    self._writer.join(_OPEN_SECONDS)
                raise EngineError(reason)

    def _begin(self, welcome: frames.Welcome, opened: ClientConnection) -> None:
        if not self._link and abs(offset := time.time() - welcome.time) > _CLOCK_TOLERANCE:
            self._clock_offset = offset
        self._hello.session = welcome.session
        with self._lock:
            self._outbox = outbox = _Outbox()
            for pending in self._pending.values():
                outbox.put(pending.request)
        self._writer = threading.Thread(
            target=_write, args=(opened, outbox), name="server writer", daemon=True
        )
        self._writer.start()
        uri = parsed(self._target.url)
        host = f"[{uri.host}]" if ":" in uri.host else uri.host
        base_url = f"{'https' if uri.secure else 'http'}://{host}:{uri.port}{uri.path.rstrip('/')}/v1"
        self._set_link(Link(welcome.user, welcome.admin, None, welcome.locked, base_url))

    def _set_link(self, link: Link) -> None:
        self._link = link
        self._on_link(link)


def _write(opened: ClientConnection, outbox: _Outbox) -> None:
    with suppress(OSError, WebSocketException):  # The reader thread reports a lost connection.
        while request := outbox.get():
            for piece in frames.pieces(wire.encode(request)):
                opened.send(piece)
