"""The Text panel continues and scores plain text, without code."""

import json
import math
import os
import shutil
import signal

import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QContextMenuEvent
from PySide6.QtWidgets import QApplication
from transformers import AutoTokenizer

from engine.models.convert import convert
from tests import tiny_models
from tests.reference import Reference
from tests.support import SAMPLES
from tests.workbench.server.support import Cable, Hosted
from tests.workbench.ui.conftest import cells, inspecting, text_of
from workbench.remote.addresses import Target
from workbench.server.limits import Limits
from workbench.ui.panels.distribution import DistributionPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.widgets.basic import exact_text

pytestmark = pytest.mark.inspector

CTRL = Qt.KeyboardModifier.ControlModifier


def opened(user, text=None, **samplers):
    user.command("Inspect: Continue or score a text")
    panel = user.window.panel(TextPanel)
    user.wait(lambda: panel.on_screen)
    if text is not None:
        panel.editor.setPlainText(text)
    for name, value in samplers.items():
        panel.samplers.boxes[name].setValue(value)
    return panel


def run_by(user, panel, act):
    """Returns the run that a button, or else a function, starts. That run has ended."""
    before = panel.runner.last
    act() if callable(act) else user.click(act)
    run = user.wait(lambda: panel.runner.last is not before and panel.runner.last).run
    assert run.failure is None, run.failure.traceback
    return run


def ids_of(run):
    return [token.id for token in run.tree.branches[-1].tokens if not token.rewound]


def is_greedy(reference, ids, start, count):
    """Whether `ids` are `start`, and then `count` times the token that transformers finds likeliest."""
    likeliest = reference.logits(ids)[len(start) - 1 : -1].argmax(1).tolist()
    return (ids, len(likeliest)) == (start + likeliest, count)


def token_of(panel, word):
    return panel.passage.span_at(panel.passage.text.rindex(word)).tokens[0]


def background(panel, word):
    """Returns the pixel above the first letter of a word."""
    editor = panel.editor
    point = editor.point_of(editor.shown.rindex(word))
    point -= QPoint(0, editor.fontMetrics().height() // 2 - 1)
    return editor.viewport().grab().toImage().pixelColor(point)


def test_a_text_goes_on_as_in_transformers_is_marked_when_cut_off_and_takes_a_rival_in_place(user, reference):
    prompt, decode = "One, two, three,", reference.tokenizer.decode
    user.command("View: Write layout")
    panel = opened(user, prompt, max_tokens=4, temperature=0)
    editor, start = panel.editor, reference.encode(prompt)
    first = ids_of(run_by(user, panel, lambda: user.press(editor, Qt.Key.Key_Return, CTRL)))
    assert (exact_text(editor), panel.status.text()) == (decode(first), "Cut off after 4 tokens.")
    marked = editor.viewport().grab().toImage()
    panel.passage.cut_off = False
    assert editor.viewport().grab().toImage() != marked
    expected = ids_of(run_by(user, panel, panel.run_button))
    assert is_greedy(reference, expected, start, 8)
    assert (first, exact_text(editor)) == (expected[:-4], decode(expected))

    # This token is from the first run, and the text keeps its rivals.
    user.click(editor.viewport(), editor.point_of(len(prompt) + 2))
    assert user.window.hub.selection.token.position == len(start)
    table = user.window.panel(DistributionPanel).table
    column = [each.title for each in table.columns].index("Token")
    run = run_by(user, panel, lambda: user.click_row(table, 2, column))
    probabilities = reference.next_probs(start)
    other, rival = ids_of(run), int(probabilities.argsort()[-3])
    assert is_greedy(reference, other, [*start, rival], 4)
    assert exact_text(editor) == decode(other)
    assert not any(each.tree.graft for each in user.session.runs)
    assert panel.passage.spans[len(start)].logprob == pytest.approx(math.log(probabilities[rival]), abs=1e-3)
    assert ids_of(run_by(user, panel, panel.retry_button)) == other

    user.click(panel.undo_button)
    user.click(panel.undo_button)
    assert exact_text(editor) == decode(expected)

    editor.setPlainText(prompt)
    panel.samplers.stop.setPlainText("ive")
    run_by(user, panel, panel.run_button)
    assert "ive" in decode(expected[:-4])
    assert (exact_text(editor), panel.status.text()) == (
        decode(expected).split("ive")[0],
        "The text has ended.",
    )
    assert not panel.passage.cut_off


def test_a_score_has_the_odds_of_transformers_and_sets_a_rare_word_apart(user, reference):
    text = "🐢 She put the kettle on, poured the water, and drank a cup of zeppelin with milk and sugar."
    panel = opened(user, text, max_tokens=3, temperature=0)
    run = run_by(user, panel, panel.score_button)
    ids = reference.encode(text)
    logprobs = reference.logprobs(ids)[range(len(ids) - 1), ids[1:]]
    tokens = [token for span in panel.passage.spans for token in span.tokens]
    assert (exact_text(panel.editor), [token.id for token in tokens], run.tree.generated) == (text, ids, 0)
    assert [token.logprob for token in tokens[1:]] == pytest.approx(logprobs, abs=2e-3)
    assert panel.detail.text() == f"Perplexity {math.exp(-logprobs.mean()):,.2f} over {len(logprobs)} tokens"

    first, end = (len(reference.encode(text[: text.index(word)])) for word in (" zeppelin", " with"))
    assert end - first > 1
    assert panel.words.isVisible()
    assert cells(panel.words, "Word")[0] == "zeppelin"
    surprises = list(map(float, cells(panel.words, "Bits")))
    assert surprises[0] == pytest.approx(-logprobs[first - 1 : end - 1].sum() / math.log(2), abs=0.06)
    assert surprises == sorted(surprises, reverse=True)
    rare, unlikely = (background(panel, word) for word in ("zeppelin", "poured"))
    assert token_of(panel, "poured").probability < 0.05  # By probability, both would be the same orange.
    assert rare.red() - rare.blue() > 30 > 0 > unlikely.red() - unlikely.blue()
    user.click_row(panel.words, 0)
    assert user.window.hub.marked == set(tokens[first:end])
    assert panel.editor.extraSelections()[0].cursor.selectedText() == " zeppelin"

    point = panel.editor.point_of(text.index("zeppelin"))
    QApplication.sendEvent(
        panel.editor.viewport(), QContextMenuEvent(QContextMenuEvent.Reason.Mouse, point, point)
    )
    menu = QApplication.activePopupWidget()
    best = menu.actions()[0].menu().actions()[0]
    menu.hide()
    other = ids_of(run_by(user, panel, best.trigger))
    assert is_greedy(reference, other, ids[:first], 4)
    assert exact_text(panel.editor) == reference.tokenizer.decode(other)
    assert token_of(panel, "poured").logprob == pytest.approx(
        logprobs[ids.index(token_of(panel, "poured").id) - 1], abs=2e-3
    )

    cursor = panel.editor.textCursor()
    cursor.setPosition(text.index("water") + 1)
    cursor.insertText("hot ")
    assert "kettle" in cells(panel.words, "Word")
    assert "drank" not in cells(panel.words, "Word")  # Its odds no longer hold.
    assert background(panel, "drank") == panel.editor.palette().base().color()


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A model with BOS, SentencePiece's added space and byte tokens. It recommends sampler settings."""
    folder = tmp_path_factory.mktemp("pieces")
    tiny_models.save(folder, tiny_models.sentencepiece())
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 1.5, "top_k": 200}))
    convert(folder, path := folder / "pieces.gguf", "pieces", "F32", lambda *_: None)
    return path


