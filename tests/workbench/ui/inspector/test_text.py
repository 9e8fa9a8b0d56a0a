"""The text: kinds of token, colours, keys, finding, copying and scoring."""

import math

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication

from tests.support import MODEL, in_main
from tests.workbench.ui.conftest import text_of
from workbench.state.tokens.descriptions import stretches
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.lens import LensPanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.inspector

Key, SHIFT, CTRL = Qt.Key, Qt.KeyboardModifier.ShiftModifier, Qt.KeyboardModifier.ControlModifier


def test_every_kind_of_token_looks_different_and_a_fork_shows_what_it_saw(user):
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.user("user")
        await ctx.generate(3, temperature=0)
        await ctx.generate(1, allowed=[1000])
        ctx.append(2000)
        fork = ctx.fork()
        fork.hide(2, 4)
        await fork.generate(2, temperature=0)
        fork.rewind(1)
        ctx.rewind(1)
    """)
    )
    panel, (tokens, forked) = user.window.panel(TokensPanel), (branch.tokens for branch in run.tree.branches)
    assert text_of(token for token in tokens if token.kind == "prompt") == "user"
    assert text_of(token for token in tokens if token.kind == "template").endswith(
        "user\n<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [token.kind for token in tokens[-5:]] == ["generated"] * 3 + ["forced"] * 2
    assert "forced by the constraint" in user.hover(panel.view, tokens[-2])
    assert [panel.look(token).struck for token in (*tokens[-2:], *forked)] == [False, True, False, True]
    assert not any(panel.look(token).pale for token in tokens)

    user.click_token(forked[0])
    user.click(panel.one_path)
    assert panel.view.text.sections[0].tokens == [*tokens, forked[0]]
    assert [token.position for token in tokens if panel.look(token).pale] == [2, 3]
    assert not panel.look(tokens[-1]).struck  # only its parent has dropped that one


def test_colours_tooltips_and_keys_follow_the_models_probabilities(user, reference):
    run = user.run(
        in_main("ctx = inferlet.Context()\nctx.fill('One, two, three,')\nawait ctx.generate(24, 0.7, seed=3)")
    )
    panel, tokens = user.window.panel(TokensPanel), run.tree.branches[0].tokens
    logprobs = reference.logprobs([token.id for token in tokens])[5:-1]
    drawn, own = tokens[6:], logprobs[range(len(tokens) - 6), [token.id for token in tokens[6:]]]
    entropies, ranks = (
        -(np.exp(logprobs) * logprobs).sum(1) / math.log(2),
        (logprobs > own[:, None]).sum(1) + 1,
    )
    for measure, ends, levels in (
        ("Probability", ("0", "1"), np.exp(own)),
        ("Surprise", ("1e-6%", "100%"), 1 + own / math.log(1e8)),
        ("Entropy", ("6+ bits", "0"), 1 - (entropies / 6).clip(max=1)),
        ("Rank", ("100+", "1"), 1 - (np.log10(ranks) / 2).clip(max=1)),
    ):
        user.pick(panel.measure, measure)
        assert (panel.legend.low.text(), panel.legend.high.text()) == ends
        assert [panel.look(token).shade.bar for token in drawn] == pytest.approx(levels, abs=1e-3)
        assert panel.look(tokens[2]).shade is None
    user.pick(panel.measure, "Latency")
    assert panel.legend.low.text().endswith("+ ms")
    assert sum(token.latency for token in drawn) == pytest.approx(drawn[-1].time - tokens[5].time)
    assert panel.look(max(drawn, key=lambda token: token.latency)).shade.bar < 1

    best = reference.tokenizer.decode(int(logprobs[0].argmax())).replace(" ", "·")
    assert f"{np.exp(logprobs[0].max()):.1%}\t{best}" in user.hover(panel.view, drawn[0])

    uncertain = [token for token, logprob in zip(drawn, own, strict=True) if logprob < math.log(0.5)]
    assert 2 < len(uncertain) < len(drawn)
    user.click_token(tokens[0])
    for expected in [*uncertain, uncertain[-1]]:
        user.press(panel.view, Key.Key_N)
        assert user.window.hub.selection.token is expected
    user.command("Inspect: Previous uncertain token")
    assert user.window.hub.selection.token is uncertain[-2]


def test_finding_selecting_and_copying_cross_tokens_and_characters(user):
    text = "A 거북이 met a <b>Tortoise</b>.\nThe tortoise said שלום עולם 12 to it."
    run = user.run(in_main(f"inferlet.Context().fill({text!r})"))
    panel, tokens = user.window.panel(TokensPanel), run.tree.branches[0].tokens
    view, selected = panel.view, lambda: user.window.hub.selection.token

    def copied():
        user.press(view, Key.Key_C, CTRL)
        return QApplication.clipboard().text()

    user.click_token(tokens[0])
    user.press(view, Key.Key_F, CTRL)
    assert (panel.search.isVisible(), user.window.editors.find_bar.isVisible()) == (True, False)
    user.qtbot.keyClicks(panel.search.wanted, "TORTOISE")
    assert (panel.search.count.text(), copied()) == ("1 of 2", "Tortoise")
    user.press(panel.search.wanted, Key.Key_Return)
    assert (panel.search.count.text(), copied()) == ("2 of 2", " tortoise")
    panel.search.wanted.setText("북이 m")
    assert copied() == "북이 met"
    panel.search.wanted.setText("(")
    assert panel.search.count.text() == "No match"

    user.press(view, Key.Key_A, CTRL)
    assert copied() == text
    user.press(view, Key.Key_End)
    user.press(view, Key.Key_Left, SHIFT)
    assert (selected(), copied()) == (tokens[-2], " it.")
    user.qtbot.mousePress(view.viewport(), Qt.MouseButton.LeftButton, pos=view.rect_of(tokens[0]).center())
    met = next(token for token in tokens if token.piece == b" met")
    user.qtbot.mouseMove(view.viewport(), view.rect_of(met).center())
    user.qtbot.mouseRelease(view.viewport(), Qt.MouseButton.LeftButton, pos=view.rect_of(met).center())
    assert copied() == "A 거북이 met"

    shown = {token: "".join(part for part, mark in stretches(token) if not mark) for token in tokens}
    assert "".join(shown.values()) == text.replace(" ", "").replace("\n", "")
    assert "‹EA›" in "".join(part for token in tokens for part, _ in stretches(token))
    line = sorted(
        tokens[-1 - [b"\n" in each.piece for each in tokens[::-1]].index(True) :],
        key=lambda t: (view.rect_of(t).y(), view.rect_of(t).x()),
    )
    user.window.layouts.docks["Tokens"].setFloating(True)
    user.window.layouts.docks["Tokens"].resize(1400, 400)
    user.qtbot.wait(50)
    line.sort(key=lambda token: view.rect_of(token).x())
    assert (
        "".join(shown[token][:: -1 if shown[token] > "z" else 1] for token in line)
        == "Thetortoisesaid12" + "שלוםעולם"[::-1] + "toit."
    )


def test_scoring_the_prompt_and_what_needs_a_model_that_has_gone(user, reference, quantized_gguf):
    run = user.run(
        in_main(
            "ctx = inferlet.Context()\nctx.user('Is a whale a fish?')\nawait ctx.generate(2, 0)\nctx.fill(' Or so.')"
        )
    )
    tokens, source = run.tree.branches[0].tokens, next(iter(user.session.models.values())).source
    user.window.models.load(MODEL)
    user.wait(lambda: [model.source for model in user.session.models.values()] == [MODEL])
    user.click_token(tokens[5])
    lens, distribution = user.show(LensPanel), user.window.panel(DistributionPanel)
    user.wait(lambda: lens.offer.isVisible())
    assert "which is not loaded" in lens.placeholder.text()
    user.click(distribution.offer)
    assert user.banner("score").button.text() == lens.offer.text()

    user.click(lens.offer)
    user.wait(lambda: lens.table.isVisible())
    assert [model.source for model in user.session.models.values()] == [source]
    user.click(user.window.panel(TokensPanel).score_button)
    user.wait(lambda: tokens[1].choice and distribution.rivals)
    ids = [token.id for token in tokens]
    expected = reference.logprobs(ids)[range(len(ids) - 1), ids[1:]]
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected, abs=1e-3)
    assert [token.rescored for token in tokens[1:]] == [token.origin != "generated" for token in tokens[1:]]
    assert "≈" in distribution.note.text()
    assert tokens[5].kind == "template"


def test_a_run_without_tokens_leaves_every_view_saying_so(user):
    user.run(in_main("inferlet.Context()"))
    for panel in user.window.layouts.panels.values():
        if panel.title in ("Tokens", "Distribution", "Curves", "Branches", "Attention", "Lens", "Compare"):
            assert user.show(type(panel)).placeholder.isVisible()
            assert panel.placeholder.text()
    for name, action in user.window.commands.actions.items():
        if name.startswith("Inspect: "):
            action.trigger()
    user.command("Export: Curves as a figure…")
    assert "nothing to save" in user.banner("file").text.text()
