"""Interrupted sweeps go on, and a rerun never costs an older table."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from engine.protocol.home import data_dir
from tests.support import COMMAND, SAMPLES, cli, wait_until, wait_until_idle
from tests.workbench.server.support import Server
from workbench import Engine, EngineError, RunFailed
from workbench.client.resume_file import ResumeFile
from workbench.recordings.format import read_contents

JOB = """
import inferlet, random
from helper import FACTOR

async def main(data: inferlet.File, k: int = 1, leave: str = ""):
    inferlet.log(x=k * FACTOR * int(data.text()), luck=random.random())
    print("at", k)
    if leave == "store":
        inferlet.store["count"] = "1"
    elif leave:
        ctx = inferlet.Context()
        ctx.fill("a")
        ctx.export("prefix")
        if leave == "nothing":
            inferlet.release("prefix")
    await inferlet.call("visit", k=k)
    inferlet.log(x=-k)
    return k
"""
TOOLS = """
import os, pathlib, signal, psutil, time
def visit(k: int):
    with open("visits", "a") as file:
        file.write(str(k))
    if (trap := pathlib.Path(f"trap{k}")).exists():
        how = trap.read_text()
        trap.unlink()
        if how == "fail":
            raise ValueError("no")
        victim = psutil.Process(int(how)) if how.isdigit() else psutil.Process()
        (victim.children()[0] if how == "engine" else victim).send_signal(2 if how == "interrupt" else 9)
        time.sleep(60)
