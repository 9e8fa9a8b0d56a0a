"""Connects the window to the built-in engine or a server's, folds its events and recovers from its death."""

import asyncio
import threading
from functools import partial
from typing import Any

from PySide6.QtCore import QObject, Signal

from engine.protocol.client import EngineClient
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.events import Event, RunEnded, RunStarted
from engine.protocol.values import Failure
from workbench.client.connection import Connection
from workbench.client.threads import Handoff
from workbench.log_file import log
from workbench.recordings.recorder import Recorder
from workbench.remote.addresses import Link, Target
from workbench.state.session.summaries import Summaries
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.listener import CLOSED, RUNS_GO_ON, Listener

_GOODBYE_SECONDS = 0.3


class EngineLink(QObject):
    started = Signal()
    switched = Signal()  # The window has switched to another engine, which has not started yet.
    server_wanted = Signal()  # The user wants to choose a server.

    def __init__(self, hub: Hub, recorder: Recorder, target: Target | None = None) -> None:
        super().__init__(hub)
        self.target = target  # None means the built-in engine.
        self.login: Link | None = None  # It is set once the server has accepted the login.
        self.listener = Listener(hub, self.start)
        self._hub = hub
        self._recorder = recorder
        self._connection: Connection | None = None
        self._handoff = Handoff(asyncio.get_event_loop())  # Closing it silences the present connection.
        self._feeding = threading.Lock()
        self._closed = False
        hub.remote = bool(target)

    @property
    def pid(self) -> int | None:
        client = self._connection and self._connection.client
        return client.pid if isinstance(client, EngineClient) else None

    @property
    def connection(self) -> Connection:
        if self._connection is None:
            raise EngineDied("The server is not connected." if self.target else "The engine is not running.")
        return self._connection

    @property
    def admin(self) -> bool:
        """Whether the user may manage the engine's models, name its files and pause it."""
        return not self.target or bool(self.login and self.login.admin)

    def refusal(self, deed: str) -> str:
        """Returns why the user may not do something that needs an administrator, or "" if they may."""
        if self.admin:
            return ""
        return f"Only the server's administrator may {deed}." if self.login else "No server is connected."

    def start(self) -> None:
        """Starts the engine or connects to it, unless there is a connection already."""
        if self._connection or self._closed:
            return
        self._hub.session.engine = "starting"
        self._handoff = handoff = Handoff(asyncio.get_event_loop())
        on_events = partial(self._on_events, handoff, Summaries(self._hub.session.expected))
        on_death, on_link = partial(self._on_death, handoff), partial(handoff.post, self._note_link)
        target = self.target and self.target._replace(window=True)
        self._connection = Connection(target, on_events, on_death, on_link)
        if not self.target:
            self.listener.use(self._connection.client)
        log.info("%s", "Connecting to a server" if self.target else f"The engine is process {self.pid}")
        self._hub.notice_ended.emit("engine")
        self._hub.touch()
        self.started.emit()

    def switch(self, target: Target | None) -> None:
        """Switches engines. Leaving the built-in engine ends its runs, whereas a server's runs go on."""
        hub = self._hub
        self._let_go()
        if self.target:
            hub.session.disconnect()
        else:
            hub.session.engine_closed()
            hub.spawn(self.listener.stop())
            self.listener.lose_engine("The window that hosts the engine has turned to another.")
        self.target, self.login, hub.session.user, hub.remote = target, None, None, bool(target)
        self.switched.emit()
        hub.changed.emit()  # Views must let go of the old engine before the new one can answer.
        self.start()

    async def request(self, command: Command[Result]) -> Result:
        handoff, result = self._handoff, await self.connection.request(command)
        if handoff.closed:
            raise EngineDied("The window has left that engine.")
        return result

    def restore(self, events: list[Event]) -> None:
        """Records and folds the results of an earlier run, as if they came from the engine."""
        self._recorder.feed(events)
        self._hub.session.apply(events)
        self._hub.touch()

    def command(self, command: Command[Any]) -> None:
        """Sends a command whose effect will show in the events. A refusal is shown in a banner."""

        async def send() -> None:
            try:
                await self.request(command)
            except EngineError as error:
                self._hub.complain("command", str(error))

        self._hub.notice_ended.emit("command")
        self._hub.spawn(send())

    def close(self) -> None:
        self._closed = True
        self.listener.close()
        if closing := self._let_go():
            closing.join(_GOODBYE_SECONDS if self.target else None)

    def _let_go(self) -> threading.Thread | None:
        connection, self._connection = self._connection, None
        if connection:  # A server must not be told that the events which are dropped here have been read.
            connection.client.closing.set()
        with self._feeding:
            self._handoff.close()
            self._recorder.lose_engine(
                None if self.target else RunEnded("stopped", reason=CLOSED * self._closed)
            )
        if not connection:
            return None
        closing = threading.Thread(target=connection.close, name="engine closer", daemon=bool(self.target))
        closing.start()
        return closing

    def _on_events(self, handoff: Handoff, summaries: Summaries, events: list[Event]) -> None:
        with self._feeding:
            if handoff.closed:
                raise EngineDied("The window has left that engine.")
            if not self.target:
                self.listener.feed(events)
            self._recorder.feed(list(filter(summaries.keeps, events)))
        handoff.post(self._fold, events)

    def _on_death(self, handoff: Handoff, report: str) -> None:
        with self._feeding:
            if not handoff.closed:
                self.listener.lose_engine(report)
                failed = RunEnded("failed", failure=Failure("trap", report))
                self._recorder.lose_engine(None if self._runs_go_on(report) else failed)
        handoff.post(self._report_death, report)

    def _fold(self, events: list[Event]) -> None:
        hub, halts = self._hub, self._hub.session.halts
        hub.session.apply(events)
        hub.touch()
        if (run := hub.selection.run) and run.successor:
            hub.select(run.successor)
        elif not run and any(isinstance(each, RunStarted) and each.user for each in events):
            self._show_arrival()
        if hub.session.halts != halts:  # A user who is stepping must not wait for the next frame.
            hub.changed.emit()

    def _show_arrival(self) -> None:
        """Selects a client's newest run on the built-in engine, or the user's own newest run on a server."""
        tops = (run for run in reversed(self._hub.session.runs) if run.user and not run.parent)
        if run := next((run for run in tops if run.own or not self.target), None):
            self._hub.select(run)

    def _note_link(self, link: Link) -> None:
        self.login, self._hub.session.user = link, link.user
        if link.trouble:
            text = f"{link.trouble} Your runs go on there, and the window catches up once it is back."
            leave = "Use the built-in engine", partial(self.switch, None)
            self._hub.noticed.emit(Alert("engine", text, True, closable=False, offers=(leave,)))
        else:
            self._hub.notice_ended.emit("engine")
        self._hub.touch()

    def _runs_go_on(self, report: str) -> bool:
        """Whether only the connection is lost, so that the runs may still be going on on the server."""
        return bool((login := self.login) and (login.trouble or report == RUNS_GO_ON))

    def _report_death(self, report: str) -> None:
        log.error("%s", report)
        runs_go_on = self._runs_go_on(report)
        login, self._connection, self.login = self.login, None, None
        if runs_go_on:
            self._hub.session.disconnect()
        else:
            self._hub.session.engine_died(report)
        headline, *last_words = report.splitlines() or [""]
        if login or not self.target:
            headline += " Your text and earlier runs are safe."
        connect = "Connect to a server…", self.server_wanted.emit
        leave = "Use the built-in engine", partial(self.switch, None)
        offers = (connect, leave) if self.target else ()
        action = "Reconnect" if self.target else "Restart engine", self.start
        text = "\n".join([headline, *last_words[-2:]])
        self._hub.noticed.emit(Alert("engine", text, True, action, closable=False, offers=offers))
        self._hub.touch()
