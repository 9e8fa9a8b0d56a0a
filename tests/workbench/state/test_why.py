"""How the Why panel cuts a prompt, and lines up a second one."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.state.tokens.branches import Branch, Pieces
from workbench.state.why.second_prompt import line_up
from workbench.state.why.spans import MOST_COLUMNS, columns_of, default_unit, spans_of
from workbench.state.why.subject import Subject, text_of


def prompt_of(text):
    """`|` separates the tokens, and those in angle brackets are special."""
    parts = [part.encode(errors="surrogateescape") for part in text.split("|")]
    pieces = Pieces(None, dict(enumerate(parts)), {n for n, part in enumerate(parts) if part[:1] == b"<"})
    branch = Branch(None, 1, pieces, None, 0, None, 0)
    return [branch.add(n, "text", None, 0) for n in range(len(parts))]


@pytest.mark.parametrize(
    ("unit", "text", "expected"),
    [
        ("word", "Don|'t| un|do|,| |1|9|.|5|\n|x", ["Don't", " undo", ",", " 19.5", "x"]),
        ("word", "a| \udce7|\udc8c\udcab| b", ["a", " 猫", " b"]),
        ("word", "<s>|ass|istant|\n|Hi| user|<e>|\n|<s>|user|\n", ["Hi", " user"]),
        (
            "sentence",
            "Dr|.| Who| ran|.| Why|?|\n|1|.| Go| e|.g|.| on",
            ["Dr. Who ran.", " Why?", "1. Go e.g. on"],
        ),
        ("sentence", "是|。|不|是", ["是。", "不是"]),
        ("paragraph", "A|.|\n|B|\n\n|C", ["A.\nB", "C"]),
        ("message", "<s>|user|\n|A|.| B|<e>|<s>|model|\n|C", ["A. B", "C"]),
        ("sentence", "Only| one", []),
    ],
)
def test_spans_are_whole_and_leave_the_template_alone(unit, text, expected):
    prompt = prompt_of(text)
    assert [text_of(prompt[low:high]) for low, high in spans_of(prompt, unit)] == expected


@pytest.mark.parametrize(("sentences", "unit"), [(5, "word"), (50, "sentence"), (500, "paragraph")])
def test_a_longer_prompt_gets_a_coarser_unit_and_few_columns(sentences, unit):
    *prompt, last = prompt_of("|".join(["It| is| so|.| Yes|.|\n\n"] * sentences))
    assert default_unit(Subject(None, prompt, (last,), [])) == unit
    columns = columns_of(prompt)
    assert len(columns) <= MOST_COLUMNS
    assert [at for span in columns for at in range(*span)] == list(range(len(prompt)))
    assert columns[-1] == (len(prompt) - 1, len(prompt))


LETTERS = Pieces(None, {n: chr(97 + n).encode() for n in range(8)} | {8: b"ab"})


def test_prompts_of_unequal_length_line_up_where_they_are_equal():
    assert line_up([0, 2, 3, 4, 5, 6], [0, 7, 4, 5, 7, 7, 6], LETTERS).changes == {
        1: [],
        2: [7],
        5: [7, 7, 6],
    }


def test_another_spelling_of_the_same_text_is_no_change():
    assert line_up([0, 1, 2, 3], [8, 2, 4], LETTERS).changes == {3: [4]}


@given(*[st.lists(st.integers(0, 3), min_size=1, max_size=9)] * 2)
def test_the_changes_always_give_the_second_prompt(first, second):
    found = line_up(first, second, LETTERS)
    assert (
        list(itertools.chain(*(found.changes.get(at, [token]) for at, token in enumerate(first)))) == second
    )
    assert found.has_partner(len(first) - 1)
