"""The list of all commands, which the menus fill and the palette searches."""

from collections.abc import Callable, Coroutine
from typing import Any

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu

from workbench.ui.editor.tab import Tab
from workbench.ui.shell.parts import WindowParts


class CommandList(QObject):
    def __init__(self, window: WindowParts) -> None:
        super().__init__(window)
        self._window = window
        self._hub = window.hub
        self.actions: dict[str, QAction] = {}  # The key is the name in the palette, such as "File: Save".
        self._need_tab: dict[QAction, bool] = {}  # The value says whether the tab must hold source text.
        self._need_run: list[QAction] = []

    def add(
        self, menu: QMenu, text: str, act: Callable[[], object], keys: str = "", under: QMenu | None = None
    ) -> QAction:
        def trigger() -> None:
            if isinstance(result := act(), Coroutine):
                self._hub.spawn(result)

        action = QAction(text, self, shortcut=QKeySequence(keys))
        action.triggered.connect(trigger)
        return self.include(menu, action, under)

    def include(self, menu: QMenu, action: QAction, under: QMenu | None = None) -> QAction:
        """Adds an action to a menu and to the palette, where its prefix is the title of `under` or `menu`."""
        menu.addAction(action)
        self.actions[f"{(under or menu).title().replace('&', '')}: {action.text()}"] = action
        return action

    def add_for_tab(
        self, menu: QMenu, text: str, act: Callable[[Tab], Any], keys: str, source: bool = True
    ) -> None:
        editors = self._window.editors
        self._need_tab[self.add(menu, text, lambda: editors.current and act(editors.current), keys)] = source

    def add_for_run(self, menu: QMenu, text: str, act: Callable[[], object], keys: str = "") -> QAction:
        self._need_run.append(action := self.add(menu, text, act, keys))
        return action

    def need_run(self, actions: list[QAction]) -> None:
        self._need_run += actions

    def refresh(self) -> None:
        """Enables the commands that have the tab or the run that they need."""
        tab = self._window.shown_tab
        for action, source in self._need_tab.items():
            action.setEnabled(tab is not None and not (source and tab.is_component))
        for action in self._need_run:
            action.setEnabled(self._hub.selection.run is not None)
