"""Carries the engine's traffic with its RPC workers, so that the server can name a worker that is lost.

llama.cpp's client would abort without naming the worker, or wait for ever.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from engine.protocol.errors import EngineError
from workbench.server.connections import keep_alive

_CONNECT_SECONDS = 10
_BLOCK = 1 << 20


async def _connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await asyncio.open_connection(host.strip("[]"), port, limit=_BLOCK)
    except (OSError, UnicodeError) as error:
        refused = isinstance(error, ConnectionRefusedError)
        reason = "it refuses the connection" if refused else str(error) or "it does not answer"
        raise EngineError(f"The RPC worker at {address} cannot be reached: {reason}.") from None


class Relay:
    """The engine must talk to the workers at least once in `patience` seconds, even while it is idle."""

    def __init__(self, workers: Sequence[str], patience: float, on_loss: Callable[[str], None]) -> None:
        self.workers = tuple(workers)
        self.addresses: tuple[str, ...] = ()  # The engine connects to these, on loopback.
        self._patience = patience
        self._on_loss = on_loss
        self._servers: list[asyncio.Server] = []
        self._connected = 0
        self._last_sign = 0.0
        self._last_asked = ""

    async def open(self) -> None:
        for worker in self.workers:
            carry = partial(self._carry, worker)
            self._servers.append(await asyncio.start_server(carry, "127.0.0.1", 0, limit=_BLOCK))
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
        except asyncio.CancelledError:  # The server is ending. `start_server` would log this as an error.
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
