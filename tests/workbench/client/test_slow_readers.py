"""An owner that falls behind loses nothing: its runs wait for it. `ui/test_slow_window.py` has the window's cases."""

import csv
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count, takewhile

import psutil
import pytest

from engine.protocol import events
from engine.protocol.commands import HoldRun, ReadStore, SendMessage, Stop
from engine.protocol.events import RunEnded
from engine.protocol.values import BUFFERED
from tests.support import COMMAND, NOISY, PATIENCE, in_main, wait_until, wait_until_idle
from tests.workbench.server.support import Cable, Hosted, Server, remote
from workbench import Engine, RunFailed
from workbench.recordings.format import read_batch
from workbench.server import users
from workbench.server.limits import Limits
from workbench.state.session.session import Session

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server:
        yield server


@pytest.fixture(params=["local", "served"])
def place(request, tiny):
    """The server, if any, and the options of `run` for it."""
    if request.param == "local":
        return None, ["--model", tiny, "--kv-tokens", 256, "--threads", 1]
    return (server := request.getfixturevalue("server")), ["--connect", server.url]


@contextmanager
def started(*command, **options):
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, text=True, **options) as process:
        try:
            yield process
            process.wait(PATIENCE)
        finally:
            process.kill()


def engine_of(process, server):
    return server.engine if server else psutil.Process(process.pid).children()[0]


@contextmanager
def suspended(process, server):
    """As by Ctrl+Z. The block runs once the engine has nothing more to do."""
    engine = engine_of(process, server)
    process.send_signal(signal.SIGSTOP)
    wait_until_idle(engine)
    yield
    process.send_signal(signal.SIGCONT)


def test_a_suspended_run_writes_every_row_and_its_json_and_recording_have_no_gap(place, tmp_path):
    server, where = place
    (tmp_path / "job.py").write_text(NOISY)
    rows, record, stream = (tmp_path / name for name in ("rows.csv", "r.pierec", "events.jsonl"))
    command = *COMMAND, "run", tmp_path / "job.py", *where, "--output", rows, "--record", record, "--json"
    with stream.open("w") as out, started(*command, stdout=out) as process:
        wait_until(lambda: '"output"' in stream.read_text())
        with suspended(process, server):
            assert len(rows.read_text().splitlines()) < 300
            if server:
                with remote(server.url, user="other") as other:
                    assert (
                        other.do("c = inferlet.Context(); c.fill('a'); await c.generate(3); return 1").value
                        == 1
                    )
    assert process.returncode == 0
    assert [int(row["i"]) for row in csv.DictReader(rows.open())] == list(range(300))

    printed = [json.loads(line) for line in stream.open()]
    kinds = [event["type"] for event in printed]
    assert (kinds.count("gap"), kinds.count("broadcast"), kinds.count("logged")) == (0, 300 * 60, 300)
    assert kinds.count("batch_ran") == kinds.count("pass_submitted") > 0
    assert any(event.get("on") == "reader" for event in printed)
    batches = takewhile(bool, (read_batch(record, number) for number in count(1)))
    recorded = [event for batch in batches for event in batch]
    assert [each.seq for each in recorded if each.run] == [each["seq"] for each in printed if each["run"]]
    assert isinstance(recorded[-1], RunEnded)


def test_a_run_behind_a_pager_calls_its_tool_once_the_pager_reads_on(place, tmp_path):
    server, where = place
    body = "for _ in range(80): print('x' * 2**20)\nreturn await inferlet.call('double', n=21)"
    (tmp_path / "job.py").write_text(in_main(body))
    (tmp_path / "tools.py").write_text("def double(n: int): return 2 * n")
    command = (
        *COMMAND,
        "run",
        tmp_path / "job.py",
        *where,
        "--tools",
        tmp_path / "tools.py",
        "--tool-timeout",
        1,
    )
    with started(*command, stdout=subprocess.PIPE) as process:
        first = process.stdout.readline()
        wait_until_idle(engine_of(process, server))
        assert first + process.stdout.read() == ("x" * 2**20 + "\n") * 80 + "42\n"
    assert process.returncode == 0


SCRIPT = """
import sys
from workbench import Engine
job, place = sys.argv[1:]
with Engine.connect(place) if "://" in place else Engine(place, kv_tokens=256, threads=1) as engine:
    runs = [engine.start(job, rows=60) for _ in range(5)]
    endless = engine.start(job, rows=10**9)
    next(iter(runs[0]))
    print("under way", flush=True)
    print([[row["i"] for row in run.wait().rows] == list(range(60)) for run in runs])
    endless.stop()
    print(endless.wait().status)
"""


