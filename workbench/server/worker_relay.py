"""Carries the engine's traffic with its RPC workers, and stands in for them once one is lost.

llama.cpp's client aborts the process when a connection breaks, and waits for ever when a worker is silent.
So the engine's connections end here, and stay open. After a loss, the relay answers each request with zeros.
The batch in flight then ends, and the model can be freed like any other.
"""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from engine.protocol.errors import EngineError
from workbench.server import worker_protocol
from workbench.server.connections import keep_alive

_CONNECT_SECONDS = 10
_LINGER_SECONDS = 60  # A load that was under way at the loss may still open connections for so long.
_BLOCK = 1 << 20

# llama.cpp remembers a worker's devices and sizes by its address, and the engine remembers a loss by it.
_used_ports: set[int] = set()


def _new_port() -> socket.socket:
    while (port := (listener := socket.create_server(("127.0.0.1", 0))).getsockname()[1]) in _used_ports:
        listener.close()
    _used_ports.add(port)
    return listener


def _unreachable(address: str, reason: str) -> EngineError:
    return EngineError(f"The RPC worker at {address} cannot be reached: {reason}.")


async def _connect(address: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            return await asyncio.open_connection(host.strip("[]"), port, limit=_BLOCK)
    except (OSError, UnicodeError) as error:
        refused = isinstance(error, ConnectionRefusedError)
        reason = "it refuses the connection" if refused else str(error) or "it does not answer"
        raise _unreachable(address, reason) from None


async def probe(address: str) -> None:
    """Raises EngineError unless a worker answers. A tunnel or a frozen worker accepts connections too."""
    answers, remote = await _connect(address)
    with closing(remote):
        remote.write(worker_protocol.GREETING)
        try:
            answer = await asyncio.wait_for(answers.readexactly(9), _CONNECT_SECONDS)
        except TimeoutError:
            raise _unreachable(address, "it does not answer, and may be busy with another server") from None
        except (OSError, asyncio.IncompleteReadError):
            raise _unreachable(address, "it closes the connection") from None
    if not worker_protocol.is_our_version(answer):
        raise EngineError(f"No RPC worker of this version of llama.cpp answers at {address}.")


class _Link:
    """One connection of the engine's, and its counterpart at a worker."""

    def __init__(self, worker: str, engine: asyncio.StreamWriter) -> None:
        self.worker = worker
        self._engine = engine
        self._remote: asyncio.StreamWriter | None = None
        self._answering: asyncio.Task[None] | None = None
        self._blank = b"", 0  # This would answer the latest request.
        self._owed = 0  # The engine waits for so many more bytes of that answer.
        self._sending = False
        self._last_sign = 0.0

    @property
    def silence(self) -> float:
        """For how many seconds the worker has kept the engine waiting."""
        return time.monotonic() - self._last_sign if self._owed or self._sending else 0

    def join(
        self, answers: asyncio.StreamReader, remote: asyncio.StreamWriter, on_end: Callable[[], None]
    ) -> None:
        keep_alive(remote.get_extra_info("socket"))
        self._remote, self._answering = remote, asyncio.create_task(self._pass_answers(answers, on_end))

    def cut(self) -> None:
        """Drops the worker, which then frees the memory of this connection."""
        if self._remote and self._answering:
            self._answering.cancel()
            self._remote.transport.abort()
        self._remote = None

    def answer_blank(self) -> None:
        """Sends what is missing of the answer that the engine waits for."""
        if self._owed:
            start, length = self._blank
            self._engine.write(start[length - self._owed :].ljust(self._owed, b"\0"))
            self._owed = 0

    async def pass_request(self, requests: asyncio.StreamReader) -> None:
        command, size = worker_protocol.HEAD.unpack(
            head := await requests.readexactly(worker_protocol.HEAD.size)
        )
        body = await requests.readexactly(min(size, _BLOCK))  # Any request with an answer fits in one block.
        self._blank = worker_protocol.blank_answer(command, body)
        self._owed = self._blank[1]
        await self._send(head + body)
        for done in range(_BLOCK, size, _BLOCK):
            await self._send(await requests.readexactly(min(size - done, _BLOCK)))

    async def _send(self, data: bytes) -> None:
        if self._remote and not self._remote.is_closing():
            self._sending, self._last_sign = True, time.monotonic()
            self._remote.write(data)
            with suppress(OSError):  # The reader of the answers gets the same error.
                await self._remote.drain()
            self._sending = False

    async def _pass_answers(self, answers: asyncio.StreamReader, on_end: Callable[[], None]) -> None:
        # The engine has set memory aside for each answer and reads it at once, so nothing piles up here.
        with suppress(OSError):
            while (data := await answers.read(_BLOCK)) and len(data) <= self._owed:
                self._owed, self._last_sign = self._owed - len(data), time.monotonic()
                self._engine.write(data)
        on_end()


class Relay:
    """It serves until one worker is lost. The model's next load needs a new one."""

    def __init__(self, workers: Sequence[str], patience: float, on_loss: Callable[["Relay"], None]) -> None:
        self.workers = tuple(workers)
        self._listeners = [_new_port() for _ in workers]
        self.addresses = tuple(f"127.0.0.1:{each.getsockname()[1]}" for each in self._listeners)
        self.loss: str | None = None  # It says which worker was lost.
        self._patience = patience
        self._on_loss = on_loss
        self._servers: list[asyncio.Server] = []
        self._links: set[_Link] = set()
        self._stands_in = False

    async def open(self) -> None:
        for worker, listener in zip(self.workers, self._listeners, strict=True):
            carry = partial(self._carry, worker)
            self._servers.append(await asyncio.start_server(carry, sock=listener, limit=_BLOCK))

    def check(self) -> None:
        for link in self._links:
            if link.silence > self._patience:
                self._lose(f"The RPC worker at {link.worker} has not answered for {self._patience:g} s.")

    def stand_in(self) -> None:
        """Answers with zeros from now on. Call it only once the engine knows that it must not use them."""
        self._stands_in = True
        for link in self._links:
            link.answer_blank()
        for server in self._servers:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, server.close)

    def _lose(self, reason: str) -> None:
        if not self.loss:
            self.loss = reason
            for link in self._links:
                link.cut()
            self._on_loss(self)

    async def _carry(self, worker: str, requests: asyncio.StreamReader, engine: asyncio.StreamWriter) -> None:
        self._links.add(link := _Link(worker, engine))
        try:
            await self._join(link)
            while True:
                await link.pass_request(requests)
                if self._stands_in:
                    link.answer_blank()
        except (OSError, asyncio.IncompleteReadError):  # The engine has closed its connection.
            pass
        except asyncio.CancelledError:  # The server is ending. `start_server` would log this as an error.
            pass
        finally:
            self._links.discard(link)
            link.cut()
            engine.close()

    async def _join(self, link: _Link) -> None:
        if self.loss:
            return
        try:
            answers, remote = await _connect(link.worker)
        except EngineError as error:
            self._lose(str(error))
            return
        link.join(answers, remote, partial(self._lose, f"The RPC worker at {link.worker} was lost."))
        if self.loss:  # Another worker was lost while this one was being reached.
            link.cut()