def test_a_text_and_its_inferlet_give_the_same_tokens_whatever_the_text_holds(open_window, pieces, tiny):
    user, reference = inspecting(open_window(pieces)), Reference(pieces.parent)
    panel = opened(user, "", max_tokens=12, seed=5)
    user.click(panel.run_button)
    assert user.banner("run").text.text() == "Type some text first."
    text = "''' \"\"\" \\n {x}\u00a0<b>\n)\nimport os  # 거 the"
    panel.editor.setPlainText(text)
    run_by(user, panel, panel.score_button)
    ids = reference.encode(text)
    tokens = [token for span in panel.passage.spans for token in span.tokens]
    expected = reference.logprobs(ids)[range(len(ids) - 1), ids[1:]]
    assert [token.logprob for token in tokens[1:]] == pytest.approx(expected, abs=2e-3)
    assert text_of(panel.passage.span_at(text.index("거")).tokens) == "거"

    first = run_by(user, panel, panel.run_button)
    sampler = first.tree.latest.choice.sampler
    assert (sampler.temperature, sampler.top_k) == (1.5, 200)
    second = run_by(user, panel, panel.run_button)  # Random bytes would not survive being tokenized again.
    assert ids_of(second)[: len(ids_of(first))] == ids_of(first)
    assert ids_of(first)[: len(ids)] == ids
    assert len(ids) < len(ids_of(first)) < len(ids_of(second))
    assert exact_text(panel.editor).startswith(text)
    user.click_token(second.tree.latest)
    assert len(user.window.editors.tabs) == 1

    user.click(panel.open_button)
    assert len(user.window.editors.tabs) == 2
    assert ids_of(user.run()) == ids_of(second)

    run = run_by(
        user, panel, lambda: panel.editor.rival_picked.emit(tokens[1], reference.tokenizer.eos_token_id)
    )
    assert (ids_of(run), exact_text(panel.editor), panel.status.text()) == (
        ids[:1],
        "",
        "The text has ended.",
    )
    user.click(panel.undo_button)
    assert exact_text(panel.editor).startswith(text)

    panel.editor.setPlainText("the other")
    run_by(user, panel, panel.run_button)
    text = exact_text(panel.editor)
    user.window.models.load(str(tiny))  # Its tokens have other ids.
    user.wait(lambda: panel.runner.model and panel.runner.model.digest != second.models[0].digest)
    ids = AutoTokenizer.from_pretrained(tiny.parent)(text).input_ids
    assert ids_of(run_by(user, panel, panel.run_button))[: len(ids)] == ids


