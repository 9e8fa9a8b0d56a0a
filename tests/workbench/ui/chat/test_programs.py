"""The user's own programs and tools, and how what they send is shown."""

import json

import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtWidgets import QApplication, QMessageBox

from tests.workbench.ui.chat.conftest import Chatter

ANSWER = (
    "# Title\n\nSome **bold** <b>text</b> 😀 &amp; ![cat](cat.png)\n\n1. one\n2. two\n\n"
    "```python\nprint('<i>')\n```\n\n| a | b |\n|---|---|\n| 1 | 2 |"
)
SCRIPTED = f"""
    import json, inferlet
    async def main():
        request = await inferlet.chat_request()
        last = request.messages[-1]
        if last["role"] == "tool":
            seen = [request.messages[1:], request.tools[0]["function"]["name"], request.template, request.settings]
            request.send("content", json.dumps(seen))
        elif last["content"] == "call":
            request.send("tool_call", {{"name": "add", "arguments": {{"a": 2, "b": 3}}}})
            request.send("tool_call", {{"name": "add", "arguments": {{"a": "two"}}}})
            return {{"finish_reason": "tool_calls"}}
        elif last["content"] == "fail":
            raise ValueError("no <b>luck</b>")
        elif last["content"] == "fail\\n\\nbreach":
            inferlet.send("hello")
        else:
            request.send("reasoning", "Let me see.")
            for character in {ANSWER!r}:
                request.send("content", character)
        return {{"finish_reason": "stop"}}
"""


def test_a_users_program_answers_with_thinking_markdown_and_tools(open_window, tiny, tmp_path):
    chatter = Chatter(user := open_window(tiny))
    chatter.answer_with(tmp_path / "mine.py", SCRIPTED)
    turn = chatter.ask("<img src=x> **mine**")
    assert chatter.reads(chatter.path[0]).startswith("<img src=x> **mine**")
    lines = [
        "Title",
        "Some bold <b>text</b> 😀 &amp; cat (cat.png)",
        "1.",
        "one",
        "2.",
        "two",
        "print('<i>')",
    ]
    assert chatter.reads(turn).split("\n")[:11] == [*lines, "a", "b", "1", "2"]
    assert ("Thought for 3 words" in chatter.reads(turn), "Let me see." in chatter.reads(turn)) == (
        True,
        False,
    )
    chatter.press(turn, "fold")
    assert chatter.reads(turn).startswith("Let me see.\nTitle")
    chatter.press(turn, "copy code")
    assert QApplication.clipboard().text() == "print('<i>')"
    chatter.press(turn, "copy")
    assert QApplication.clipboard().text() == ANSWER

    card, rect = chatter.transcript.card_of(turn.id)
    corner = (rect.topLeft() + card.parts[1].corner).toPoint()
    end, view = (
        corner + card.parts[1].prose.lines[3].corner.toPoint() + QPoint(200, 8),
        chatter.transcript.viewport(),
    )
    user.qtbot.mousePress(view, Qt.MouseButton.LeftButton, pos=corner + QPoint(0, 8))
    user.qtbot.mouseMove(view, end)
    user.qtbot.mouseRelease(view, Qt.MouseButton.LeftButton, pos=end)
    user.press(chatter.transcript, Qt.Key.Key_C, Qt.KeyboardModifier.ControlModifier)
    assert QApplication.clipboard().text() == f"Title\n\n{lines[1]}\n\n1. one"

    chatter.more(turn, "Show the raw text")
    assert chatter.reads(turn).startswith(f"Let me see.\n{ANSWER}\n")
    chatter.more(turn, "Show the raw text")
    chatter.press(turn, "fold")
    for words in ("ME SEE", "**bold**"):  # The fold hides the first, and Markdown the second.
        chatter.transcript.point_out(turn.id, words)
        assert chatter.transcript.selected_text == words.lower()
    chatter.more(turn, "Open its program")
    user.wait(lambda: user.window.editors.tabs and user.editor.name == "mine.py")
    user.command("View: Chat layout")

    assert "mine.py, line 14: ValueError: no <b>luck</b>" in chatter.reads(chatter.ask("fail"))
    assert "which a chat program may not" in chatter.reads(chatter.ask("breach"))

    user.command("Chat: New chat")
    (tools := tmp_path / "tools.py").write_text("def add(a: int, b: int) -> int:\n    return a + b\n")
    chatter.settings.tools_file.show_path(str(tools))
    user.pick(chatter.settings.thinking, "On")
    chatter.settings.budget.setText("64")
    messages, tool, template, settings = json.loads(chatter.ask("call").content)
    _, calls, result, refusal, _ = chatter.path
    assert "add(a=2, b=3)" in chatter.reads(calls)
    assert chatter.reads(result) == "5\nadd returned"
    assert "add failed" in chatter.reads(refusal)
    assert [each["role"] for each in messages] == ["assistant", "tool", "tool"]
    assert (messages[0]["tool_calls"][0]["arguments"], messages[1]["content"]) == ({"a": 2, "b": 3}, "5")
    assert (tool, template["enable_thinking"], settings["thinking_budget"]) == ("add", True, 64)

    # A later window asks before it runs the tools file.
    user.window.quit()
    tools.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    chatter = Chatter(user := open_window(tiny))
    user.wait(lambda: chatter.path)
    chatter.send("call")
    assert str(tools) in user.agree(QMessageBox.StandardButton.Cancel)
    assert "Nothing was run." in chatter.reads(chatter.settle())
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_model_that_keeps_calling_tools_has_to_wait_for_the_user(open_window, tiny, tmp_path):
    chatter = Chatter(open_window(tiny))
    source = """
        import inferlet
        async def main():
            (await inferlet.chat_request()).send("tool_call", {"name": "weekday", "arguments": {}})
            return {"finish_reason": "tool_calls"}
    """
    chatter.answer_with(tmp_path / "endless.py", source)
    last = chatter.ask("Go")
    assert [turn.role for turn in chatter.path] == ["user", *["assistant", "tool"] * 9, "assistant"]
    assert "There are no tools." in chatter.texts[2]
    assert "Call the tools" in chatter.reads(last)
    chatter.press(last, "continue")
    chatter.settle()
    assert len(chatter.path) == 40
