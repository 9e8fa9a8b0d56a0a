"""The main window: puts the parts together, and starts and ends them."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from PySide6.QtCore import QByteArray, QEvent, QSize, Qt, Signal
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QMainWindow, QWidget

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from workbench.programs import FIRST_EXAMPLE, examples
from workbench.recordings.format import SUFFIX, is_recording
from workbench.remote.places import Address, Target
from workbench.state.model_options import OptionsByModel
from workbench.state.settings import SettingsStore
from workbench.ui.autosave import Autosave
from workbench.ui.banners import Banners
from workbench.ui.commands import Commands
from workbench.ui.debugger.controller import Debugger
from workbench.ui.debugger.hover import value_under
from workbench.ui.debugger.marker import Marker
from workbench.ui.debugger.strips import Strips
from workbench.ui.editor.assistance import Assistance
from workbench.ui.editor.editors import Editors
from workbench.ui.engine_link import EngineLink
from workbench.ui.files import dragged_paths
from workbench.ui.hosts import Hosts
from workbench.ui.hub import Hub
from workbench.ui.inspector import Inspector
from workbench.ui.launcher import Launcher
from workbench.ui.layouts import Layouts
from workbench.ui.models import Models
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.panel import Panel
from workbench.ui.recordings import Recordings
from workbench.ui.servers import Servers
from workbench.ui.sources import Sources
from workbench.ui.status import StatusBar
from workbench.ui.theme import app_icon
from workbench.ui.time_bar import TimeBar
from workbench.ui.widgets import column

_FIRST_SIZE = QSize(1500, 920)
_P = TypeVar("_P", bound=Panel)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in (".gguf", ".safetensors") or path.is_dir()


class Window(QMainWindow):
    closed = Signal()

    def __init__(
        self,
        files: Sequence[str],
        loads: list[LoadModel],
        options: ModelOptions,
        given: Collection[str] = (),
        place: Target | Address | None = None,
    ) -> None:
        """`given` names the options that the command line spelled out."""
        super().__init__()
        store = SettingsStore()
        settings, trouble = store.load()
        self.setWindowIcon(app_icon())
        self.setAcceptDrops(True)
        if not self.restoreGeometry(QByteArray(settings.geometry)):
            self.resize(_FIRST_SIZE.boundedTo(self.screen().availableSize()))
            if self.size() != _FIRST_SIZE:  # a small screen: leave it to the window manager to fit the frame
                self.setWindowState(Qt.WindowState.WindowMaximized)
        self.hub = hub = Hub(settings, self)
        hub.recordings = Recordings(hub)
        hub.hosts = Hosts(hub, self)
        self.banners = Banners(hub)
        self.editors = Editors(hub, lambda: self._autosave.save())
        self.link = hub.link = EngineLink(hub, place if isinstance(place, Target) else None)
        self.servers = Servers(hub, self)
        self.setStatusBar(StatusBar(hub))
        self.models = Models(hub, self.link, loads, OptionsByModel(settings, options, given))
        hub.inspector = Inspector(hub, self.link, self.models)
        sources = Sources(hub, self.editors)
        hub.debugger = Debugger(hub, self.editors, sources)
        self.marker = Marker(hub, self.editors, sources)
        self.strips = Strips(hub, self.marker)
        centre = QWidget()
        centre.setLayout(layout := column(self.banners, self.editors, self.strips))
        layout.setStretch(1, 1)
        self.setCentralWidget(centre)
        self.layouts = Layouts(hub, self)
        self.assistance = Assistance(hub, self.editors, self, partial(value_under, hub, self.marker))
        self.launcher = Launcher(hub, self.link, self.models, self.editors, sources, self.panel(LaunchPanel))
        self.commands = Commands(self)
        self.time_bar = TimeBar(hub)
        self.addToolBar(Qt.ToolBarArea.BottomToolBarArea, self.time_bar)
        self._autosave = Autosave(hub, store, self._collect_settings)
        self._restored = self._warned_of_loss = False
        for signal in (self.editors.edited, self.editors.current_changed, self.layouts.changed, hub.changed):
            signal.connect(self._autosave.soon)
        self.editors.current_changed.connect(self._retitle)
        self.layouts.changed.connect(hub.touch)  # a layout's state also shows or hides the time bar
        hub.open_requested.connect(lambda path: hub.spawn(self.open(path)))
        hub.source_requested.connect(self.editors.new)
        self._retitle()
        if trouble:
            hub.complain("settings", trouble)
        hub.spawn(self._start(files))
        if isinstance(place, Address):
            hub.spawn(self._listen(place))

    def panel(self, kind: type[_P]) -> _P:
        return cast(_P, self.layouts.panels[kind])

    async def open(self, path: Path) -> None:
        if await asyncio.to_thread(_is_model, path):
            if self.link.target:
                remedy = self.link.refusal("load models") or "Name a path on the server, under Model."
                self.hub.complain("model", f"{path.name} is on this machine, and the engine is not. {remedy}")
            else:
                self.models.load(str(path.absolute()))
        elif path.suffix.lower() == SUFFIX or await asyncio.to_thread(is_recording, path):
            await self.hub.recordings.open(path)
        else:
            await self.editors.open(path)

    def quit(self) -> None:
        """Close, even if unsaved text could not be stored."""
        self._warned_of_loss = True
        self.close()

    async def _start(self, files: Sequence[str]) -> None:
        """Runs once the window is up."""
        self.layouts.arrange()
        self.link.start()
        settings = self.hub.settings
        await self.editors.restore(settings.tabs, settings.current_tab)
        self._restored = True
        for name in files:
            await self.open(Path(name))
        if not self.editors.tabs:
            await self.editors.open(examples()[FIRST_EXAMPLE])

    async def _listen(self, address: Address) -> None:
        """The port opens once the models are there."""
        await self.models.settled()
        if not self.link.target:
            await self.servers.listen(address)

    def _retitle(self) -> None:
        tab = self.editors.current
        self.setWindowTitle(
            f"{tab.name.replace('[*]', '[*][*]')} – Pie Workbench" if tab else "Pie Workbench"
        )

    def _collect_settings(self) -> None:
        settings, tabs = self.hub.settings, self.editors.tabs
        settings.theme = self.hub.theme.name
        settings.geometry = bytes(self.saveGeometry().data())
        if self._restored:  # until then, the settings hold what the window has yet to show
            self.layouts.remember()
            settings.tabs = [tab.saved() for tab in tabs]
            settings.current_tab = tabs.index(self.editors.current) if self.editors.current else 0

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self.hub.spawn(self.editors.reload_changed())

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dragged_paths(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        for path in dragged_paths(event):
            self.hub.open_requested.emit(path)
        event.accept()

    def closeEvent(self, event: QCloseEvent) -> None:
        if not self.isVisible():
            return
        # There is no "save changes?": unsaved text comes back at the next start. Unless it cannot be stored.
        if (
            not self._autosave.now()
            and not self._warned_of_loss
            and any(tab.unsaved for tab in self.editors.tabs)
        ):
            self._warned_of_loss = True
            self.hub.complain(
                "file", "Unsaved text would be lost. Save it, or close the window again to discard it."
            )
            event.ignore()
            return
        self.hide()
        self.commands.hide_managers()
        self._autosave.close()
        self.assistance.close()
        self.hub.close()
        self.link.close()
        self.hub.recordings.close()
        self.closed.emit()
