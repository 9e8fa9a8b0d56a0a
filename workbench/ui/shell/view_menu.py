"""The View menu: layouts, panels, the keyboard's focus and themes."""

from functools import partial
from typing import get_args

from PySide6.QtCore import Qt
from PySide6.QtGui import QActionGroup
from PySide6.QtWidgets import QMenu

from workbench.state.workspace.settings import ThemeName
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.layouts import LAYOUTS, Layouts
from workbench.ui.shell.navigation import Navigation
from workbench.ui.shell.palette import Palette
from workbench.ui.shell.parts import WindowParts
from workbench.ui.widgets.focus import show_context_menu, show_tooltip


def fill_view_menu(window: WindowParts, menu: QMenu, commands: CommandList, palette: Palette) -> None:
    layouts, theme = window.layouts, window.hub.theme
    commands.add(menu, "Command palette", palette.open, "Ctrl+Shift+P")
    menu.addSeparator()
    group = QActionGroup(menu)
    for number, name in enumerate(LAYOUTS, 1):
        action = commands.add(menu, f"{name} layout", partial(layouts.switch, name), f"Ctrl+{number}")
        action.setIconText(name)
        group.addAction(action).setCheckable(True)
    commands.add(menu, "Reset this layout", partial(_reset, layouts))
    menu.addSeparator()
    panels = menu.addMenu("Panels")
    shown = {
        title: commands.add(panels, title, partial(layouts.focus, title), under=menu)
        for title in sorted(layouts.docks)
    }
    commands.add(menu, "Go to a panel…", partial(palette.open, shown, "Type a panel's name"), "Ctrl+P")
    _add_navigation(window, menu, commands)
    menu.addSeparator()
    themes, group = menu.addMenu("Theme"), QActionGroup(menu)
    for name in get_args(ThemeName):
        action = group.addAction(commands.add(themes, name.capitalize(), partial(theme.choose, name)))
        action.setCheckable(True)
        action.setChecked(name == theme.name)


def _reset(layouts: Layouts) -> None:
    with layouts.rearranging():
        layouts.reset()


def _add_navigation(window: WindowParts, menu: QMenu, commands: CommandList) -> None:
    navigation = Navigation(window)
    commands.add(menu, "Next panel", partial(navigation.step, True), "F4")
    commands.add(menu, "Previous panel", partial(navigation.step, False), "Shift+F4")
    commands.add(menu, "Back to the editor", navigation.to_centre, "Ctrl+Shift+E")
    menu.addSeparator()
    need_panel = [
        commands.add(menu, "Enlarge this panel", partial(navigation.resize_panel, 1), "Alt+="),
        commands.add(menu, "Shrink this panel", partial(navigation.resize_panel, -1), "Alt+-"),
        commands.add(menu, "Float or dock this panel", navigation.float_or_dock_panel),
        commands.add(menu, "Close this panel", navigation.close_panel, "Ctrl+Shift+W"),
    ]

    def refresh() -> None:
        for action in need_panel:
            action.setEnabled(window.layouts.focused() is not None)

    navigation.moved.connect(refresh)
    refresh()
    menu.addSeparator()
    for text, show, keys in (
        ("Show the context menu", show_context_menu, "Alt+Return"),
        ("Show the tooltip", show_tooltip, "Ctrl+I"),
    ):
        action = commands.add(menu, text, partial(navigation.at_cursor, show), keys)
        action.setShortcutContext(Qt.ShortcutContext.ApplicationShortcut)  # The model manager needs them too.
