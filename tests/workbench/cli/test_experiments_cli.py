"""`run` with files, modules, tools, tables and sweeps."""

import asyncio
import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import COMMAND, MODEL, cli, in_main
from workbench import Engine
from workbench.recordings.format import read_batch, read_contents
from workbench.recordings.playback import Playback
from workbench.state.provenance import Provenance
from workbench.state.session.session import Session

ENGINE = ["--model", MODEL, "--kv-tokens", "2048", "--threads", "1"]
JOB = """
import inferlet, random
from helper import scaled

async def main(data: inferlet.File, k: int = 1):
    word, blob = await inferlet.receive(), await inferlet.receive_blob()
    for row in data.rows():
        x = scaled(int(row["x"]), k)
        inferlet.log(x=x, big=x > 2, k="own", said=await inferlet.call("shout", text=word + blob.decode()))
        assert k != 2, "two is wrong"
    ctx = inferlet.Context()
    ctx.fill("One")
    await ctx.generate(1)
    return random.random()
"""
TOOLS = "def shout(text: str):\n    print('from the tool')\n    return '=' + text.upper()"
EXAMPLES = {
    **{name: {"max_tokens": 2} for name in ("guidance", "contrastive", "steering", "dola")},
    "self_consistency": {"questions": "questions.csv", "samples": 2, "max_tokens": 2},
    "heavy_hitters": {"max_tokens": 12, "budgets": [8]},
    "tool_agent": {},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "code").mkdir()
    for name, text in {
        "code/job.py": JOB,
        "code/helper.py": "def scaled(x, k): return x * k",
        "tools.py": TOOLS,
        "data.csv": "x\n1\n3\n",
        "blob": "b",
        "questions.csv": "question,answer\nWhat is 1 + 1?,2\n",
    }.items():
        (tmp_path / name).write_text(text)


