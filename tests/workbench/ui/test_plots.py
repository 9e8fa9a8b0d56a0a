"""Live curves."""

import gc
import math
import time

import pytest
from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QApplication

from engine.protocol import events
from workbench.state.colours import DARK
from workbench.state.session.plots import MOST_CURVES, MOST_POINTS, Curve, Plots
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.plots import PlotsPanel
from workbench.ui.shell import layouts


def start(user, number):
    user.session.apply([events.RunStarted("train.py", "", [], 1, run=number, time=time.time())])
    user.window.hub.select(run := user.session.live[number])
    return run


def plot(user, run, name, points):
    user.session.apply([events.Plotted(name, x, y, None, run=run.id) for x, y in points])
    user.window.hub.changed.emit()


def test_a_long_curve_keeps_its_ends_and_spikes_in_bounded_memory():
    curve, spikes = Curve("loss"), {31_337: 9.0, 77_777: -9.0}
    for step in range(100_001):
        curve.add(step, spikes.get(step, math.sin(step)))
        if step == 1000:
            assert curve.points() == [(x, math.sin(x)) for x in range(1001)]
    for value in (math.nan, math.inf):
        curve.add(1, value)
    points = curve.points()
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS + 2
    assert points == sorted(set(points))
    assert {(0, 0), *spikes.items(), (100_000, math.sin(100_000))} <= set(points)
    assert (curve.count, curve.skipped) == (100_001, 2)

    plots = Plots()
    for step in range(1000):
        plots.add(f"step {step}", step, 0)
    assert (len(plots.curves), plots.overflowed) == (MOST_CURVES, True)


def test_curves_have_their_own_scales_plain_names_and_values_on_hover(open_window):
    user = open_window()
    user.wait(lambda: user.editor)
    panel, run = user.window.panel(PlotsPanel), start(user, 1)
    plot(user, run, "<b>reward", [(step, step / 1000) for step in range(11)])
    plot(user, run, "tokens", [(step, step * 5000.0) for step in range(11)])
    plot(user, run, "diverged", [(0, math.nan)])
    small, large, empty = panel.charts
    assert (small.name.text(), small.name.textFormat()) == ("<b>reward", Qt.TextFormat.PlainText)
    assert empty.name.text() == "diverged (1 not drawn)"
    user.wait(lambda: 0.01 < small.canvas.viewRange()[1][1] < 0.02)
    user.wait(lambda: 50_000 < large.canvas.viewRange()[1][1] < 100_000)
    assert [chart.value.text() for chart in panel.charts] == ["0.01 at 10", "50,000 at 10", ""]
    point = small.canvas.mapFromScene(small.canvas.getViewBox().mapViewToScene(QPointF(3.2, 0.005)))
    user.qtbot.mouseMove(small.canvas.viewport(), point)
    user.wait(lambda: [chart.value.text() for chart in panel.charts] == ["0.003 at 3", "15,000 at 3", ""])
    user.command("Theme: Dark")
    assert small.canvas.backgroundBrush().color() == QColor(DARK.base)


@pytest.mark.parametrize("layout", ["Write", "Inspect", "Traffic"])
@pytest.mark.parametrize("saved_without_plots", [False, True])
def test_the_panel_opens_once_for_a_run_and_takes_no_focus(
    open_window, monkeypatch, layout, saved_without_plots
):
    with monkeypatch.context() as older:
        if saved_without_plots:
            older.setattr(layouts, "PANELS", [panel for panel in layouts.PANELS if panel is not PlotsPanel])
            older.setattr(layouts, "_VISITORS", {})
        user = open_window()
        user.fill_laptop_screen()
        user.command("View: Reset this layout")
        if layout != "Write":
            user.command(f"View: {layout} layout")
    if saved_without_plots:
        user.window.close()
        assert "Plots".encode("utf-16-be") not in user.window.hub.settings.docks[layout]
        user = open_window()
        user.fill_laptop_screen()
        user.window.layouts.arrange()
    user.wait(user.editor.hasFocus)
    dock, run = user.window.layouts.docks["Plots"], start(user, 1)
    assert not dock.isVisible()
    tokens_height = user.window.layouts.docks["Tokens"].height()
    plot(user, run, "reward", [(0, 1.0)])
    user.wait(lambda: dock.panel.on_screen)
    assert dock.height() > 170
    assert dock.width() > 300
    assert user.window.rect().contains(dock.geometry())
    assert (user.window.width(), user.window.height()) == (1366, 768)
    assert user.window.layouts.docks["Tokens"].height() == tokens_height
    assert user.editor.hasFocus()

    dock.close()
    plot(user, run, "loss", [(0, 1.0)])
    other = start(user, 2)
    user.window.hub.select(run)
    plot(user, other, "reward", [(0, 1.0)])
    assert not dock.isVisible()
    user.window.hub.select(other)
    assert dock.isVisible()


@pytest.mark.slow
def test_two_thousand_frames_leave_nothing_behind(open_window):
    user = open_window()
    user.wait(lambda: user.editor)
    panel, run, counts = user.window.panel(PlotsPanel), start(user, 1), []
    run.ended = run.started  # the curves of a live run are redrawn only a few times a second
    for frame in range(2000):
        plot(user, run, "reward", [(step, math.sin(step / 500)) for step in range(frame * 5, frame * 5 + 5)])
        if not frame:
            user.wait(lambda: panel.charts)  # Its tab has yet to come to the front.
        panel.charts[0].point_at(frame)
        QApplication.processEvents()
        if frame in (500, 1999):
            gc.collect()
            counts.append((len(gc.get_objects()), len(panel.charts[0].canvas.scene().items())))
    assert panel.charts[0].line.getData()[0][-1] == 9999
    assert counts[1][0] - counts[0][0] < 1000
    assert counts[1][1] == counts[0][1]


def test_a_run_and_its_child_plot_hide_and_constrain_through_the_real_engine(open_window, exact_gguf):
    user = open_window(exact_gguf)
    run = user.run(
        "import inferlet\n"
        "async def child(): return 4\n"
        "async def main():\n"
        "    ctx = inferlet.Context()\n"
        "    ctx.fill('One, two, three,')\n"
        "    ctx.hide(1, 2)\n"
        "    await ctx.generate(temperature=0, choices=[' ten'])\n"
        "    for value in (1, await inferlet.launch(child)):\n"
        "        inferlet.plot('<b>reward</b>', value)\n"
    )
    user.wait(user.window.layouts.docks["Plots"].isVisible)
    assert [list(values) for values in run.plots.curves["<b>reward</b>"].points()] == [[0, 1], [1, 4]]
    assert (user.session.runs[-1].parent, user.session.runs[-1].entry) == (run, "child")
    tokens = run.tree.branches[0].tokens
    assert [token.hidden for token in tokens[:3]] == [False, True, False]
    user.click_token(tokens[6])
    assert user.window.panel(DistributionPanel).rivals[0].stage == "grammar"

    # The Console comes back in front of Plots for a new run, and for a failure.
    plots = user.window.panel(PlotsPanel)
    assert plots.on_screen
    user.start_run("import inferlet\nasync def main():\n    await inferlet.receive()\n    1 / 0\n")
    user.wait(lambda: user.console.on_screen)
    user.show(PlotsPanel)
    user.window.hub.message_entered.emit(user.window.hub.selection.run, "go")
    user.wait(lambda: user.console.on_screen and not plots.on_screen)
    assert user.window.layouts.focused() is not user.console
