"""Chatting with a real model, through the real window."""

import os
import signal

import pytest
from PySide6.QtCore import Qt

from engine.protocol.values import ModelOptions
from tests import scripted_model
from tests.scripted_model import token
from tests.workbench.ui.chat.conftest import Chatter
from tests.workbench.ui.conftest import cells
from workbench.state.chat.picks import Candidate, unpack
from workbench.state.chat.store import ChatStore
from workbench.state.spelling import label
from workbench.state.workspace.samplers import CONTROLS
from workbench.ui.panels.distribution import DistributionPanel

QUESTION, SYSTEM = "Why is the sky blue?", "You are a physicist who answers patiently and at length."


def opening_with(text):
    template = scripted_model.TEMPLATES["tags"].replace("{{ opening }}", text)
    return ModelOptions(2048, threads=1, chat_template=template)


TAGS = opening_with(
    "{% if enable_thinking is defined %}<think>\n{{ '\n</think>\n\n' if not enable_thinking }}{% endif %}"
)


def prompt_of(chatter, turn):
    tokens = chatter.window.answers.run_of(turn).tree.branches[0].tokens
    return [each.id for each in tokens if not each.rewound][: turn.speed.prompt]


def test_a_chat_gives_the_tokens_of_transformers_through_cuts_rivals_and_edits(on_either_engine, reference):
    chatter = Chatter(on_either_engine, temperature=0, max_tokens=12)
    user, decode = chatter.user, reference.tokenizer.decode
    chatter.settings.system.setPlainText(SYSTEM)
    prompt = reference.chat(("system", SYSTEM), ("user", QUESTION), prompt=True)

    def is_greedy(before, ids):
        return reference.logits(before + ids)[len(before) - 1 : -1].argmax(1).tolist() == ids

    cut = chatter.ask(QUESTION)
    assert (len(cut.ids), cut.content) == (12, decode(cut.ids))
    assert "Cut off at the limit of 12 tokens." in chatter.reads(cut)
    assert "12 tokens · " in chatter.reads(cut)
    assert "tokens/s" in chatter.reads(cut)

    chatter.press(cut, "continue")
    whole = chatter.settle()
    expected = whole.ids
    assert is_greedy(prompt, expected)
    assert (len(expected), expected[:12], chatter.texts) == (24, cut.ids, [QUESTION, decode(expected)])
    assert len(chatter.view.chat.turns) == 2
    assert all(pick.rivals for pick in unpack(whole.picks))

    # The next turn computes its own tokens, and at most the rest of the page in which the last one ended.
    chatter.set(max_tokens=4)
    second = chatter.ask("Really?")
    turns = ("system", SYSTEM), ("user", QUESTION), ("assistant", decode(expected)), ("user", "Really?")
    later = reference.chat(*turns, prompt=True)
    assert prompt_of(chatter, second) == later
    assert 0 < chatter.computed(second) <= len(later) - len(prompt) - 24 + 16
    assert second.speed.reused == len(later) - chatter.computed(second)

    user.command("Chat: Colour tokens")
    chatter.press(whole, 3)
    table = chatter.transcript.rivals.table
    assert cells(table, "Token")[0] == "✓" + label(decode(expected[3:4]).encode())
    assert user.window.hub.selection.token.id == expected[3]
    rival = table.rows[2].id
    user.click_row(table, 2, 1)
    other = chatter.settle()
    assert other.ids[:-4] == [*expected[:3], rival]
    assert is_greedy(prompt + other.ids[:4], other.ids[4:])
    assert chatter.texts == [QUESTION, decode(other.ids)]
    assert [pick.yours for pick in unpack(other.picks)].index(True) == 3
    assert "2 / 2" in chatter.reads(other)
    chatter.press(other, "previous")
    assert chatter.path[1:] == [whole, chatter.path[2], second]

    edited = chatter.edit(chatter.path[0], "Name a fruit.", "go_on")
    assert prompt_of(chatter, edited) == reference.chat(
        ("system", SYSTEM), ("user", "Name a fruit."), prompt=True
    )
    assert len(chatter.path) == 2
    continued = chatter.edit(edited, "A fruit that I like is the", "go_on")
    assert continued.content.startswith("A fruit that I like is the ")
    chatter.press(chatter.path[0], "previous")
    chatter.edit(whole, "Because.", "save")
    assert chatter.texts == [QUESTION, "Because.", "Really?", second.content]


