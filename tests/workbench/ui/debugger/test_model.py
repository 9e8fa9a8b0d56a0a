"""Debugging the generation itself."""

import json
import math

import numpy as np
import pytest
from PySide6.QtCore import Qt

from benchmarks.components import python_component
from tests.engine.api.pie.support import CURRENT, GUESTS
from tests.support import in_main
from tests.workbench.ui.conftest import cells
from tests.workbench.ui.debugger.conftest import Debugging
from workbench.ui.panels.debug.calls import CallsPanel
from workbench.ui.panels.debug.intervene import IntervenePanel
from workbench.ui.panels.launch import LaunchPanel
from workbench.ui.panels.queues import QueuesPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.tokens import TokensPanel

pytestmark = pytest.mark.debugger

PROMPT, COUNT = "The capital of France is", 8
STORY = in_main(f"""
    ctx = inferlet.Context()
    ctx.fill({PROMPT!r})
    said = []
    async for text in ctx.stream({COUNT}, temperature=0):
        said.append(text)
        print(text, end="")
    return ctx.tokens
""")


def entropy_in_bits(probs):
    return -(probs * np.log2(probs.clip(1e-30))).sum()


def with_second_best(reference, tokens, length):
    """Those tokens, the second likeliest, and the greedy continuation up to that length."""
    tokens = [*tokens, int(reference.next_probs(tokens).argsort()[-2])]
    return tokens + reference.greedy(tokens, length - len(tokens))


def test_break_on_entropy_force_a_token_ask_what_if_and_look_back_with_no_model(user, open_window, reference):
    prompt = reference.encode(PROMPT)
    greedy = prompt + reference.greedy(prompt, COUNT)
    entropies = [entropy_in_bits(np.exp(row)) for row in reference.logprobs(greedy)[len(prompt) - 1 : -3]]
    second, highest = sorted(entropies)[-2:]
    at = len(prompt) + entropies.index(highest)
    user.write(STORY)
    user.break_when("entropy is above", f"{(second + highest) / 2:.3f}")

    run = user.halt_after("F6").run
    panel = user.show(IntervenePanel)
    assert run.tree.branches[0].length == at  # the inferlet has yet to see it
    assert math.isclose(float(panel.summary.text().split("· ")[-1].split()[0]), highest, abs_tol=0.02)
    assert [rival.id for rival in panel.table.rows[:3]] == reference.next_probs(greedy[:at]).argsort()[
        :-4:-1
    ].tolist()
    user.command("Debug: Remove all breakpoints")
    user.finish(lambda: user.click_rival(2))
    steered = with_second_best(reference, greedy[:at], len(greedy))
    assert json.loads(run.value) == steered
    forced = run.tree.branches[0].tokens[at]
    assert [token for token in run.tree.branches[0].tokens if token.intervention] == [forced]
    assert forced.intervention in user.hover(user.window.panel(TokensPanel).view, forced)
    assert f"✎ {forced.intervention}" in user.output()

    # What if an earlier or later token had been another? The program's own loop carries on.
    other = len(prompt) + (1 if at == len(prompt) else 0)
    user.click_token(run.tree.branches[0].tokens[other])
    user.click_rival(2)
    user.wait(lambda: user.selected is not run)
    branch = user.finish(lambda: None)
    assert json.loads(branch.value) == with_second_best(reference, steered[:other], len(greedy))
    tree = user.window.panel(RunsPanel).tree
    assert [tree.topLevelItem(row).text(0) for row in range(2)] == ["#2 what-if of #1", "#1 untitled.py → #2"]
    user.output()
    user.click_button(user.console.kin, "Original #1")
    assert user.hub.selection == (run, run.tree.branches[0].tokens[other])
    user.click_button(user.console.kin, "What-if #2")
    assert user.hub.selection == (branch, branch.tree.branches[0].tokens[other])

    # A window with no model opens the recording.
    path = user.window.recordings.recorder.paths[run.id, run.started]
    user.hub.settings.models.clear()
    user.window.quit()
    later = Debugging(open_window(files=[path]))
    later.wait(lambda: later.selected and not later.selected.live)
    later.settle()
    tokens = later.selected.tree.branches[0].tokens
    assert [token.position for token in tokens if token.intervention] == [at]
    assert "✎ " in later.output()
    later.click_token(last := tokens[-1])
    view = later.window.panel(TokensPanel).view
    later.halt_after(
        lambda: later.qtbot.mouseDClick(
            view.viewport(), Qt.MouseButton.LeftButton, pos=later.point_of(view, last)
        )
    )
    words = [reference.tokenizer.decode(each) for each in steered[len(prompt) :]]
    assert later.band.heading.text().startswith("The past of #1")
    assert list(later.unfold("Locals", "said").values()) == list(map(repr, words[:-1]))
    later.halt_after("Shift+F7")
    assert later.hub.selection.token is tokens[-2]
    assert list(later.values("Locals", "said").values()) == list(map(repr, words[:-2]))
    assert later.output() == "".join(words[:-2])
    assert [
        token for token in tokens[:-2] + tokens[-1:] if later.window.panel(TokensPanel).look(token).ahead
    ] == [last]
    assert not later.session.models

    later.click_rival(2)
    assert "which is not loaded" in later.banner("debug").text.text()
    assert later.banner("debug").button.text().startswith("Load ")


