"""Text stays readable in a laptop's narrow panels."""

from tests.support import in_main
from workbench.ui.panels.console import ConsolePanel
from workbench.ui.panels.passes import PassesPanel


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
