"""A table's rows become settings, as far as that needs no engine."""

import os
import sys
from pathlib import Path

import pytest

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter, Signature
from workbench.client.settings import parse_sweep, settings

QUIZ = [
    Parameter("question", "str", required=True),
    Parameter("expected", "str", required=True),
    Parameter("max_tokens", "int", default=8),
    Parameter("temperature", "float", default=0.5),
]
CLEAN = 'question,expected,max_tokens\n"Two, and\n""two""?",4,3\nÉté; ja?,007,\n'
VALUES = [
    {"question": 'Two, and\n"two"?', "expected": "4", "max_tokens": 3},
    {"question": "Été; ja?", "expected": "007", "max_tokens": 8},
]
LINES = (
    '{"question": "Two, and\\n\\"two\\"?", "expected": 4, "max_tokens": 3.0}',
    '{"question": "Été; ja?", "expected": "007"}',
)


@pytest.fixture
def swept(tmp_path):
    def swept(data, name="t.csv", parameters=QUIZ, before=(), arguments=(), warn=pytest.fail):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        axes = map(parse_sweep, [*before, name])
        return settings(Signature(parameters=parameters), axes, arguments, tmp_path, warn)

    return swept


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.csv", CLEAN),
        ("T.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.csv", 'Question;Expected ;Max tokens\n"Two, and\n""two""?";4;3\n"Été; ja?";007;\n;;\n'),
        (
            "t.tsv",
            'question\texpected\tmax-tokens\n"Two, and\n""two""?"\t4\t 3\nÉté; ja?\t007\t \n'.encode(
                "utf-16"
            ),
        ),
        ("t.csv", ',question,expected,max_tokens\n0,"Two, and\n""two""?",4,3.0\n1,Été; ja?,007,\n'),
        ("t.csv", "My quiz of 2024\n\n" + CLEAN),
        ("t.jsonl", "\n\n".join(LINES)),
        ("t.json", f'[{LINES[0]}, {LINES[1][:-1]}, "max_tokens": NaN}}]'),
    ],
)
def test_a_table_gives_the_same_settings_however_it_was_saved(swept, name, data):
    found = swept(data, name)
    assert repr([each.values for each in found]) == repr(VALUES)
    assert [each.arguments for each in found] == [
        ['--question=Two, and\n"two"?', "--expected=4", "--max-tokens=3"],
        ["--question=Été; ja?", "--expected=007"],
    ]


@pytest.mark.parametrize(
    ("parameter", "cells", "values"),
    [
        (Parameter("x", "bool", required=True), ["TRUE", "no", "1.0"], [True, False, True]),
        (Parameter("x", "int", nullable=True, default=4), ["", "None", "-2"], [None, None, -2]),
        (Parameter("x", "str", nullable=True), ["", "None", " a"], [None, "None", " a"]),
        (Parameter("x", "str", choices=[1, "b"]), ["1", " b"], [1, "b"]),
        (Parameter("x", "int", many=True, required=True), ["1, 2", "[3]", ""], [[1, 2], [3], []]),
        (Parameter("x", "str", many=True), ["['a, b', 2]", "c,d"], [["a, b", "2"], ["c", "d"]]),
        (Parameter("x", "json"), ["{'a': None}", "[true]"], [{"a": None}, [True]]),
        (Parameter("x", "file"), ["a.txt", "~/b.txt"], [str(Path("in/a.txt")), "~/b.txt"]),
    ],
)
def test_a_cell_takes_its_parameters_type(swept, parameter, cells, values):
    text = "id,x\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells))
    assert repr([each.values["x"] for each in swept(text, "in/t.csv", [parameter])]) == repr(values)


def test_a_table_crosses_with_values_and_keeps_its_other_columns(swept):
    found = swept(
        "id,question\n07,a\n08,b\n", before=["temperature=0,1"], arguments=["--question", "z", "--expected=y"]
    )
    assert [tuple(each.values.values()) for each in found] == [
        (0, "07", "a"),
        (0, "08", "b"),
        (1, "07", "a"),
        (1, "08", "b"),
    ]
    assert found[3].arguments == ["--expected=y", "--temperature=1.0", "--question=b"]
    assert found[3].label == "temperature=1.0, row 2 of t.csv"


def test_a_column_that_looks_meant_to_set_something_gets_a_warning(swept):
    swept("question,expected,temprature,seed,topic\na,b,1,2,c\n", warn=(warnings := []).append)
    assert warnings == [
        "The column temprature of t.csv sets nothing; did you mean temperature?",
        "The column seed of t.csv sets nothing. All rows run with the sweep's seed.",
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "t.csv",
            "question,expected,max_tokens\na,b,1\nc,d,many\ne,,1\nf,g,2.5\n",
            r"^t.csv, row 2 \(question 'c'\): max_tokens must be a whole number, not 'many'. Also correct rows 3, 4.$",
        ),
        ("t.csv", "question,expected\na,\n", "row 1 .*: expected is empty"),
        ("t.csv", "question;expected;temperature\na;b;0,5\n", "row 1 .*decimal point, not '0,5'"),
        (
            "t.csv",
            "question,answer\na,b\n",
            "main needs expected, but t.csv has the columns question, answer",
        ),
        ("t.csv", "a,b\n1,2\n", "No column of t.csv .* columns are a, b, and main takes question, expected"),
        ("t.csv", "Question,QUESTION,expected\na,b,c\n", "Question, QUESTION each could be question"),
        ("t.csv", "question,expected\n", "t.csv has no rows"),
        ("t.csv", "", "t.csv has no rows"),
        ("t.csv", "question,expected\na,b\nc,d,e\n", "line 3: it has 3 cells"),
        ("t.csv", CLEAN.encode("cp1252"), "line 4: .*Save it as UTF-8"),
        ("t.xlsx", b"PK\3\4\x14\0\6\0\x08\0\xff", r"workbooks \(.xlsx\)"),
        ("t.txt", CLEAN, "does not end in .csv.*save it as one of those.$"),
        ("t.json", '{"data": [{"question": "a"}]}', "Save only the list of rows.$"),
        ("t.jsonl", '{"question": "\\ud83d", "expected": "b"}', "row 1 .*lone surrogate"),
        ("t.jsonl", '{"question": ["a"], "expected": "b"}', r"annotate it as `question: list\[str\]`"),
        pytest.param("t.csv", "question,expected\n" + "a,b\n" * 20_001, "this has 20,001", id="long"),
    ],
)
def test_an_unfit_table_is_refused_with_the_cause(swept, name, data, message):
    with pytest.raises(EngineError, match=message):
        swept(data, name)


def test_a_column_cannot_also_be_swept(swept):
    with pytest.raises(EngineError, match=r"max_tokens is swept twice; it is a column of t\.csv"):
        swept(CLEAN, before=["max-tokens=1,2"])


@pytest.mark.skipif(sys.platform == "win32", reason="a named pipe")
def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    for name, message in {"pipe.csv": "it is not a file", "gone.csv": "No such file"}.items():
        with pytest.raises(EngineError, match=f"Cannot read {name}: {message}"):
            settings(Signature(parameters=QUIZ), [parse_sweep(name)], [], tmp_path)
