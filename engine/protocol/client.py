"""The engine's client. It is thread-based, so that it serves Qt, asyncio and plain scripts."""

import copy
import itertools
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw

from engine.protocol import wire
from engine.protocol.commands import Cancel, Command, Result
from engine.protocol.errors import DoesNotFit, EngineDied, EngineError
from engine.protocol.events import Event
from engine.protocol.process import EngineProcess
from engine.protocol.values import Sender


class _Pending(NamedTuple):
    command: Command[Any]
    future: Future[Any]
    request: wire.Request


class Client(ABC):
    """Matches replies to requests, whatever carries them.

    The callbacks run on the client's reader thread. A reply comes after the events of its command.
    `on_events` may block: the runs then wait, once too many of their results are unread.
    """

    def __init__(self, on_events: Callable[[list[Event]], None], on_death: Callable[[str], None]) -> None:
        self._on_events = on_events
        self._on_death = on_death
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._pending: dict[int, _Pending] = {}
        self._outbox: queue.SimpleQueue[wire.Request | wire.Received | None] = queue.SimpleQueue()
        self._death: EngineDied | None = None
        self.closing = threading.Event()

    def request(self, command: Command[Result], sender: Sender | None = None) -> Future[Result]:
        """Send a command without blocking. Cancelling the future cancels the command."""
        future: Future[Result] = Future()
        try:
            encoded = Raw(wire.encode(command))
        except UnicodeEncodeError as error:
            future.set_exception(EngineError(f"{error.object[:80]!r} is not valid Unicode text."))
            return future
        with self._lock:
            if self._death is not None:
                future.set_exception(copy.copy(self._death))
                return future
            request = wire.Request(number := next(self._ids), encoded, sender)
            self._pending[number] = _Pending(command, future, request)
            self._outbox.put(request)
        future.add_done_callback(lambda done: done.cancelled() and self.request(Cancel(number)))
        return future

    @abstractmethod
    def close(self) -> None: ...

    def _resolve(self, reply: wire.Reply) -> None:
        with self._lock:
            pending = self._pending.pop(reply.id, None)  # a server answers a repeated request again
        if not (pending and pending.future.set_running_or_notify_cancel()):
            return
        if reply.error is None:
            pending.future.set_result(wire.decode_result(pending.command, reply.value))
        elif reply.offers:
            pending.future.set_exception(DoesNotFit(reply.error, reply.offers))
        else:
            pending.future.set_exception(wire.ERROR_KINDS.get(reply.kind, EngineError)(reply.error))

    def _die(self, death: EngineDied) -> None:
        with self._lock:
            self._death = EngineDied("The engine was closed.") if self.closing.is_set() else death
        if not self.closing.is_set():
            self._on_death(str(death))
        for _, future, _ in self._pending.values():
            if future.set_running_or_notify_cancel():
                future.set_exception(copy.copy(self._death))


class EngineClient(Client):
    """Starts an engine and talks to it. `any_versions` lets it start with wrong libraries, for diagnosis."""

    def __init__(
        self,
        on_events: Callable[[list[Event]], None],
        on_death: Callable[[str], None],
        any_versions: bool = False,
    ) -> None:
        super().__init__(on_events, on_death)
        self._process = EngineProcess(any_versions)
        self.pid = self._process.pid
        self.kill = self._process.kill
        self._reader = threading.Thread(target=self._read, name="engine reader", daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, name="engine writer", daemon=True).start()

    def close(self) -> None:
        """Stop the engine and wait until it has gone."""
        self.closing.set()
        self._outbox.put(None)
        self._process.wait()
        self._reader.join(1)

    def _write(self) -> None:
        with suppress(OSError), self._process.input as stream:  # The reader thread reports a broken pipe.
            while request := self._outbox.get():
                wire.write_frame(stream, request)

    def _read(self) -> None:
        while (data := wire.read_frame(self._process.output)) is not None:
            frame = wire.decode_frame(data)
            if isinstance(frame, wire.Reply):
                self._resolve(frame)
            elif not self.closing.is_set():
                self._on_events(wire.decode_events(frame.events))
        self._outbox.put(None)
        self._die(EngineDied(self._process.bury()))
