"""The Debug layout."""

from PySide6.QtCore import Qt

from tests.screenshots.stage import fill_form, generated, open_file, scene
from tests.workbench.ui.debugger.conftest import Debugging
from workbench.ui.panels.debug.breakpoints import BreakpointsPanel
from workbench.ui.panels.tokens import TokensPanel

LEFT = Qt.MouseButton.LeftButton


def debugging(stage):
    return Debugging(stage.open("Debug"))


def with_two_files(stage):
    user = Debugging(stage.open("Debug", files=[stage.program("capitals.py")]))
    open_file(user, stage.program("asking.py"))
    return user


@scene(debugging)
def past_dark(user):
    fill_form(user, "completion")
    token = generated(user.run())[14]
    user.click_token(token)
    view = user.window.panel(TokensPanel).view
    user.halt_after(lambda: user.qtbot.mouseDClick(view.viewport(), LEFT, pos=user.point_of(view, token)))
    user.click_variable("Locals", "ctx")
    user.hub.select_token(token)  # The click has selected the context's last token.


@scene(debugging)
def intervene_dark(user):
    user.break_when("entropy is above", "4.5")
    user.break_when("the text matches", r"\d{4}")
    fill_form(user, "completion")
    user.halt_after("F6")
    user.click_variable("Locals", "ctx")
    user.show(BreakpointsPanel)


@scene(with_two_files)
def debugger_light(user):
    user.set_breakpoint("city = ", condition='country == "Italy"')
    user.window.editors.show_tab(user.window.editors.tabs[0])
    user.halt_after("F6")
    user.halt_after("F10")
    user.watch("top.entropy")
    user.evaluate("[round(p, 3) for p in top.probs]")
    user.click_variable("Locals", "ctx")
