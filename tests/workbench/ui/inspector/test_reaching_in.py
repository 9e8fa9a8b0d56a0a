"""Combined distributions, steering and compaction in the inspector, against transformers."""

import json

import numpy as np
import pytest
from PySide6.QtCore import Qt

from tests.support import MODEL, SAMPLES, in_main
from tests.workbench.ui.conftest import cells, inspecting
from tests.workbench.ui.debugger.conftest import Debugging
from workbench.state.analysis import exports
from workbench.state.analysis.colour_scales import scale_of
from workbench.state.analysis.curves import Curves
from workbench.ui.panels.attention import AttentionPanel
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.pages import PagesPanel
from workbench.ui.panels.passes import PassesPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.services.inspector import Reach

pytestmark = pytest.mark.inspector

ASKED, PLAIN = "The volcano was very", "It was very"
GUIDED = f"""
    asked, plain = inferlet.Context(), inferlet.Context(inferlet.model(inferlet.models()[-1]))
    asked.fill({ASKED!r})
    plain.fill({PLAIN!r})
    for _ in range(2):
        c, u = await asked.logits(), await plain.logits()
        token = await (u + 1.5 * (c - u)).sample(0.5, top_k=3)
        await c.logprob([token])
        asked.append(token)
        plain.append(token)
"""


