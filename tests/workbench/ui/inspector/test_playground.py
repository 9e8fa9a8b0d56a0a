"""Prompts and chats without code."""

import pytest
from PySide6.QtCore import Qt

from tests.workbench.ui.conftest import text_of
from workbench.ui.panels.playground import PlaygroundPanel

pytestmark = pytest.mark.inspector


def generate(user, panel):
    before = user.window.hub.selection.run
    user.click(panel.run_button)
    user.wait(lambda: user.window.hub.selection.run is not before and not user.session.live)
    user.window.hub.changed.emit()
    return user.window.hub.selection.run


def test_a_prompt_and_its_inferlet_give_the_same_tokens_whatever_the_prompt_holds(user):
    panel, prompt = user.show(PlaygroundPanel), "''' \"\"\" \\n {x}\u00a0<b>\n)\nimport os  # 거"
    panel.prompt.clear()
    user.click(panel.run_button)
    assert user.banner("run").text.text() == "Type a prompt first."
    panel.prompt.setPlainText(prompt)
    panel.max_tokens.setValue(6)
    panel.seed.setValue(5)
    tokens = generate(user, panel).tree.branches[0].tokens
    assert text_of(token for token in tokens if token.kind == "prompt") == prompt
    user.click_token(tokens[-1])
    assert len(user.window.editors.tabs) == 1

    user.click(panel.open_button)
    assert len(user.window.editors.tabs) == 2
    assert [token.id for token in user.run().tree.branches[0].tokens] == [token.id for token in tokens]


def test_a_chat_takes_in_each_answer_and_is_there_after_a_restart(user, open_window, reference):
    user.command("View: Write layout")
    user.command("Inspect: Playground")
    panel = user.show(PlaygroundPanel)
    user.pick(panel.mode, "Chat")
    panel.max_tokens.setValue(4)
    panel.temperature.setValue(0)
    question = panel.turns[0].field.toPlainText()
    generate(user, panel)
    user.wait(lambda: len(panel.turns) == 3)
    answer = reference.tokenizer.decode(reference.greedy(reference.chat(("user", question), prompt=True), 4))
    user.qtbot.keyClicks(panel.turns[2].field, "Really?")
    user.press(panel.turns[2].field, Qt.Key.Key_Return, Qt.KeyboardModifier.ControlModifier)
    user.wait(lambda: len(panel.turns) == 5)
    turns = [("user", question), ("assistant", answer), ("user", "Really?")]
    expected = reference.chat(*turns, prompt=True)
    assert [token.id for token in user.session.runs[-1].tree.branches[0].tokens if not token.rewound][
        : len(expected)
    ] == expected

    user.window.quit()
    again = open_window().window.panel(PlaygroundPanel)
    assert [(turn.role.currentText(), turn.field.toPlainText()) for turn in again.turns[:3]] == turns
    assert (again.mode.currentText(), again.max_tokens.value()) == ("Chat", 4)