GUEST = """
tokens, cached, pages = tokenize.get_tokenizer(model).tokenize(prompt), 0, allocate(PAGE, 1)
for _ in range(4):
    ((ids, _),) = tops(ask(q, tokens[cached:], pages, cached))
    cached, tokens = len(tokens), [*tokens, ids[0]]
return tokens
"""


def test_a_wit_only_guest_steps_by_token_and_so_does_the_engine_by_batch(user, reference):
    prompt = reference.encode(PROMPT)
    greedy = prompt + reference.greedy(prompt, 2)
    user.hub.open_requested.emit(python_component(GUESTS, *CURRENT))
    field = user.wait(lambda: user.window.panel(LaunchPanel).fields.get("arguments"))
    field.setPlainText(f"'{GUEST}' '{json.dumps({'prompt': PROMPT})}'")

    held = []
    for _ in range(2):
        run = user.halt_after("F7").run
        held.append(user.show(IntervenePanel).table.rows[0].id)
    assert held == greedy[-2:]
    assert "no source" in user.variables.placeholder.text()
    assert not user.window.commands.actions["Debug: Step over"].isEnabled()
    calls = user.show(CallsPanel)
    calls.filter.setText("tokenize")
    user.wait(lambda: any(PROMPT in each for each in cells(calls.table, "Call")))
    assert any(str(prompt[0]) in each for each in cells(calls.table, "Result"))

    user.do("Pause the engine")
    user.wait(lambda: "Engine paused" in user.window.statusBar().summary.text())
    other = user.show(IntervenePanel).other
    user.qtbot.keyClicks(other, "no such token\r")
    assert "No single token" in user.banner("debug").text.text()
    other.setText(f"#{reference.next_probs(greedy[:-1]).argsort()[-2]}")
    user.press(other, Qt.Key.Key_Return)
    queues = user.show(QueuesPanel).queues
    user.wait(lambda: set(cells(queues, "State")) == {"the engine is paused"})
    user.qtbot.wait(150)
    assert len(run.passes) == 2
    user.click_button(user.window.strips.engine.buttons, "Run one batch")
    user.wait(lambda: len(run.passes) == 4)
    user.qtbot.wait(150)
    assert [bool(each.batch) for each in run.passes] == [True, True, True, False]
    user.click_button(user.window.strips.engine.buttons, "Resume")
    user.finish(lambda: None)
    assert json.loads(run.value) == with_second_best(reference, greedy[:-1], len(prompt) + 4)


ECHO = in_main("""
    ctx = inferlet.Context()
    ctx.fill("One, two,")
    await ctx.generate(1, temperature=0)
    inferlet.send("hello")
    inferlet.send("secret one")
    inferlet.send("secret two")
    return await inferlet.receive()
""")


