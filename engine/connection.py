"""The engine's end of the pipes. Threads do the blocking, so a slow viewer never stalls the loop."""

import asyncio
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from msgspec import Raw, Struct

from engine.journal import Journal
from engine.protocol import wire


class Connection:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], journal: Journal) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        self._cursor: int | None = None
        self._replies: list[wire.Reply] = []
        self._outbox: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._writing = False
        journal.on_flush.append(self._pump)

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

    def subscribe(self, first: int) -> None:
        self._cursor = first

    def reply(self, reply: wire.Reply) -> None:
        self._replies.append(reply)
        self._journal.flush()
        self._pump()

    def _pump(self) -> None:
        """Hand the writer what is due. While it is busy, events wait in the bounded backlog."""
        if self._writing:
            return
        frames: list[Struct] = []
        if self._cursor is not None:
            batches, self._cursor = self._journal.read(self._cursor)
            frames += [wire.EventBatch(Raw(batch)) for batch in batches]
        frames += self._replies
        self._replies = []
        if frames and (rest := self._write_at_once(memoryview(b"".join(map(wire.framed, frames))))):
            self._writing = True
            self._outbox.put(rest)

    def _write_at_once(self, data: memoryview) -> memoryview:
        """Returns what the pipe has no room for. Waking the writer would take a core from the model."""
        if sys.platform != "win32":
            os.set_blocking(pipe := self._outgoing.fileno(), False)
            with suppress(OSError):
                data = data[os.write(pipe, data) :]
            os.set_blocking(pipe, True)
        return data

    def _written(self) -> None:
        self._writing = False
        self._pump()

    def _write(self) -> None:
        with suppress(OSError):  # the client has gone, which the reader reports
            while True:
                self._outgoing.write(self._outbox.get())
                self._outgoing.flush()
                self._loop.call_soon_threadsafe(self._written)