@pytest.fixture(scope="module")
def server(quantized_gguf):
    with subprocess.Popen(
        [*COMMAND, "serve", *ENGINE, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def job(*options, **more):
    return cli(
        "run",
        "code/job.py",
        "--tools",
        "tools.py",
        "--blob",
        "blob",
        *options,
        "--",
        "--data",
        "data.csv",
        **more,
    )


def test_a_sweep_outlives_a_failed_setting_and_ends_in_a_table_and_one_summary_recording(quantized_gguf):
    recording = ["--record", "all.pierec", "--record-level", "summary"]
    done = job(*ENGINE, *recording, "--sweep", "k=1,2,3", "--output", "rows.csv", stdin="a\n")
    assert (done.returncode, done.stderr.count("--seed")) == (1, 1)
    assert "two is wrong" in done.stderr
    assert "1 of 3 settings failed" in done.stderr
    assert Path("rows.csv").read_text().splitlines() == [
        "k,x,big,k_logged,said",
        *(f"{row},own,'=AB" for row in ("1,1,false", "1,3,true", "2,2,false", "3,3,true", "3,9,true")),
    ]
    first, second, _, *table = done.stdout.splitlines()
    assert first == second  # one seed
    assert [" ".join(line.split()) for line in table] == [
        "k rows mean x mean big status",
        "1 2 2 0.5 finished",
        "2 1 2 0 failed",
        "3 2 6 1 finished",
    ]

    contents = read_contents(Path("all.pierec"))
    assert (contents.level, contents.whole) == ("summary", True)
    batches = itertools.takewhile(bool, (read_batch(contents.path, n) for n in itertools.count(1)))
    kinds = {type(event).__name__ for batch in batches for event in batch}
    assert {"Logged", "ToolReturned", "ModuleRead", "MessageReceived"} <= kinds
    assert not {"TokenChosen", "PassSubmitted", "PagesChanged", "Taped"} & kinds
    settings = [Provenance.decode(contents.annotations[each.run]).setting for each in contents.runs]
    assert settings == [{"k": 1}, {"k": 2}, {"k": 3}]
    playback = Playback(contents, Session())
    asyncio.run(playback.seek(contents.end, lambda: None))
    assert [run.status for run in playback.session.runs] == ["finished", "failed", "finished"]


def test_a_server_gets_this_machines_files_and_tools_and_rows_go_to_stderr(server):
    done = job("--connect", server, stdin="a\n")
    value = json.loads(done.stdout)
    rows = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]
    assert (done.returncode, [(row["x"], row["said"]) for row in rows]) == (0, [(1, "=AB"), (3, "=AB")])
    assert 0 <= value < 1
    assert "from the tool" in done.stderr


def test_engine_connects_too(server):
    with (
        Engine.connect(server) as engine,
        engine.start("code/job.py", data="data.csv", tools="tools.py") as run,
    ):
        run.send("a")
        run.send(b"c")
        assert [row["said"] for row in run.wait().rows] == ["=AC", "=AC"]


def test_a_run_without_rows_gives_its_value_and_replaces_a_file_only_on_request(server):
    Path("value.py").write_text("async def main(n: int = 0): return {'square': n * n} if n else 'none'")
    Path("out.jsonl").write_text("mine")
    command = ["run", "value.py", "--connect", server, "--sweep", "n=0,3", "--output", "out.jsonl"]
    refused = cli(*command)
    assert (refused.returncode, Path("out.jsonl").read_text()) == (2, "mine")
    assert "--overwrite" in refused.stderr
    assert cli(*command, "--overwrite").returncode == 0
    assert Path("out.jsonl").read_text() == '{"n": 0, "value": "none"}\n{"n": 3, "square": 9}\n'


def test_every_setting_is_checked_before_any_runs(server):
    done = job("--connect", server, "--sweep", "data=data.csv,absent.csv", "--output", "rows.csv")
    assert (done.returncode, done.stdout, Path("rows.csv").exists()) == (2, "", False)
    assert done.stderr.startswith("pie-workbench: Cannot read absent.csv")


def test_help_shows_file_parameters(server):
    assert "--data FILE  (required)" in cli("run", "code/job.py", "--connect", server, "--", "--help").stdout


@pytest.mark.parametrize(
    "end",
    [
        "interrupt",
        pytest.param("kill", marks=pytest.mark.slow),
        pytest.param("crash", marks=pytest.mark.slow),
    ],
)
def test_finished_rows_outlast_any_end(end, quantized_gguf):
    body = "inferlet.log(a=1)\nprint('go')\nawait asyncio.sleep(0.3)\ninferlet.log(b=2)\nprint('on')\nawait asyncio.sleep(999)"
    Path("long.py").write_text(in_main(body))
    with subprocess.Popen(
        [*COMMAND, "run", "long.py", *ENGINE, "--output", "t.csv"], stdout=subprocess.PIPE
    ) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"go\n", b"on\n"]
        victim = psutil.Process(process.pid).children()[0] if end == "crash" else process
        victim.send_signal(signal.SIGINT if end == "interrupt" else signal.SIGKILL)
        assert process.wait() == {"interrupt": 130, "kill": -9, "crash": 1}[end]
    assert Path("t.csv").read_text().splitlines() == ["a,b", "1,", ",2"]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_shows_an_estimate_that_covers_no_output(server):
    body = "await asyncio.sleep(1)\ninferlet.progress(1, 4)\nawait asyncio.sleep(0.3)\nprint('half', end='', flush=True)\n"
    Path("steps.py").write_text(in_main(body + "inferlet.progress(2, 4)\nawait asyncio.sleep(0.2)\nreturn 7"))
    ours, theirs = os.openpty()
    with subprocess.Popen([*COMMAND, "run", "steps.py", "--connect", server], stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert re.search(r"\r1 of 4 · about \d+ s left · 25%", shown.decode())
    assert shown.endswith(b"  \rhalf\r\n7\r\n")


@pytest.mark.slow
def test_a_slow_tool_times_out(server):
    Path("tools.py").write_text("import time\ndef shout(text: str): time.sleep(999)")
    done = job("--connect", server, "--tool-timeout", "0.2", stdin="a\n")
    assert done.returncode == 1
    assert "did not return within 0.2 s" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_the_same_from_the_command_line_and_from_engine(name, server):
    values = EXAMPLES[name]
    words = [f"--{key}={value[0] if isinstance(value, list) else value}" for key, value in values.items()]
    done = cli(
        "run", name, "--connect", server, "--seed", 1, "--tools", "example", "--output", "t.csv", "--", *words
    )
    assert done.returncode == 0, done.stderr
    with Engine.connect(server) as engine:
        run = engine.run(name, values, seed=1, tools="example")
    assert run.value
    assert done.stdout.endswith(
        (run.value if isinstance(run.value, str) else json.dumps(run.value, ensure_ascii=False)) + "\n"
    )
    with Path("t.csv").open(encoding="utf-8", newline="") as file:
        assert len(list(csv.DictReader(file))) == max(len(run.rows), 1)
