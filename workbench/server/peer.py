"""Wraps one client's WebSocket. Messages are queued, so that a sender never waits for the client."""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from aiohttp import WebSocketError, WSCloseCode, WSMsgType, web

from workbench.server import log
from workbench.server.connections import Connection
from workbench.server.limits import MAX_FRAME, Limits
from workbench.server.users import Identity

_ITEM_BYTES = 200  # A waiting message costs this much besides its own bytes.
_READ_AHEAD = 4
_ANSWER_SECONDS = 2  # A client has this long to answer a ping, or the closing of its connection.
_FINAL, _MAX_REASON = 0x80, 123  # These are the bit of a message's last frame, and the bytes of a reason.


class Closed(Exception):
    """The connection has ended, and all its messages have been received."""


class Socket(web.WebSocketResponse):
    def __init__(self) -> None:
        # aiohttp refuses a message of exactly its limit.
        super().__init__(autoclose=False, autoping=False, compress=False, max_msg_size=MAX_FRAME + 1)

    async def close(self, **_: object) -> bool:
        """`Peer` closes. aiohttp would hang up on a client that is still sending, which then misses the reason."""
        return False


class Peer:
    def __init__(self, socket: Socket, connection: Connection, number: int, limits: Limits) -> None:
        self.number = number
        self.identity: Identity | None = None
        self.waiting = 0  # This counts the bytes that have yet to be sent.
        self.open = True
        self.said_goodbye = False
        self._socket = socket
        self._connection = connection
        self._limits = limits
        self._outbox: deque[tuple[Iterable[bytes], int]] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._inbox = asyncio.Queue[bytes | str | None]()  # None follows the last message.
        self._room = asyncio.Semaphore(_READ_AHEAD)
        self._pong = asyncio.Event()
        self._closing = False  # Our closing frame has been sent, and nothing may follow it.
        self._reader = asyncio.create_task(self._read())

    async def receive(self) -> bytes | str:
        if (message := await self._inbox.get()) is None:
            self._inbox.put_nowait(None)
            raise Closed
        self._room.release()
        return message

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
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self.drained()
                self._pong.clear()
                if self._control(WSMsgType.PING, b""):
                    await self._pong.wait()

    async def close(self, code: int = WSCloseCode.OK, reason: str = "") -> None:
        """Closes the connection once the posted messages have been sent, or the client has stalled."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.drained(), self._limits.stall)
        self._say_goodbye(code, reason)
        self._room.release()  # The reader must get on to the client's answer.
        await asyncio.wait([self._reader], timeout=_ANSWER_SECONDS)
        self._hang_up()

    def drop(self, reason: str | None = None) -> None:
        if self.open and reason:
            log.warning("Dropped connection %d: %s.", self.number, reason)
        self.open = False
        self._outbox.clear()
        self._connection.abort()

    def _say_goodbye(self, code: int, reason: str = "") -> None:
        text = reason.encode()[:_MAX_REASON].decode(errors="ignore")
        self._control(WSMsgType.CLOSE, code.to_bytes(2) + text.encode())
        self.open, self._closing = False, True
        self._outbox.clear()

    def _hang_up(self) -> None:
        self._connection.force_close()
        # To close waits until all has been sent, which is for ever if the client does not read.
        asyncio.get_running_loop().call_later(_ANSWER_SECONDS, self._connection.abort)

    def _control(self, kind: WSMsgType, data: bytes) -> bool:
        """Sends a control frame at once. aiohttp's methods would wait for a client that does not read."""
        wire = self._connection.transport
        if self._closing or not wire or wire.is_closing() or wire.get_write_buffer_size() > 2 * MAX_FRAME:
            return False
        wire.write(bytes([_FINAL | kind, len(data)]) + data)
        return True

    async def _read(self) -> None:
        try:
            kind, data = await self._read_messages()
        finally:
            self._inbox.put_nowait(None)
        if kind is WSMsgType.CLOSE:
            self.said_goodbye = data == WSCloseCode.OK
            self._say_goodbye(data or WSCloseCode.OK)
        elif isinstance(data, WebSocketError):
            self._say_goodbye(data.code, str(data))
            if (wire := self._connection.transport) and wire.can_write_eof():
                with suppress(OSError):
                    wire.write_eof()
            await asyncio.sleep(_ANSWER_SECONDS)  # What the client sends meanwhile is discarded.
        self._hang_up()

    async def _read_messages(self) -> tuple[WSMsgType, Any]:
        """Reads a little ahead, so that pings are answered while the session is busy. Returns what ends that."""
        while True:
            kind, data, _ = await self._socket.receive()
            if kind is WSMsgType.PING:
                self._control(WSMsgType.PONG, data)
            elif kind is WSMsgType.PONG:
                self._pong.set()
            elif kind not in (WSMsgType.BINARY, WSMsgType.TEXT):
                return kind, data
            elif not self._closing:
                self._inbox.put_nowait(data)
                await self._room.acquire()

    async def _write(self) -> None:
        try:
            while self._outbox:
                messages, size = self._outbox.popleft()
                for message in messages:
                    if self._closing:
                        return
                    await self._socket.send_bytes(message)
                self.waiting -= size
        except ConnectionError:
            self.drop()
        finally:
            self._writer = None
