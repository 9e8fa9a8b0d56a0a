"""The Why panel, against transformers."""

import contextlib

import numpy as np
import pytest
from PySide6.QtCore import QCoreApplication, Qt
from PySide6.QtGui import QContextMenuEvent
from PySide6.QtWidgets import QMenu

from engine.models.convert import convert
from engine.protocol.values import ModelOptions
from tests import tiny_families, tiny_models
from tests.reference import Reference
from tests.support import in_main
from tests.workbench.figures.test_render import texts_in
from tests.workbench.ui.chat.conftest import Chatter
from tests.workbench.ui.conftest import inspecting, text_of
from workbench.figures.page import Page
from workbench.figures.render import render
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.tokens import TokensPanel
from workbench.ui.panels.why import WhyPanel

pytestmark = pytest.mark.inspector

Key = Qt.Key
SMALL = ModelOptions(kv_tokens=2048, kv_type="f32", threads=1)
TEXT = "Ann met Bob. He ran"


@pytest.fixture(scope="module")
def small(tiny):
    return Reference(tiny.parent)


@pytest.fixture
def tiny_user(open_window, tiny):
    return inspecting(open_window(tiny, flags=SMALL))


def ids_of(tokens):
    return [token.id for token in tokens]


def measured(reference, prompt, answer, rival=None, visible=None):
    logits = reference.logits([*prompt, *answer[:-1]], None, visible).astype(float)[len(prompt) - 1 :]
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    return logprobs[range(len(answer)), answer].sum() - (0 if rival is None else logprobs[0, rival])


def select(user, token, anchor=None):
    panel = user.show(WhyPanel)
    user.window.hub.select_token(token, anchor)
    user.wait(lambda: panel.bar.subject or not panel.currentIndex())
    return panel


def finished(user, panel):
    user.wait(lambda: (panel.study and panel.run_button.text() != "Stop") or panel.problem.text())
    assert panel.problem.text() == ""
    return panel.study


def explain(user, panel):
    user.click(panel.run_button)
    return finished(user, panel)


def outcome(user, study, cell):
    user.wait(lambda: study.picked == cell and not study.outcome.live)
    assert study.outcome.failure is None
    user.window.hub.changed.emit()
    return [
        [token.id for token in branch.tokens if token.origin == "generated"]
        for branch in study.outcome.tree.branches[:2]
    ]


def test_each_word_of_a_chat_is_left_out_and_a_click_gives_the_answer_without_it(user, reference):
    run = user.run(
        in_main("""
        ctx = inferlet.Context()
        ctx.system("Be brief.")
        ctx.user("Capital of France?")
        ctx.assistant("It is", open=True)
        await ctx.generate(1, temperature=0)
    """)
    )
    *prompt, token = run.tree.branches[0].tokens
    user.click_token(token)
    view, panel, hub = user.window.panel(TokensPanel).view, user.window.panel(WhyPanel), user.window.hub
    point = view.rect_of(token).center()
    QCoreApplication.sendEvent(
        view.viewport(), QContextMenuEvent(QContextMenuEvent.Reason.Mouse, point, point)
    )
    user.press(menu := user.dialog(QMenu), Key.Key_Down)
    user.press(menu, Key.Key_Return)
    study, ids = finished(user, panel), ids_of(prompt)
    words = ["Be", " brief", ".", "Capital", " of", " France", "?", "It", " is"]
    assert [text_of(prompt[low:high]) for low, high in study.plan.spans] == words
    assert study.baseline == pytest.approx(token.logprob, abs=1e-4)

    user.qtbot.keyClicks(panel.bar.rival, "London")
    user.press(panel.bar.rival, Key.Key_Return)
    against, (london,) = finished(user, panel), reference.encode(" London")
    assert (against is study, panel.bar.rival.text()) == (False, "·London")
    baseline = measured(reference, ids, [token.id], london)
    without = [ids[:low] + ids[high:] for low, high in study.plan.spans]
    expected = [measured(reference, each, [token.id], london) - baseline for each in without]
    assert against.changes[0] == pytest.approx(expected, abs=3e-3)
    assert f"\n{baseline:.2f}"[:-1] in panel.report.toPlainText()
    assert "≈" not in panel.report.toPlainText()

    france = prompt[study.plan.spans[5][0]]
    assert f"Without “France”: −{-against.changes[0, 5]:.3f} nats" in user.hover(panel.prompt, france)
    user.click_token(france, panel.prompt)
    before, after = outcome(user, against, (0, 5))
    assert (before[0], after[:2]) == (token.id, reference.greedy(without[5], 2))
    assert reference.tokenizer.decode(after[:2]) in panel.report.toPlainText()
    assert hub.selection == (run, token)
    (drawn,) = panel.figure()
    spans = [span for span in drawn.passages[0].spans if span.value is not None]
    assert ([span.text for span in spans], [span.value for span in spans]) == (
        words,
        list(against.changes[0]),
    )
    assert drawn.colours.high == pytest.approx(max(map(abs, expected[:-1])), abs=3e-3)
    title = f"Change in log p({token.piece.decode().replace(' ', '·')}) − log p(·London), nats"
    assert title in texts_in(render([drawn], Page(), "svg"))

    user.pick(panel.bar.unit, "Leave out each message")
    assert (panel.study, panel.legend.isVisible()) == (None, False)
    hub.select_token(prompt[-1])
    assert (panel.study, panel.bar.rival.text(), "nats" in panel.report.toPlainText()) == (None, "", False)
    hub.select_token(token)
    assert (panel.study, panel.bar.rival.text()) == (against, "·London")
    user.qtbot.keyClicks(panel.bar.rival, "derryx")
    user.press(panel.bar.rival, Key.Key_Return)
    assert "No single token" in panel.problem.text()
    assert "London" not in panel.report.toPlainText()


