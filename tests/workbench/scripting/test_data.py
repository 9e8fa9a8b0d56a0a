"""Data frames, nested data and arrays, on their way to a run and back."""

import datetime
import json
import math
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch

import inferlet
from workbench import EngineError, Recording


@pytest.fixture
def engine(recorded):
    return recorded[0]


def echo(annotation, expression="repr(x)"):
    return f"import inferlet\nfrom typing import *\ndef main(x: {annotation}): return {expression}"


def test_a_data_frame_arrives_as_its_rows(engine):
    frame = pd.DataFrame(
        {
            "id": ["007", 'é"\n'],
            "score": [np.float32(0.5), np.nan],
            "count": pd.array([2**60 + 1, None], "Int64"),
            "when": pd.to_datetime(["2024-02-29 12:00", None]),
            "day": [datetime.date(2024, 1, 2), None],
            "kind": pd.Categorical(["a", None]),
            "ids": [np.array([1, 2]), []],
            "ok": [np.True_, False],
        }
    ).set_index("id")
    first = {
        "id": "007",
        "score": 0.5,
        "count": 2**60 + 1,
        "when": "2024-02-29T12:00:00",
        "day": "2024-01-02",
    }
    first |= {"kind": "a", "ids": [1, 2], "ok": True}
    second = dict.fromkeys(first) | {"id": 'é"\n', "ids": [], "ok": False}
    assert engine.run(echo("list[dict]"), x=frame).value == repr([first, second])
    assert engine.run(echo("inferlet.File", "repr(x.rows())"), x=frame).value == repr([first, second])


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        ("dict", {"a": [np.int64(1), {"b": None}]}, {"a": [1, {"b": None}]}),
        ("dict[int, float]", {np.int64(7): 1, 8: -math.inf}, {7: 1.0, 8: -math.inf}),
        ("list[list[float]]", np.arange(4).reshape(2, 2), [[0.0, 1.0], [2.0, 3.0]]),
        ("list[tuple[str, int]]", pd.DataFrame({"a": ["--x"], "b": [1]}), [("--x", 1)]),
        ("dict[str, list[int]]", pd.DataFrame({"a": [1, 2]}), {"a": [1, 2]}),
        ("dict[str, int | str | None]", pd.Series({"a": 1, "b": "c"}), {"a": 1, "b": "c"}),
        ("list[dict]", np.array([(1, "2024")], "i4, M8[ns]"), [{"f0": 1, "f1": "2024-01-01T00:00:00"}]),
        ("Optional[list[dict]]", None, None),
        ("list[dict]", pd.DataFrame(), []),
        ("list[str]", pd.Series(["a", "b"]), ["a", "b"]),
    ],
)
def test_data_arrives_as_its_annotation_says(engine, annotation, given, expected):
    assert engine.run(echo(annotation), x=given).value == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given", "message"),
    [
        ("list[dict]", {"a": 1}, "x must be a list, not"),
        ("list[dict[str, float]]", [{"a": 1}, {"a": "1"}], r"x\[1\]\['a'\] must be a number, not \"1\""),
        ("list[dict[str, int]]", [{"a": 1}] * 999 + [{"a": 1.5}], r"x\[999\]\['a'\] must be a whole number"),
        ("list[dict]", [{"a": object()}], "x cannot be passed: it holds a value of the type object"),
        ("list[dict]", pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        ("list[str]", pd.DataFrame({"a": ["b"]}), "x must be a text"),
        ("str", pd.DataFrame({"a": ["b"]}), r"annotate it as `x: list\[dict\]`"),
        ("inferlet.Array", [[1], [2, 3]], "rows differ in length"),
        ("inferlet.Array", pd.DataFrame({"a": [1], "b": [np.ones(2)]}), "one in each cell"),
        ("inferlet.Array", np.array(["a"]), "only real numbers"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_its_place(engine, annotation, given, message):
    with pytest.raises(EngineError, match=message):
        engine.run(echo(annotation), x=given)


@pytest.mark.parametrize("data", [pd.DataFrame({"a": [1]}), pd.DataFrame(), ["a", "b"], np.ones((2, 2)), "a"])
def test_data_without_a_keyword_is_refused_with_the_keyword(engine, data):
    with pytest.raises(EngineError, match=r"as in engine.run\(program, x=...\)"):
        engine.run(echo("list"), data)


def test_a_program_that_opens_a_path_is_told_how_to_get_a_file(engine):
    with pytest.raises(EngineError, match=r"no file system; .* inferlet.File\): 'w.npy'"):
        engine.run("def main(): open('w.npy')")


def test_a_recording_is_not_taken_for_a_program(engine, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.pierec")) as database:
        database.execute("create table runs (run)")
    with pytest.raises(EngineError, match="it is a recording or another database, not a program"):
        engine.run(path)


def test_an_array_without_axes_prints_as_its_number(engine):
    source = "from inferlet import Array\ndef main(): print(Array([1, 2]).mean(), Array([1, 2]))"
    assert engine.run(source).output == "1.5 <Array int64 [2]: 1, 2>\n"


def test_tens_of_thousands_of_rows_arrive_whole(engine):
    async def total(rows: list[dict], texts: list[str]):
        return sum(row["n"] for row in rows), rows[-1], len(texts), texts[-1]

    frame = pd.DataFrame({"n": range(30_000), "text": [f"question {n}" for n in range(30_000)]})
    last = {"n": 29_999, "text": "question 29999"}
    assert engine.run(total, rows=frame, texts=frame.text).value == [
        frame.n.sum(),
        last,
        30_000,
        last["text"],
    ]


def test_a_table_or_json_can_be_named_by_its_path_or_spelled_out(engine, tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1;\n")
    (tmp_path / "d.json").write_text(json.dumps({"a": [1]}), "utf-16")
    assert engine.run(echo("list[dict]", "x"), x=tmp_path / "t.csv").value == [{"a": "1", "b": ""}]
    words = ["--x", tmp_path / "t.csv"]
    assert engine.run(echo("list[dict[str, int | None]]", "x"), words).value == [{"a": 1, "b": None}]
    assert engine.run(echo("dict", "x"), x=tmp_path / "d.json").value == {"a": [1]}
    assert engine.run(echo("dict", "x"), ["--x", '{"a": 2}']).value == {"a": 2}
    with pytest.raises(EngineError, match="--x is not JSON"):
        engine.run(echo("dict"), ["--x", "{'a': 2}"])


def test_a_parameter_without_an_annotation_takes_the_type_of_its_value(engine):
    async def probe(é, n, rows, ids, column, vector, data, seed, rate=1, *, on, nothing, text="a"):
        return repr(
            [é, n, rows, ids, column, vector.sum().item(), data.bytes(), seed, rate, on, nothing, text]
        )

    frame = pd.DataFrame({"a": [1, 2]})
    given = {"é": "3", "n": np.int64(3), "rows": frame, "ids": {7: [1]}, "column": frame.a}
    given |= {"vector": np.ones(4), "data": b"\0", "seed": 5, "rate": 0.5, "on": np.False_, "nothing": None}
    expected = ["3", 3, [{"a": 1}, {"a": 2}], {7: [1]}, [1, 2], 4.0, b"\0", 5, 0.5, False, None, "a"]
    assert engine.run(probe, **given).value == repr(expected)
    source = "def main(\r\n  x): return repr(x)"
    assert engine.run(source, sweep={"x": [1, 0.5, None]}).value == ["1.0", "0.5", "None"]


def test_an_open_file_is_a_list_of_its_lines(engine, tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb")
    with (tmp_path / "lines.txt").open() as file:
        assert engine.run(echo("list[str]", "x"), x=file).value == ["a\n", "b"]


def test_a_run_gets_its_values_as_they_were_at_the_call(engine):
    rows, runs = [{"n": 0}], []
    for n in range(3):
        rows[0]["n"] = n
        runs.append(engine.start(echo("list[dict]", "x[0]['n']"), x=rows))
    assert [run.wait().value for run in runs] == [0, 1, 2]


def test_arrays_go_in_and_come_back_as_numpy_also_from_a_recording(recorded):
    async def project(weights: inferlet.Array, x: inferlet.Array, parts: inferlet.File):
        inferlet.log(y=x @ weights, more={"bias": [inferlet.Array.load(parts, "bias")]})
        return x * 2

    weights, x = np.random.default_rng(0).normal(size=(512, 300)).T, torch.ones(300, requires_grad=True)
    run = recorded[0].run(project, weights=weights, x=x, parts={"bias": np.arange(3), "other": np.ones(1)})
    for each in (run, Recording(recorded[1]).runs[-1]):
        (row,) = each.rows
        np.testing.assert_allclose(row["y"], weights.sum(0), atol=1e-3)
        np.testing.assert_array_equal(row["more"]["bias"][0], np.arange(3), strict=True)
        np.testing.assert_array_equal(each.value, np.full(300, 2, np.float32), strict=True)
    assert recorded[0].run(echo("inferlet.Array", "x.tolist()"), ["--x", "[[1.5], [2]]"]).value == [
        [1.5],
        [2],
    ]


def test_a_sweep_can_go_over_frames_and_dicts(engine):
    frames = [pd.DataFrame({"a": range(size)}) for size in (1, 1000, 2000)]
    run = engine.run(echo("list[dict]", "len(x)"), sweep={"x": frames})
    assert (run.value, run.rows[0]["x"]) == ([1, 1000, 2000], [{"a": 0}])
