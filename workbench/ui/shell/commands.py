"""Builds the menu bar and the tool bar, and defines the Run and Model menus."""

from functools import partial

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu

from engine.protocol.values import STARTER_MODEL
from workbench.ui.model_manager import ModelManager
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.shell.chat_menu import ChatMenu
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.debug_menu import DebugMenu
from workbench.ui.shell.file_and_edit_menus import fill_edit_menu, fill_file_menu
from workbench.ui.shell.help_menu import fill_help_menu
from workbench.ui.shell.inspect_menu import InspectMenu
from workbench.ui.shell.model_picker import ModelPicker
from workbench.ui.shell.palette import Palette
from workbench.ui.shell.parts import WindowParts
from workbench.ui.shell.server_menu import ServerMenu
from workbench.ui.shell.tool_bar import ToolBar
from workbench.ui.shell.view_menu import fill_view_menu


class Commands(QObject):
    def __init__(self, window: WindowParts) -> None:
        super().__init__(window)
        self._window = window
        self._hub = window.hub
        self._list = commands = CommandList(window)
        self._add, self.actions = commands.add, commands.actions
        self.palette = Palette(window, self.actions)
        self._managers: dict[bool, ModelManager] = {}  # The key is True for a server's model manager.
        self._need_admin: list[QAction] = []
        self.picker = ModelPicker(window.hub, window.link, window.models, window, self._manage_models)
        menu = window.menuBar().addMenu
        fill_file_menu(window, menu("&File"), commands)
        fill_edit_menu(window, menu("&Edit"), commands)
        self._run_menu(menu("&Run"))
        self._debug = DebugMenu(window, menu("&Debug"), self._add, self.actions["Run: Run"])
        InspectMenu(window, menu("&Inspect"), commands)
        self._chat = ChatMenu(window, menu("&Chat"), self._add)
        self._model_menu(menu("&Model"))
        self._server = ServerMenu(window, menu("&Server"), self._add)
        fill_view_menu(window, menu("&View"), commands, self.palette)
        fill_help_menu(window, menu("&Help"), commands)
        self.tool_bar = ToolBar(window, self.actions, self.picker, self._debug)
        self.run_button = self.tool_bar.run_button
        for signal in (window.hub.changed, window.editors.current_changed, window.layouts.changed):
            signal.connect(self._refresh)
        window.link.switched.connect(self.hide_managers)
        self._refresh()

    @property
    def manager(self) -> ModelManager | None:
        return self._managers.get(bool(self._window.link.target))

    def hide_managers(self) -> None:
        for manager in self._managers.values():
            manager.hide()

    def _run_menu(self, menu: QMenu) -> None:
        launcher = self._window.launcher
        self._add(menu, "Run", self._window.run).setShortcuts([QKeySequence("F5"), QKeySequence("Ctrl+F5")])
        self._add(menu, "Stop", self._stop, "Shift+F5")
        self._add(menu, "Stop all", launcher.stop_all).triggered.connect(lambda: self._window.answers.stop())
        menu.addSeparator()
        recordings = self._window.recordings
        marks = [
            self._add(menu, "Run again", self._run_again, "Ctrl+R"),
            self._add(menu, "Run this setting again", partial(self._run_again, False)),
            self._add(menu, "Resume its sweep", self._resume),
            self._add(menu, "Copy as command", launcher.repeater.copy_command),
            self._add(menu, "Copy its sweep as command", partial(launcher.repeater.copy_command, True)),
            self._add(menu, "Name this run…", partial(recordings.ask_name, self._window), "F2"),
            self._add(menu, "Notes on this run…", partial(recordings.ask_notes, self._window), "Shift+F2"),
            self._add(menu, "Pin or unpin this run", recordings.toggle_pin),
            self._add(menu, "Save its recording as…", self._window.saver.save_run),
            self._add(menu, "Save the whole recording as…", self._window.saver.save_whole),
        ]
        self._list.need_run(marks)
        self._window.panel(RunsPanel).tree.addActions(marks)
        menu.addSeparator()
        self._add(menu, "Restart engine", self._window.link.start)

    def _stop(self) -> None:
        window = self._window
        (window.chat.stop if window.chatting and window.chat.busy else window.launcher.stop)()

    def _run_again(self, whole_sweep: bool = True) -> None:
        if (run := self._hub.selection.run) and whole_sweep and run.top.provenance.sweeps:
            self._window.launcher.repeat_sweep(run)
        elif run:
            self._window.launcher.run_again(run, run.top.provenance.summary)

    def _resume(self) -> None:
        if run := self._hub.selection.run:
            self._hub.resume_requested.emit(run)

    def _manage_models(self) -> None:
        window = self._window
        manager = self.manager or ModelManager(self._hub, window.link, window.models, window)
        self._managers[bool(window.link.target)] = manager
        manager.bring_up()

    def _model_menu(self, menu: QMenu) -> None:
        self._add(menu, "Choose a model…", self.picker.showMenu)
        self._add(menu, "Manage models…", self._manage_models)
        menu.addSeparator()
        self._add(menu, "Load the starter model", partial(self._window.models.load, STARTER_MODEL))
        self._add(menu, "Load a GGUF file…", self.picker.choose_file)
        self._add(menu, "Load a model folder…", self.picker.choose_folder)
        self._add(menu, "Load from Hugging Face…", self.picker.choose_repository)
        self._need_admin = menu.actions()[1:]
        self._add(menu, "Cancel loading", self._window.models.cancel)
        menu.addSeparator()
        self._refusal = menu.addAction("")
        self._refusal.setEnabled(False)

    def _refresh(self) -> None:
        window, actions, theme = self._window, self.actions, self._hub.theme
        tab, run, launcher = window.shown_tab, self._hub.selection.run, window.launcher
        self._list.refresh()
        sweeping = bool(self._hub.sweeps)
        actions["Run: Copy its sweep as command"].setEnabled(bool(run and run.provenance.sweeps))
        actions["Run: Run this setting again"].setEnabled(bool(run and run.top.provenance.sweeps))
        actions["Run: Resume its sweep"].setEnabled(bool(run and self._hub.can_resume(run)))
        actions["Run: Run"].setEnabled(window.chatting or (tab is not None and not launcher.starting))
        can_stop = bool(launcher.stoppable) or sweeping or launcher.starting or window.debugger.away
        actions["Run: Stop"].setEnabled(can_stop or (window.chatting and window.chat.busy))
        self._chat.refresh()
        self._debug.refresh()
        actions["Run: Stop all"].setEnabled(bool(launcher.own) or sweeping)
        self._refresh_engine()
        actions["Model: Cancel loading"].setEnabled(window.models.loading)
        actions[f"View: {self._hub.settings.layout} layout"].setChecked(True)
        for name, icon in (
            ("Run: Run", theme.icon("play", theme.colours.on_accent)),
            ("Run: Stop", theme.icon("stop", theme.colours.error)),
            ("View: Chat layout", theme.icon("chat-outline", theme.colours.accent)),
        ):
            action = actions[name]
            if action.icon().cacheKey() != icon.cacheKey():
                action.setIcon(icon)
                action.setIconVisibleInMenu(False)

    def _refresh_engine(self) -> None:
        link, dead = self._window.link, self._hub.session.engine == "dead"
        self.actions["Run: Restart engine"].setEnabled(dead and not link.target)
        self._server.refresh()
        for action in self._need_admin:
            action.setEnabled(link.admin)
        self._refusal.setText(link.refusal("manage its models"))
        self._refusal.setVisible(not link.admin)
