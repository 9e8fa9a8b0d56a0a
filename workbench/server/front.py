"""Listens on the port, and hands each WebSocket or HTTP request to the protocol that it speaks."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from engine.protocol.commands import ReadStatus
from engine.protocol.errors import EngineError
from engine.protocol.spaces import OWNER
from workbench.remote import frames, secret_files
from workbench.remote.addresses import Address
from workbench.server import log, users
from workbench.server.auth import Auth
from workbench.server.connections import Connection, Connections, allow_open_files
from workbench.server.endpoint.keys import CONNECTION
from workbench.server.endpoint.routes import Endpoint
from workbench.server.gateway import Gateway
from workbench.server.guard import Guard
from workbench.server.pages import Pages
from workbench.server.peer import Closed, Peer, Socket
from workbench.server.pie.instances import Instances
from workbench.server.pie.messages import envelope
from workbench.server.pie.programs import ProgramStore
from workbench.server.pie.session import PieSession
from workbench.server.viewers import Viewers

_SWEEP_SECONDS, _LAST_WORDS_SECONDS, _HANDSHAKE_SECONDS, _POLL_SECONDS = 1, 2, 10, 0.01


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
    def __init__(
        self, gateway: Gateway, address: Address, programs: Mapping[str, Path] | None = None
    ) -> None:
        """HTTP clients can name each of the `programs` as a model."""
        self.url = ""  # WebSocket clients connect here.
        self.base_url = ""  # OpenAI's clients take this, and Anthropic's take it without its /v1.
        self.secret_path = Path()
        self.auth = Auth(address.auth)
        self.peers: set[Peer] = set()
        self.connections = Connections(gateway)
        self._gateway = gateway
        self._address = address
        self._viewers, self._instances = Viewers(gateway, self.auth), Instances(gateway)
        self._programs = ProgramStore(gateway)
        self._endpoint = Endpoint(gateway, programs or {})
        gateway.followers += [self._viewers, self._instances, self._endpoint]
        self._pages = Pages(address, self.auth)
        self._guard = Guard(gateway, self.auth, self._pages, self._upgrade, self._endpoint.error_response)
        self._sessions: dict[Peer, PieSession] = {}
        self._server: asyncio.Server | None = None
        self._sweeper: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._sweeper is not None

    def serve_by_default(self, program: Path | None) -> None:
        """This chat program answers the requests that name no other. None means the built-in one."""
        self._endpoint.default_program = program

    async def bind(self) -> None:
        """Takes the port, but accepts no connections until `open`."""
        address, loop = self._address, asyncio.get_running_loop()
        allow_open_files(2 * self._gateway.limits.connections + 512)
        http, tls = await self._http_server(), _tls(address)
        try:
            found = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
            host = str(min(found)[4][0])  # This prefers IPv4.
            self.auth.locked |= not secret_files.is_loopback(host)
            if self.auth.locked and not users.read():
                why = "Authentication is on" if address.auth else f"{address.host} needs authentication"
                raise EngineError(f"{why}, and there are no users yet. Add one: pie-workbench users add NAME")
            if "null" in address.origins and not self.auth.locked:
                raise EngineError("Any web site can send the origin null, so to allow it needs --auth.")
            self._server = await loop.create_server(
                lambda: Connection(http, self.connections),
                host,
                address.port,
                backlog=self._gateway.limits.connections,
                start_serving=False,
                ssl=tls,
                ssl_handshake_timeout=_HANDSHAKE_SECONDS if tls else None,
                ssl_shutdown_timeout=_LAST_WORDS_SECONDS if tls else None,
            )
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise EngineError(f"Cannot listen on {address.host}, port {address.port}: {reason}.") from None
        port = self._server.sockets[0].getsockname()[1]
        place = f"{'s' if address.certificate else ''}://{f'[{host}]' if ':' in host else host}:{port}"
        self.url, self.base_url = f"ws{place}", f"http{place}/v1"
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
        self._server.close()
        self._guard.close(reason)
        self._endpoint.close(reason)
        for session in self._sessions.values():
            session.give_up(reason)
        self._gateway.lose_engine(reason)
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WORDS_SECONDS):
                await asyncio.gather(*(peer.close(1001, reason) for peer in self.peers))
                while any(each.idle_since is None for each in self.connections):
                    await asyncio.sleep(_POLL_SECONDS)  # Open requests are sending their errors.
        for connection in self.connections:
            connection.abort()

    async def _http_server(self) -> web.Server:
        application = web.Application(middlewares=[self._guard.middleware])
        application.add_routes(self._endpoint.routes())
        application.on_response_prepare.append(self._pages.add_headers)
        runner = web.AppRunner(application, handler_cancellation=True)
        await runner.setup()
        assert runner.server
        return runner.server

    async def _upgrade(self, request: web.Request) -> web.StreamResponse:
        await (upgraded := Socket()).prepare(request)
        peer = Peer(upgraded, Connection.of(request), request[CONNECTION], self._gateway.limits)
        self.peers.add(peer)
        # A lost connection cancels this handler, but the session must still take what has arrived.
        await asyncio.shield(self._gateway.spawn(self._converse(peer)))
        return upgraded

    async def _converse(self, peer: Peer) -> None:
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
        except Closed:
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
        await peer.close()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.connections.sweep()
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
            self._guard.remove(space)
            self._gateway.remove_user(space)
