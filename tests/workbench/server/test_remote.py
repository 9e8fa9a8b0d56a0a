"""Our own client on a server's engine: who may do what, and what a lost connection costs."""

import signal
import subprocess
import threading
import time

import pytest
from websockets.sync.server import serve

from engine.protocol import commands, events
from engine.protocol.debugging import TapedRun
from engine.protocol.errors import EngineError
from engine.protocol.examination import Recipe
from engine.protocol.values import ModelOptions
from tests.mock_device import spare_port
from tests.support import COMMAND, PATIENCE, cli, in_main, wait_until
from tests.workbench.server.support import Cable, Hosted, Server, remote
from workbench.remote import frames
from workbench.server import users
from workbench.server.limits import Limits
from workbench.state.session.session import Session

WAITS = in_main("print('secret'); return await inferlet.receive()")
GENERATES = in_main(
    """
    ctx = inferlet.Context()
    ctx.fill('One, two')
    for _ in range(2):
        await ctx.generate(max_tokens=20, temperature=0)
        await inferlet.receive()
    return ctx.tokens
    """
)


@pytest.fixture
def host(tiny):
    with Hosted(tiny, kv_tokens=1024, threads=1) as host:
        yield host


def waiting(engine, source=WAITS):
    run = engine.launch(source)
    engine.wait_for(events.RunWaiting, run)
    return run


def folded(engine):
    session = Session()
    session.apply(engine.events)
    return session


def test_a_remote_client_gets_the_very_events_of_a_local_one(host):
    with remote(host.url) as client:
        run = waiting(client, GENERATES)
        client.ask(commands.SendBlob(run, bytes(3 * frames.PIECE)))
        for text in "ab":
            client.ask(commands.SendMessage(run, text))
        assert client.finish(run).events == host.finish(run).events
        assert len(client.finish(run).of(events.TokenChosen)) == 40
        assert [link[:3] for link in client.links] == [("internal", True, None)]


def test_a_user_sees_and_touches_only_own_runs_and_no_files(host, tiny):
    with remote(host.url, user="ada") as ada, remote(host.url, user="bo") as bo:
        run = waiting(ada)
        ada.do("inferlet.store['shared'] = 'yes'; inferlet.broadcast('private topic', 'secret')")
        started = ada.wait_for(events.RunStarted, run)
        tape = [each.data for each in ada.finish(run + 1).of(events.Taped)]
        source = ada.wait_for(events.RunStarted, run + 1).source
        visit = ada.ask(commands.Revisit(TapedRun(run + 1, 0, "test.py", source, [], 0, None, tape))).number

        for command in (commands.Pause(run), commands.SendMessage(run, "x"), commands.ReadTasks(visit)):
            with pytest.raises(EngineError, match=r"is not running|has ended"):
                bo.ask(command)
        bo.ask(commands.Stop(run))
        bo.ask(commands.Stop(visit))
        for command in (
            commands.LoadModel(str(tiny), alias="again"),
            commands.UnloadModel("tiny"),
            commands.InspectModel(str(tiny)),
            commands.PullModel(str(tiny)),
            commands.ListModels(),
            commands.SetFolder(str(tiny.parent), True),
            commands.Contrast(Recipe("tiny", [1], [0]), [(0, 1)], str(tiny)),
            commands.RenderChat("tiny", [], "{{ 1 }}"),
            commands.Diagnose(),
            commands.PauseEngine(),
        ):
            with pytest.raises(EngineError, match="Only the server's administrator"):
                bo.ask(command)

        assert bo.do("return inferlet.store['shared']").text == "yes"
        assert "secret" not in repr(bo.events)
        assert started.instance not in repr(bo.events)
        assert [each.source for each in folded(bo).runs] == [in_main("return inferlet.store['shared']")]
        assert ada.ask(commands.ReadCalls(visit)) is not None
        ada.ask(commands.SendMessage(run, "still mine"))
        assert ada.finish(run).text == "still mine"


def test_the_administrator_sees_all_runs_and_loads_models(host, tiny):
    with remote(host.url, user="ada") as ada:
        run = waiting(ada)
        with remote(host.url) as admin:
            assert admin.wait_for(events.RunStarted, run).user == "ada"
            admin.ask(commands.LoadModel(str(tiny), ModelOptions(256, threads=1), "second"))
            admin.ask(commands.Stop(run))
        assert ada.finish(run).events[-1].status == "stopped"
        assert list(folded(ada).models) == ["tiny", "second"]


def test_a_lost_connection_loses_no_event_and_repeats_no_request(host):
    with Cable(host.port) as cable, remote(cable.url, user="ada") as client:
        run = waiting(client, GENERATES)
        cable.deaf = True
        unanswered = client.client.request(commands.SendMessage(run, "first"))
        wait_until(lambda: sum(isinstance(each, events.TokenChosen) for each in host.events) == 40)
        cable.pull()
        wait_until(lambda: client.links[-1].trouble)
        unsent = client.client.request(commands.SendMessage(run, "second"))
        cable.plug()
        unanswered.result(PATIENCE)
        unsent.result(PATIENCE)
        result = client.finish(run)
        assert result.events == host.finish(run).events
        assert [each.text for each in result.of(events.MessageReceived)] == ["first", "second"]


