"""Debug incoming requests, on the window's own engine and on a server's."""

import pytest

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import HttpRequest, Program
from tests.workbench.server.support import Cable, remote
from tests.workbench.ui.chat.conftest import Chatter
from tests.workbench.ui.requests.conftest import Host, chat, post
from workbench.recordings import format, library
from workbench.remote.addresses import Target
from workbench.server import users


def content(result):
    status, response = result
    assert status == 200, response
    return response["choices"][0]["message"]["content"]


def test_a_request_stops_at_breakpoints_completes_on_continue_and_branches_into_a_what_if(host):
    host.debug_requests()
    line = host.break_at("ctx = request.context()")
    host.editor.go_to(1)
    host.qtbot.keyClicks(host.editor, "#")  # The server still runs the file as it is on disk.
    response = host.begin(chat("Stop here"))
    halted = host.wait(lambda: host.debugger.frames.halted)
    host.settle()
    assert halted.halt.line == line
    assert "request" in host.values()
    assert not response.done()
    assert host.editor.name == "assistant.py"
    assert len(host.window.editors.tabs) == 2
    run = host.finish(lambda: host.do("Continue"))
    assert content(host.result(response)) == "XYZ"

    host.command("Debug: Remove all breakpoints")
    host.break_when("the token drawn is", "Y")
    host.wait(lambda: host.window.requests.applied.breakpoints.model)
    response = host.begin(chat("And here"))
    host.wait(lambda: host.selected is not run and host.debugger.halted)
    host.open(host.selected)
    assert host.panel.response.note.text().endswith("The client waits.")
    host.command("Server: Debug incoming requests")
    assert content(host.result(response)) == "XYZ"
    assert content(host.result(host.begin(chat("Not here")))) == "XYZ"

    host.command("Debug: Remove all breakpoints")
    drawn = next(each for each in run.tree.branches[0].tokens if each.piece == b"Y")
    host.debugger.what_if(drawn, drawn.id + 1, "continue")
    host.wait(lambda: host.selected.origin and not host.selected.live)
    assert host.selected.status == "finished"
    assert host.selected.value != run.value


def test_a_chat_programs_module_stops_at_its_breakpoint_for_a_request_and_in_the_chat(host, tmp_path):
    (module := tmp_path / "greeting.py").write_text("def greet():\n    word = 'Hi: '\n    return word\n")
    host.debug_requests()
    code, greeting = "ctx = request.context()", "import greeting; request.send('content', greeting.greet())"
    host.editor.replace_text(host.editor.text.replace(code, f"{greeting}\n    {code}"))
    host.save("File: Save", program := tmp_path / "mine.py")
    host.click(host.banner("served").button)
    host.wait(lambda: "served" not in host.window.banners.shown)
    host.hub.open_requested.emit(module)
    host.wait(lambda: host.editor.path == module)
    tab = host.editor
    host.break_at("return word")
    response = host.begin(chat("Hi"))
    halt = host.wait(lambda: host.debugger.frames.halted).halt
    assert (halt.module, halt.line, host.editor, tab.arrow.line) == ("greeting.py", 3, tab, 3)
    host.finish(lambda: host.do("Continue"))
    assert content(host.result(response)) == "Hi: XYZ"

    tab.replace_text(tab.text.replace("Hi: ", "Unsaved: "))
    chatter = Chatter(host)
    chatter.settings.program.show_path(str(program))
    chatter.view.field.insertPlainText("Hi")
    assert host.halt_after("Debug").halt.module == "greeting.py"
    assert host.values() == {"word": "'Unsaved: '"}
    host.do("Continue")
    assert chatter.settle().content == "Unsaved: XYZ"