"""
XS = [10, -1, 20, -2, 30, -3]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    for name, text in {"job.py": JOB, "helper.py": "FACTOR = 2", "tools.py": TOOLS, "data": "5"}.items():
        Path(name).write_text(text)


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server:
        yield server


def sweep(engine, *options):
    job = ["job.py", "--tools", "tools.py", "--sweep", "k=1,2,3", "--output", "t.jsonl"]
    return cli("run", *job, *engine, *options, "--", "--data", "data")


def rows(name="t.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def xs(name="t.jsonl"):
    return [row["x"] for row in rows(name)]


@pytest.mark.parametrize("how", ["kill", pytest.param("interrupt", marks=pytest.mark.slow)])
def test_a_resumed_sweep_has_each_row_once_with_the_first_seed(server, how):
    engine = "--connect", server.url, "--record", "r.pierec"
    Path("trap2").write_text(how)
    assert sweep(engine).returncode == {"kill": -9, "interrupt": 130}[how]
    assert xs()[:2] == XS[:2]

    before = Path("t.jsonl").read_bytes()
    resumed = sweep(engine, "--resume")
    assert [path.read_bytes() for path in Path().glob("t.*.jsonl")] == [before] * (how == "kill")
    assert resumed.returncode == 0, resumed.stderr
    assert (xs(), Path("visits").read_text()) == (XS, "1223")
    assert len({row["luck"] for row in rows()[::2]}) == 1
    assert [line.split()[:2] for line in resumed.stdout.splitlines()[-3:]] == [[k, "2"] for k in "123"]
    assert [run.status for run in read_contents(Path("r.resumed.pierec")).runs] == ["finished"] * 3
    assert Path("r.pierec").exists()
    assert list((data_dir() / "sweeps").iterdir()) == []

    again = sweep(engine[:2], "--resume")
    assert (again.returncode, "no interrupted sweep" in again.stderr, xs()) == (2, True, XS)


def test_an_older_table_stays_until_the_job_is_complete(server):
    engine = "--connect", server.url
    Path("t.jsonl").write_text('{"x": "old"}\n')
    Path("t.unfinished.jsonl").write_text('{"x": "of another job"}\n')
    Path("broken.py").write_text("async def main(): 1 / 0")
    assert cli("run", "broken.py", *engine, "--output", "t.jsonl", "--overwrite").returncode == 1
    Path("trap1").write_text("fail")
    failed = sweep(engine, "--overwrite")
    assert (failed.returncode, xs(), xs("t.unfinished-2.jsonl")) == (1, ["old"], [10, *XS[2:]])
    assert "t.unfinished-2.jsonl" in failed.stderr
    assert "--resume" in failed.stderr

    assert sweep(engine, "--resume").returncode == 0
    assert xs() == [*XS[2:], *XS[:2]]
    assert [xs(path) for path in Path().glob("*unfinished*")] == [["of another job"]]


def test_an_edited_table_is_kept_and_a_second_job_cannot_write_the_same_one(server):
    engine = "--connect", server.url
    Path("trap2").write_text("fail")
    assert sweep(engine).returncode == 1
    Path("t.jsonl").write_text('{"x": "edited"}\n')
    Path("slow.py").write_text("import inferlet\nasync def main(): print('on'); await inferlet.receive()")
    command = [*COMMAND, "run", "slow.py", *engine, "--output", "t.jsonl", "--overwrite"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"on\n"
        second = sweep(engine, "--overwrite")
        assert (second.returncode, "Another job is writing t.jsonl" in second.stderr) == (2, True)
        first.stdin.close()
        assert first.wait() == 1
    assert sweep(engine, "--resume").returncode == 0
    assert (sorted(xs()), xs("t.interrupted.jsonl")) == (sorted(XS), ["edited"])


@pytest.mark.parametrize("where", ["local", pytest.param("server", marks=pytest.mark.slow)])
def test_a_new_engine_takes_the_rest_of_a_sweep(tiny, server, where):
    engine = ["--model", tiny, "--threads", 1] if where == "local" else ["--connect", server.url]
    Path("trap2").write_text("engine" if where == "local" else str(server.engine.pid))
    result = sweep(engine, "--record", "r.pierec")
    assert (result.returncode, xs()) == (1, [10, -1, 20, 30, -3]), result.stderr
    assert "signal 9" in result.stderr
    assert [run.status for run in read_contents(Path("r.pierec")).runs] == ["finished", "failed", "finished"]


def test_a_script_resumes_and_is_refused_after_any_change(tiny, tmp_path):
    def run(engine, resume=True, text=None, **changes):
        values = {"sweep": {"k": [1, 2, 3]}, "tools": "tools.py", "data": "data"} | changes
        with engine.start("job.py", resume=resume, **values) as run:
            run.send(text or "hello")
            run.close_input()
            return run.wait()

    def interrupt(engine, **changes):
        Path("trap2").write_text("fail")
        with pytest.raises(RunFailed, match="1 of 3 settings failed"):
            run(engine, False, **changes)

    Path("job.py").write_text(JOB.replace("    return k", "    await inferlet.receive()\n    return k"))
    with Engine(tiny, threads=1) as engine:
        interrupt(engine)
        seed = engine.last_run.seed
        causes = {"job.py": "the program", "helper.py": "the module helper", "data": "the file data"}
        for name, cause in (causes | {"tools.py": "a tool"}).items():
            original = Path(name).read_text()
            Path(name).write_text(original + " ")
            with pytest.raises(EngineError, match=f"cannot be resumed: {cause} has changed"):
                run(engine)
            Path(name).write_text(original)
        with pytest.raises(EngineError, match="its input has changed"):
            run(engine, text="other")
        with (
            Engine(tiny, threads=1, kv_type="f32") as other,
            pytest.raises(EngineError, match="the model has"),
        ):
            run(other)

        with pytest.raises(RunFailed):
            run(engine, False, sweep={"k": [2]}, tools={"visit": lambda k: 1 / (k - 2)})
        with pytest.raises(EngineError, match="a tool has changed"):
            run(engine, sweep={"k": [2]}, tools={"visit": lambda k: 2 / (k + 2)})

        resumed = run(engine, seed=seed)
        assert (resumed.value, resumed.seed, Path("visits").read_text()) == ([1, 2, 3], seed, "1232")
        assert [part.output for part in resumed.runs] == ["at 1\n", "at 2\n", "at 3\n"]
        assert sorted(row["x"] for row in resumed.rows) == sorted(XS)

        for leave, cause in (("store", "wrote 'count' to the store"), ("export", "made the export 'prefix'")):
            interrupt(engine, leave=leave)
            with pytest.raises(EngineError, match=f"setting 1 {cause}"):
                run(engine, leave=leave)
        interrupt(engine, leave="nothing")
        assert run(engine, leave="nothing").value == [1, 2, 3]

        Path("trap1").write_text(str(engine._connection.client.pid))
        with pytest.raises(RunFailed, match="signal 9") as failure:
            run(engine)
        assert failure.value.run.value == [None, 2, 3]
        Path("trap2").write_text(str(engine._connection.client.pid))
        with pytest.raises(RunFailed, match="wrote 'count' to the store, which a new engine would lack"):
            run(engine, False, leave="store")


def test_the_sample_opens_even_with_a_torn_end(tmp_path):
    shutil.copy(SAMPLES / "resume-v1.jsonl", path := tmp_path / "sample.jsonl")
    with path.open("ab") as torn:
        torn.write(b'{"type":"finished","index":1')
    (file := ResumeFile(path)).open()
    logged = [event.row for batch in file.results(0) for event in batch if hasattr(event, "row")]
    assert ([each.index for each in file.finished], logged) == ([0], [{"x": 1}])
    file.close()


@pytest.mark.parametrize("end", ["interrupt", "close"])
def test_a_job_that_ends_behind_a_stalled_reader_writes_all_its_rows(server, end):
    Path("wordy.py").write_text(
        "import inferlet\nasync def main():\n"
        "    for x in range(200):\n"
        "        inferlet.log(x=x), print('.' * 8000)\n"
        "        await __import__('asyncio').sleep(0.002)\n"
        "    await inferlet.subscribe('never').__anext__()"
    )
    command = [*COMMAND, "run", "wordy.py", "--connect", server.url, "--output", "t.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until(lambda: Path("t.jsonl").exists() and Path("t.jsonl").stat().st_size)
        wait_until_idle(psutil.Process(server.engine.pid))
        assert len(xs()) < 200
        process.send_signal(signal.SIGINT) if end == "interrupt" else process.stdout.close()
        assert process.wait() == {"interrupt": 130, "close": 1}[end]
        assert "Wrote 200 rows to t.jsonl. The job is unfinished." in process.stderr.read().decode()
    assert xs() == list(range(200))
