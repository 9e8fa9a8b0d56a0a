"""The View menu: layouts, panels and themes."""

from functools import partial
from typing import get_args

from PySide6.QtGui import QActionGroup
from PySide6.QtWidgets import QMenu

from workbench.state.workspace.settings import ThemeName
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.layouts import LAYOUTS
from workbench.ui.shell.palette import Palette
from workbench.ui.shell.parts import WindowParts


def fill_view_menu(window: WindowParts, menu: QMenu, commands: CommandList, palette: Palette) -> None:
    layouts, theme = window.layouts, window.hub.theme
    commands.add(menu, "Command palette", palette.open, "Ctrl+Shift+P")
    menu.addSeparator()
    group = QActionGroup(menu)
    for number, name in enumerate(LAYOUTS, 1):
        action = commands.add(menu, f"{name} layout", partial(layouts.switch, name), f"Ctrl+{number}")
        action.setIconText(name)
        group.addAction(action).setCheckable(True)
    commands.add(menu, "Reset this layout", layouts.reset)
    menu.addSeparator()
    for dock in layouts.docks.values():
        commands.include(menu, dock.toggleViewAction())
    menu.addSeparator()
    themes, group = menu.addMenu("Theme"), QActionGroup(menu)
    for name in get_args(ThemeName):
        action = group.addAction(commands.add(themes, name.capitalize(), partial(theme.choose, name)))
        action.setCheckable(True)
        action.setChecked(name == theme.name)
