"""The window's engine: starting it, folding its events into the session, and recovering from its death."""

import asyncio
import threading
from contextlib import suppress

from PySide6.QtCore import QObject, Signal

from engine.protocol.client import EngineClient
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied
from engine.protocol.events import Event
from workbench.ui.hub import Hub, Notice

_BATCHES_AHEAD = 4


class EngineLink(QObject):
    started = Signal()

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._hub = hub
        self._loop = asyncio.get_event_loop()
        self._client: EngineClient | None = None
        self._closed = False
        # Holding the reader back leaves events in the engine's bounded backlog, not in our event queue.
        self._room = threading.Semaphore(_BATCHES_AHEAD)

    @property
    def pid(self) -> int | None:
        return self._client.pid if self._client else None

    def start(self) -> None:
        """Start the engine, unless it is running."""
        if self._client or self._closed:
            return
        self._hub.session.engine = "starting"
        self._client = EngineClient(self._on_events, self._on_death)
        self._hub.notice_ended.emit("engine")
        self._hub.touch()
        self.started.emit()

    async def request(self, command: Command[Result]) -> Result:
        if self._client is None:
            raise EngineDied("The engine is not running.")
        return await asyncio.wrap_future(self._client.request(command))

    async def deliver(self, command: Command[bool]) -> None:
        """A message or a blob, once the run's mailbox has room."""
        while not await self.request(command):
            await asyncio.sleep(0.1)

    def close(self) -> None:
        self._closed = True
        self._room.release(_BATCHES_AHEAD)
        if self._client:
            self._client.close()
            self._client = None

    def _on_events(self, events: list[Event]) -> None:
        self._hub.recordings.recorder.feed(events)
        self._room.acquire()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._fold, events)

    def _on_death(self, report: str) -> None:
        self._hub.recordings.recorder.cut_off()
        self._loop.call_soon_threadsafe(self._mourn, report)

    def _fold(self, events: list[Event]) -> None:
        self._room.release()
        if not self._closed:
            halts = self._hub.session.halts
            self._hub.session.apply(events)
            self._hub.touch()
            if self._hub.session.halts != halts:  # someone is waiting for this, key in hand
                self._hub.changed.emit()

    def _mourn(self, report: str) -> None:
        if self._closed:
            return
        self._client = None
        self._hub.session.engine_died(report)
        headline, *last_words = report.splitlines()
        text = "\n".join([f"{headline} Your text and earlier runs are safe.", *last_words[-2:]])
        self._hub.noticed.emit(Notice("engine", text, True, ("Restart engine", self.start), closable=False))
        self._hub.touch()