def test_a_stop_a_debugger_and_the_engines_death_leave_the_text_so_far(open_window, exact_gguf):
    user = inspecting(open_window(exact_gguf))
    panel = opened(user, "".join(f"{n}\n" for n in range(25)), max_tokens=1500, temperature=0)

    def under_way():
        length = len(panel.editor.shown)
        user.click(panel.run_button)
        user.wait(lambda: len(panel.editor.shown) > length + 4)
        assert (panel.editor.isReadOnly(), panel.run_button.text()) == (True, "Stop")
        assert panel.editor.viewport().rect().contains(panel.editor.point_of(len(panel.editor.shown) - 1))
        return panel.runner.live.run

    # After another last digit of 25, the model goes on counting. After most other rivals, it soon stops.
    token = [each for each in under_way().tree.branches[0].tokens if each.distribution][1]
    panel.editor.rival_picked.emit(token, rival := token.distribution.ids[1])  # This stops the live run.
    run = user.wait(lambda: (live := panel.runner.live) and live.run is not token.branch.run and live.run)
    user.wait(lambda: run.tree.generated)
    assert ids_of(run)[: token.position + 1] == [*ids_of(token.branch.run)[: token.position], rival]
    run_by(user, panel, panel.run_button)
    assert (run.status, panel.status.text(), panel.passage.cut_off) == ("stopped", "Stopped.", True)
    assert exact_text(panel.editor) == text_of(run.tree.branches[0].tokens)

    panel.samplers.boxes["max_tokens"].setValue(2)
    user.click(panel.debug_button)
    run = user.wait(lambda: user.window.debugger.halted).run
    user.wait(lambda: user.editor.text == run.source)
    run_by(user, panel, user.window.debugger.resume)
    assert (run.tree.generated, exact_text(panel.editor)) == (2, text_of(run.tree.branches[0].tokens))

    opened(user, max_tokens=1500)
    run = under_way()
    os.kill(user.window.link.pid, signal.SIGKILL)
    user.wait(lambda: panel.runner.last)
    assert exact_text(panel.editor) == text_of(run.tree.branches[0].tokens)
    assert (panel.editor.isReadOnly(), panel.status.text()) == (False, "Cut off by an error.")


@pytest.mark.slow
def test_a_window_that_has_missed_tokens_still_gets_the_whole_text(open_window, exact_gguf, reference):
    prompt = reference.encode("1, 2, 3,")
    limits = Limits(backlog=10_000)
    with Hosted(exact_gguf, limits, kv_tokens=256, kv_type="f32") as host, Cable(host.port) as cable:
        user = inspecting(open_window(place=Target(cable.url)))
        panel = opened(user, "1, 2, 3,", max_tokens=40, temperature=0)
        user.click(panel.run_button)
        run = user.wait(lambda: panel.runner.live).run
        cable.pull()
        host.finish(run.id)
        cable.plug()
        user.wait(lambda: panel.runner.last)
        assert run.tree.generated < 40
        assert is_greedy(reference, reference.encode(exact_text(panel.editor)), prompt, 40)
        assert "missed some tokens" in panel.status.text()


def restarted(open_window, home, sample=None):
    if sample:
        (home / "config").mkdir()
        shutil.copy(SAMPLES / sample, home / "config" / "window.json")
    user = open_window()
    user.fill_laptop_screen()
    return user, user.window.panel(TextPanel)


def test_the_playgrounds_text_settings_and_place_are_taken_over_once(open_window, home):
    user, panel = restarted(open_window, home, "window-v1-playground.json")
    assert (exact_text(panel.editor), panel.samplers.chosen) == (
        "Once upon\na tíme",
        {"temperature": 0.3, "seed": 7},
    )
    dock = user.window.layouts.docks["Text"]
    assert (user.window.dockWidgetArea(dock), panel.on_screen) == (Qt.DockWidgetArea.TopDockWidgetArea, True)
    user.qtbot.keyClicks(panel.editor, " there")
    user.click(panel.samplers.resets["seed"])
    user.window.quit()

    user, panel = restarted(open_window, home)
    assert (exact_text(panel.editor), panel.samplers.chosen) == (
        "Once upon\na tíme there",
        {"temperature": 0.3},
    )


def test_a_stored_text_opens_whole(open_window, home):
    user, panel = restarted(open_window, home, "window-v1-text.json")
    assert (exact_text(panel.editor), panel.passage.cut_off) == ("It was a dark and", True)
    assert panel.samplers.arguments() == {
        "max_tokens": 40,
        "temperature": 0.8,
        "top_p": 0.5,
        "stop": ["\n\n"],
    }
    assert user.window.hub.settings.colour_by == "Surprise"
