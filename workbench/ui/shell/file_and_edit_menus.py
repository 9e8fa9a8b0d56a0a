"""The File and Edit menus."""

from functools import partial

from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QMenu

from workbench.state.workspace.gallery import grouped_examples
from workbench.state.workspace.templates import TEMPLATES
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.new_module import new_module
from workbench.ui.editor.tab import Tab
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.panels.tokens import EXPORTS, TokensPanel
from workbench.ui.shell.command_list import CommandList
from workbench.ui.shell.parts import WindowParts


def _step_tab(editors: Editors, steps: int, tab: Tab) -> None:
    tabs = editors.tabs
    editors.show_tab(other := tabs[(tabs.index(tab) + steps) % len(tabs)])
    other.setFocus()


def _add_keys(menu: QMenu, *keys: str) -> None:
    """Gives more shortcuts to the command that was added last."""
    action = menu.actions()[-1]
    action.setShortcuts([action.shortcut(), *map(QKeySequence, keys)])


def fill_file_menu(window: WindowParts, menu: QMenu, commands: CommandList) -> None:
    editors = window.editors
    templates = menu.addMenu("New")
    for index, (name, text) in enumerate(TEMPLATES.items()):
        commands.add(templates, name, partial(editors.new, text), "" if index else "Ctrl+N")
    commands.add_for_tab(menu, "New module…", partial(new_module, editors), "Ctrl+Alt+N")
    commands.add(menu, "Open…", editors.choose_and_open, "Ctrl+O")
    commands.add(menu, "Earlier runs", partial(window.hub.focus_requested.emit, "Recordings"))
    commands.add(menu, "Open a recording…", partial(window.recordings.choose, window))
    gallery = menu.addMenu("Open example")
    for name, paths in grouped_examples().items():
        group = gallery.addMenu(name)
        for path in paths:
            commands.add(group, path.name, partial(editors.open, path), under=gallery)
    menu.addSeparator()
    commands.add_for_tab(menu, "Save", editors.save, "Ctrl+S")
    commands.add_for_tab(menu, "Save as…", editors.save_as, "Ctrl+Shift+S")
    commands.add_for_tab(menu, "Close tab", editors.close_tab, "Ctrl+W", source=False)
    commands.add_for_tab(menu, "Next tab", partial(_step_tab, editors, 1), "Ctrl+Tab", source=False)
    _add_keys(menu, "Ctrl+PgDown")
    commands.add_for_tab(
        menu, "Previous tab", partial(_step_tab, editors, -1), "Ctrl+Shift+Tab", source=False
    )
    _add_keys(menu, "Ctrl+PgUp")
    menu.addSeparator()
    export = menu.addMenu("Export")
    commands.add_for_run(export, "Results as CSV or JSON Lines…", window.panel(ResultsPanel).export)
    for name in EXPORTS:
        commands.add_for_run(export, name, partial(window.panel(TokensPanel).export, name))
    commands.add_for_run(export, "Traffic as a Chrome trace…", window.saver.export_trace)
    commands.add_for_run(export, "All runs' traffic as a Chrome trace…", window.saver.export_whole_trace)
    export.addSeparator()
    for panel in window.layouts.panels.values():
        if panel.has_figure:
            commands.add_for_run(export, f"{panel.title} as a figure…", panel.export_figure)
    menu.addSeparator()
    commands.add(menu, "Quit", window.close, "Ctrl+Q")


def fill_edit_menu(window: WindowParts, menu: QMenu, commands: CommandList) -> None:
    bar = window.editors.find_bar
    commands.add_for_tab(menu, "Undo", Tab.undo, "Ctrl+Z")
    commands.add_for_tab(menu, "Redo", Tab.redo, "Ctrl+Shift+Z")
    menu.addSeparator()
    commands.add_for_tab(menu, "Find", lambda _: bar.open(), "Ctrl+F")
    commands.add_for_tab(menu, "Find next", lambda _: bar.step(), "F3")
    commands.add_for_tab(menu, "Find previous", lambda _: bar.step(backward=True), "Shift+F3")
    commands.add_for_tab(menu, "Replace", lambda _: bar.open(replacing=True), "Ctrl+H")
    menu.addSeparator()
    commands.add_for_tab(menu, "Toggle comment", Tab.toggle_comment, "Ctrl+/")
    assistance = window.assistance
    commands.add_for_tab(menu, "Complete name", assistance.completer.open, "Ctrl+Space")
    commands.add_for_tab(menu, "Show signature", lambda _: assistance.show_hint(), "Ctrl+Shift+Space")
    menu.addSeparator()
    commands.add_for_tab(menu, "Go to definition", assistance.definitions.go, "F12")
    commands.add_for_tab(menu, "Go back", lambda _: assistance.definitions.back(), "Alt+Left")
    commands.add_for_tab(menu, "Next problem", lambda _: assistance.checks.step(True), "Ctrl+.")
    commands.add_for_tab(menu, "Previous problem", lambda _: assistance.checks.step(False), "Ctrl+,")
    menu.addSeparator()
    commands.add_for_tab(menu, "Zoom in", lambda _: assistance.zoom.step(1), "Ctrl++", source=False)
    _add_keys(menu, "Ctrl+=")
    commands.add_for_tab(menu, "Zoom out", lambda _: assistance.zoom.step(-1), "Ctrl+-", source=False)
    commands.add_for_tab(menu, "Reset zoom", lambda _: assistance.zoom.reset(), "Ctrl+0", source=False)
