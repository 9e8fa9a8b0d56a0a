"""Listens on the port, limits the connections, and hands each to the protocol that it speaks."""

import asyncio
import itertools
import logging
import socket
import ssl
from collections import Counter
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from engine.protocol.commands import ReadStatus
from engine.protocol.errors import EngineError
from engine.protocol.spaces import OWNER
from workbench.remote import frames, secret_files
from workbench.remote.addresses import Address
from workbench.server import log, users
from workbench.server.auth import Auth
from workbench.server.gateway import Gateway
from workbench.server.limits import MAX_FRAME
from workbench.server.peer import Peer, keep_alive
from workbench.server.pie.instances import Instances
from workbench.server.pie.messages import envelope
from workbench.server.pie.programs import ProgramStore
from workbench.server.pie.session import PieSession
from workbench.server.viewers import Viewers

_SWEEP_SECONDS, _LAST_WORDS_SECONDS = 1, 2
_TURNED_AWAY = 64  # This many connections past the limit get an answer. Any more are cut off.
_numbers = itertools.count(1)  # A window's engine outlasts its servers, so they all share one count.
# The usual logger would print tokens at its debug level.
_MUTE = logging.Logger("websockets", logging.CRITICAL)


def _tls(address: Address) -> ssl.SSLContext | None:
    if not address.certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(address.certificate, address.key, lambda: "")
    except OSError as error:
        raise EngineError(f"Cannot use the certificate {address.certificate} and its key: {error}") from None
    return context


class Front:
    def __init__(self, gateway: Gateway, address: Address) -> None:
        self.url = ""
        self.secret_path = Path()
        self.auth = Auth(address.auth)
        self.peers: set[Peer] = set()
        self._gateway = gateway
        self._address = address
        self._viewers, self._instances = Viewers(gateway, self.auth), Instances(gateway)
        self._programs = ProgramStore(gateway)
        gateway.followers += [self._viewers, self._instances]
        self._sessions: dict[Peer, PieSession] = {}
        self._by_host = Counter[str]()
        self._server: Server | None = None
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._sweeper is not None

    async def bind(self) -> None:
        """Takes the port, but accepts no connections until `open`."""
        address, limits, by_host = self._address, self._gateway.limits, self._by_host

        class Counted(ServerConnection):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                self.host = (transport.get_extra_info("peername") or [""])[0]
                by_host[self.host] += 1
                over = max(by_host[self.host] - limits.connections // 2, by_host.total() - limits.connections)
                self.welcome = over <= 0
                keep_alive(transport.get_extra_info("socket"))
                if over > _TURNED_AWAY:
                    self.transport.abort()

            def connection_lost(self, error: Exception | None) -> None:
                super().connection_lost(error)
                by_host[self.host] -= 1
                if not by_host[self.host]:
                    del by_host[self.host]

        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            host = str(min(found)[4][0])  # This prefers IPv4.
            self.auth.locked |= not secret_files.is_loopback(host)
            if self.auth.locked and not users.read():
                why = "Authentication is on" if address.auth else f"{address.host} needs authentication"
                raise EngineError(f"{why}, and there are no users yet. Add one: pie-workbench users add NAME")
            self._server = await serve(
                self._handle,
                host,
                address.port,
                ssl=_tls(address),
                start_serving=False,
                backlog=limits.connections,
                create_connection=Counted,
                process_request=self._screen,
                compression=None,
                ping_interval=None,
                close_timeout=_LAST_WORDS_SECONDS,
                max_size=MAX_FRAME,
                max_queue=4,
                server_header=None,
                logger=_MUTE,
            )
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise EngineError(f"Cannot listen on {address.host}, port {address.port}: {reason}.") from None
        port = next(iter(self._server.sockets)).getsockname()[1]
        self.url = f"ws{'s' if address.certificate else ''}://{f'[{host}]' if ':' in host else host}:{port}"
        self.secret_path = secret_files.secret_path(host, port)

    async def open(self) -> None:
        assert self._server
        try:
            await self._server.start_serving()
            secret_files.write(self.secret_path, self.auth.secret.encode())
        except OSError as error:
            raise EngineError(f"Cannot open {self.url}: {error}") from None
        self._sweeper = asyncio.create_task(self._sweep())
        self._gateway.spawn(self._find_earlier_users())

    async def close(self, reason: str) -> None:
        """Tells the clients why the server closes, and waits only briefly for them to read it."""
        if not self._server:
            return
        if self._sweeper:
            self._sweeper.cancel()
            with suppress(OSError):
                self.secret_path.unlink()
        self._server.close(close_connections=False)
        for session in self._sessions.values():
            session.give_up(reason)
        self._gateway.lose_engine(reason)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                await asyncio.gather(*(peer.close(1001, reason) for peer in self.peers))
        for peer in self.peers:
            peer.drop()

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        if "Origin" in request.headers:
            return connection.respond(HTTPStatus.FORBIDDEN, "Requests from a browser are refused.\n")
        if not vars(connection)["welcome"]:
            most = self._gateway.limits.connections
            text = f"Too many connections: this server takes {most}, and {most // 2} from one address.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, text)
        return None

    async def _handle(self, connection: ServerConnection) -> None:
        self.peers.add(peer := Peer(connection, next(_numbers), self._gateway.limits))

        def check_login() -> None:
            if self.auth.locked and not peer.identity:
                peer.drop("it has not logged in")

        late = asyncio.get_running_loop().call_later(self._gateway.limits.login, check_login)
        try:
            first = await peer.receive()
            if isinstance(first, bytes) and envelope(first).type == frames.HELLO:
                await self._viewers.serve(peer, first)
            else:
                session = PieSession(peer, self._gateway, self.auth, self._instances, self._programs)
                self._sessions[peer] = session
                await session.serve(first)
        except ConnectionClosed:
            pass
        except Exception:
            log.exception("Connection %d has failed.", peer.number)
        finally:
            late.cancel()
            self.peers.remove(peer)
            self._sessions.pop(peer, None)
            peer.open = False
            if peer.identity:
                self._gateway.spaces.add(peer.identity.space)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            if sum(peer.waiting for peer in self.peers) > self._gateway.limits.outgoing:
                max(self.peers, key=lambda peer: peer.waiting).drop("it reads too slowly")
            with suppress(EngineError):
                await self._drop_removed_users()

    async def _find_earlier_users(self) -> None:
        """A window's engine may have served users before this server began."""
        with suppress(EngineError):
            self._gateway.spaces.update((await self._gateway.send(ReadStatus())).spaces)

    async def _drop_removed_users(self) -> None:
        spaces = self._gateway.spaces.union(peer.identity.space for peer in self.peers if peer.identity)
        if not (spaces := spaces - {OWNER}):
            return
        listed = await asyncio.to_thread(users.read)
        for space in spaces - {users.space(name, user) for name, user in listed.items()}:
            for peer in self.peers:
                if peer.identity and peer.identity.space == space:
                    peer.drop("its user has been removed")
            self._gateway.remove_user(space)
