"""The one client of the engine. It is thread-based, so that it serves Qt, asyncio and plain scripts."""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from msgspec import Raw

from engine.protocol import wire
from engine.protocol.commands import Cancel, Command, Result, Subscribe
from engine.protocol.errors import Cancelled, DoesNotFit, EngineDied, EngineError
from engine.protocol.events import Event
from engine.protocol.launcher import EngineProcess


class EngineClient:
    """Starts an engine and talks to it.

    The callbacks run on the client's reader thread. A reply comes after the events of its command.
    `on_events` may block: the engine then keeps a backlog, and reports a gap if that overflows.
    """

    def __init__(self, on_events: Callable[[list[Event]], None], on_death: Callable[[str], None]) -> None:
        self._on_events = on_events
        self._on_death = on_death
        self._process = EngineProcess()
        self.pid = self._process.pid
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._pending: dict[int, tuple[Command[Any], Future[Any]]] = {}
        self._outbox: queue.SimpleQueue[wire.Request | None] = queue.SimpleQueue()
        self._death: str | None = None
        self._closing = False
        self._reader = threading.Thread(target=self._read, name="engine reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="engine writer", daemon=True).start()
        self.request(Subscribe())

    def request(self, command: Command[Result]) -> Future[Result]:
        """Send a command without blocking. Cancelling the future cancels the command."""
        future: Future[Result] = Future()
        try:
            encoded = Raw(wire.encode(command))
        except UnicodeEncodeError as error:
            future.set_exception(EngineError(f"{error.object[:80]!r} is not valid Unicode text."))
            return future
        with self._lock:
            if self._death is not None:
                future.set_exception(EngineDied(self._death))
                return future
            number = next(self._ids)
            self._pending[number] = command, future
            self._outbox.put(wire.Request(number, encoded))
        future.add_done_callback(lambda done: done.cancelled() and self.request(Cancel(number)))
        return future

    def close(self) -> None:
        """Stop the engine and wait until it has gone."""
        self._closing = True
        self._outbox.put(None)
        self._process.wait()
        self._reader.join(1)

    def _write(self) -> None:
        with suppress(OSError), self._process.input as stream:  # a broken pipe is the reader's news
            while request := self._outbox.get():
                wire.write_frame(stream, request)

    def _read(self) -> None:
        while (data := wire.read_frame(self._process.output)) is not None:
            frame = wire.decode_frame(data)
            if isinstance(frame, wire.Reply):
                self._resolve(frame)
            elif not self._closing:
                self._on_events(wire.decode_events(frame.events))
        self._outbox.put(None)
        death = self._process.bury()
        with self._lock:
            self._death = "The engine was closed." if self._closing else death
        if not self._closing:
            self._on_death(death)
        for _, future in self._pending.values():
            if future.set_running_or_notify_cancel():
                future.set_exception(EngineDied(self._death))

    def _resolve(self, reply: wire.Reply) -> None:
        with self._lock:
            command, future = self._pending.pop(reply.id)
        if not future.set_running_or_notify_cancel():
            return
        if reply.error is None:
            future.set_result(wire.decode_result(command, reply.value))
        elif reply.offers:
            future.set_exception(DoesNotFit(reply.error, reply.offers))
        else:
            future.set_exception((Cancelled if reply.cancelled else EngineError)(reply.error))
