"""Curves along a run, and attention and the lens, against transformers."""

import math

import numpy as np
import pytest
from PySide6.QtCore import QPointF, Qt

from tests.support import in_main
from tests.workbench.ui.conftest import cells
from workbench.state.analysis.curves import thinned
from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.curves import CurvesPanel
from workbench.ui.panels.lens import LensPanel

pytestmark = pytest.mark.inspector


def test_the_curves_are_those_of_the_selected_fork_and_a_click_selects_its_token(user, reference):
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("Once upon a")
        await ctx.generate(4, seed=1)
        await asyncio.gather(ctx.fork().generate(9, seed=2), ctx.fork().generate(5, seed=3))
    """)
    )
    panel, tokens = user.show(CurvesPanel), run.tree.branches[0].tokens + run.tree.branches[2].tokens
    user.click_token(tokens[-2])
    ids = [token.id for token in tokens]
    logprobs = reference.logprobs(ids)[2:-1]
    own = logprobs[range(9), ids[3:]]
    expected = (
        -(np.exp(logprobs) * logprobs).sum(1) / math.log(2),
        -own / math.log(2),
        np.exp(-own.cumsum() / np.arange(1, 10)),
    )
    for line, values in zip(panel.canvas.lines, expected, strict=True):
        assert line.getData()[0].tolist() == list(range(3, 12))
        assert line.getData()[1] == pytest.approx(values, rel=1e-3, abs=1e-4)
    assert panel.canvas.cursors[0].value() == 10
    assert f"perplexity {expected[2][-2]:.2f}" in panel.readout.text()

    point = panel.canvas.mapFromScene(panel.canvas.plots[1].getViewBox().mapViewToScene(QPointF(5, 0.5)))
    user.click(panel.canvas.viewport(), point)
    assert user.window.hub.selection.token is tokens[5]
    assert panel.curves.trail.tokens == tokens  # a shared token leaves the fork in view


def test_a_long_curve_keeps_its_spikes_and_leaves_out_zero_probabilities():
    values = np.ones(100_000)
    values[[777, 50_000, 60_000]] = 9, np.inf, np.nan
    x, y = thinned(values, 0, len(values), 1000)
    assert (len(y), y.max(), y.min()) == (1000, 9, 1)
    assert x[y.argmax()] == 600


def test_attention_and_the_lens_have_the_passes_mask(user, reference):
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.fill("The door is purple. The key is")
        ctx.hide(2, 4)
        ctx.fill(" under the")
        await ctx.generate(3, temperature=0)
        ctx = inferlet.Context()
        ctx.fill("The capital of France is")
        await ctx.generate(1, temperature=0)
    """)
    )
    tokens = run.tree.branches[0].tokens
    visible = np.tri(len(tokens), dtype=bool)
    visible[8:, 2:4] = False
    expected = reference.attention([token.id for token in tokens], None, visible)
    panel = user.show(AttentionPanel)
    assert panel.query.currentText() == "While predicting it"
    user.pick(panel.query, "From this token")

    def gaze_from(index):
        user.wait(lambda: panel.inquiry.answer and panel.inquiry.answer.query is tokens[index])
        seen = visible[index].nonzero()[0]
        assert panel.view.text.sections[0].tokens == [tokens[each] for each in seen]
        return expected[:, :, index, seen]

    for index in (5, 12, 10):  # the last token never ran
        user.click_token(tokens[index])
        weights = gaze_from(index)
        assert np.abs(panel.inquiry.answer.weights - weights).max() < 1e-4
        assert panel.weights == pytest.approx(weights.mean((0, 1)), abs=1e-4)
    user.click(panel.map, panel.map.cell(6, 2).center().toPoint())
    assert (panel.layer.currentText(), panel.head.value()) == ("6", 2)
    assert panel.weights == pytest.approx(weights[6, 2], abs=1e-4)
    for _ in range(3):
        user.press(panel.map, Qt.Key.Key_Left)
    assert panel.head.text() == "all"
    assert panel.weights == pytest.approx(weights[6].mean(0), abs=1e-4)
    assert f"{weights[6].mean(0)[0]:.1%}" in user.hover(panel.view, tokens[0])
    user.pick(panel.query, "While predicting it")
    weights = gaze_from(9)
    assert panel.weights == pytest.approx(weights[6].mean(0), abs=1e-4)
    text, heads = panel.figure()
    assert text.title == "Attention from “·the”: layer 6, all heads"
    assert [span.value for span in text.passages[0].spans] == pytest.approx(weights[6].mean(0), abs=1e-4)
    assert heads.values == pytest.approx(weights[..., 1:].max(2), abs=1e-4)

    *prompt, answer = run.tree.branches[1].tokens
    user.click_token(answer)
    lens, expected = user.show(LensPanel), reference.lens([token.id for token in prompt])[::-1]
    user.wait(lambda: lens.table.rows)
    assert cells(lens.table, "Layer") == [str(number) for number in range(29, -1, -1)]
    assert [row.choice.logprob for row in lens.table.rows] == pytest.approx(expected[:, answer.id], abs=2e-3)
    assert [row.choice.distribution.ids[0] for row in lens.table.rows] == expected.argmax(1).tolist()
    (drawn,) = lens.figure()
    assert [row[0] for row in drawn.values] == pytest.approx(np.exp(expected[::-1, answer.id]), abs=2e-3)
    assert drawn.texts[-1][:2] == ["rank 1", "·Paris"]
    user.click_token(prompt[0])
    user.wait(lambda: "Nothing comes before" in lens.placeholder.text())