def softmax(logits, axis=0):
    weights = np.exp(logits - logits.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def titles(table):
    return [column.title for index, column in enumerate(table.columns) if not table.isColumnHidden(index)]


def selected(user, token):
    user.click_token(token)
    user.window.hub.changed.emit()
    return user.window.panel(DistributionPanel)


def check_shares(table, combined, operands, tolerance=1e-3):
    for row in table.rows:
        for share, probs in zip([row.combined, *row.operands], [combined, *operands], strict=True):
            if share.exact:
                assert share.value == pytest.approx(probs[row.id], abs=tolerance)
            else:
                assert share.value > probs[row.id] - tolerance


def guided(reference):
    c, u = (reference.logits(reference.encode(text))[-1] for text in (ASKED, PLAIN))
    return softmax(u + 1.5 * (c - u)), softmax(u), softmax(c)


def test_a_token_shows_the_combination_that_it_came_of(open_window, exact_gguf, reference):
    user = inspecting(open_window(exact_gguf))
    run = user.run(
        in_main(f"""{GUIDED}
    ctx = inferlet.Context()
    ctx.fill({ASKED!r})
    early, final = (await ctx.hidden(20)).logits(), await ctx.logits()
    ctx.append(await (final - early).keep((await final.top(2)).ids[1:]).sample(0))
    ctx.append(await (await ctx.hidden(28)).logits().sample(0))
    ctx.append(await (await ctx.logits()).sample(0.3))
    await (await ctx.hidden(3)).logits().top(1)
    ctx.append((await ctx.distribution()).ids[0])
    asked.append(await (await plain.logits()).log_softmax().sample(0))
""")
    )
    asked, plain, layered = (branch.tokens for branch in run.tree.branches)
    combined, u, c = guided(reference)
    best = np.argsort(-combined)[:3]
    for token, own in ((asked[4], c), (plain[3], u)):
        panel = selected(user, token)
        view = panel.combined
        assert view.formula.text() == "a + 1.5 * (b - a)"
        assert view.key.text() == "a: context 2 at token 3 · b: context 1 at token 4"
        assert titles(view.table)[-4:] == ["Combined", "Sampler", "a: context 2", "b: context 1"]
        check_shares(view.table, combined, [u, c])
        assert [row.id for row in view.table.rows[:3]] == best.tolist()
        chances = [row.rival.chance for row in view.table.rows[:3]]
        assert chances == pytest.approx(combined[best] ** 2 / (combined[best] ** 2).sum(), abs=1e-3)
        assert cells(view.table, "Sampler")[3] == "✕ top-k"
        assert panel.note.text() == "Sampler: T 0.5, top-k 3."
        user.pick(panel.scope, "Model alone")
        assert (panel.table.isVisible(), view.isVisible()) == (True, False)
        assert panel.rivals[0].probability == pytest.approx(own.max(), abs=1e-3)
        user.pick(panel.scope, "Combined")

    drawn = asked[4]
    assert abs(combined[drawn.id] - c[drawn.id]) > 0.01
    assert scale_of("Probability", run).level(drawn) == pytest.approx(combined[drawn.id], abs=1e-3)
    assert drawn.total == pytest.approx(np.log(combined[drawn.id]), abs=1e-2)
    (curves := Curves()).follow(drawn)
    assert curves.surprise[4] == pytest.approx(-np.log2(combined[drawn.id]), abs=1e-2)
    assert curves.entropy[4] == pytest.approx(-combined @ np.log2(combined), abs=1e-2)
    document = json.loads(exports.as_json(run))
    exported = document["tokens"][4]
    assert exported["formula"] == "a + 1.5 * (b - a)"
    found = [
        exported["probability"],
        exported["model_probability"],
        exported["distribution"][0]["probability"],
    ]
    assert found == pytest.approx([combined[drawn.id], c[drawn.id], combined.max()], abs=1e-3)
    sample = json.loads((SAMPLES / f"export-v{document['version']}.json").read_bytes())
    assert (sample.keys(), sample["tokens"][0].keys()) == (document.keys(), exported.keys())
    assert f"The model alone gave it {c[drawn.id]:.1%}" in user.hover(
        user.window.panel(TokensPanel).view, drawn
    )

    selected(user, layered[4])
    early = softmax(reference.head(reference.layer_outputs(reference.encode(ASKED))[20, -1]))
    assert titles(view.table)[-2:] == ["a: output", "b: layer 20"]
    check_shares(view.table, 1.0 * (np.arange(len(c)) == np.argsort(-c)[1]), [c, early])
    assert (view.table.rows[1].id, cells(view.table, "Combined")[:2]) == (c.argmax(), ["100.0%", "✕ out"])

    selected(user, layered[5])
    assert (view.isVisible(), view.key.text()) == (True, "a: layer 28 of context 3 at token 5")
    for token, note in ((layered[6], "Sampler: T 0.3."), (layered[7], "Picked by the inferlet's own code.")):
        selected(user, token)
        assert (view.isVisible(), panel.note.text()) == (False, note)
    selected(user, asked[6])  # its own context is no operand
    assert (view.isVisible(), view.formula.text()) == (True, "log_softmax(a)")


@pytest.mark.slow
def test_steered_and_compacted_contexts_can_be_looked_into(open_window, exact_gguf, reference):
    user = inspecting(open_window(exact_gguf))
    text = "One two three four five six seven eight nine ten. " * 2 + "The door is"
    run = user.run(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.fill({ASKED!r})
        ctx.steer(10, inferlet.Vector([3.0, -3.0] * 288))
        await ctx.generate(2, 0)
        ctx = inferlet.Context()
        ctx.fill({text!r})
        await ctx.distribution()
        ctx.hide(1, 4)
        ctx.hide(9, 20)
        ctx.compact()
        ctx.fill(" not")
        await ctx.generate(2, 0)
        ctx.export("kept")
    """)
    )
    assert run.failure is None, run.failure.traceback
    steered, compacted = (branch.tokens for branch in run.tree.branches)
    view = user.window.panel(TokensPanel).view
    assert ["Steered at layer 10" in user.hover(view, token) for token in steered] == [False] * 4 + [True] * 2
    assert "steered at layer 10" in selected(user, steered[-1]).detail.text()
    passes = user.show(PassesPanel).table.model()
    headings = [
        passes.headerData(column, Qt.Orientation.Horizontal) for column in range(passes.columnCount())
    ]
    layers = [passes.index(row, headings.index("Steered")).data() for row in range(passes.rowCount())]
    assert layers[:4] == ["", "10", "10", ""]

    def check(tokens, visible, steering):
        ids = [token.id for token in tokens[:-1]]
        with reference.steered(steering, slice(4, None)):
            weights = reference.attention(ids, None, visible[:-2, :-2])[:, :, -1]
            states = reference.layer_outputs(ids, None, visible[:-2, :-2])[:, -1]
            rival = int(np.argsort(-reference.head(states[-1]))[1])
            after = softmax(reference.logits([*ids, rival], None, visible[:-1, :-1])[-1])
        user.click_token(tokens[-1])
        attention = user.show(AttentionPanel)
        user.wait(lambda: attention.inquiry.answer and attention.inquiry.answer.query is tokens[-2])
        assert np.abs(attention.inquiry.answer.weights - weights[..., visible[-3, :-2]]).max() < 1e-3
        lens = user.show(LensPanel)
        user.wait(lambda: lens.table.rows and lens.table.rows[0].choice.token == tokens[-1].id)
        expected = np.log(softmax(reference.head(states).astype(float), 1))[::-1, tokens[-1].id]
        assert [row.choice.logprob for row in lens.table.rows] == pytest.approx(expected, abs=5e-3)
        before = user.session.runs[-1]
        user.window.inspector.explore(tokens[-1], Reach(2), rival)
        found = user.wait(lambda: (last := user.session.runs[-1]) is not before and not last.live and last)
        assert found.tree.latest.probability == pytest.approx(after.max(), abs=1e-3)

    check(steered, np.tri(len(steered) + 1, dtype=bool), {10: [3.0, -3.0] * 288})
    visible = np.tri(len(compacted) + 1, dtype=bool)
    visible[25:, 1:4] = visible[25:, 9:20] = False
    check(compacted, visible, {})

    user.click_token(compacted[-1])
    user.command("View: Traffic layout")
    pages = user.show(PagesPanel)
    (number,) = user.window.hub.record.pages
    kept = [token for token, seen in zip(compacted[:-1], visible[-1], strict=False) if seen]
    assert pages.page.number == number
    assert pages.page.tokens[: len(kept)] == kept


@pytest.mark.slow
def test_operands_on_two_models_show_at_the_draw_in_the_past_and_in_a_recording(
    open_window, exact_gguf, reference
):
    user = Debugging(open_window(exact_gguf, second=MODEL))
    user.wait(lambda: len(user.session.models) == 2)
    first, second = user.session.models
    combined, u, c = guided(reference)

    def check(user):
        view = user.show(DistributionPanel).combined
        user.wait(view.isVisible)
        assert view.key.text() == f"a: context 2 at token 3 on {second} · b: context 1 at token 4 on {first}"
        check_shares(view.table, combined, [u, c], 0.05)

    user.write(in_main(GUIDED))
    user.break_when("entropy is above", "0.01")
    run = user.halt_after("F6").run
    assert run.tree.branches[0].length == 4
    check(user)
    user.command("Debug: Remove all breakpoints")
    user.finish()

    user.click_token(token := run.tree.branches[0].tokens[4])
    check(user)
    halted = user.halt_after(lambda: user.debugger.go_to_token(token))
    assert (halted.past, halted.halt.subject) == (True, token.moment)
    check(user)

    path = user.window.recordings.recorder.paths[run.id, run.started]
    user.hub.settings.models.clear()
    user.window.quit()
    later = Debugging(open_window(files=[path]))
    later.wait(lambda: later.selected and not later.selected.live)
    later.click_token(later.selected.tree.branches[0].tokens[4])
    check(later)