def test_text_that_is_selected_in_a_chat_is_explained_as_a_range(user):
    chatter, left = Chatter(user, temperature=0, max_tokens=6), Qt.MouseButton.LeftButton
    turn, panel = chatter.ask("Capital of France?"), user.window.panel(WhyPanel)
    tokens, view = user.window.answers.replies[turn.id].tokens, chatter.transcript.viewport()
    start, end = (chatter.transcript.rect_of(turn, index).center() for index in (1, 3))
    user.qtbot.mousePress(view, left, pos=start)
    user.qtbot.mouseMove(view, end)
    user.qtbot.mouseRelease(view, left, pos=end)
    assert user.window.hub.selected_tokens == tokens[1:4]

    def ask():
        point = chatter.transcript.rect_of(turn, 2).center()
        QCoreApplication.sendEvent(view, QContextMenuEvent(QContextMenuEvent.Reason.Mouse, point, point))
        menu = user.dialog(QMenu)
        (action,) = [each for each in menu.actions() if each.text() == "Why these tokens?"]
        user.click(menu, menu.actionGeometry(action).center())

    user.window.hub.select_token(tokens[0])
    ask()
    assert finished(user, panel).baseline == pytest.approx(
        sum(each.logprob for each in tokens[1:4]), abs=1e-3
    )

    user.window.answers.replies.clear()  # So it is after a restart.
    with user.qtbot.waitSignal(user.window.hub.noticed) as told:
        ask()
    assert ("needs the run" in told.args[0].text, user.window.hub.selected_tokens) == (True, [])


@pytest.mark.slow
def test_the_baseline_of_a_quantized_model_is_the_runs_to_the_last_digit(open_window, quantized_gguf, x):
    user = inspecting(open_window(quantized_gguf, flags=ModelOptions(kv_tokens=2048)))
    run = user.run(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.extend({x[:66]})
        for token in {x[66:134]}:
            ctx.append(token)
        await ctx.generate(2, seed=1)
    """)
    )
    tokens = run.tree.branches[0].tokens
    for answer in (tokens[-2:], tokens[20:21]):
        panel = select(user, answer[-1], answer[0])
        user.click(panel.run_button)
        user.wait(lambda panel=panel: panel.study and panel.study.baseline and panel.whole.answer)
        inspected = sum(
            each.logprob or np.log(panel.whole.answer[0].rival(each.id).probability) for each in answer
        )
        assert panel.study.baseline == pytest.approx(inspected, abs=1e-5)
        if answer[1:]:
            user.click(panel.run_button)
            study = finished(user, panel)
            assert (study.run.status, np.isnan(study.changes[0, 0])) == ("stopped", True)
            assert "stopped" in panel.detail.text()


def test_a_range_keeps_its_runs_hiding_and_steering(tiny_user, small):
    user = tiny_user
    vector = np.random.default_rng(0).normal(size=small.model.config.hidden_size).round(2).tolist()
    run = user.run(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.fill("Ann met Bob.")
        ctx.hide(4, 7)
        ctx.steer(1, inferlet.Vector({vector}))
        ctx.fill(" He ran")
        await ctx.generate(3, temperature=0)
        ctx.steer(1, None)
        await ctx.generate(1, temperature=0)
    """)
    )
    tokens = run.tree.branches[0].tokens
    prompt, answer, first = ids_of(tokens[:-4]), ids_of(tokens[-4:-1]), len(small.encode("Ann met Bob."))

    def without(low, high):
        kept = np.array([at for at in range(len(prompt) + 2) if not low <= at < high])
        visible = np.tri(len(kept), dtype=bool) & ~np.outer(kept >= first, (kept >= 4) & (kept < 7))
        with small.steered({1: vector}, np.flatnonzero(kept >= first)):
            return measured(small, prompt[:low] + prompt[high:], answer, visible=visible)

    panel = select(user, tokens[-4])
    for _ in range(2):
        user.press(user.window.panel(TokensPanel).view, Key.Key_Right, Qt.KeyboardModifier.ShiftModifier)
    user.wait(lambda: panel.bar.subject)
    study = explain(user, panel)
    assert study.baseline == pytest.approx(sum(token.logprob for token in tokens[-4:-1]), abs=1e-4)
    expected = [without(*span) - without(0, 0) for span in study.plan.spans]
    assert study.changes[0] == pytest.approx(expected, abs=1e-3)

    assert explain(user, select(user, tokens[-1])).baseline == pytest.approx(tokens[-1].logprob, abs=1e-4)
    select(user, tokens[-1], tokens[-2])
    assert "changes within this range" in panel.placeholder.text()