def test_after_too_long_an_absence_the_gap_is_marked_and_the_state_is_right(tiny):
    users.add("ada", [], False)
    with (
        Hosted(tiny, Limits(backlog=20_000), kv_tokens=1024, threads=1) as host,
        Cable(host.port) as cable,
        remote(cable.url, token=users.token("ada", 1)) as client,
        remote(host.url, token=users.token("ada", 1)) as other,
    ):
        ending, lasting = waiting(client), waiting(client, GENERATES)
        cable.pull()
        other.ask(commands.SendMessage(ending, "done"))
        other.ask(commands.SendMessage(lasting, ""))
        new = waiting(other, GENERATES)
        host.ask(commands.LoadModel(str(tiny), ModelOptions(256, threads=1), "second"))
        for _ in range(3):
            other.do("print('x' * 30_000)")
        cable.plug()
        for run in (new, new, lasting):
            client.ask(commands.SendMessage(run, ""))
        client.finish(new), client.finish(lasting)
        session = folded(client)
        assert session.missed > 80
        assert list(session.models) == ["tiny", "second"]
        assert [run.status for run in session.runs] == ["finished"] * 6
        assert session.runs[0].value == "done"
        assert session.runs[2].tree.generated == 20


def test_a_new_client_finds_its_live_runs_and_those_that_ended_unseen(host):
    with remote(host.url, user="ada", window=True) as first:
        first.do("return 'seen'")
        unseen, live = waiting(first), waiting(first, GENERATES)
    host.ask(commands.SendMessage(unseen, "unseen"))
    host.finish(unseen)
    with remote(host.url, user="ada", window=True) as second:
        second.wait_for(events.RunWaiting, live)
        second.finish(unseen)
        runs = folded(second).runs
        for _ in range(2):  # By the second reply, the server has heard what this client has received.
            second.ask(commands.ReadStore(""))
        assert [(run.status, run.value, run.tree.generated) for run in runs] == [
            ("finished", "unseen", 0),
            ("waiting", None, 20),
        ]
    with remote(host.url, user="ada", window=True) as third:
        third.wait_for(events.RunWaiting, live)
        assert [run.id for run in folded(third).runs] == [live]


def test_times_are_told_by_the_clients_clock(host, monkeypatch):
    monkeypatch.setattr(
        "workbench.remote.client.time", type("Ahead", (), {"time": lambda: time.time() + 3600})
    )
    with remote(host.url) as client:
        assert client.do("pass").events[-1].time - time.time() == pytest.approx(3600, abs=60)


def test_another_release_is_refused(host, monkeypatch):
    monkeypatch.setattr(frames, "protocol", lambda: "9.9")
    with (
        remote(host.url) as client,
        pytest.raises(EngineError, match=r"this is 9\.9\. Both need the same release"),
    ):
        client.launch(WAITS)


def test_run_connects_and_is_untouched_by_other_runs(host, tmp_path):
    (file := tmp_path / "echo.py").write_text(WAITS)
    noise = host.launch(in_main("while True: print('noise'); await asyncio.sleep(0.01)"))
    done = cli(
        "run", file, "--connect", host.url, "--seed", 1, "--record", tmp_path / "r.pierec", stdin="hello\n"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "secret\nhello\n", "")
    assert (tmp_path / "r.pierec").stat().st_size

    command = [*COMMAND, "run", file, "--connect", f"localhost:{host.port}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "secret\n"
        process.send_signal(signal.SIGINT)
        assert host.finish(noise + 2).events[-1].status == "stopped"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--connect", "127.0.0.1:{port}"], "Cannot connect to 127.0.0.1:{port}: Connection refused"),
        (["--connect", "http://"], "is not a server's address"),
        (["--connect", "127.0.0.1:{port}", "--model", "x"], "the models and their options are the server's"),
        (["--user", "ada"], "need --connect"),
    ],
)
def test_run_says_why_it_cannot_connect(arguments, reason):
    port = spare_port()
    done = cli("run", "completion", *(each.format(port=port) for each in arguments))
    assert done.returncode == 2
    assert reason.format(port=port) in done.stderr


def test_a_server_outlives_its_engine_and_tells_its_clients_when_it_ends(tiny):
    with Server("--model", f"first={tiny}", "--kv-tokens", 256, "--threads", 1) as server:
        with remote(server.url) as client:
            client.ask(commands.LoadModel(str(tiny), ModelOptions(256, threads=1), "second"))
            waiting(client)
            server.engine.kill()
            assert "signal 9" in wait_until(lambda: client.death)
        wait_until(lambda: "The engine is back" in server.log)
        with remote(server.url) as client:
            assert client.do("return inferlet.models()").value == ["first", "second"]
            engine = server.engine
            server.process.terminate()
            assert wait_until(lambda: client.death) == "The server is shutting down."
        assert server.process.wait(PATIENCE) == 0
        assert not engine.is_running()


def test_a_web_server_that_redirects_is_named_for_it():
    def redirect(connection, _):
        response = connection.respond(302, "")
        response.headers["Location"] = "/login"
        return response

    with serve(print, "127.0.0.1", 0, process_request=redirect) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = cli("run", "completion", "--connect", f"127.0.0.1:{server.socket.getsockname()[1]}")
    assert (done.returncode, "it redirects elsewhere" in done.stderr) == (2, True)
