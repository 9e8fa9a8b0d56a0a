"""A front for an engine that somebody else owns, on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from engine.protocol.client import Client
from engine.protocol.events import Event
from workbench.remote.places import Address
from workbench.server.front import Front
from workbench.server.gateway import Gateway
from workbench.server.limits import Limits


class Embedded:
    """Call it from any thread. It never blocks, except in `close`."""

    def __init__(self, address: Address, limits: Limits | None = None) -> None:
        self._loop = asyncio.SelectorEventLoop()  # the default under qasync would be Qt's
        self._gateway = Gateway(limits or Limits())
        self.front = Front(self._gateway, address)
        self._thread = threading.Thread(target=self._work, name="server", daemon=True)
        self._thread.start()

    def open(self) -> Future[str]:
        """Gives the URL, or an EngineError."""

        async def open_front() -> str:
            await self.front.bind()
            await self.front.open()
            return self.front.url

        return asyncio.run_coroutine_threadsafe(open_front(), self._loop)

    def use(self, client: Client) -> None:
        self._post(lambda: setattr(self._gateway, "client", client))

    def feed(self, batch: list[Event]) -> None:
        """All of the engine's events, each before the reply to its command is handled."""
        self._post(lambda: self._gateway.feed(batch))

    def lose_engine(self, report: str) -> None:
        self._post(lambda: self._gateway.lose_engine(report))

    def close(self, reason: str) -> None:
        asyncio.run_coroutine_threadsafe(self.front.close(reason), self._loop).result()
        self._post(self._loop.stop)
        self._thread.join()

    def _post(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # it has been closed
            self._loop.call_soon_threadsafe(call)

    def _work(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()
