"""Builds the window's services and views, and gives each the others that it needs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar, cast

from PySide6.QtWidgets import QMainWindow, QWidget

from engine.protocol.commands import LoadModel
from engine.protocol.debugging import Step
from workbench.remote.addresses import Target
from workbench.state.workspace.model_options import OptionsByModel
from workbench.state.workspace.settings import Settings
from workbench.ui.chat.view import ChatView
from workbench.ui.debugger.controller import Debugger
from workbench.ui.debugger.hover import value_under
from workbench.ui.debugger.marker import Marker
from workbench.ui.debugger.reach import Reach
from workbench.ui.debugger.strips import Strips
from workbench.ui.editor.assistance import Assistance
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.panel import Panel
from workbench.ui.servers import Servers
from workbench.ui.servers.requests import Requests
from workbench.ui.services.answers import Answers
from workbench.ui.services.chat_programs import ChatPrograms
from workbench.ui.services.chats import Chats
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.environments import Environments
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.launches import Launches
from workbench.ui.services.models import Models
from workbench.ui.services.recordings import Recordings
from workbench.ui.services.saving import Saver
from workbench.ui.services.source_links import Sources
from workbench.ui.shell.banners import Banners
from workbench.ui.shell.launcher import Launcher
from workbench.ui.shell.layouts import Layouts
from workbench.ui.shell.status import StatusBar
from workbench.ui.shell.time_bar import TimeBar
from workbench.ui.widgets.basic import column

_P = TypeVar("_P", bound=Panel)


class WindowParts(QMainWindow):
    def __init__(
        self,
        settings: Settings,
        save: Callable[[], Awaitable[None]],
        loads: list[LoadModel],
        options: OptionsByModel,
        server: Target | None,
    ) -> None:
        super().__init__()
        self.hub = hub = Hub(settings, self)
        self.recordings = recordings = Recordings(hub)
        self.saver = Saver(hub, recordings, self)
        self.banners, self.editors = Banners(hub), Editors(hub, save)
        self.link = link = EngineLink(hub, recordings.recorder, server)
        self.servers = Servers(hub, link, self)
        self.models = Models(hub, link, loads, options)
        self.inspector = inspector = Inspector(hub, link, self.models, recordings)
        sources, environments = Sources(hub, self.editors), Environments(hub, self)
        self.debugger = debugger = Debugger(hub, link, inspector, environments, self.editors, sources)
        self.marker = Marker(hub, debugger, self.editors, sources)
        Reach(hub, debugger, self.editors)
        self.strips = Strips(hub, link, debugger, self.marker)
        launches, self.chats = Launches(hub, link, self.models, recordings, sources), Chats(hub)
        programs = ChatPrograms(hub, self.models, self.editors, environments, self)
        self.answers = Answers(hub, self.chats, programs, launches, debugger.breakpoints.of, sources)
        self.answers.debugging.connect(debugger.wanted)
        self.requests = Requests(hub, link, debugger, self.chats, self)
        self.setStatusBar(StatusBar(hub, link, self.requests))
        self.chat = ChatView(hub, self.chats, self.answers, self.editors, inspector)
        centre, work = QWidget(), column(self.editors, self.chat)
        centre.setLayout(column(self.banners, work, self.strips, grow=work))
        self.setCentralWidget(centre)
        services = {"link": link, "inspector": inspector, "debugger": debugger, "recordings": recordings}
        self.layouts = Layouts(
            hub, self, **services, chats=self.chats, answers=self.answers, requests=self.requests
        )
        self.layouts.changed.connect(self._fill_centre)
        self.chat.hide()
        self._fill_centre()
        hover_value = partial(value_under, link, debugger.frames, self.marker)
        self.assistance = Assistance(hub, self.editors, self, hover_value)
        form = self.panel(LaunchPanel)
        self.launcher = Launcher(
            hub, link, self.models, self.editors, sources, form, launches, debugger, environments
        )
        self.launcher.console_wanted.connect(self.layouts.raise_console)
        self.time_bar = TimeBar(hub, recordings)

    def panel(self, kind: type[_P]) -> _P:
        return cast(_P, self.layouts.panels[kind])

    @property
    def chatting(self) -> bool:
        return self.hub.settings.layout == "Chat"

    @property
    def shown_tab(self) -> Tab | None:
        """The editor's current tab, unless the chat has taken the editor's place."""
        return None if self.chatting else self.editors.current

    def run(self, debug: Step | None = None) -> None:
        """Runs what the middle of the window shows: the current tab, or the chat."""
        if self.chatting:
            self.chat.run(bool(debug))
        else:
            self.launcher.run(debug)

    def _fill_centre(self) -> None:
        if self.chat.isHidden() == self.chatting:
            self.editors.setVisible(not self.chatting)
            self.chat.setVisible(self.chatting)
            (self.shown_tab or self.chat).setFocus()