def test_stop_keeps_the_answer_and_its_run_can_be_inspected_debugged_and_opened(
    open_window, quantized_gguf, tmp_path
):
    chatter = Chatter(user := open_window(quantized_gguf), temperature=0, max_tokens=2)
    chatter.ask("Hello")
    chatter.set(max_tokens=1000)
    chatter.send("Write a long story about a lighthouse.")
    user.wait(lambda: len(chatter.texts[-1]) > 20)
    assert chatter.view.send_button.text() == "Stop"
    saved = user.wait(  # This is what a crash would leave.
        lambda: (
            (chat := ChatStore().read(chatter.view.chat.head.id))
            and (turn := chat.turns.get(chatter.path[-1].id))
            and turn.content
            and turn
        )
    )
    assert (saved.ending, all(pick.rivals for pick in unpack(saved.picks))) == ("unfinished", True)
    assert b"".join(pick.piece for pick in unpack(saved.picks)).decode().strip() == saved.content.strip()
    user.press(chatter.view.field, Qt.Key.Key_Escape)
    stopped = chatter.settle()
    assert user.session.runs[-1].status == "stopped"
    assert "Stopped." in chatter.reads(stopped)
    assert b"".join(pick.piece for pick in unpack(stopped.picks)).decode().strip() == stopped.content.strip()

    chatter.set(max_tokens=3)
    chatter.press(stopped, "continue")
    longer = chatter.settle()
    assert (longer.ids[:-3], longer.speed.tokens) == (stopped.ids, 3)
    assert chatter.computed(longer) <= 16

    source = """
        import inferlet
        async def main():
            (await inferlet.chat_request()).context()
            return "Done"
    """
    chatter.answer_with(tmp_path / "wrong.py", source)
    chatter.press(longer, "continue")
    kept = chatter.settle()
    assert (kept.content, kept.origin, kept.picks) == (longer.content, longer.origin, longer.picks)
    assert ("request.send" in kept.note, "request.finish" in kept.note, "JSON" in kept.note) == (
        True,
        True,
        False,
    )
    chatter.settings.program.show_path("")

    chatter.set(temperature=2, max_tokens=6)
    chatter.press(kept, "regenerate")
    hot = chatter.settle()
    chatter.more(hot, "Traffic of its run")
    assert (user.window.hub.settings.layout, user.window.hub.selection.run) == (
        "Traffic",
        user.session.runs[-1],
    )
    user.command("View: Chat layout")
    chatter.more(hot, "Open as inferlet")
    assert user.editor.isVisible()
    run = user.run()
    assert [each.id for each in run.tree.branches[0].tokens if each.kind == "generated"] == hot.ids

    user.command("View: Chat layout")
    user.command("Debug: Debug")
    halted = user.wait(lambda: user.window.debugger.halted)
    assert (halted.run.program, user.editor.name, user.editor.isVisible()) == ("assistant.py",) * 2 + (True,)
    assert user.window.answers.status(chatter.path[-1]) == "Paused in the debugger"
    user.wait(user.window.commands.actions["Debug: Continue"].isEnabled)
    user.command("Debug: Continue")
    assert chatter.settle().ending in ("length", "stop")
    assert len(chatter.view.chat.children(chatter.path[2].id)) == 3


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    scripted_model.write(path := tmp_path_factory.mktemp("scripted") / "scripted.gguf")
    return path


def test_thinking_folds_and_a_rival_can_lead_to_a_call_or_end_the_turn(open_window, scripted, tmp_path):
    chatter = Chatter(user := open_window(scripted, flags=TAGS))
    (tools := tmp_path / "tools.py").write_text("def tide(port: str) -> str:\n    return port + ' 4.2 m'\n")
    chatter.settings.tools_file.show_path(str(tools))
    chatter.view.colour.setChecked(True)

    def pick(turn, piece, rival, table=chatter.transcript.rivals.table):
        chatter.press(turn, turn.ids.index(token(piece)))
        user.click_row(table, [each.id for each in table.rows].index(token(rival)), 1)
        return chatter.settle()

    first = chatter.ask("Hi")
    assert (first.reasoning, first.content, first.ending) == ("abcdef", "XYZ", "stop")
    assert "abcdef" not in chatter.reads(first)
    last = pick(first, "X", "<tool_call>")
    _, calling, result, _ = chatter.path
    assert 'tide(port="Brest")' in chatter.reads(calling)
    assert (calling.reasoning, result.content, last.content) == ("abcdef", "Brest 4.2 m", "XYZ")

    chatter.press(calling, "previous")
    chatter.press(first, "fold")
    ended = pick(first, "d", scripted_model.STOP, user.show(DistributionPanel).table)
    assert (ended.reasoning, ended.content, ended.ending) == ("abc", "", "stop")

    user.command("View: Distribution")
    for typed, thought in (("0", ""), ("", "abcdef")):
        chatter.settings.budget.setText(typed)
        user.command("Chat: Regenerate")
        assert (chatter.settle().reasoning, chatter.texts[-1]) == (thought, "XYZ")
    chatter.settings.budget.setText("2")
    user.command("Chat: Regenerate")
    assert (chatter.settle().reasoning, chatter.texts[-1]) == ("ab", "XYZ")
    user.pick(chatter.settings.thinking, "Off")
    user.command("Chat: Regenerate")
    assert (chatter.settle().reasoning, chatter.texts[-1]) == ("", "XYZ")
    chatter.more(chatter.path[-1], "Delete…")
    user.agree()
    user.wait(lambda: chatter.path[-1].reasoning == "ab")

    # An answer goes on as it began, whatever the switch says by then.
    chatter.set(max_tokens=2)
    user.command("Chat: Regenerate")
    cut = chatter.settle()
    user.pick(chatter.settings.thinking, "On")
    chatter.press(cut, "continue")
    whole = chatter.settle()
    assert (cut.content, whole.reasoning, whole.content) == ("XY", "", "XYZ")
    shorter = pick(whole, "Z", scripted_model.STOP)
    assert (shorter.reasoning, shorter.content) == ("", "XY")
    chatter.press(shorter, "previous")

    # Only the answer to a question has to call. The closed turn stays an answer under the other switch.
    user.pick(chatter.settings.calls, "Must call a tool first")
    chatter.set(max_tokens=60)
    tools.write_text("def tide() -> str:\n    return '4.2 m'\n")
    last = chatter.ask("Tide?")
    calling, result, _ = chatter.path[3:]
    assert (len(calling.tool_calls), result.content, last.content) == (1, "4.2 m", "XYZ")
    prompt = b"".join(each.piece for each in user.window.answers.run_of(last).tree.branches[0].tokens)
    assert b"Hi<|im_end|><|im_start|>assistant\nXYZ<|im_end|>" in prompt


