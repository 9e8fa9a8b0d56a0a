"""Sweeps, tables, progress and summaries, as far as they need no engine."""

import csv
import json
import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.protocol.errors import EngineError
from engine.protocol.events import RunProgress
from engine.protocol.values import Parameter, Signature
from workbench import tables
from workbench.client import settings as sweeps
from workbench.client.terminal import Meter

SIGNATURE = Signature(
    parameters=[
        Parameter("top_p", "float"),
        Parameter("n", "int", nullable=True),
        Parameter("prompt", "str", nullable=True),
        Parameter("budgets", "int", many=True),
        Parameter("fast", "bool"),
        Parameter("mode", "str", choices=["none", "all"], nullable=True),
    ]
)


def swept(*texts, arguments=()):
    return sweeps.settings(SIGNATURE, map(sweeps.parse_sweep, texts), arguments)


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("top-p=1, -0.5", [1.0, -0.5]),
        ("n=3,none", [3, None]),
        (
            '''prompt=it's so,"a, ""b""",'c,d',"","none",--x=1''',
            ["it's so", 'a, "b"', "c,d", "", "none", "--x=1"],
        ),
        ('budgets=8,"16, 32",""', [[8], [16, 32], []]),
        ("fast=yes,False", [True, False]),
        ("mode=none,None", ["none", None]),
    ],
)
def test_swept_values_have_their_parameters_type(text, values):
    assert repr([value for each in swept(text) for value in each.values.values()]) == repr(values)


def test_the_cross_product_replaces_given_values():
    found = swept("budgets=1,2", "n=5,none", arguments=["--budgets", "7", "8", "--fast", "--no-n"])
    assert [" ".join(each.arguments) for each in found] == [
        "--fast --budgets=1 --n=5",
        "--fast --budgets=1 --no-n",
        "--fast --budgets=2 --n=5",
        "--fast --budgets=2 --no-n",
    ]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["n"], "is written NAME=A,B"),
        (["n=1,,2"], "lacks a value"),
        (['prompt="a,b'], "a quote must close"),
        (["promt=a"], "did you mean prompt"),
        (["n=1,2.5"], "n must be a whole number, not '2.5'"),
        (["mode=some"], "one of none, all"),
        (["n=1", "n=2"], "swept twice"),
        (
            [f"{name}={','.join(['1'] * 150)}" for name in ("n", "top_p")],
            "20,000 settings, and this has 22,500",
        ),
    ],
)
def test_a_wrong_sweep_is_named(texts, message):
    with pytest.raises(EngineError, match=message):
        swept(*texts)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting")
def test_a_command_survives_the_shell():
    sweep = sweeps.parse_sweep('prompt="a, b",$HOME')
    line = sweeps.command_line("a b.py", ["--x", "it's"], seed=0, models=["m"], tools="t.py", sweeps=[sweep])
    assert shlex.split(line)[2:] == [
        *("a b.py", "--model", "m", "--seed", "0", "--tools", "t.py"),
        *("--sweep", 'prompt="a, b",$HOME', "--", "--x", "it's"),
    ]


@settings(max_examples=40)
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["a", 'b"\nc', "d"]), st.text('x",\r\n', max_size=5), min_size=1)
    )
)
def test_a_csv_is_whole_after_every_row_however_its_header_grows(tmp_path_factory, rows):
    writer = tables.TableWriter(path := tmp_path_factory.mktemp("table") / "t.CSV")
    for count, row in enumerate(rows := [{key: "x" + text for key, text in row.items()} for row in rows], 1):
        writer.write(row)
        header = list({name: None for each in rows[:count] for name in each})
        assert read_csv(path) == [header, *([each.get(name, "") for name in header] for each in rows[:count])]
    writer.close()
    assert list(path.parent.iterdir()) == [path]


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    values = ["=1+1", " @x", "-2+3", "\tx", "-2.5", -3, 1e-9, True, None, {"é": [1]}]
    tables.export(tmp_path / "t.csv", [{"+a": value} for value in values])
    cells = ["'+a", "'=1+1", "' @x", "'-2+3", "'\tx", "-2.5", "-3", "1e-09", "true", "", '{"é": [1]}']
    assert read_csv(tmp_path / "t.csv") == [[cell] for cell in cells]
    tables.export(tmp_path / "t.jsonl", [{"+a": value} for value in values])
    assert [json.loads(line)["+a"] for line in (tmp_path / "t.jsonl").read_bytes().splitlines()] == values


@pytest.mark.parametrize("write", [tables.TableWriter, lambda path: tables.export(path, [{"a": 1}])])
def test_an_existing_file_stays(tmp_path, write):
    (path := tmp_path / "t.csv").write_text("mine")
    with pytest.raises(EngineError, match="it exists"):
        write(path)
    assert path.read_text() == "mine"


def test_a_clash_of_names_loses_no_value():
    assert tables.with_setting({"n": 1}, {"n": 2, "n_logged": 3}) == {
        "n": 1,
        "n_logged_logged": 2,
        "n_logged": 3,
    }


def test_a_log_gets_few_lines_of_progress_with_the_whole_sweeps_estimate(capsys):
    now = 0
    meter = Meter(lambda: now)
    meter.begin((0, 2))
    for now in range(1, 1001):
        meter.note(RunProgress(now, 1000, time=now))
        meter.show()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "setting 1 of 2 · 10 of 1,000 · about 33 min left · 0%"
    assert 10 < len(lines) < 40
