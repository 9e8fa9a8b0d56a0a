"""The layouts fit small screens, and text stays readable in narrow panels."""

import itertools

from PySide6.QtCore import QSize
from PySide6.QtWidgets import QScrollArea

from tests.support import in_main
from workbench.ui.panels.chat_settings import ChatSettingsPanel
from workbench.ui.panels.console import ConsolePanel
from workbench.ui.panels.passes import PassesPanel
from workbench.ui.shell.layouts import LAYOUTS


def test_the_headings_of_passes_fit_and_the_console_shows_its_last_line(open_window, tiny):
    user = open_window(tiny)
    user.fill_laptop_screen()
    user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("a cat")
        ctx.patch("z", 0, 0, head=1)
        await ctx.generate(2, 0)
        for line in range(8):
            print("A line that is long enough to wrap in the Console of a small screen.")
        return "word " * 30
    """)
    )
    bar = user.window.panel(ConsolePanel).log.verticalScrollBar()
    user.wait(lambda: bar.value() == bar.maximum() > 0)
    header = user.show(PassesPanel).table.horizontalHeader()
    shown = [index for index in range(header.count()) if not header.isSectionHidden(index)]
    assert [index for index in shown if header.sectionSize(index) < header.sectionSizeHint(index)] == []


def test_every_layout_fits_a_small_screen_while_a_run_is_paused(open_window, tiny):
    """The sizes are those of 1280x720 or 2560x1440 at 200%, and of 1920x1080 at 200% less a title bar."""
    user = open_window(tiny)
    user.fill_laptop_screen()
    window, bar = user.window, user.window.commands.tool_bar
    window.resize(1900, 1100)
    for name in LAYOUTS:  # Each layout remembers the sizes that its panels have on a large screen.
        user.command(f"View: {name} layout")
        user.command("View: Reset this layout")
    user.command("View: Debug layout")
    user.wait(window.commands.actions["Debug: Step by token"].isEnabled)
    user.command("Debug: Step by token")
    user.wait(window.strips.run.isVisible)
    for size, lines in ((QSize(1280, 720), 9), (QSize(960, 510), 5)):
        window.resize(size)
        for name, reset in itertools.product(("Chat", "Traffic", "Inspect", "Write", "Debug"), (False, True)):
            user.command("View: Reset this layout" if reset else f"View: {name} layout")
            user.qtbot.wait(30)
            assert window.size() == size, name
            buttons = [*map(bar.widgetForAction, bar.actions()), *bar.layout_buttons]
            assert all(each.visibleRegion().boundingRect() == each.rect() for each in buttons)
            assert all(each.x() >= 0 for each in buttons)
            if name != "Chat":
                view, metrics = user.editor.viewport(), user.editor.fontMetrics()
                user.wait(lambda: view.height() // metrics.lineSpacing() >= lines)  # noqa: B023
                assert view.width() // metrics.horizontalAdvance("0") >= 30, name
            else:
                form = window.panel(ChatSettingsPanel).findChild(QScrollArea)
                assert form.widget().width() <= form.viewport().width()
            for dock in window.layouts.docks.values():
                if dock.panel.on_screen:
                    assert window.rect().contains(dock.geometry())
                    assert dock.width() >= 120, (name, dock.panel.title)
                    assert dock.panel.height() >= 60, (name, dock.panel.title)