def test_two_models_answer_side_by_side_and_the_chat_goes_on_from_the_chosen_one(open_window, tiny, scripted):
    chatter = Chatter(user := open_window(tiny, second=scripted, flags=TAGS), temperature=0, max_tokens=5)
    user.wait(lambda: len(user.session.models) == 2)
    first_name, second_name = user.session.models
    chatter.settings.pair.click()
    chatter.settings.refresh()
    user.pick(chatter.settings.model, second_name)
    chatter.set(max_tokens=11)
    left = chatter.ask("Name a colour.")
    right = chatter.view.chat.partner(left)
    assert [(turn.origin.model, turn.speed.tokens) for turn in (left, right)] == [
        (first_name, 5),
        (second_name, 11),
    ]
    assert f"{CONTROLS['max_tokens'].label} 11" in chatter.reads(right)
    one, other = (chatter.transcript.card_of(turn.id).rect for turn in (left, right))
    assert (one.top(), one.right() < other.left()) == (other.top(), True)

    chatter.press(left, "regenerate")
    again = chatter.settle()
    chatter.press(right, "choose")
    assert chatter.view.chat.rows()[1] == ((again.id,), (right.id,))
    last = chatter.ask("Another.")
    assert chatter.path[1] == right
    tokens = chatter.window.answers.run_of(last).tree.branches[0].tokens
    assert "XY<|im_end|>" in b"".join(each.piece for each in tokens).decode(
        errors="replace"
    )  # as text, not as ids


@pytest.mark.slow
def test_a_later_window_opens_in_the_chat_and_loads_its_model_when_it_is_asked(open_window, tiny, scripted):
    chatter = Chatter(user := open_window(tiny, second=scripted, flags=TAGS))
    user.wait(lambda: len(user.session.models) == 2)
    chatter.settings.refresh()
    user.pick(chatter.settings.model, "scripted")
    user.pick(chatter.settings.thinking, "Off")
    chatter.set(max_tokens=2)
    cut = chatter.ask("Hi")
    user.window.quit()

    user = open_window(tiny, flags=opening_with("<think>\n"))
    user.wait(lambda: user.window.editors.tabs and user.window.chat.chat.turns and user.session.models)
    assert user.window.chat.isVisible()
    chatter = Chatter(user)
    assert chatter.settings.model.currentText() == "scripted (not loaded)"
    # This template opens the thinking, so the old tokens would count as thoughts.
    user.window.answers.go_on_from(chatter.view.chat, cut, 1, Candidate(token("Z"), b"Z", 0))
    assert (chatter.settle().reasoning, chatter.texts[-1]) == ("", "XZ")
    chatter.press(chatter.path[-1], "previous")
    chatter.press(cut, "continue")
    assert (chatter.settle().reasoning, chatter.texts[-1]) == ("", "XYZ")
    assert list(user.session.models) == ["tiny", "scripted"]


@pytest.mark.slow
def test_an_answer_survives_the_engines_death_and_goes_on_in_the_next(open_window, quantized_gguf):
    chatter = Chatter(user := open_window(quantized_gguf), temperature=0)
    chatter.send("Count from 1 to 500, with commas between.")
    user.wait(lambda: len(chatter.texts[-1]) > 10)
    os.kill(user.window.link.pid, signal.SIGKILL)
    failed = chatter.settle()
    assert "stopped unexpectedly" in chatter.reads(failed)
    chatter.set(max_tokens=3)
    chatter.press(failed, "continue")
    assert chatter.settle().ids[:-3] == failed.ids != []


@pytest.mark.slow
def test_a_long_chat_keeps_few_runs_and_computes_only_its_new_tokens(open_window, quantized_gguf):
    chatter = Chatter(user := open_window(quantized_gguf), temperature=0.8, max_tokens=20)
    for number in range(25):
        turn = chatter.ask(f"Name animal number {number}.")
        assert not number or chatter.computed(turn) <= 16 + 20
    assert turn.speed.prompt > 500
    assert len(user.session.runs) == 20
