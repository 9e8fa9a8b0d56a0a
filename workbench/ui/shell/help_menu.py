"""The Help menu."""

import sys
from functools import cached_property, partial
from typing import TYPE_CHECKING

from PySide6.QtWidgets import QMenu

from workbench.manual import topics
from workbench.manual.pages import OVERVIEW, Place
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.help import Help
from workbench.ui.shell.parts import WindowParts

if TYPE_CHECKING:
    from workbench.ui.help.window import ManualWindow


class _Manual:
    """Opens the manual's window at the right place."""

    def __init__(self, window: WindowParts) -> None:
        self._window = window

    @cached_property
    def _view(self) -> "ManualWindow":
        from workbench.ui.help.window import ManualWindow  # The main window starts sooner without it.

        return ManualWindow(self._window.hub, self._window)

    def open(self, place: Place) -> None:
        self._view.bring_up(place)

    def go_on_reading(self) -> None:
        self._view.bring_up(None if self._view.page.place.page else Place(OVERVIEW))

    def search(self) -> None:
        self.go_on_reading()
        self._view.start_search()

    async def explain_focus(self) -> None:
        window = self._window
        if panel := window.layouts.focused():
            self.open(topics.PANEL_PLACES.get(panel.title, topics.WINDOW))
        elif tab := window.shown_tab:
            name = await window.assistance.sdk_name(tab)
            self.open((name and topics.place_of_name(name)) or topics.EDITOR)
        else:
            self.open(topics.CHAT if window.chatting else topics.WINDOW)


def fill_help_menu(window: WindowParts, menu: QMenu, commands: CommandList) -> None:
    manual, help_ = _Manual(window), Help(window.hub, window.link, window)
    commands.add(menu, "Help on this", manual.explain_focus, "F1")
    commands.add(menu, "Manual", manual.go_on_reading, "Shift+F1")
    commands.add(menu, "Search the manual", manual.search, "Ctrl+F1")
    menu.addSeparator()
    for text, place in (("Tutorial", topics.TUTORIAL), ("SDK reference", topics.SDK), ("Keys", topics.KEYS)):
        commands.add(menu, text, partial(manual.open, place))
    menu.addSeparator()
    commands.add(menu, "Copy diagnostics", help_.copy_diagnostics)
    commands.add(menu, "Show the log", help_.show_log)
    if sys.platform == "linux":
        commands.add(menu, "Add to the applications menu", help_.add_desktop_entry)
    menu.addSeparator()
    commands.add(menu, "About Pie Workbench", help_.about)
