"""`run` and `Engine` sweep over a table's rows."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support import cli
from tests.workbench.server.support import Server
from workbench import Engine, EngineError, RunFailed

SUMS = """
import inferlet
async def main(question, expected: int, bias: int = 0):
    await inferlet.call("visit", question=question)
    answer = sum(map(int, question.split("+"))) + bias
    return {"answer": answer, "correct": answer == expected}
"""
TOOLS = "import os\ndef visit(question: str):\n    assert not os.path.exists(question)"
TABLE = 'ID;Question;Expected\r\n01;1+1;2\r\n02;"2+\n2";4\r\n03;3+3;7\r\n04;4+4;8\r\n'


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model", tiny, "--kv-tokens", 256, "--threads", 1) as server:
        yield server


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, home):
    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text(SUMS)
    Path("tools.py").write_text(TOOLS)
    Path("sums.csv").write_bytes(TABLE.encode("utf-8-sig"))


@pytest.fixture
def engine(server):
    with Engine.connect(server.url, progress=False) as engine:
        yield engine


def test_the_command_gives_an_accuracy_for_each_swept_value_also_after_a_resume(server):
    command = ["run", "sums.py", "--connect", server.url, "--tools", "tools.py", "--output", "out.csv"]
    command += ["--sweep", "bias=0,1", "--sweep", "sums.csv"]
    Path("4+4").touch()
    failed = cli(*command)
    assert failed.returncode == 1
    assert " ".join(failed.stdout.splitlines()[-2].split()) == "0 3 4 0.666667 3 finished, 1 failed"
    Path("4+4").unlink()
    done = cli(*command, "--resume")
    assert (done.returncode, done.stderr.count(": kept")) == (0, 6)
    assert "[8/8] bias=1, row 4 of sums.csv\n" in done.stderr
    assert [line.split() for line in done.stdout.splitlines()[-3:]] == [
        ["bias", "rows", "mean", "answer", "mean", "correct"],
        ["0", "4", "5", "0.75"],
        ["1", "4", "6", "0.25"],
    ]
    with Path("out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["bias", "ID", "question", "expected", "answer", "correct"]
    assert (len(rows), rows[1]) == (8, ["0", "02", "2+\n2", "4", "4", "true"])


def test_a_bad_last_row_ends_the_command_before_anything_runs(server):
    Path("sums.csv").write_text(TABLE + "05;5+5;ten\n", newline="")
    refused = cli("run", "sums.py", "--connect", server.url, "--sweep", "sums.csv", "--output", "out.csv")
    assert (refused.returncode, refused.stdout, Path("out.csv").exists()) == (2, "", False)
    assert (
        refused.stderr
        == "pie-workbench: sums.csv, row 5 (ID '05'): expected must be a whole number, not 'ten'.\n"
    )


def test_a_path_a_list_and_a_frame_give_the_same_rows(engine):
    @dataclass
    class Item:
        question: str
        expected: float

    source = "def main(question, expected: str = 'none'): return question + '=' + expected"
    Path("q.csv").write_text("question,expected\na,4\nb,2.5\nc,\n")
    frame = pd.read_csv("q.csv")
    records = frame.to_dict("records")
    for table in ("q.csv", Path("q.csv"), frame, records, (Item(**each) for each in records)):
        run = engine.run(source, sweep=table)
        assert run.value == ["a=4", "b=2.5", "c=none"]
        assert run.rows[2] == {"question": "c", "expected": "none", "value": "c=none"}


def test_bare_parameters_take_the_types_of_a_frames_columns(engine):
    sweep = {"k": [10]}, pd.DataFrame({"A": [1, 2], "b": [0.5, None]})
    assert engine.run("def main(k, a, b=3): return k * a + b", sweep=sweep).value == [10.5, 23]


def test_a_script_crosses_a_table_with_values_and_names_a_row_that_fails(engine):
    sweep, visited = ({"bias": [0, 1]}, "sums.csv"), []
    with pytest.raises(RunFailed, match=r"2 of 8 settings failed. With bias=0, row 3 of sums.csv"):
        engine.run("sums.py", sweep=sweep, tools={"visit": lambda question: 1 / (question != "3+3")})
    run = engine.run("sums.py", sweep=sweep, tools={"visit": lambda question: visited.append(question)})
    assert pd.DataFrame(run.rows).groupby("bias")["correct"].mean().to_dict() == {0: 0.75, 1: 0.25}
    assert visited == ["1+1", "2+\n2", "3+3", "4+4"] * 2


def test_cells_hold_arrays_and_nested_data_and_name_files_beside_their_table(engine):
    source = (
        "import inferlet\ndef main(x: inferlet.Array, y: dict[str, int]): return sum(x.tolist()) + y['a']"
    )
    rows = [{"x": np.arange(3), "y": {"a": 10}}, {"x": [5], "y": {"a": 20}}]
    assert (
        engine.run(source, sweep=rows).value == engine.run(source, sweep=pd.DataFrame(rows)).value == [13, 25]
    )
    with pytest.raises(EngineError, match=r"the table, row 3.*must be a whole number"):
        engine.run(source, sweep=[*rows, {"x": [1], "y": {"a": "b"}}])
    assert engine.last_run.runs == []

    source = "import inferlet\ndef main(doc: inferlet.File): return doc.text()"
    Path("in").mkdir()
    Path("in/docs.csv").write_text("doc\na.txt\nb.txt\n")
    Path("in/a.txt").write_text("first")
    with pytest.raises(EngineError, match=r"docs.csv, row 2 \(doc 'b.txt'\): Cannot read in.b.txt"):
        engine.run(source, sweep="in/docs.csv")
    Path("in/b.txt").write_text("second")
    assert engine.run(source, sweep="in/docs.csv").value == ["first", "second"]


@pytest.mark.parametrize(
    ("sweep", "message"), [([], "has no rows"), ([1, 2], "or be a table"), (3, "or be a table")]
)
def test_what_is_no_table_is_refused(engine, sweep, message):
    with pytest.raises(EngineError, match=message):
        engine.run("sums.py", sweep=sweep)
