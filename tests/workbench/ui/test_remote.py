"""The window on a server's engine, and as a server itself."""

import asyncio
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest
from blake3 import blake3
from pie_client import PieClient
from PySide6.QtWidgets import QInputDialog, QMessageBox

from engine.protocol import commands, events
from engine.protocol.debugging import Breakpoints
from engine.protocol.values import Program
from tests.support import in_main
from tests.workbench.server.support import Cable, Hosted, remote
from tests.workbench.ui.conftest import cells, inspecting
from tests.workbench.ui.debugger import test_source
from tests.workbench.ui.debugger.conftest import Debugging
from tests.workbench.ui.inspector import test_distribution
from workbench.remote import secret_files
from workbench.remote.addresses import LOOPBACK, Address, Target
from workbench.server import users
from workbench.server.limits import Limits
from workbench.ui.panels.messages import MessagesPanel
from workbench.ui.panels.runs import RunsPanel
from workbench.ui.panels.shared import SharedPanel
from workbench.ui.servers.dialogs import ConnectDialog, ListenDialog

WAITS = in_main("return await inferlet.receive()")
SCRIPT = """import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.fill("The capital of France is")
    city = await ctx.generate(1, 0)
    word = await inferlet.receive()
    answer = word + city
    return answer
"""


def status(user):
    user.window.hub.changed.emit()
    return user.window.statusBar().summary.text()


def enabled(user, command):
    user.window.hub.changed.emit()
    return user.window.commands.actions[command].isEnabled()


def waiting(user):
    run = user.start_run(WAITS)
    user.wait(lambda: run.status == "waiting")
    return run


def lose(user, cable):
    cable.pull()
    assert "is lost" in user.banner("engine").text.text()
    assert status(user).startswith(f"Reconnecting to {cable.url} as ")


def regain(user, cable):
    cable.plug()
    user.wait(lambda: "engine" not in user.window.banners.shown)


def test_an_inspector_and_a_debugger_story_hold_through_a_pulled_cable(
    open_window, serve, exact_gguf, reference, monkeypatch
):
    with Cable(serve(exact_gguf).port) as cable:
        user = inspecting(open_window(place=Target(cable.url, "ada")))
        start_run, pulls = user.start_run, []

        def start_and_pull(source=None):
            run = start_run(source)
            lose(user, cable)
            pulls.append(run.status)
            regain(user, cable)
            return run

        with monkeypatch.context() as patch:
            patch.setattr(user, "start_run", start_and_pull)
            test_distribution.test_the_table_sorts_and_its_values_and_stages_are_transformers(user, reference)
        assert pulls == ["running"]

        user.command("View: Debug layout")
        user = Debugging(user)
        halt_after = user.halt_after

        def halt_and_pull(act):
            halted = halt_after(act)
            lose(user, cable)
            pulls.append(halted.run.status)
            regain(user, cable)
            return halted

        user.halt_after = halt_and_pull
        test_source.test_the_tutorials_bug_is_found_and_fixed_as_it_says(user)
        assert "paused" in pulls
        assert user.session.missed == 0


@pytest.mark.slow
def test_a_gap_is_marked_a_user_is_told_what_is_not_allowed_and_leaving_ends_no_run(
    open_window, quantized_gguf
):
    with (
        Hosted(quantized_gguf, Limits(backlog=20_000), kv_tokens=256) as host,
        Cable(host.port) as cable,
    ):
        user = open_window(place=Target(cable.url, "<b>ada"))
        ending, lasting = waiting(user), waiting(user)
        assert status(user).startswith(f"Connected to {cable.url} as <b>ada  ·  ")
        for command in ("Model: Manage models…", "Model: Load a GGUF file…", "Debug: Pause the engine"):
            assert not enabled(user, command)
        (menu := user.window.commands.picker.menu()).aboutToShow.emit()
        assert menu.actions()[-1].text() == "Only the server's administrator may manage its models."

        lose(user, cable)
        host.ask(commands.SendMessage(ending.id, "meanwhile"))
        for _ in range(3):
            host.do("print('x' * 30_000)")
        regain(user, cable)
        user.wait(lambda: ending.value == "meanwhile" and "not shown" in user.console.log.toPlainText())

        target = user.window.link.target
        user.command("Server: Use the built-in engine")
        assert (lasting.status, lasting.failure) == ("disconnected", None)
        user.wait(lambda: status(user) == "Engine ready")
        user.window.link.switch(target)
        again = user.wait(lambda: lasting.successor)
        assert user.window.hub.selection.run is again
        assert [(run.number, run.live) for run in user.session.runs] == [(1, False), (2, True)]

        cable.deaf = True
        began = time.monotonic()
        user.window.quit()
        assert time.monotonic() - began < 0.9  # a goodbye that gets no answer takes a second
        host.ask(commands.SendMessage(again.id, "still here"))
        assert host.finish(again.id).text == "still here"


