"""Lets clients use the built-in engine, across its restarts."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from engine.protocol.client import Client
from engine.protocol.commands import DebugRequests
from engine.protocol.events import Event
from workbench.client.chat import default_program
from workbench.recordings.snapshot import Snapshot
from workbench.remote.addresses import Address
from workbench.ui.hub import Hub

if TYPE_CHECKING:
    from workbench.server.embedded import Embedded

RUNS_GO_ON = "The window that hosts the engine accepts no more clients."
CLOSED = "The window that hosts the engine has closed."


def _embedded(address: Address, programs: dict[str, Path]) -> "Embedded":
    from workbench.server.embedded import Embedded

    return Embedded(address, programs=programs)


class Listener:
    """`feed` and `lose_engine` are called on the engine's reader thread."""

    def __init__(self, hub: Hub, start_engine: Callable[[], None]) -> None:
        """A request that finds the engine dead has it started again."""
        self.url = ""  # It is empty unless the window is listening.
        self.programs: dict[str, Path] = {}  # The next `listen` lists these as models.
        self.stand_in: Path | None = None  # This chat program is served in place of the built-in one.
        self.address = Address()  # The window has last tried to listen here.
        self._hub, self._start_engine = hub, start_engine
        self._lock = threading.Lock()
        self._snapshot = Snapshot()
        self._client: Client | None = None
        self._server: Embedded | None = None

    @property
    def locked(self) -> bool:
        """Whether clients must log in."""
        return bool(self._server and self._server.front.auth.locked)

    @property
    def base_url(self) -> str:
        return self._server.front.base_url if self._server and self.url else ""

    async def debug_requests(self, wish: DebugRequests) -> None:
        if self._server:
            await asyncio.wrap_future(self._server.debug_requests(wish))

    @property
    def served(self) -> list[Path]:
        """The chat programs that requests can reach. The default one comes last."""
        return [path.resolve() for path in (*self.programs.values(), self.stand_in or default_program())]

    async def serve_by_default(self, program: Path | None) -> None:
        """It holds until the window ceases to listen. Raises EngineError."""
        if server := self._server:
            await asyncio.wrap_future(server.serve_by_default(program))
            if server is self._server:
                self.stand_in = program
                self._hub.touch()

    async def listen(self, address: Address) -> None:
        """Starts to accept clients at this address, in place of any earlier one. Raises EngineError."""
        self.address = address
        server = await asyncio.to_thread(_embedded, address, self.programs)
        server.wake_with(partial(asyncio.get_running_loop().call_soon_threadsafe, self._start_engine))
        await self.stop()
        with self._lock:
            self._server = server
            server.feed(self._snapshot.events())
            if self._client:
                server.use(self._client)
        try:
            self.url = await asyncio.wrap_future(server.open())
        except BaseException:
            await self.stop()
            raise
        self._hub.touch()

    async def stop(self) -> None:
        if server := self._detach():
            self._hub.touch()
            await asyncio.to_thread(server.close, RUNS_GO_ON)

    def close(self) -> None:
        if server := self._detach():
            server.close(CLOSED)

    def use(self, client: Client) -> None:
        with self._lock:
            self._client = client
            if self._server:
                self._server.use(client)

    def feed(self, batch: list[Event]) -> None:
        with self._lock:
            for event in batch:
                self._snapshot.note(event)
            if self._server:
                self._server.feed(batch)

    def lose_engine(self, report: str) -> None:
        with self._lock:
            self._client, self._snapshot = None, Snapshot()
            if self._server:
                self._server.lose_engine(report)

    def _detach(self) -> "Embedded | None":
        with self._lock:
            server, self._server, self.url = self._server, None, ""
        self.stand_in = None
        return server
