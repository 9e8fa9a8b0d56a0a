"""Serves the user's own file in place of the built-in chat program, and says when requests miss a tab."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject

from engine.protocol.errors import EngineError
from workbench.client.chat import default_program
from workbench.ui.debugger.breakpoints import BreakpointBook
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink

_TOPIC = "served"


class ServedProgram(QObject):
    def __init__(self, hub: Hub, link: EngineLink, breakpoints: BreakpointBook) -> None:
        super().__init__(hub)
        self._hub, self._link, self._editors = hub, link, breakpoints.editors
        self._built_in = default_program().resolve()
        self._copy: Tab | None = None  # The user has saved a served program under this tab's name.
        self._said = ""
        self._state: object = None
        self._editors.copied.connect(self._note_copy)
        breakpoints.revised.connect(self._review)
        hub.changed.connect(self._follow)

    @property
    def candidate(self) -> Path | None:
        """The file of the current tab, if the window could serve that."""
        tab, listener = self._editors.current, self._link.listener
        path = tab.path if tab and listener.url else None
        return None if path == (listener.stand_in or self._built_in) else path

    async def serve(self, path: Path | None) -> None:
        """None means the built-in program."""
        try:
            await self._link.listener.serve_by_default(None if path == self._built_in else path)
        except EngineError as error:
            self._hub.complain("serving", str(error))
            return
        self._copy = None
        self._hub.notice_ended.emit("serving")
        self._review()

    def _note_copy(self, tab: Tab, former: Path) -> None:
        if self._link.listener.url and former in self._link.listener.served:
            self._copy = tab

    def _follow(self) -> None:
        """A request to a remote server can show that it has a tab's program."""
        session = self._hub.session
        state = self._link.listener.url, session.debugs_requests, self._said and session.runs[-1:]
        if state != self._state:
            self._state = state
            self._review()

    def _review(self) -> None:
        """A banner that the user has dismissed stays away until there is something else to say."""
        alert = next(filter(None, map(self._advice, self._editors.tabs)), None)
        if (text := alert.text if alert else "") != self._said:
            self._said = text
            if alert:
                self._hub.noticed.emit(alert)
            else:
                self._hub.notice_ended.emit(_TOPIC)

    def _advice(self, tab: Tab) -> Alert | None:
        listener, lines = (
            self._link.listener,
            {line for line, spot in tab.spots.by_line.items() if spot.enabled},
        )
        armed = bool(self._hub.session.debugs_requests and lines)
        if not (armed or (tab is self._copy and listener.url)):
            return None
        if self._is_served(tab):
            if not (armed and tab.unsaved and (new := lines & tab.spots.missing_from(tab.stored.text))):
                return None
            text = (
                f"Requests run {tab.name} without your unsaved edits, so they cannot stop at line {min(new)}."
            )
            return Alert(_TOPIC, text)
        if tab is not self._copy and "chat_request" not in tab.text:
            return None  # Its breakpoints are for the user's own runs.
        if not listener.url:
            text = f"Requests stop at the breakpoints of {tab.name} only if the server has that very text as a --program."
            return Alert(_TOPIC, text)
        text = f"Requests run {listener.served[-1].name}, not {tab.name}"
        text += ", so they do not stop at its breakpoints." if armed else "."
        offer = f"Serve {tab.name}", partial(self._serve_tab, tab)
        return Alert(_TOPIC, text, action=offer if tab.path else None)

    def _serve_tab(self, tab: Tab) -> None:
        self._hub.spawn(self.serve(tab.path))

    def _is_served(self, tab: Tab) -> bool:
        listener = self._link.listener
        if listener.url and tab.path:
            return tab.path in listener.served
        return tab.path == self._built_in or any(
            run.request and run.source == tab.stored.text for run in self._hub.session.runs
        )
