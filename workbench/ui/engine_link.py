"""The window's engine, built in or a server's: starting it, folding its events, and recovering from its death."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from PySide6.QtCore import QObject, Signal

from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied
from engine.protocol.events import Event, RunStarted
from workbench.logbook import log
from workbench.remote.places import Target
from workbench.state.summaries import Summaries
from workbench.ui.hub import Hub, Notice
from workbench.ui.listener import RUNS_GO_ON, Listener

if TYPE_CHECKING:
    from workbench.remote.client import Link

_BATCHES_AHEAD = 4
_GOODBYE_SECONDS = 0.3


class _Term:
    """The time with one client. Whatever that client says once it is over is ignored."""

    def __init__(self, summaries: Summaries) -> None:
        self.over = False
        self.summaries = summaries
        self.feeding = threading.Lock()
        # Holding the reader back leaves events in the engine's bounded backlog, not in our event queue.
        self.room = threading.Semaphore(_BATCHES_AHEAD)

    def end(self) -> None:
        with self.feeding:
            self.over = True
        self.room.release(_BATCHES_AHEAD)


class EngineLink(QObject):
    started = Signal()
    switched = Signal()  # to another engine, which has yet to start
    server_wanted = Signal()  # the user wants to choose one

    def __init__(self, hub: Hub, target: Target | None = None) -> None:
        super().__init__(hub)
        self.target = target  # None: the built-in engine
        self.login: Link | None = None  # once the server has let us in
        self.listener = Listener(hub)
        self._hub = hub
        self._loop = asyncio.get_event_loop()
        self._client: Client | None = None
        self._term = _Term(Summaries({}))
        self._closed = False

    @property
    def pid(self) -> int | None:
        return self._client.pid if isinstance(self._client, EngineClient) else None

    @property
    def admin(self) -> bool:
        """The user may manage the engine's models, name its files and pause it."""
        return not self.target or bool(self.login and self.login.admin)

    def refusal(self, deed: str) -> str:
        """Why the user may not do an administrator's deed, if so."""
        if self.admin:
            return ""
        return f"Only the server's administrator may {deed}." if self.login else "No server is connected."

    def start(self) -> None:
        """Start the engine or connect to it, unless that has been done."""
        if self._client or self._closed:
            return
        self._hub.session.engine = "starting"
        self._term = term = _Term(Summaries(self._hub.session.expected))
        on_events, on_death = partial(self._on_events, term), partial(self._on_death, term)
        if self.target:
            from workbench.remote.client import RemoteClient

            on_link = partial(self._post, term, self._note_link)
            self._client = RemoteClient(self.target, on_events, on_death, on_link)
        else:
            self._client = EngineClient(on_events, on_death)
            self.listener.use(self._client)
        log.info("%s", "Connecting to a server" if self.target else f"The engine is process {self.pid}")
        self._hub.notice_ended.emit("engine")
        self._hub.touch()
        self.started.emit()

    def switch(self, target: Target | None) -> None:
        """The built-in engine ends, with its runs. A server's runs go on."""
        hub = self._hub
        self._let_go()
        hub.recordings.recorder.cut_off()
        if self.target:
            hub.session.disconnect()
        else:
            hub.session.engine_closed()
            hub.spawn(self.listener.stop())
            self.listener.lose_engine("The window that hosts the engine has turned to another.")
        self.target, self.login, hub.session.user = target, None, None
        self.switched.emit()
        hub.changed.emit()  # views let go of the old engine before the new one can answer
        self.start()

    async def request(self, command: Command[Result]) -> Result:
        if self._client is None:
            raise EngineDied("The server is not connected." if self.target else "The engine is not running.")
        term = self._term
        result = await asyncio.wrap_future(self._client.request(command))
        if term.over:
            raise EngineDied("The window has left that engine.")
        return result

    async def deliver(self, command: Command[bool]) -> None:
        """A message or a blob, once the run's mailbox has room."""
        while not await self.request(command):
            await asyncio.sleep(0.1)

    def close(self) -> None:
        self._closed = True
        self.listener.close()
        if closing := self._let_go():
            closing.join(_GOODBYE_SECONDS if self.target else None)

    def _let_go(self) -> threading.Thread | None:
        self._term.end()
        client, self._client = self._client, None
        if not client:
            return None
        closing = threading.Thread(target=client.close, name="engine closer", daemon=bool(self.target))
        closing.start()
        return closing

    def _post(self, term: _Term, act: Callable[..., None], *arguments: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: None if term.over else act(*arguments))

    def _on_events(self, term: _Term, events: list[Event]) -> None:
        with term.feeding:
            if term.over:
                return
            if not self.target:
                self.listener.feed(events)
            self._hub.recordings.recorder.feed(list(filter(term.summaries.keeps, events)))
            self._hub.hosts.answer(events, partial(self._post, term, self._send))
        term.room.acquire()
        self._post(term, self._fold, events)

    def _send(self, command: Command[Any]) -> None:
        if self._client:
            self._client.request(command)

    def _on_death(self, term: _Term, report: str) -> None:
        with term.feeding:
            if not term.over:
                self.listener.lose_engine(report)
                self._hub.recordings.recorder.cut_off()
        self._post(term, self._mourn, report)

    def _fold(self, events: list[Event]) -> None:
        self._term.room.release()
        hub, halts = self._hub, self._hub.session.halts
        hub.session.apply(events)
        hub.touch()
        if (run := hub.selection.run) and run.successor:
            hub.select(run.successor)
        elif not run and any(isinstance(each, RunStarted) and each.user for each in events):
            self._show_arrival()
        if hub.session.halts != halts:  # someone is waiting for this, key in hand
            hub.changed.emit()

    def _show_arrival(self) -> None:
        """A client's run on the built-in engine, or one of the user's own on a server."""
        tops = (run for run in reversed(self._hub.session.runs) if run.user and not run.parent)
        if run := next((run for run in tops if run.own or not self.target), None):
            self._hub.select(run)

    def _note_link(self, link: "Link") -> None:
        self.login, self._hub.session.user = link, link.user
        if link.trouble:
            text = f"{link.trouble} Your runs go on there, and the window catches up once it is back."
            leave = "Use the built-in engine", partial(self.switch, None)
            self._hub.noticed.emit(Notice("engine", text, True, closable=False, offers=(leave,)))
        else:
            self._hub.notice_ended.emit("engine")
        self._hub.touch()

    def _mourn(self, report: str) -> None:
        log.error("%s", report)
        login, self._client, self.login = self.login, None, None
        if login and (login.trouble or report == RUNS_GO_ON):  # nobody has said that the runs have ended
            self._hub.session.disconnect()
        else:
            self._hub.session.engine_died(report)
        headline, *last_words = report.splitlines() or [""]
        if login or not self.target:
            headline += " Your text and earlier runs are safe."
        offers = (
            ("Connect to a server…", self.server_wanted.emit),
            ("Use the built-in engine", partial(self.switch, None)),
        )
        action = "Reconnect" if self.target else "Restart engine", self.start
        text = "\n".join([headline, *last_words[-2:]])
        self._hub.noticed.emit(
            Notice("engine", text, True, action, closable=False, offers=offers if self.target else ())
        )
        self._hub.touch()
