"""The dialog that exports figures, and the figure of each panel."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QFileDialog

from tests.support import in_main
from tests.workbench.figures.test_render import texts_in
from workbench.figures.page import Page
from workbench.figures.render import render
from workbench.state.workspace.settings import SettingsStore
from workbench.ui.panels.results import ResultsPanel
from workbench.ui.widgets.figure_dialog import FigureDialog

pytestmark = pytest.mark.inspector

PROMPT = "Is $x$ <b> é? Let us count: one, two, three, four, five, six,"
PROGRAM = in_main(
    f"ctx = inferlet.Context()\nctx.fill({PROMPT!r})\nawait ctx.generate(3, 0)\n"
    "await ctx.fork().generate(1, 0)\n"
    "inferlet.send('<i>$y$')\n"
    "for n in range(8):\n"
    "    inferlet.plot('$loss$', 1 / (n + 1))\n"
    "    inferlet.log(size=n % 2, right=n == 1)"
)


def test_every_panel_describes_what_it_shows(user, reference):
    tokens = user.run(PROGRAM).tree.branches[0].tokens
    user.click_token(tokens[-1])
    ids = [token.id for token in tokens]
    logprobs = reference.logprobs(ids)
    expected = {
        "Tokens": "Is $x$ <b>",
        "Text": "The capital of France is",
        "Distribution": "Sampler",
        "Curves": "Surprise, bits",
        "Branches": "·seven",
        "Compare": "Is $x$ <b>",
        "Plots": "$loss$",
        "Results": "right",
        "Timeline": "running",
        "Messages": "<i>$y$",
        "Pages": "Tokens in the page",
        "Metrics": "Passes a batch",
    }
    figures, kinds = {}, {panel.title: type(panel) for panel in user.window.layouts.panels.values()}
    for title, text in expected.items():
        panel = user.show(kinds[title])
        figures[title] = panel.figure()
        assert figures[title], title
        assert text in "\n".join(texts_in(render(figures[title], Page(), "svg"))), title
    own = logprobs[[-4, -3, -2], ids[-3:]]
    spans = figures["Tokens"][0].passages[0].spans
    assert [span.value for span in spans[-3:]] == pytest.approx(np.exp(own), abs=1e-3)
    *surprises, _ = figures["Curves"][1].series[0].ys  # The last one is that of the fork's token.
    assert surprises == pytest.approx(-own / np.log(2), abs=1e-3)
    likeliest = np.sort(np.exp(logprobs[-2]))[::-1][:10]
    assert figures["Distribution"][0].values[0][1] == pytest.approx(likeliest, abs=1e-3)
    assert np.nanmax(figures["Pages"][0].values) == 16  # The prefix cache keeps the full page.

    panel = user.show(kinds["Distribution"])
    user.click(panel.plotting)
    user.wait(lambda: not panel.table.isVisible())
    (ranks,) = panel.figure()
    assert ranks.series[0].ys[:10] == pytest.approx(likeliest, abs=1e-3)
    assert {"Rank", "10,000", "This token"} <= set(texts_in(render([ranks], Page(), "svg")))
    user.window.hub.select_token(tokens[-1], tokens[-2])
    (text,) = user.show(kinds["Tokens"]).figure()
    assert [span.text.encode() for span in text.passages[0].spans] == [token.piece for token in tokens[-2:]]


def test_the_dialog_previews_and_saves_means_with_their_intervals(user, tmp_path):
    user.run(PROGRAM)
    panel = user.show(ResultsPanel)
    panel.group_menu.aboutToShow.emit()
    panel.group_menu.actions()[0].trigger()
    user.command("Export: Results as a figure…")
    dialog = user.dialog(FigureDialog)
    (series,) = dialog.figure[0].series
    # These are Wilson's intervals for 0 and 1 of 4.
    assert [*series.lows, *series.highs] == pytest.approx([0, 0.0456, 0.4899, 0.6994], abs=1e-4)
    assert panel.plot.bars[0].opts["top"] == pytest.approx([0.4899, 0.4494], abs=1e-4)
    dialog.height_box.setValue(5)
    user.wait(lambda: "needs a height" in dialog.problem.text())
    user.pick(dialog.preset, "Slide, 16:9")
    dialog.titles["mean right (95% CI)"].setText("Accuracy <b>")
    user.wait(lambda: dialog.facts.text() == "254 × 143 mm")
    assert dialog.preview.image.width() / dialog.preview.image.height() == pytest.approx(16 / 9, abs=0.01)
    user.click(dialog.save_button)
    user.choose_file(tmp_path / "means.jpg")
    user.wait(lambda: "must end in" in dialog.problem.text())
    user.pick(dialog.format, "SVG")
    user.click(dialog.save_button)
    user.choose_file(path := tmp_path / "means.svg")
    user.wait(path.exists)
    assert {"Accuracy <b>", "size", "0.0", "1.0"} <= set(texts_in(path.read_bytes()))

    user.command("Export: Tokens as a figure…")
    dialog = user.dialog(FigureDialog)
    assert (dialog.format.currentText(), dialog.preset.currentText()) == ("SVG", "Slide, 16:9")
    user.wait(lambda: dialog.facts.text() == "254 × 143 mm")
    user.pick(dialog.format, "PNG")
    dialog.dpi_box.setValue(100)
    user.click(dialog.save_button)
    assert Path(user.dialog(QFileDialog).directory().path()) == tmp_path
    user.choose_file(path := tmp_path / "text.png")
    user.wait(path.exists)
    assert QImage(str(path)).width() == 1000


def test_the_stored_page_opens(home):
    (home / "config").mkdir(parents=True, exist_ok=True)
    shutil.copy(
        Path(__file__).parents[3] / "samples" / "window-v1-figures.json", home / "config" / "window.json"
    )
    settings, note = (store := SettingsStore()).load()
    store.close()
    assert (settings.figure_page, settings.figure_format, note) == (Page(82, 60, 7, 600, False), "png", None)