@pytest.mark.slow
def test_an_administrator_connects_from_the_menu_and_leaves_others_and_the_settings_alone(
    open_window, serve, quantized_gguf, home
):
    users.add("root", [], admin=True)
    users.add("bo", [], admin=False)
    token, server = users.token("root", 1), serve(f"served={quantized_gguf}", "--auth")
    user = open_window(quantized_gguf)
    local, hub = waiting(user), user.window.hub
    user.command("Server: Connect to a server…")
    form = user.dialog(ConnectDialog)
    form.address.setEditText(server.url)
    form.token.setText("wrong")
    user.click(form.go)
    assert "token is wrong" in user.wait(form.problem.text)
    form.token.setText(token)
    user.click(form.go)
    assert "stops its 1 live run" in user.agree()
    user.wait(lambda: list(user.session.models) == ["served"])
    assert local.status == "stopped"
    assert status(user).startswith(f"Connected to {server.url} as root (administrator)")

    with remote(server.url, token=users.token("bo", 1)) as bo:
        number = bo.ask(commands.Launch(Program("bo.py", WAITS.encode()), debug=Breakpoints(), step="into"))
        theirs = user.wait(lambda: (run := user.session.live.get(number)) and run.halted and run)
        assert not enabled(user, "Run: Stop")
        assert (hub.selection.run, theirs.debugged) == (local, False)
        own = waiting(user)
        user.command("Run: Stop all")
        user.wait(lambda: own.status == "stopped")
        user.window.models.load(str(quantized_gguf.with_name("other.gguf")))
        question = user.agree(QMessageBox.StandardButton.Cancel)
        assert "end 1 run of other users" in question
        user.wait(lambda: not user.window.models.loading)
        assert (theirs.status, user.window.banners.shown) == ("paused", {})

    user.command("Model: Manage models…")
    manager = user.window.commands.manager
    user.wait(lambda: manager.details.facts)
    assert (manager.details.form.kv_tokens.value(), manager.reload.isEnabled()) == (2048, False)
    manager.details.form.kv_tokens.setValue(512)
    user.wait(manager.reload.isEnabled)
    user.click(manager.reload)
    user.agree()
    user.wait(lambda: (model := user.session.models.get("served")) and model.pages * model.page_size == 512)
    user.command("Model: Load a GGUF file…")
    (asked := user.dialog(QInputDialog)).setTextValue("/no/such.gguf")
    asked.accept()
    user.agree()
    assert "/no/such.gguf" in user.banner("model").text.text()

    doomed = waiting(user)
    server.engine.kill()
    banner = user.banner("engine")
    assert ("signal 9" in banner.text.text(), doomed.status) == (True, "failed")
    user.click(banner.button)
    user.wait(lambda: list(user.session.models) == ["served"])

    user.window.quit()
    saved = next(home.rglob("window.json")).read_text()
    assert token not in saved
    assert {key: json.loads(saved)[key] for key in ("servers", "models", "model_settings")} == {
        "servers": [{"url": server.url}],
        "models": [str(quantized_gguf)],
        "model_settings": {},
    }


def script(url):
    """What a run of Pie's own client returns."""

    async def talk():
        async with PieClient(url) as client:
            await client.authenticate("ada")
            await client.upload_program(SCRIPT.encode())
            instance = await client.launch_instance(blake3(SCRIPT.encode()).hexdigest())
            return (await instance.recv())[1]

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(talk())


