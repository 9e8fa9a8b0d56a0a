"""The main window: starts and ends the parts, and opens the files that it is given."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from PySide6.QtCore import QByteArray, QChildEvent, QEvent, QSize, Qt, Signal
from PySide6.QtGui import QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QTabBar

from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from workbench.client.programs import FIRST_EXAMPLE, examples
from workbench.recordings.format import SUFFIX, is_recording
from workbench.remote.addresses import Address, Target
from workbench.state.workspace.model_options import OptionsByModel
from workbench.state.workspace.settings import SettingsStore
from workbench.ui.shell.autosave import Autosave
from workbench.ui.shell.commands import Commands
from workbench.ui.shell.editor_room import EditorRoom
from workbench.ui.shell.parts import WindowParts
from workbench.ui.style.theme import app_icon
from workbench.ui.widgets.files import dragged_paths
from workbench.ui.widgets.focus import step_focus, tab_stops

_FIRST_SIZE = QSize(1500, 920)


def _is_model(path: Path) -> bool:
    return path.suffix.lower() in (".gguf", ".safetensors") or path.is_dir()


class Window(WindowParts):
    closed = Signal()

    def __init__(
        self,
        files: Sequence[str],
        loads: list[LoadModel],
        options: ModelOptions,
        given: Collection[str] = (),
        place: Target | Address | None = None,
        programs: Mapping[str, Path] | None = None,
    ) -> None:
        """`given` names the model options that were set on the command line."""
        store = SettingsStore()
        settings, trouble = store.load()
        by_model = OptionsByModel(settings, options, given)
        server = place if isinstance(place, Target) else None
        super().__init__(settings, lambda: self._autosave.save(), loads, by_model, server)
        self.setWindowIcon(app_icon())
        self.setAcceptDrops(True)
        if not self.restoreGeometry(QByteArray(settings.geometry)):
            self.resize(_FIRST_SIZE.boundedTo(self.screen().availableSize()))
            if self.size() != _FIRST_SIZE:  # On a small screen, the window manager fits the frame.
                self.setWindowState(Qt.WindowState.WindowMaximized)
        hub, self.commands = self.hub, Commands(self)
        self.addToolBar(Qt.ToolBarArea.BottomToolBarArea, self.time_bar)
        EditorRoom(self, self.editors, self.layouts.docks.values())
        self._autosave = Autosave(hub, store, self._collect_settings)
        self._restored = self._warned_of_loss = False
        for signal in (self.editors.edited, self.editors.current_changed, self.layouts.changed, hub.changed):
            signal.connect(self._autosave.soon)
        self.editors.text_superseded.connect(self._autosave.drop_text)
        for signal in (
            self.editors.current_changed,
            self.layouts.changed,
            self.chats.listed,
            self.chats.opened,
        ):
            signal.connect(self._retitle)
        hub.line_requested.connect(lambda *_: self.layouts.show_editor())
        self.layouts.changed.connect(hub.touch)  # Restoring a layout also shows or hides the time bar.
        hub.open_requested.connect(lambda path: hub.spawn(self.open(path)))
        hub.source_requested.connect(self.editors.new)
        self._retitle()
        if trouble:
            hub.complain("settings", trouble)
        hub.spawn(self._start(files))
        self.link.listener.programs = dict(programs or {})
        if isinstance(place, Address):
            hub.spawn(self._listen(place))

    async def open(self, path: Path) -> None:
        if await asyncio.to_thread(_is_model, path):
            if self.link.target:
                remedy = self.link.refusal("load models") or "Name a path on the server, under Model."
                self.hub.complain("model", f"{path.name} is on this machine, and the engine is not. {remedy}")
            else:
                self.models.load(str(path.absolute()))
        elif path.suffix.lower() == SUFFIX or await asyncio.to_thread(is_recording, path):
            await self.recordings.open(path)
        else:
            self.layouts.show_editor()
            await self.editors.open(path)

    def quit(self) -> None:
        """Closes the window, even if unsaved text could not be stored."""
        self._warned_of_loss = True
        self.close()

    async def _start(self, files: Sequence[str]) -> None:
        """Runs once the window is up."""
        self.layouts.arrange()
        self.link.start()
        self.hub.spawn(self.chats.start())
        settings = self.hub.settings
        await self.editors.restore(settings.tabs, settings.current_tab)
        self._restored = True
        for name in files:
            await self.open(Path(name))
        if not self.editors.tabs:
            await self.editors.open(examples()[FIRST_EXAMPLE])
        self.editors.opened.connect(self.layouts.show_editor)
        if self.chatting:
            self.chat.setFocus()

    async def _listen(self, address: Address) -> None:
        """Starts to accept clients once the models have loaded."""
        await self.models.settled()
        if not self.link.target:
            await self.servers.listen(address)

    def _retitle(self) -> None:
        tab = self.editors.current
        name = self.chats.current.head.title or "Chat" if self.chatting else tab and tab.title
        title = f"{name.replace('[*]', '[*][*]')} – Pie Workbench" if name else "Pie Workbench"
        self.setWindowTitle(title)

    def _collect_settings(self) -> None:
        settings, tabs = self.hub.settings, self.editors.tabs
        settings.theme = self.hub.theme.name
        settings.geometry = bytes(self.saveGeometry().data())
        if self._restored:  # Before that, the settings hold tabs and docks that are still to be restored.
            self.layouts.remember()
            settings.tabs = [tab.saved() for tab in tabs]
            settings.current_tab = tabs.index(self.editors.current) if self.editors.current else 0

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            self.hub.spawn(self.editors.reload_changed())
            self.hub.spawn(self.chats.reload())

    def childEvent(self, event: QChildEvent) -> None:
        super().childEvent(event)
        if event.polished() and isinstance(tabs := event.child(), QTabBar):
            tabs.setAccessibleName("Panels")  # Qt makes these bars itself, whenever panels share a place.

    def focusNextPrevChild(self, forward: bool) -> bool:
        """Keeps Tab out of the panels, where it could reach those that are hidden behind other tabs."""
        if not self.isVisible():
            return super().focusNextPrevChild(forward)
        # Qt also calls this when the focused control is hidden, such as the button of a dismissed banner.
        old, centre = self.focusWidget(), self.shown_tab or self.chat
        if old and not old.isVisible() and centre.isVisible():
            centre.setFocus()
            return True
        docks = self.layouts.docks.values()
        stops = [each for each in tab_stops(self) if not any(dock.isAncestorOf(each) for dock in docks)]
        return step_focus(stops, forward)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(bool(dragged_paths(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        for path in dragged_paths(event):
            self.hub.open_requested.emit(path)
        event.accept()

    def closeEvent(self, event: QCloseEvent) -> None:
        if not self.isVisible():
            return
        # Unsaved text comes back at the next start, so the user is warned only if it cannot be stored.
        stored = self._autosave.now()
        if not stored and not self._warned_of_loss and any(tab.unsaved for tab in self.editors.tabs):
            self._warned_of_loss = True
            warning = "Unsaved text would be lost. Save it, or close the window again to discard it."
            self.hub.complain("file", warning)
            event.ignore()
            return
        self.chat.transcript.keep_edit()
        self.answers.stop()
        if not self.chats.save_now() and not self._warned_of_loss:
            self._warned_of_loss = True
            self.hub.complain(
                "file", "A chat would be lost. Export it, or close the window again to discard it."
            )
            event.ignore()
            return
        self.hide()
        self.chats.close()
        self.commands.hide_managers()
        self._autosave.close()
        self.assistance.close()
        self.hub.close()
        self.link.close()
        self.recordings.close()
        self.closed.emit()
