"""The Help menu."""

import sys

from PySide6.QtWidgets import QMenu

from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.help import Help
from workbench.ui.shell.parts import WindowParts


def fill_help_menu(window: WindowParts, menu: QMenu, commands: CommandList) -> None:
    help_ = Help(window.hub, window.link, window)
    commands.add(menu, "Copy diagnostics", help_.copy_diagnostics)
    commands.add(menu, "Show the log", help_.show_log)
    if sys.platform == "linux":
        commands.add(menu, "Add to the applications menu", help_.add_desktop_entry)
    menu.addSeparator()
    commands.add(menu, "About Pie Workbench", help_.about)
