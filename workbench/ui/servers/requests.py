"""Carries out the commands for an endpoint's requests: debugging them, opening one, and listing refusals."""

import asyncio
import time
from pathlib import Path

from PySide6.QtCore import QObject, Signal
from PySide6.QtWidgets import QApplication, QDialog, QDialogButtonBox, QWidget

from engine.protocol.commands import DebugRequests
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.events import RequestRefused
from engine.protocol.source import source_digest
from workbench.client.chat import Request, default_program
from workbench.client.programs import examples
from workbench.state.analysis.request_texts import prompt_of
from workbench.state.chat.from_request import chat_of, model_of, samplers_of
from workbench.state.session.run_state import RunState
from workbench.state.session.served import short_client
from workbench.state.spelling import one_line
from workbench.state.workspace import reproduction
from workbench.state.workspace.client_lines import KEY_VARIABLE, curl_line, python_lines
from workbench.state.workspace.settings import SavedText
from workbench.ui.debugger.controller import Debugger
from workbench.ui.hub import Alert, Hub
from workbench.ui.servers.served_program import ServedProgram
from workbench.ui.services.chats import Chats
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import answer, column, plain_label
from workbench.ui.widgets.reader import Reader

_OFF = DebugRequests(None)


def _refusal(event: RequestRefused) -> str:
    when = time.strftime("%H:%M:%S", time.localtime(event.time))
    facts = when, str(event.status), event.route, short_client(event.client), event.user
    return f"{one_line(' · '.join(filter(None, facts)))}\n{' '.join(event.message.split())}"


class Requests(QObject):
    text_opened = Signal(SavedText)  # A raw completion is to be shown in the Text panel.

    def __init__(self, hub: Hub, link: EngineLink, debugger: Debugger, chats: Chats, window: QWidget) -> None:
        super().__init__(hub)
        self._hub, self._link, self._debugger, self._chats, self._window = hub, link, debugger, chats, window
        self._editors = debugger.breakpoints.editors
        self._sent: tuple[str, DebugRequests] = "", _OFF  # The endpoint at this URL has these breakpoints.
        self.program = ServedProgram(hub, link, debugger.breakpoints)
        self.applied = _OFF  # The endpoint has confirmed these.
        hub.changed.connect(self._follow_endpoint)
        debugger.breakpoints.revised.connect(self._send)

    @property
    def base_url(self) -> str:
        """The endpoint of the server that the window is connected to, or its own. It is empty without one."""
        return self._link.login.base_url if self._link.login else self._link.listener.base_url

    @property
    def debugging(self) -> bool:
        return self._hub.session.debugs_requests

    def copy_url(self) -> None:
        self._copy(self.base_url, f"Copied {self.base_url}")

    def copy_lines(self, python: bool) -> None:
        """A user who is no administrator sees only the requests that carry their own key."""
        link, model = self._link, next(iter(self._hub.session.models), "any")
        keyed = (link.login.locked or not link.admin) if link.login else link.listener.locked
        text = f"Copied a request for {'Python' if python else 'curl'}."
        text += f" Set {KEY_VARIABLE} to a token from `pie-workbench users token NAME`." * keyed
        self._copy(
            (python_lines if python else curl_line)(self.base_url, model, keyed), text, brief=not keyed
        )

    async def toggle_debugging(self) -> None:
        """Opens the chat programs too, so that the user can set breakpoints in them."""
        self._set_debugging(not self.debugging)
        if self.debugging:
            self._debugger.wanted.emit()
            run = self._hub.selection.run
            shown = run and run.request and any(tab.stored.text == run.source for tab in self._editors.tabs)
            for path in () if shown else self._link.listener.served:
                await self._editors.open(path)

    async def open_selected(self) -> None:
        """Opens the selected request as a chat, or a raw completion in the Text panel."""
        run = self._hub.selection.run and self._hub.selection.run.top
        if not (run and run.request and (request := run.request.asked())):
            return
        if request.prompt is not None:
            self._open_text(run, request, run.request.answer.content)
            return
        try:
            program = await asyncio.to_thread(self._file_of, run, self._link.listener.served)
        except (OSError, EngineError) as error:
            self._hub.complain("file", f"The request cannot be opened as a chat. {error}")
            return
        self._chats.add(chat_of(run, request, program))
        self._hub.layout_requested.emit("Chat")

    async def list_refusals(self) -> None:
        session, dialog = self._hub.session, QDialog(self._window)
        dialog.setWindowTitle("Refused requests")
        (listing := Reader("Refused requests")).show_text(
            "\n\n".join(map(_refusal, reversed(session.refusals)))
        )
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close)
        buttons.rejected.connect(dialog.reject)
        note = plain_label("The endpoint answered these with an error. The latest comes first.", "muted")
        dialog.setLayout(column(note, listing, buttons, margin=3, spacing=2))
        dialog.resize(170 * GAP, 100 * GAP)
        await answer(dialog)

    def _copy(self, text: str, news: str, brief: bool = True) -> None:
        QApplication.clipboard().setText(text)
        self._hub.noticed.emit(Alert("copied", news, brief=brief))

    def _open_text(self, run: RunState, request: Request, continuation: str) -> None:
        prompt = request.prompt if isinstance(request.prompt, str) else prompt_of(run).text
        self.text_opened.emit(
            SavedText(prompt + continuation, samplers_of(request.settings, model_of(run, request)))
        )

    @staticmethod
    def _file_of(run: RunState, listed: list[Path]) -> str:
        """Returns the file of the run's program, or "" for the default one. It is a copy if none has it."""
        if reproduction.holds(default_program(), run.source):
            return ""
        for path in (*listed, *examples().values()):
            if path.name == run.program and (run.component or reproduction.holds(path, run.source)):
                return str(path)
        if run.component:
            raise EngineError(f"Its program, {run.program}, is a component that only the server has.")
        return str(reproduction.place_sources(run)[0])

    def _set_debugging(self, on: bool) -> None:
        session = self._hub.session
        session.debugs_requests = on
        for run in () if on else session.live.values():
            run.debugged &= not run.top.request  # The server lets them go on.
        self._send()
        self._hub.touch()

    def _follow_endpoint(self) -> None:
        """The breakpoints end with the window's session on a server, or when it ceases to listen."""
        if self._sent[0] not in ("", self.base_url):
            self._sent, self.applied = ("", _OFF), _OFF
            self._set_debugging(False)

    def _wish(self) -> DebugRequests:
        """A server runs a program as it is on disk, so a tab's lines are given for its saved text too."""
        if not self.debugging:
            return _OFF
        tabs = [tab for tab in self._editors.tabs if tab.spots.by_line]
        lines = {
            source_digest(text): tab.spots.for_source(text)
            for tab in tabs
            for text in (tab.stored.text, tab.text)
        }
        return DebugRequests(self._debugger.breakpoints.of(None, ""), lines)

    def _send(self) -> None:
        if (wish := self._wish()) != self._sent[1] and self.base_url:
            self._sent = self.base_url, wish
            self._hub.spawn(self._apply(wish))

    async def _apply(self, wish: DebugRequests) -> None:
        link = self._link
        try:
            await (link.request(wish) if link.target else link.listener.debug_requests(wish))
            self.applied = wish
        except EngineError as error:
            if not isinstance(error, EngineDied):
                self._hub.complain("debug", str(error))
            if wish.breakpoints:
                self._set_debugging(False)
