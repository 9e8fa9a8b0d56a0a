"""Wraps one client's connection. Messages are queued, so that a sender never waits for the client."""

import asyncio
import socket
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.exceptions import ConnectionClosed

from workbench.server import log
from workbench.server.limits import Limits
from workbench.server.users import Identity

_ITEM_BYTES = 200  # A waiting message costs this much besides its own bytes.
_PONG_SECONDS = 2
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def keep_alive(connected: Any) -> None:
    """Makes the system notice a vanished peer within half a minute. A ping would also drop a busy script."""
    with suppress(OSError):
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Peer:
    def __init__(self, connection: ServerConnection, number: int, limits: Limits) -> None:
        self.number = number
        self.identity: Identity | None = None
        self.waiting = 0  # This counts the bytes that have yet to be sent.
        self.open = True
        self._connection = connection
        self._limits = limits
        self._outbox: deque[tuple[Iterable[bytes], int]] = deque()
        self._writer: asyncio.Task[None] | None = None

    @property
    def said_goodbye(self) -> bool:
        return self._connection.close_code == 1000

    async def receive(self) -> bytes | str:
        return await self._connection.recv()

    def post(self, messages: Iterable[bytes], size: int) -> None:
        """Queues messages, which may be generated lazily. `size` is the memory that they hold until sent."""
        if not self.open:
            return
        self._outbox.append((messages, size + _ITEM_BYTES))
        self.waiting += size + _ITEM_BYTES
        if self.waiting > self._limits.outgoing // 2:
            self.drop("it reads too slowly")
        elif not self._writer:
            self._writer = asyncio.create_task(self._write())

    async def drained(self) -> None:
        while self._writer:
            await asyncio.wait([self._writer])

    async def caught_up(self) -> None:
        """Waits, for a short time at most, until the client has read what has been posted."""
        with suppress(TimeoutError, ConnectionClosed):
            async with asyncio.timeout(_PONG_SECONDS):
                await self.drained()
                await (await self._connection.ping())

    async def close(self, code: int = 1000, reason: str = "") -> None:
        """Closes the connection once the posted messages have been sent, or the client has stalled."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.drained(), self._limits.stall)
        self.open = False
        await self._connection.close(code, reason)

    def drop(self, reason: str | None = None) -> None:
        if self.open and reason:
            log.warning("Dropped connection %d: %s.", self.number, reason)
        self.open = False
        self._outbox.clear()
        self._connection.transport.abort()

    async def _write(self) -> None:
        try:
            while self._outbox:
                messages, size = self._outbox.popleft()
                for message in messages:
                    await self._connection.send(message)
                self.waiting -= size
        except ConnectionClosed:
            self.drop()
        finally:
            self._writer = None