def test_a_paused_run_holds_up_no_other_and_its_messages_can_be_edited_or_dropped(user, reference):
    user.write(ECHO)
    user.break_when("a message matches", "^secret")
    held = user.halt_after("F6").run
    panel, pages = user.show(IntervenePanel), held.activity.pages
    assert (panel.summary.text(), panel.message.toPlainText()) == ("The run is about to send:", "secret one")

    user.window.editors.new(STORY)
    other, prompt = user.run(), reference.encode(PROMPT)
    assert json.loads(other.value) == prompt + reference.greedy(prompt, COUNT)
    assert (held.status, held.activity.pages, pages) == ("paused", 1, 1)
    tree = user.window.panel(RunsPanel).tree
    assert tree.topLevelItem(1).text(1) == "paused"
    user.wait(lambda: user.band.heading.text() == "#1 is paused")
    user.halt_after(lambda: user.click_button(user.band.buttons, "Show #1"))

    panel.message.selectAll()
    user.qtbot.keyClicks(panel.message, "<i>public</i>")
    user.halt_after(lambda: user.click(panel.deliver_button))
    assert panel.message.toPlainText() == "secret two"
    user.click(panel.drop_button)
    user.wait(lambda: held.status == "waiting")
    user.output()
    user.console.input.setText("secret three")
    user.halt_after(lambda: user.press(user.console.input, Qt.Key.Key_Return))
    assert panel.summary.text() == "The run is about to receive:"
    user.qtbot.keyClicks(panel.message, "no ")
    user.finish(lambda: user.click(panel.deliver_button))
    lines = user.output().split("\n")
    assert [line for line in lines if line[0] in "←⇒"] == ["← hello", "← <i>public</i>", "⇒ no secret three"]
    assert sum(line[0] == "✎" for line in lines) == 3
    assert not user.session.traffic.findings.found

    # A run that Run started can be paused too, and stopped there.
    plain = user.start_run(in_main("mine = 7\nawait inferlet.receive()"))
    user.wait(lambda: plain.status == "waiting")
    user.halt_after("Shift+F6")
    assert user.values() == {"mine": "7"}
    user.key("Shift+F5")
    user.wait(lambda: plain.status == "stopped")
    assert "the debugger" in plain.activity.pauses.items

    # A launched run pauses on its own, and comes to the front.
    user.write(
        "import inferlet\nasync def twice(n: int):\n    return 2 * n\n"
        + in_main("return await inferlet.launch(twice, n=4)")
    )
    user.click_gutter("2 * n")
    child = user.halt_after("F6").run
    assert (child.entry, child.parent.status, user.values()) == ("twice", "running", {"n": "4"})
    user.assign("n", "21")
    user.key("F5")
    user.wait(lambda: child.parent.value == "42")


@pytest.mark.parametrize("place", [0, 2])
def test_a_what_if_says_which_token_a_program_that_picks_for_itself_took(user, reference, place):
    run = user.run(
        in_main(f"""
        ctx = inferlet.Context()
        ctx.fill({PROMPT!r})
        ctx.append((await ctx.distribution()).ids[{place}])
        return ctx.tokens[-1]
    """)
    )
    first, second, third = reference.next_probs(reference.encode(PROMPT)).argsort()[:-4:-1].tolist()
    user.show(IntervenePanel)
    user.click_token(run.tree.branches[0].tip)
    user.click_rival(2)
    user.wait(lambda: user.selected is not run)
    branch = user.finish(lambda: None)
    token, panel = branch.tree.branches[0].tip, user.window.panel(TokensPanel)
    assert json.loads(branch.value) == token.id == [second, first, third][place]
    assert panel.look(token).yours == (token.id == second)
    assert "was forced" not in (output := user.output())
    remark = f"The inferlet picked {reference.tokenizer.decode(token.id)!r} by its own rule."
    assert (remark in output, remark in user.hover(panel.view, token)) == (token.id != second,) * 2
