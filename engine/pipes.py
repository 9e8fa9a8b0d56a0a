"""The engine's end of the pipes. Threads do the blocking, so a slow client never stalls the loop."""

import asyncio
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from msgspec import Struct

from engine.protocol import wire
from engine.protocol.values import MAX_UNREAD


class Pipes:
    """`on_behind` is told when the client has too much to read, and again when half of that has been read."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.on_behind: Callable[[bool], None] = lambda _: None
        self._incoming = incoming
        self._outgoing = outgoing
        self._loop = asyncio.get_running_loop()
        self._outbox: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._unsent = 0  # These bytes are in the outbox, or are being written.
        self._behind = False

    async def serve(self, on_request: Callable[[wire.Request], None]) -> None:
        """Pass on requests until the client has gone."""
        gone = asyncio.Event()

        def read() -> None:
            try:
                while (data := wire.read_frame(self._incoming)) is not None:
                    self._loop.call_soon_threadsafe(on_request, wire.decode_request(data))
            finally:
                self._loop.call_soon_threadsafe(gone.set)

        threading.Thread(target=read, name="requests", daemon=True).start()
        threading.Thread(target=self._write, name="replies", daemon=True).start()
        await gone.wait()

    def send(self, frame: Struct) -> None:
        data = memoryview(wire.framed(frame))
        if rest := data if self._unsent else self._write_at_once(data):
            self._outbox.put(rest)
            self._count(len(rest))

    def _count(self, change: int) -> None:
        self._unsent += change
        if self._behind != (self._unsent > (MAX_UNREAD // 2 if self._behind else MAX_UNREAD)):
            self._behind = not self._behind
            self.on_behind(self._behind)

    def _write_at_once(self, data: memoryview) -> memoryview:
        """Returns what the pipe has no room for. Waking the writer would take a core from the model."""
        if sys.platform != "win32":
            os.set_blocking(pipe := self._outgoing.fileno(), False)
            with suppress(OSError):
                data = data[os.write(pipe, data) :]
            os.set_blocking(pipe, True)
        return data

    def _write(self) -> None:
        with suppress(OSError):  # the client has gone, which the reader reports
            while True:
                size = self._outgoing.write(self._outbox.get())
                self._outgoing.flush()
                self._loop.call_soon_threadsafe(self._count, -size)
