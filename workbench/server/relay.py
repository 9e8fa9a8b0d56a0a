"""Carries the engine's traffic with its RPC workers, so as to know which one is lost.

llama.cpp's client would abort without naming it, or wait for ever.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from engine.protocol.errors import EngineError
from workbench.server.peer import keep_alive

_CONNECT_SECONDS = 10
_BLOCK = 1 << 20


async def _connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    try:
        return await asyncio.wait_for(
            asyncio.open_connection(host.strip("[]"), port, limit=_BLOCK), _CONNECT_SECONDS
        )
    except (OSError, UnicodeError) as error:
        reason = "it refuses the connection" if isinstance(error, ConnectionRefusedError) else str(error)
        raise EngineError(
            f"The RPC worker at {address} cannot be reached: {reason or 'it does not answer'}."
        ) from None


class Relay:
    """The engine must exchange something with the workers more often than `patience`, also while it is idle."""

    def __init__(self, workers: Sequence[str], patience: float, on_loss: Callable[[str], None]) -> None:
        self.workers = tuple(workers)
        self.addresses: tuple[str, ...] = ()  # for the engine, on loopback
        self._patience = patience
        self._on_loss = on_loss
        self._servers: list[asyncio.Server] = []
        self._connected = 0
        self._last_sign = 0.0
        self._last_asked = ""

    async def open(self) -> None:
        for worker in self.workers:
            self._servers.append(
                await asyncio.start_server(partial(self._carry, worker), "127.0.0.1", 0, limit=_BLOCK)
            )
        self.addresses = tuple(f"127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in self._servers)

    async def probe(self) -> None:
        for worker in self.workers:
            (await _connect(worker))[1].close()

    def check(self) -> None:
        if self._connected and time.monotonic() - self._last_sign > self._patience:
            self._on_loss(f"The RPC worker at {self._last_asked} has not answered for {self._patience:g} s.")

    async def _carry(self, worker: str, requests: asyncio.StreamReader, engine: asyncio.StreamWriter) -> None:
        try:
            answers, remote = await _connect(worker)
        except EngineError as error:
            self._on_loss(str(error))
            engine.close()
            return
        keep_alive(remote.get_extra_info("socket"))
        self._connected += 1
        self._last_sign = time.monotonic()
        asking = asyncio.create_task(self._pump(requests, remote, worker))
        answering = asyncio.create_task(self._pump(answers, engine, None))
        try:
            await asyncio.wait([asking, answering], return_when=asyncio.FIRST_COMPLETED)
            if answers.at_eof() or answers.exception() or remote.is_closing():
                self._on_loss(f"The RPC worker at {worker} was lost.")
        except asyncio.CancelledError:  # the server is ending, and `start_server` would report this
            pass
        finally:
            self._connected -= 1
            asking.cancel()
            answering.cancel()
            remote.close()
            engine.close()

    async def _pump(
        self, source: asyncio.StreamReader, target: asyncio.StreamWriter, asked: str | None
    ) -> None:
        with suppress(OSError):
            while data := await source.read(_BLOCK):
                self._last_sign, self._last_asked = time.monotonic(), asked or self._last_asked
                target.write(data)
                await target.drain()
