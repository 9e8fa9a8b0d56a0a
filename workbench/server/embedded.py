"""Serves an engine that the window owns, on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from engine.protocol.client import Client
from engine.protocol.commands import DebugRequests
from engine.protocol.events import Event
from workbench.client.threads import Handoff
from workbench.remote.addresses import Address
from workbench.server.endpoint.programs import check_programs
from workbench.server.front import Front
from workbench.server.gateway import Gateway
from workbench.server.limits import Limits
from workbench.server.users import INTERNAL, Identity

_HOST = 0, Identity(INTERNAL, True, INTERNAL)  # This is the hosting window. No connection has the number 0.


class Embedded:
    """Any thread may call this. Its methods block only while the server's thread is behind."""

    def __init__(
        self, address: Address, limits: Limits | None = None, programs: Mapping[str, Path] | None = None
    ) -> None:
        self._loop = asyncio.SelectorEventLoop()  # Under qasync, the default loop would be Qt's.
        self._handoff = Handoff(self._loop)
        self._gateway = Gateway(limits or Limits())
        self._programs = programs or {}
        self.front = Front(self._gateway, address, programs)
        self._gateway.onlookers.attend(*_HOST)
        self._thread = threading.Thread(target=self._work, name="server", daemon=True)
        self._thread.start()

    def open(self) -> Future[str]:
        """Opens the port. The future gives the URL, or raises EngineError."""

        async def open_front() -> str:
            await self.front.bind()
            if self._gateway.client:
                await check_programs(self._gateway, self._programs)
            await self.front.open()
            return self.front.url

        return asyncio.run_coroutine_threadsafe(open_front(), self._loop)

    def serve_by_default(self, program: Path | None) -> Future[None]:
        """The future raises EngineError for a program that cannot start."""

        async def change() -> None:
            if program and self._gateway.client:
                await check_programs(self._gateway, {program.name: program})
            self.front.serve_by_default(program)

        return asyncio.run_coroutine_threadsafe(change(), self._loop)

    def use(self, client: Client) -> None:
        self._handoff.post(setattr, self._gateway, "client", client)

    def wake_with(self, wake: Callable[[], object]) -> None:
        """`wake` is called on the server's thread when a request finds no engine."""
        self._handoff.post(setattr, self._gateway, "wake_engine", wake)

    def debug_requests(self, wish: DebugRequests) -> Future[None]:
        async def attend() -> None:
            self._gateway.onlookers.attend(*_HOST, wish)

        return asyncio.run_coroutine_threadsafe(attend(), self._loop)

    def feed(self, batch: list[Event]) -> None:
        """Takes all of the engine's events. Each must come before the reply to its command is handled."""
        self._handoff.post(self._gateway.feed, batch)

    def lose_engine(self, report: str) -> None:
        self._handoff.post(self._gateway.lose_engine, report)

    def close(self, reason: str) -> None:
        asyncio.run_coroutine_threadsafe(self.front.close(reason), self._loop).result()
        self._handoff.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
