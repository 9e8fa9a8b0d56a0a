"""A job's recording: an older one at its place, a second job, Ctrl+C and a new engine."""

import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from engine.protocol import events
from tests.support import COMMAND, Engine, cli, in_main
from tests.workbench.state.test_recordings import record, replayed
from workbench.recordings import saving
from workbench.recordings.format import RecordingError, read_contents
from workbench.recordings.recorder import Recorder
from workbench.state.provenance import Provenance

FAMILY = """
import inferlet
async def child():
    inferlet.log(by="child")
    await inferlet.receive()
async def main(word: str):
    ctx = inferlet.Context()
    ctx.fill(word)
    await ctx.generate(len(word), regex="[a-z]{20}")
    await inferlet.launch(child)
"""


@pytest.fixture
def job(tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)

    def job(body):
        Path("job.py").write_text(in_main(body))
        return "run", "job.py", "--model", str(tiny), "--threads", "1", "--record", "a.pierec"

    return job


def ends(name):
    playback = replayed(Path(name))
    assert playback.contents.whole
    return [(run.status, run.value) for run in playback.session.runs]


@pytest.mark.skipif(psutil.WINDOWS, reason="it sends SIGINT")
def test_the_older_recording_stays_until_a_job_is_complete_and_a_second_job_is_refused(job, small):
    small.do("return 'old'")
    record(small.events[:], Path("a.pierec"))
    old = Path("a.pierec").read_bytes()

    failed = cli(*job("raise ValueError"))
    assert "a.pierec is unchanged" in failed.stderr
    assert str(Path("a.unfinished.pierec").resolve()) in failed.stderr

    command = [*COMMAND, *job("print('up')\nawait asyncio.sleep(1000)")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert first.stdout.readline() == "up\n"
            second = cli(*job("pass"))
            with pytest.raises(RecordingError, match="Another job"):
                Recorder(print, Path("a.unfinished-2.pierec"))
        finally:
            first.send_signal(signal.SIGINT)
        assert "a.unfinished-2.pierec" in first.communicate()[1]
    assert (second.returncode, "Another job or window is recording to" in second.stderr) == (2, True)
    assert Path("a.pierec").read_bytes() == old

    assert cli(*job("return 'new'")).returncode == 0
    assert {path.name: ends(path) for path in Path().iterdir() if path.name != "job.py"} == {
        "a.pierec": [("finished", "new")],
        "a.unfinished.pierec": [("failed", None)],
        "a.unfinished-2.pierec": [("stopped", None)],
    }


def test_a_killed_job_s_journal_does_not_spoil_the_recording_that_replaces_its_own(small, tmp_path):
    small.do("pass")
    record(small.events[:], first := tmp_path / "first.pierec")
    path = tmp_path / "a.pierec"
    with closing(sqlite3.connect(first)) as file:
        file.execute("PRAGMA cache_size = 1")
        file.execute("UPDATE batches SET events = zeroblob(500000)")
        for suffix in ("", "-journal"):
            Path(f"{path}{suffix}").write_bytes(Path(f"{first}{suffix}").read_bytes())
    small.do("return 'new'")
    record(small.events[:], path)
    assert ends(path)[-1] == ("finished", "new")


def test_one_recording_holds_the_runs_of_one_engine_after_another(tiny, tmp_path):
    recorder = Recorder(print, path := tmp_path / "a.pierec")
    for word in ("abc", "defgh"):
        with Engine(tiny, kv_tokens=256, threads=1) as engine:
            run = engine.launch(FAMILY, "--word", word)
            engine.wait_for(events.Logged, run + 1)
            recorder.feed(engine.events[:])
        recorder.annotate(run, Provenance(series="s", setting={"word": word}).encode())
        if word == "abc":
            recorder.feed([events.RunEnded("failed", run=run, time=engine.events[-1].time)])
    recorder.close()
    statuses = ["failed", "failed", "stopped", "stopped"]
    assert [each.status for each in read_contents(path).runs] == statuses
    saving.save_runs({path: [1]}, saved := tmp_path / "saved.pierec", "s")
    for file in (path, saved):
        session = replayed(file).session
        first, child, second, other_child = session.runs
        assert [each.status for each in session.runs] == statuses
        assert (child.parent, other_child.parent, first.series) == (first, second, [first, second])
        assert [
            (each.setting["word"], each.tree.generated, len(each.results.rows)) for each in first.series
        ] == [
            ("abc", 3, 1),
            ("defgh", 5, 1),
        ]
        assert {token.source.trace.event.run for token in second.tree.branches[0].tokens[-5:]} == {second.id}


def test_a_run_that_goes_on_on_a_server_is_recorded_as_disconnected(small, tmp_path):
    first = len(small.events)
    small.wait_for(events.RunWaiting, small.launch(in_main("await inferlet.receive()")))
    recorder = Recorder(print, path := tmp_path / "a.pierec")
    recorder.feed(small.events[first:])
    recorder.lose_engine(None)
    recorder.close()
    assert ends(path) == [("disconnected", None)]