def test_it_says_why_it_cannot_explain_a_token(tiny_user):
    user = tiny_user
    run = user.run(
        in_main(f"""
        for change in (lambda: ctx.use_adapter(inferlet.Adapter(), 1), lambda: ctx.patch("z", 0, 0, head=1),
                       lambda: ctx.append(ctx.model.embeddings(5))):
            ctx = inferlet.Context()
            ctx.fill({TEXT!r})
            change()
            await ctx.generate(1, allowed=[9])
        await inferlet.Queue().forward([5, 6, 7], positions=[0, 4, 8], sample=[-1])
    """)
    )
    reasons = "not among the model's LoRA files", "depends on patches", "are vectors", "laid out"
    for branch, reason in zip(run.tree.branches, reasons, strict=True):
        assert reason in select(user, branch.tokens[-1]).placeholder.text()
    vector = next(token for token in run.tree.branches[2].tokens if token.id < 0)
    user.window.hub.select_token(vector)
    assert "is a vector" in user.show(DistributionPanel).placeholder.text()
    assert "Nothing comes before" in select(user, branch.tokens[0]).placeholder.text()


def test_a_hybrid_is_explained_by_low_priority_runs_that_open_as_inferlets(open_window):
    folder, path = tiny_families.saved("qwen3_5_text")
    user, reference = inspecting(open_window(path, flags=SMALL)), Reference(folder)
    run = user.run(
        in_main(f"ctx = inferlet.Context()\nctx.fill({TEXT!r})\nawait ctx.generate(1, allowed=[9])")
    )
    *prompt, token = run.tree.branches[0].tokens
    panel, ids = select(user, token), ids_of(prompt)
    user.pick(panel.bar.unit, "Leave out each sentence")
    study = explain(user, panel)
    assert [text_of(prompt[low:high]) for low, high in study.plan.spans] == ["Ann met Bob.", " He ran"]
    expected = [measured(reference, ids[:low] + ids[high:], [9]) for low, high in study.plan.spans]
    assert study.changes[0] + study.baseline == pytest.approx(expected, abs=2e-3)

    panel.bar.tabs.setCurrentIndex(1)
    assert explain(user, panel).layers == reference.attention_layers
    panel.bar.tabs.setCurrentIndex(0)
    panel.open_as_inferlet()
    user.wait(lambda: "SPANS" in user.editor.text)
    again = user.run()
    assert (again.source, again.summary) == (study.run.source, False)
    values = {row.values["column"]: row.values["value"] for row in again.results.rows[1:]}
    assert [values[0], values[1]] == pytest.approx(expected, abs=2e-3)
    assert {
        branch.last_write.trace.event.priority for branch in again.tree.branches if branch.last_write
    } == {"low"}