@pytest.mark.slow
def test_a_scripts_run_appears_in_a_window_that_listens_and_can_be_debugged(open_window, quantized_gguf):
    user = Debugging(open_window(quantized_gguf))
    own, listener = user.run(in_main("pass")), user.window.link.listener
    tree = user.window.panel(RunsPanel).tree
    assert tree.isColumnHidden(2)
    user.command("Server: Accept clients…")
    form = user.dialog(ListenDialog)
    with socket.create_server((LOOPBACK, 0)) as taken:
        form.port.setValue(taken.getsockname()[1])
        user.click(form.go)
        assert "address already in use" in user.wait(form.problem.text).lower()
    form.port.setValue(0)
    form.auth.setChecked(True)
    user.click(form.go)
    user.wait(lambda: "no users yet" in form.problem.text())
    form.auth.setChecked(False)
    user.click(form.go)
    user.wait(lambda: user.window.statusBar().listening.text() == f"Listening on {listener.base_url}")

    with ThreadPoolExecutor(1) as pool, remote(listener.url, user="bo") as late:
        try:
            result = pool.submit(script, listener.url)
            run = user.wait(lambda: (last := user.session.runs[-1]).status == "waiting" and last)
            user.hub.changed.emit()
            assert (user.selected, tree.topLevelItem(0).text(2), tree.isColumnHidden(2)) == (
                own,
                "ada",
                False,
            )
            assert late.wait_for(events.ModelLoaded, None).model in user.session.models.values()
            user.click_item(tree, tree.topLevelItem(0))
            user.click_token(run.tree.latest)
            assert user.editor.text == SCRIPT
            user.click_gutter("return answer")
            user.do("Attach to this run")
            user.halt_after(lambda: user.hub.message_entered.emit(run, "in"))
            assert user.values()["answer"] == "'in Paris'"
            user.halt_after("Step back by line")
            assert "answer" not in user.values()
            user.do("Back to the present")
            user.finish(lambda: user.do("Continue"))
            user.wait(result.done)
            assert result.result() == "in Paris"
        finally:
            user.window.quit()  # or a failure would leave the script waiting


def test_the_owners_window_keeps_apart_and_edits_the_spaces_of_its_users(open_window, tiny):
    users.add("ada", [], admin=False)
    user = open_window(tiny, place=Address(port=0, auth=True))
    url = user.wait(lambda: user.window.link.listener.url)
    body = """
        inferlet.store["word"] = WORD
        inferlet.export("page", inferlet.Page.allocate(1))
        heard = await anext(inferlet.subscribe("news"))
        return heard, inferlet.store["word"], list(inferlet.exports())
    """
    own = user.start_run(in_main(body.replace("WORD", "'mine'")))
    shared, messages = user.show(SharedPanel), user.show(MessagesPanel)
    user.wait(lambda: cells(messages.topics, "Topic") == ["news"])
    with remote(url, token=users.token("ada", 1)) as ada:
        run = ada.launch(in_main(body.replace("WORD", "'hers'")))
        user.wait(lambda: cells(messages.topics, "Topic") == ["news", "(ada) news"])
        user.show(SharedPanel)
        user.wait(lambda: cells(shared.store, "Key in the store") == ["word", "(ada) word"])
        assert cells(shared.holdings, "Export") == ["page", "(ada) page"]
        user.click_row(shared.store, 1)
        user.wait(lambda: shared.value.toPlainText() == "hers")
        shared.value.setPlainText("edited")
        user.click(shared.set_button)
        user.click_row(shared.holdings, 1)
        user.click(shared.release_button)
        user.wait(lambda: cells(shared.holdings, "Export") == ["page"])
        user.show(MessagesPanel)
        for row, text in ((1, "for her"), (0, "for me")):
            user.click_row(messages.topics, row)
            user.qtbot.keyClicks(messages.text, f"{text}\r")
        user.wait(lambda: own.value and ada.has_ended(run, 0))
        assert ada.finish(run).value == ["for her", "edited", []]
        assert json.loads(own.value) == ["for me", "mine", ["page"]]


def test_a_request_starts_the_windows_dead_engine_again(open_window, tiny):
    user = open_window(tiny, place=Address(port=0))
    url = user.wait(lambda: user.window.link.listener.url).replace("ws:", "http:")
    os.kill(user.window.link.pid, signal.SIGKILL)
    user.banner("engine")
    body = json.dumps({"prompt": "Hello", "max_tokens": 0, "echo": True}).encode()
    with ThreadPoolExecutor(1) as pool:
        user.wait((response := pool.submit(urlopen, f"{url}/v1/completions", body)).done)
    with response.result() as answer:
        assert json.load(answer)["choices"][0]["text"] == "Hello"


@pytest.mark.slow
def test_listening_outlasts_the_engine_and_ends_when_asked(open_window, quantized_gguf):
    user = open_window(quantized_gguf, place=Address(port=0))
    url = user.wait(lambda: user.window.link.listener.url)
    port = int(url.rpartition(":")[2])
    assert user.session.models
    os.kill(user.window.link.pid, signal.SIGKILL)
    user.click(user.banner("engine").button)
    user.wait(lambda: user.session.models)
    guest = open_window(place=Target(url, "ada"))
    run = waiting(guest)
    assert (hosted := user.wait(lambda: user.window.hub.selection.run)).user == "ada"
    user.command("Server: Stop accepting clients")
    assert "accepts no more clients" in guest.banner("engine").text.text()
    assert (run.status, hosted.live) == ("disconnected", True)
    user.wait(lambda: not secret_files.secret_path(LOOPBACK, port).exists())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((LOOPBACK, port))
