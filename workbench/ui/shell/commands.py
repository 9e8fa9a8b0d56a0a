"""Defines each command once, for the menus, the tool bar, the shortcuts and the palette."""

import sys
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_args

from PySide6.QtCore import QObject, QSize, Qt
from PySide6.QtGui import QAction, QActionGroup, QKeySequence
from PySide6.QtWidgets import QMenu, QSizePolicy, QWidget

from engine.protocol.values import STARTER_MODEL
from workbench.state.workspace.gallery import grouped_examples
from workbench.state.workspace.settings import SavedText, ThemeName
from workbench.state.workspace.templates import TEMPLATES
from workbench.ui.editor.tab import Tab
from workbench.ui.model_manager import ModelManager
from workbench.ui.panels.branches import BranchesPanel
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.panels.tokens import EXPORTS, TokensPanel
from workbench.ui.panels.why import WhyPanel
from workbench.ui.shell.chat_menu import ChatMenu
from workbench.ui.shell.debug_menu import DebugMenu
from workbench.ui.shell.help import Help
from workbench.ui.shell.layouts import LAYOUTS
from workbench.ui.shell.model_picker import ModelPicker
from workbench.ui.shell.palette import Palette
from workbench.ui.shell.parts import WindowParts
from workbench.ui.shell.server_menu import ServerMenu