def test_the_command_opens_the_panel_and_a_second_prompt_gains_no_space(open_window, tmp_path):
    """SentencePiece would put another space before a text that begins with one."""
    tiny_models.save(tmp_path, tiny_models.sentencepiece())
    convert(tmp_path, path := tmp_path / "spaced.gguf", "spaced", "F32", lambda *_: None)
    user = open_window(path, flags=SMALL)
    user.fill_laptop_screen()
    run = user.run(in_main('ctx = inferlet.Context()\nctx.fill("a cat")\nawait ctx.generate(1, allowed=[9])'))
    *prompt, token = run.tree.branches[0].tokens
    user.click_token(token)
    user.command("Inspect: Why this token?")
    panel = user.window.panel(WhyPanel)
    assert finished(user, panel).plan.question.parts == "word"
    assert (panel.on_screen, user.window.hub.settings.layout) == (True, "Inspect")
    panel.bar.tabs.setCurrentIndex(1)
    user.pick(panel.bar.method, "Patch from a second prompt")
    panel.bar.second.setPlainText(panel.bar.second.toPlainText().replace("cat", "caw"))
    assert list(explain(user, panel).plan.second.changes) == [len(prompt) - 1]


@contextlib.contextmanager
def entering(module, change):
    """`change` may edit the module's input, which is by position."""

    def hook(_, inputs):
        change((value := inputs[0].clone())[0])
        return value, *inputs[1:]

    handle = module.register_forward_pre_hook(hook)
    yield
    handle.remove()


def input_of(reference, module, ids):
    found = []
    with entering(module, found.append):
        reference.logits(ids)
    return found[0]


def test_the_maps_match_hooks_and_a_cell_generates_with_its_change(tiny_user, small):
    user, layers, heads = tiny_user, small.model.model.layers, small.model.config.num_attention_heads
    run = user.run(
        in_main(f"ctx = inferlet.Context()\nctx.fill({TEXT!r})\nawait ctx.generate(1, allowed=[9])")
    )
    *prompt, token = run.tree.branches[0].tokens
    panel, ids = select(user, token), ids_of(prompt)
    baseline = measured(small, ids, [9])

    def changed(module, change):
        with entering(module, change):
            return measured(small, ids, [9]) - baseline

    def head_of(z, head):
        return z.view(len(z), heads, -1)[:, head]

    panel.bar.tabs.setCurrentIndex(1)
    study = explain(user, panel)
    expected = [
        [
            changed(layer.self_attn.o_proj, lambda z, head=head: head_of(z, head).zero_())
            for head in range(heads)
        ]
        for layer in layers
    ]
    assert study.changes == pytest.approx(np.array(expected), abs=1e-3)
    user.click(panel.map, panel.map.cell(1, 0).center().toPoint())
    user.press(panel.map, Key.Key_Right)
    user.press(panel.map, Key.Key_Return)
    before, after = outcome(user, study, (1, 1))
    with entering(layers[1].self_attn.o_proj, lambda z: head_of(z, 1).zero_()):
        assert after[:6] == small.greedy(ids, 6)
    assert before[:6] == small.greedy(ids, 6) != after[:6]
    assert panel.caption.text().startswith("With head 1.1 at zero")
    image, edge = panel.map.grab().toImage(), panel.map.cell(1, 1).toRect()
    across = [image.pixelColor(edge.left() + step, edge.center().y()).name() for step in (-1, 0, 1)]
    assert user.window.hub.theme.colours.text in across  # The chosen cell has a frame.

    user.pick(panel.bar.method, "Patch from a second prompt")
    user.click(panel.run_button)
    assert "is the same as this one" in user.wait(panel.problem.text)
    panel.bar.second.setPlainText(second := TEXT.replace("Bob", "Jim"))
    study, other = explain(user, panel), small.encode(second)
    assert len(other) == len(ids)
    assert study.second == pytest.approx(measured(small, other, [9]), abs=1e-3)
    for layer, head in np.ndindex(study.changes.shape):
        module = layers[layer].self_attn.o_proj
        source = head_of(input_of(small, module, other), head)
        wanted = changed(module, lambda z, head=head, source=source: head_of(z, head).copy_(source))
        assert study.changes[layer, head] == pytest.approx(wanted, abs=1e-3)

    user.pick(panel.bar.kind, "Residual stream by position")
    panel.bar.second.setPlainText(second := TEXT.replace("Bob", "J"))
    study, other = explain(user, panel), small.encode(second)
    assert f"has {len(other)} tokens, and this one {len(ids)}" in panel.report.toPlainText()
    assert text_of(prompt[study.plan.spans[0][0] :]) == "b. He ran"
    for layer, column in np.ndindex(study.changes.shape):
        at = study.plan.spans[column][0] - len(ids)
        source = input_of(small, layers[layer], other)[at]
        wanted = changed(layers[layer], lambda x, at=at, source=source: x[at].copy_(source))
        assert study.changes[layer, column] == pytest.approx(wanted, abs=1e-3)
    (drawn,) = panel.figure()
    assert (drawn.values.tolist(), drawn.x_labels[:3]) == (study.changes.tolist(), ["b", ".", "·"])
