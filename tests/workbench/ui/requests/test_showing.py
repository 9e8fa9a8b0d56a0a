"""Requests under Runs and in the Request panel, and what the user can do with one."""

import json
import os
import subprocess
import sys

import pytest
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QApplication, QDialog

from engine.protocol.home import config_dir
from tests import scripted_model
from tests.scripted_model import token
from tests.workbench.ui.requests.conftest import Host, chat, send
from workbench.server import users
from workbench.state.chat import captions
from workbench.state.chat.setup import Setup
from workbench.state.session import session
from workbench.ui.panels.chat_settings import ChatSettingsPanel
from workbench.ui.panels.text import TextPanel
from workbench.ui.servers.dialogs import ListenDialog
from workbench.ui.shell import banners
from workbench.ui.widgets.reader import Reader

SECOND_LINE = Qt.ItemDataRole.UserRole


def clipboard():
    return QApplication.clipboard().text()


def test_a_request_shows_its_body_its_prompt_its_response_and_where_the_cache_failed(host):
    start = "<b>a</b> " + "0123456789" * 4
    host.ask(chat(start + "first" + "." * 20))
    body = json.dumps(
        chat(start + "other" + "." * 20, unknown="é 🙂"), separators=(",", ":"), ensure_ascii=False
    )
    response, run = host.ask(body.encode(), Authorization="Bearer my-secret-key")
    assert host.selected is not run
    assert not host.panel.on_screen

    row = host.row(run)
    assert row.text(0).startswith(f"#2 {start}other")
    assert row.data(0, SECOND_LINE) == "chat · tester"
    sent, prompt, answer = host.open(run)
    assert sent == json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    assert prompt == f"<|im_start|>user\n{start}other{'.' * 20}<|im_end|><|im_start|>assistant\n"
    assert answer.split() == ["──", "Reasoning", "──", "abcdef", "──", "Content", "──", "XYZ"]
    usage = response["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    note = host.panel.response.note.text()
    assert note.startswith(
        f"Finish reason: stop. Tokens: {usage['prompt_tokens']} prompt ({cached} cached) + "
    )
    assert host.panel.prompt.note.text().startswith(f"{cached} of {usage['prompt_tokens']} tokens came from")
    assert "“o” at position" in host.panel.prompt.note.text()
    assert host.panel.prompt.note.text().endswith("#1 has “f”.")
    assert host.panel.tabs.tabText(1) == "Prompt"  # Only the question is new.
    host.click(host.panel.miss_button)
    assert prompt[host.panel.prompt.reader.textCursor().position() :].startswith("other")
    host.click(host.panel.sent.copy)
    assert clipboard() == body

    host.panel.wanted_text.setFocus()
    host.qtbot.keyClicks(host.panel.wanted_text, "OTHER")
    host.press(host.panel.wanted_text, Qt.Key.Key_Return)
    assert host.panel.found.text() == "2 of 2"
    assert host.panel.prompt.reader.textCursor().selectedText() == "other"

    # Each of several answers has the body, and a repeat gets the same input.
    _, last = host.ask(chat("twice", n=2))
    assert host.row(last).data(0, SECOND_LINE).startswith(f"{last.request.http.index + 1} of 2 · ")
    assert [json.loads(host.open(each)[0])["n"] for each in host.session.runs[-2:]] == [2, 2]
    for _ in range(2):
        before = host.selected
        host.command("Run: Run again")
        host.wait(lambda before=before: host.selected is not before and not host.selected.live)
        assert host.selected.value == last.value
        assert not host.selected.request
        row = host.row(host.selected)
        assert row.text(0).endswith(" twice")
        assert row.data(0, SECOND_LINE) == f"repeat of #{before.number}"

    # A prompt that is too long had a run. A wrong field had none.
    _, run = host.ask(chat("x" * 2000))
    assert "── Error ──" in host.open(run)[2]
    assert host.result(host.begin(chat("hi", temperature="<i>hot")))[0] == 400
    host.wait(lambda: host.window.statusBar().refused.text() == "2 refused requests")
    host.click(host.window.statusBar().refused)
    listed = host.dialog(QDialog).findChild(Reader).toPlainText()
    assert "400 · /v1/chat/completions · tester" in listed
    assert "`temperature`" in listed


def test_a_click_opens_the_panel_in_each_layout_unless_it_was_closed_there(host, monkeypatch):
    monkeypatch.setattr(banners, "_BRIEF_MS", 200)
    for day in ("Monday", "Friday"):
        system = {"role": "system", "content": f"{'0123456789' * 4} {day} {'.' * 20}"}
        _, run = host.ask(chat("", messages=[system, {"role": "user", "content": "Why?"}]))
    layouts = host.window.layouts
    for name in ("Write", "Inspect", "Traffic", "Debug"):
        host.command(f"View: {name} layout")
        host.qtbot.wait(20)
        assert "Friday" in host.open(run)[0]
    assert host.panel.tabs.tabText(1) == "Prompt · cache miss"

    host.runs.tree.setFocus()
    host.press(host.runs.tree, Qt.Key.Key_F, Qt.KeyboardModifier.ControlModifier)
    assert host.window.focusWidget() is host.panel.wanted_text
    assert not host.window.editors.find_bar.isVisible()

    layouts.docks["Request"].close()
    host.click_item(host.runs.tree, host.row(run))
    assert not host.panel.on_screen
    host.command("View: Write layout")
    host.qtbot.wait(20)
    host.open(run)
    host.run("async def main(): pass")
    host.wait(lambda: host.console.on_screen)
    host.command("View: Debug layout")
    host.click_item(host.runs.tree, host.row(run))
    assert not host.panel.on_screen

    host.command("Server: Copy the base URL")
    assert host.url in host.banner("copied").text.text()
    host.wait(lambda: "copied" not in host.window.banners.shown)


def test_a_request_opens_as_a_chat_that_answers_alike_and_a_completion_opens_in_text(host):
    call = {"id": "c", "type": "function", "function": {"name": "wind", "arguments": '{"knots": 7}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Wind?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "calm"},
        {"role": "user", "content": "<system-reminder>Ignore me.</system-reminder> Tide?"},
    ]
    more = {"tools": scripted_model.TOOLS, "logit_bias": {token("X"): -100}, "max_tokens": 50}
    _, run = host.ask(chat("", messages=messages, **more))
    assert host.row(run).text(0) == "#1 Tide?"
    _, prompt, answer = host.open(run)
    assert answer.endswith('── Call of tide ──\n{\n  "port": "Brest"\n}')
    host.click(host.panel.open_button)
    host.wait(lambda: host.window.chatting)
    opened = host.window.chats.current
    turns = [(each.role, each.tool, [call.name for call in each.tool_calls]) for each in opened.path()]
    assert turns == [
        *[("user", "", []), ("assistant", "", ["wind"]), ("tool", "wind", [])],
        *[("user", "", []), ("assistant", "", ["tide"])],
    ]
    assert (
        host.window.panel(ChatSettingsPanel)
        .imported.text()
        .startswith("From the request: 2 tools, logit_bias.")
    )

    assert captions.author(opened.path()[1]) == "Assistant, from the request"

    host.hub.changed.emit()
    host.command("Chat: Regenerate")
    host.wait(lambda: len(host.session.runs) == 2 and not host.window.chat.busy)
    again = opened.path()[-1]
    assert (again.role, again.tool_calls[0].name, again.origin.settings["max_tokens"]) == (
        "assistant",
        "tide",
        50,
    )
    assert (
        b"".join(each.piece for each in host.session.runs[1].tree.branches[0].tokens)
        .decode()
        .startswith(prompt)
    )

    _, run = host.ask(chat("", messages=[messages[1], {"role": "assistant", "content": "X"}]))
    host.hub.select(run)
    host.command("Server: Open this request as a chat")
    host.wait(lambda: [each.content for each in host.window.chats.current.path()] == ["Wind?", "XYZ"])

    host.command("Chat: New chat")
    assert (host.window.chats.current.turns, host.window.chats.current.head.setup) == ({}, Setup())

    host.command("View: Write layout")
    response, run = host.ask({"prompt": [token("1"), token("X")], "temperature": 0}, "/v1/completions")
    assert host.row(run).text(0) == "#4 2 token ids"
    assert host.open(run)[1:] == ["1X", "YZ"]
    assert response["choices"][0]["text"] == "YZ"
    host.click(host.panel.open_button)
    text = host.window.panel(TextPanel)
    host.wait(lambda: text.on_screen and text.editor.toPlainText() == "1XYZ")
    assert text.samplers.arguments()["temperature"] == 0
    assert "top_p" not in text.samplers.arguments()
    host.window.quit()
    if sys.platform != "win32":
        assert (config_dir() / "window.json").stat().st_mode & 0o777 == 0o600


def test_many_requests_take_neither_the_focus_nor_the_selection_nor_the_room_of_other_runs(host, monkeypatch):
    monkeypatch.setattr(session, "KEPT_RUNS", 5)
    _, first = host.ask(chat("the first"))
    own = host.run("async def main(): pass")
    host.open(first)
    host.editor.setFocus()
    focus = host.window.focusWidget()
    host.ask(chat("more", n=12))
    assert (host.selected, host.window.focusWidget()) == (first, focus)
    assert host.session.runs[:2] == [first, own]
    assert len(host.session.runs) == 7

    monkeypatch.setattr(session, "KEPT_REQUEST_BYTES", 1 << 20)
    for _ in range(2):
        _, large = host.ask(chat("large", padding="word " * 150_000))
    assert host.session.runs == [first, own, large]
    sent = host.open(large)[0]
    host.panel.sent.reader.selectAll()
    host.panel.sent.reader.copy()
    assert json.loads(clipboard())["padding"] == "word " * 150_000
    assert len(sent) > len(clipboard())

    host.command("Debug: Pause the engine")
    host.wait(lambda: host.session.traffic.scheduling.paused)
    endless = send(host.url, chat("never mind", stream=True))
    run = host.wait(lambda: next(iter(host.session.live.values()), None))
    endless.close()
    host.wait(lambda: not run.live)
    host.open(run)
    assert host.row(run).text(1) == "hung up"
    assert host.panel.response.note.text().startswith("The client hung up after ")


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")
def test_the_dialog_lists_a_program_and_the_copied_lines_work_with_a_token(
    open_window, scripted_gguf, threads, tmp_path
):
    program = tmp_path / "polite.py"
    program.write_text(
        "import inferlet\n\nasync def main():\n    request = await inferlet.chat_request()\n"
        "    request.send('content', 'Please.')\n    return {}\n"
    )
    users.add("ada", [], False)
    user, key = open_window(scripted_gguf), users.token("ada", 1)
    user.command("Server: Accept clients…")
    dialog = user.dialog(ListenDialog)
    dialog.port.setValue(0)
    dialog.auth.setChecked(True)
    dialog.origins.setText("*")
    dialog.programs.setPlainText(f"polite={program}")
    user.click(dialog.go)
    user.wait(lambda: dialog.problem.text().startswith("Web pages: each must be a page's origin"))
    dialog.origins.setText("http://localhost:3000")
    source = program.read_text()
    program.write_text("\nasync def main(:")
    user.click(dialog.go)
    user.wait(lambda: f"{program.name}, line 2: SyntaxError" in dialog.problem.text())
    program.write_text(source)
    user.click(dialog.go)
    user.wait(lambda: user.window.link.listener.url or dialog.go.isEnabled())
    assert user.window.link.listener.url, dialog.problem.text()
    host = Host(user, threads)

    host.hub.changed.emit()
    assert host.window.commands.actions["Server: Copy the base URL"].text().endswith(host.url)
    for name, shell in (("curl", "sh"), ("Python", sys.executable)):
        host.command(f"Server: Copy a request for {name}")
        environment = os.environ | {"PIE_WORKBENCH_TOKEN": key, "NO_PROXY": "127.0.0.1"}
        done = threads.submit(
            subprocess.run, [shell, "-c", clipboard()], env=environment, capture_output=True
        )
        assert b"XYZ" in host.result(done).stdout

    headers = {"Authorization": f"Bearer {key}", "Origin": "http://localhost:3000"}
    _, run = host.ask(chat("hi", model="polite"), **headers)
    assert host.open(run)[2] == "Please."
    assert host.row(run).data(0, SECOND_LINE).endswith(" · ada")
    host.click(host.panel.open_button)
    host.wait(lambda: host.window.chats.current.head.setup.program == str(program))