class Commands(QObject):
    def __init__(self, window: WindowParts) -> None:
        super().__init__(window)
        self._window = window
        self._hub = window.hub
        self.actions: dict[str, QAction] = {}  # The key is the name in the palette, such as "File: Save".
        self._need_tab: dict[QAction, bool] = {}  # The value says whether the tab must hold source text.
        self._need_run: list[QAction] = []
        self.palette = Palette(window, self.actions)
        self._managers: dict[bool, ModelManager] = {}  # The key is True for a server's model manager.
        self._need_admin: list[QAction] = []
        self.picker = ModelPicker(window.hub, window.link, window.models, window, self._manage_models)
        menu = window.menuBar().addMenu
        self._file_menu(menu("&File"))
        self._edit_menu(menu("&Edit"))
        self._run_menu(menu("&Run"))
        self._debug = DebugMenu(window, menu("&Debug"), self._add, self.actions["Run: Run"])
        self._inspect_menu(menu("&Inspect"))
        self._chat = ChatMenu(window, menu("&Chat"), self._add)
        self._model_menu(menu("&Model"))
        self._server = ServerMenu(window, menu("&Server"), self._add)
        self._view_menu(menu("&View"))
        self._help_menu(menu("&Help"))
        self._tool_bar()
        for signal in (window.hub.changed, window.editors.current_changed, window.layouts.changed):
            signal.connect(self._refresh)
        window.requests.text_opened.connect(self._show_text)
        window.link.switched.connect(self.hide_managers)
        self._refresh()

    @property
    def manager(self) -> ModelManager | None:
        return self._managers.get(bool(self._window.link.target))

    def hide_managers(self) -> None:
        for manager in self._managers.values():
            manager.hide()

    def _add(
        self, menu: QMenu, text: str, act: Callable[[], object], keys: str = "", under: QMenu | None = None
    ) -> QAction:
        def trigger() -> None:
            if isinstance(result := act(), Coroutine):
                self._hub.spawn(result)

        action = QAction(text, self, shortcut=QKeySequence(keys))
        action.triggered.connect(trigger)
        return self._list(menu, action, under)

    def _list(self, menu: QMenu, action: QAction, under: QMenu | None = None) -> QAction:
        """Adds an action to a menu and to the palette, where its prefix is the title of `under` or `menu`."""
        menu.addAction(action)
        self.actions[f"{(under or menu).title().replace('&', '')}: {action.text()}"] = action
        return action

    def _add_for_tab(
        self, menu: QMenu, text: str, act: Callable[[Tab], Any], keys: str, source: bool = True
    ) -> None:
        editors = self._window.editors
        self._need_tab[self._add(menu, text, lambda: editors.current and act(editors.current), keys)] = source

    def _add_for_run(self, menu: QMenu, text: str, act: Callable[[], object], keys: str = "") -> QAction:
        self._need_run.append(action := self._add(menu, text, act, keys))
        return action

    def _file_menu(self, menu: QMenu) -> None:
        window, editors = self._window, self._window.editors
        templates = menu.addMenu("New")
        for index, (name, text) in enumerate(TEMPLATES.items()):
            self._add(templates, name, partial(editors.new, text), "" if index else "Ctrl+N")
        self._add(menu, "Open…", editors.choose_and_open, "Ctrl+O")
        self._add(menu, "Earlier runs", partial(self._hub.panel_requested.emit, "Recordings"))
        self._add(menu, "Open a recording…", partial(window.recordings.choose, window))
        gallery = menu.addMenu("Open example")
        for name, paths in grouped_examples().items():
            group = gallery.addMenu(name)
            for path in paths:
                self._add(group, path.name, partial(editors.open, path), under=gallery)
        menu.addSeparator()
        self._add_for_tab(menu, "Save", editors.save, "Ctrl+S")
        self._add_for_tab(menu, "Save as…", editors.save_as, "Ctrl+Shift+S")
        self._add_for_tab(menu, "Close tab", editors.close_tab, "Ctrl+W", source=False)
        menu.addSeparator()
        export = menu.addMenu("Export")
        self._add_for_run(export, "Results as CSV or JSON Lines…", window.panel(ResultsPanel).export)
        for name in EXPORTS:
            self._add_for_run(export, name, partial(window.panel(TokensPanel).export, name))
        self._add_for_run(export, "Traffic as a Chrome trace…", window.saver.export_trace)
        self._add_for_run(export, "All runs' traffic as a Chrome trace…", window.saver.export_whole_trace)
        export.addSeparator()
        for panel in window.layouts.panels.values():
            if panel.has_figure:
                self._add_for_run(export, f"{panel.title} as a figure…", panel.export_figure)
        menu.addSeparator()
        self._add(menu, "Quit", window.close, "Ctrl+Q")

    def _edit_menu(self, menu: QMenu) -> None:
        bar = self._window.editors.find_bar
        self._add_for_tab(menu, "Undo", Tab.undo, "Ctrl+Z")
        self._add_for_tab(menu, "Redo", Tab.redo, "Ctrl+Shift+Z")
        menu.addSeparator()
        self._add_for_tab(menu, "Find", lambda _: bar.open(), "Ctrl+F")
        self._add_for_tab(menu, "Find next", lambda _: bar.step(), "F3")
        self._add_for_tab(menu, "Find previous", lambda _: bar.step(backward=True), "Shift+F3")
        self._add_for_tab(menu, "Replace", lambda _: bar.open(replacing=True), "Ctrl+H")
        menu.addSeparator()
        self._add_for_tab(menu, "Toggle comment", Tab.toggle_comment, "Ctrl+/")
        assistance = self._window.assistance
        self._add_for_tab(menu, "Complete name", assistance.completer.open, "Ctrl+Space")
        self._add_for_tab(menu, "Show signature", lambda _: assistance.show_hint(), "Ctrl+Shift+Space")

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
        self._need_run += marks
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

    def _inspect_menu(self, menu: QMenu) -> None:
        tokens, branches = self._window.panel(TokensPanel), self._window.panel(BranchesPanel)
        self._add(menu, "Continue or score a text", self._open_text, "Ctrl+G")
        menu.addSeparator()
        self._add_for_run(menu, "Why this token?", self._ask_why, "Ctrl+E")
        self._hub.why_requested.connect(self._ask_why)
        self._add_for_run(menu, "Next uncertain token", partial(tokens.step_to_uncertain, 1), "F8")
        self._add_for_run(menu, "Previous uncertain token", partial(tokens.step_to_uncertain, -1), "Shift+F8")
        self._add_for_run(menu, "Find in the tokens", tokens.search.open)
        self._add_for_run(menu, "Score the prompt", self._hub.score_requested.emit)
        self._add_for_run(menu, "Expand from the selected token", branches.expand)

    def _ask_why(self) -> None:
        """Of the other layouts, only the chat has enough room for the panel."""
        layouts, why = self._window.layouts, self._window.panel(WhyPanel)
        if layouts.docks[why.title].isHidden() and not self._window.chatting:
            layouts.switch("Inspect")
        layouts.reveal(why.title)
        why.explain_selection()

    def _open_text(self) -> None:
        layouts, text = self._window.layouts, self._window.panel(TextPanel)
        if layouts.docks[text.title].isHidden():
            layouts.switch("Inspect")
        layouts.reveal(text.title)
        text.focus()

    def _show_text(self, saved: SavedText) -> None:
        self._open_text()
        self._window.panel(TextPanel).show_text(saved)

    def _manage_models(self) -> None:
        window = self._window
        manager = self.manager or ModelManager(self._hub, window.link, window.models, window)
        self._managers[bool(window.link.target)] = manager
        manager.bring_up()

    def _model_menu(self, menu: QMenu) -> None:
        self._add(menu, "Manage models…", self._manage_models)
        menu.addSeparator()
        self._add(menu, "Load the starter model", partial(self._window.models.load, STARTER_MODEL))
        self._add(menu, "Load a GGUF file…", self.picker.choose_file)
        self._add(menu, "Load a model folder…", self.picker.choose_folder)
        self._add(menu, "Load from Hugging Face…", self.picker.choose_repository)
        self._need_admin = menu.actions()
        self._add(menu, "Cancel loading", self._window.models.cancel)
        menu.addSeparator()
        self._refusal = menu.addAction("")
        self._refusal.setEnabled(False)

    def _view_menu(self, menu: QMenu) -> None:
        layouts, theme = self._window.layouts, self._hub.theme
        self._add(menu, "Command palette", self.palette.open, "Ctrl+Shift+P")
        menu.addSeparator()
        group = QActionGroup(self)
        for number, name in enumerate(LAYOUTS, 1):
            action = self._add(menu, f"{name} layout", partial(layouts.switch, name), f"Ctrl+{number}")
            action.setIconText(name)
            group.addAction(action).setCheckable(True)
        self._add(menu, "Reset this layout", layouts.reset)
        menu.addSeparator()
        for dock in layouts.docks.values():
            self._list(menu, dock.toggleViewAction())
        menu.addSeparator()
        themes, group = menu.addMenu("Theme"), QActionGroup(self)
        for name in get_args(ThemeName):
            action = group.addAction(self._add(themes, name.capitalize(), partial(theme.choose, name)))
            action.setCheckable(True)
            action.setChecked(name == theme.name)

    def _help_menu(self, menu: QMenu) -> None:
        help_ = Help(self._hub, self._window.link, self._window)
        self._add(menu, "Copy diagnostics", help_.copy_diagnostics)
        self._add(menu, "Show the log", help_.show_log)
        if sys.platform == "linux":
            self._add(menu, "Add to the applications menu", help_.add_desktop_entry)
        menu.addSeparator()
        self._add(menu, "About Pie Workbench", help_.about)

    def _tool_bar(self) -> None:
        bar = self._window.addToolBar("Main")
        bar.setObjectName("Main")
        bar.setMovable(False)
        bar.setIconSize(QSize(16, 16))
        bar.toggleViewAction().setVisible(False)
        bar.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        bar.addWidget(self.picker)
        bar.addActions([self.actions[name] for name in ("Run: Run", "Debug: Debug", "Run: Stop")])
        self._debug.fill(bar)
        self.run_button = bar.widgetForAction(self.actions["Run: Run"])
        self.run_button.setObjectName("primary")
        spacer = QWidget()
        spacer.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Preferred)
        bar.addWidget(spacer)
        for name in sorted(LAYOUTS, key=lambda name: name != "Chat"):
            bar.addAction(action := self.actions[f"View: {name} layout"])
            bar.widgetForAction(action).setObjectName("step")
        for action in bar.actions():
            keys = action.shortcut().toString()
            action.setToolTip(action.text() + f" ({keys})" * bool(keys))

    def _refresh(self) -> None:
        window, actions, theme = self._window, self.actions, self._hub.theme
        tab, run, launcher = window.shown_tab, self._hub.selection.run, window.launcher
        for action, source in self._need_tab.items():
            action.setEnabled(tab is not None and not (source and tab.is_component))
        for action in self._need_run:
            action.setEnabled(run is not None)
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