def test_all_the_runs_of_a_suspended_script_get_their_rows_and_end(place, tiny, tmp_path):
    server = place[0]
    (tmp_path / "job.py").write_text(NOISY)
    command = sys.executable, "-c", SCRIPT, tmp_path / "job.py", server.url if server else tiny
    with started(*command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "under way\n"
        with suspended(process, server):
            pass
        assert process.stdout.read() == f"{[True] * 5}\nstopped\n"


def test_rows_that_stream_to_a_file_have_no_total(place, tmp_path):
    (tmp_path / "job.py").write_text(in_main("for i in range(1000): inferlet.log(i=i, text='x' * 40_000)"))
    with started(
        *COMMAND, "run", tmp_path / "job.py", *place[1], "--output", tmp_path / "rows.jsonl"
    ) as process:
        pass
    assert (process.returncode, len((tmp_path / "rows.jsonl").read_text().splitlines())) == (0, 1000)


def test_a_run_whose_window_has_left_waits_and_the_next_window_gets_the_rest(server):
    source = in_main("await asyncio.sleep(1)\nfor i in range(900): inferlet.log(i=i, text='x' * 100_000)")
    with remote(server.url, user="ada", window=True) as first:
        run = first.launch(source)
    with remote(server.url) as admin:
        admin.wait_for(events.RunBlocked, run, lambda event: event.on == "reader")
        wait_until_idle(server.engine)
        assert not admin.has_ended(run, 0)
        admin.do("for _ in range(70): print('x' * 2**20)")  # The shared backlog moves on.
    with remote(server.url, user="ada", window=True) as second:
        rows = first.of_run(run).of(events.Logged) + second.finish(run).of(events.Logged)
    assert [event.row["i"] for event in rows] == list(range(900))


def test_a_second_window_takes_over_a_held_run_only_when_the_first_has_left(tiny, home):
    users.add("ada", [], False)
    source = in_main("await inferlet.receive()\nfor i in range(600): inferlet.log(i=i, text='x' * 100_000)")
    with (
        Hosted(tiny, Limits(absence=4), kv_tokens=256, threads=1) as host,
        Cable(host.port) as cable,
        remote(cable.url, token=users.token("ada", 1)) as first,
        remote(host.url, token=users.token("ada", 1)) as second,
    ):
        run = first.launch(source)
        cable.pull()
        second.ask(SendMessage(run, "go"))
        second.wait_for(events.RunBlocked, run)
        assert len(second.finish(run).of(events.Logged)) == 600


def test_a_script_that_is_cut_off_gets_its_rows_before_it_hears_that_the_engine_has_died(tiny, tmp_path):
    (tmp_path / "job.py").write_text(
        in_main("print('up')\nawait inferlet.receive()\ninferlet.log(i=1)\nawait inferlet.receive()")
    )
    with (
        Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server,
        Cable(server.port) as cable,
        Engine.connect(cable.url) as engine,
        remote(server.url) as admin,
    ):
        next(iter(run := engine.start(tmp_path / "job.py")))
        cable.pull()
        admin.ask(SendMessage(1, "go"))
        admin.wait_for(events.Logged, 1)
        server.engine.kill()
        wait_until(lambda: admin.death)
        cable.plug()
        with pytest.raises(RunFailed, match="signal 9"):
            run.wait(PATIENCE)
    assert run.rows == [{"i": 1}]


def test_results_that_no_window_has_read_outlast_a_crash_of_the_engine(tiny):
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server:
        with remote(server.url, user="ada", window=True) as first:
            run = first.launch(in_main("await inferlet.receive()\ninferlet.log(i=1)"))
        with remote(server.url) as admin:
            admin.ask(SendMessage(run, "go"))
            admin.finish(run)
        server.engine.kill()
        wait_until(lambda: "The engine is back" in server.log)
        with remote(server.url, user="ada", window=True) as second:
            assert "signal 9" in wait_until(lambda: second.death)
        assert [event.row for event in second.of_run(run).of(events.Logged)] == [{"i": 1}]
        with remote(server.url, user="ada", window=True) as third:
            assert third.do("return 1").value == 1


def test_the_next_window_gets_the_rows_of_runs_that_the_backlog_has_forgotten(tiny):
    source = """
        import inferlet
        async def child():
            await inferlet.receive()
            inferlet.log(i=1)
        async def main():
            await inferlet.launch(child)
    """
    with Hosted(tiny, Limits(backlog=5000), kv_tokens=256, threads=1) as host:
        with remote(host.url, user="ada", window=True) as first:
            run = first.launch(source)
            first.wait_for(events.RunWaiting, run + 1)
            for _ in range(2):  # By the second reply, the server has heard what this client has received.
                first.ask(ReadStore(""))
        host.ask(SendMessage(run + 1, "go"))
        host.finish(run)
        host.do("return 'x' * 10_000")
        with remote(host.url, user="ada", window=True) as second:
            second.finish(run)
    (session := Session()).apply(second.events)
    assert [row.values for row in session.runs[0].results.rows] == [{"i": 1}]


def test_what_a_held_run_misses_of_a_topic_is_counted_in_one_event(engine):
    run = engine.launch(in_main("news = inferlet.subscribe('news')\nawait inferlet.receive()"))
    engine.wait_for(events.RunWaiting, run)
    engine.ask(HoldRun(run, True))
    engine.do(f"for _ in range({BUFFERED} + 500): inferlet.broadcast('news', '')")
    engine.ask(Stop(run))
    dropped = engine.finish(run).of(events.MessageDropped)
    assert [(each.reason, each.count) for each in dropped] == [("buffer full", 500), ("unread", BUFFERED)]