def test_a_saved_copy_of_the_chat_program_can_answer_and_a_dead_breakpoint_is_reported(host, tmp_path):
    host.debug_requests()
    code = "ctx = request.context()"
    host.editor.replace_text(host.editor.text.replace(code, f"request.send('content', 'Mine: ')\n    {code}"))
    line = host.break_at("Mine: ")
    assert host.banner("served").text.text().endswith(f"they cannot stop at line {line}.")
    host.save("File: Save", tmp_path / "mine.py")
    warning = "Requests run assistant.py, not mine.py, so they do not stop at its breakpoints."
    host.wait(lambda: host.banner("served").text.text() == warning)
    assert content(host.result(host.begin(chat("Hi")))) == "XYZ"

    host.click(host.banner("served").button)
    host.wait(lambda: "served" not in host.window.banners.shown)
    host.wait(lambda: host.window.statusBar().listening.text() == f"Listening on {host.url}, with mine.py")
    response = host.begin(chat("Hi"))
    assert host.wait(lambda: host.debugger.frames.halted).halt.line == line
    host.finish(lambda: host.do("Continue"))
    assert content(host.result(response)) == "Mine: XYZ"

    host.command("Server: Answer requests with the built-in program")
    assert host.banner("served").text.text() == warning
    assert content(host.result(host.begin(chat("Hi")))) == "XYZ"
    host.editor.replace_text("async def main(:")
    host.command("File: Save")
    host.wait(lambda: not host.editor.unsaved)
    host.command("Server: Answer requests with this file")
    assert "line 1: SyntaxError" in host.banner("serving").text.text()
    assert content(host.result(host.begin(chat("Hi")))) == "XYZ"


@pytest.mark.parametrize("quits", [False, True])
def test_a_paused_request_fails_when_the_window_ceases_to_listen_and_its_run_says_why(host, quits):
    host.debug_requests()
    host.break_at("ctx = request.context()")
    response = host.begin(chat("Hi"))
    run = host.wait(lambda: host.debugger.frames.halted).run
    if quits:
        host.window.quit()
    else:
        host.command("Server: Stop accepting clients")
    status, body = host.result(response)
    assert (status, body["error"]["code"]) == (503, "server_closed")
    if quits:
        (recorded,) = library.Library().requests()
        ends = [
            it for batch in format.read_batches(recorded.path) for it in batch if type(it) is events.RunEnded
        ]
        assert [each.reason for each in ends] == [body["error"]["message"]]
    else:
        host.wait(lambda: not run.live)
        host.open(run)
        assert (
            host.panel.response.note.text()
            == f"The run was stopped after 0 tokens. {body['error']['message']}"
        )


def test_on_a_server_a_window_sees_and_debugs_only_its_users_requests_and_none_outlasts_it(
    open_window, serve, scripted_gguf, threads
):
    for name in ("ada", "bob"):
        users.add(name, [], False)
    ada, bob = (users.token(name, 1) for name in ("ada", "bob"))
    server = serve(scripted_gguf, "--auth")
    direct = f"http://127.0.0.1:{server.port}/v1"

    def begin(key, text, **more):
        return threads.submit(post, direct, chat(text, **more), Authorization=f"Bearer {key}")

    with Cable(server.port) as cable, remote(server.url, token=bob) as bobs, remote(server.url) as admins:
        host = Host(open_window(place=Target(cable.url, token=ada)), threads)
        host.debug_requests()
        host.break_at("ctx = request.context()")
        assert content(host.result(begin(bob, "words of Bob"))) == "XYZ"
        assert host.result(begin(bob, "Bob's mistake", n=-1))[0] == 400
        assert host.result(begin("a-wrong-key", "A stranger's words"))[0] == 401
        response = begin(ada, "words of Ada")
        host.wait(lambda: host.debugger.halted)
        assert [run.request.words for run in host.session.runs] == ["words of Ada"]
        assert not host.session.refused
        assert "words of Ada" in host.open(host.selected)[0]

        forged = commands.Launch(Program("a.py", b""), request=HttpRequest("id", "/v1/messages", "claude"))
        for command in (forged, commands.ReportRefusal("/", "", 400, "")):
            with pytest.raises(EngineError, match="server's"):
                admins.ask(command)
        bobs.ask(commands.ReadStore(""))  # The reply comes after all earlier events.
        assert "words of Bob" in repr(bobs.events)
        assert "of Ada" not in repr(bobs.events)
        refusals = [
            [it.status for it in each.events if type(it) is events.RequestRefused] for each in (bobs, admins)
        ]
        assert refusals == [[400], [400, 401]]
        assert not any(key in repr(admins.events) for key in (ada, bob, "a-wrong-key"))

        # The administrator's connection sees the run, but has not asked to debug it.
        cable.pull()
        assert content(host.result(response)) == "XYZ"
        assert content(host.result(begin(ada, "Meanwhile"))) == "XYZ"
        cable.plug()
        host.wait(lambda: len(host.session.runs) == 2 and not host.session.live)
        response = begin(ada, "Back again")
        host.wait(lambda: host.debugger.halted)
        host.window.quit()
        assert content(host.result(response)) == "XYZ"
