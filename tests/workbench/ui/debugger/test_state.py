"""The debugger's bookkeeping, which needs no window."""

import math

import pytest

from engine.protocol import events
from engine.protocol.debugging import LineBreakpoint, Moment, Variable
from workbench.state.session.session import Session
from workbench.state.session.tapes import NoTape
from workbench.state.tokens.token_ids import are_token_ids
from workbench.state.workspace.breakpoints import Rule, Spot, Spots
from workbench.state.workspace.modules import ModuleFolder, defines_main
from workbench.state.workspace.name_at_cursor import function_at, name_at

pytestmark = pytest.mark.debugger


@pytest.mark.parametrize(
    ("edited", "lines"),
    [
        ("new\na\nb\nc\nd", [3, 5]),
        ("a\nb\n\nc\nd", [2, 5]),
        ("a\n# b\n# c\n# d", [2, 4]),
        ("a\nc\nd", [3]),
        ("a\nbcd", [2]),
        ("a\n# why\nb + 1\nc\nd", [3, 5]),
    ],
)
def test_breakpoints_stay_with_their_lines(edited, lines):
    spots = Spots()
    spots.follow("a\nb\nc\nd")
    spots.put(Spot(2))
    spots.put(Spot(4))
    spots.follow(edited)
    assert [spot.line for spot in spots.listed()] == lines


def test_a_saved_breakpoint_finds_its_code_in_a_file_that_has_changed_and_one_that_is_off_is_not_sent():
    spots = Spots()
    spots.follow("new\na\n  b\nc")
    spots.restore([Spot(2, "x", code="b"), Spot(1, enabled=False, code="a"), Spot(9, code="gone")])
    assert sorted(spots.by_line) == [2, 3]
    assert spots.for_source("a\n  b\nc") == [LineBreakpoint(2, "x")]


def test_a_breakpoint_that_is_off_or_below_the_last_code_says_so():
    spots = Spots()
    spots.follow("# head\nf(\n    1,\n)\n# tail\n")
    spots.restore([Spot(1), Spot(2, enabled=False, code="f("), Spot(3, code="1,"), Spot(4, code=")")])
    spots.put(Spot(1))
    nothing = "There is no code on this line or after it."
    assert [spots.obstacle(line) for line in (1, 2, 3, 4)] == ["", "It is switched off.", "", nothing]


@pytest.mark.parametrize(
    ("text", "is_program"),
    [
        ("async def main():\n    pass", True),
        ("def probe(): ...\n__main__ = probe", True),
        ("async def main(:", True),
        ("def mainly(): ...\nclass A:\n    def main(self): ...", False),
        ('CHILD = """\nasync def main(): ...\n"""', False),
    ],
)
def test_a_text_without_a_main_of_its_own_is_a_module(text, is_program):
    assert defines_main(text) == is_program


def test_a_module_is_known_by_its_place_in_the_folder_also_through_a_link(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "common").symlink_to(tmp_path / "shared")
    files = ["own/a.py", "own/pkg/b.py", "shared/c.py", "other/d.py", "own/not-a-name.py", "own/e.txt"]
    found = [ModuleFolder(own).file_of(tmp_path / each) for each in files]
    assert found == ["a.py", "pkg/b.py", "common/c.py", None, None, None]


@pytest.mark.parametrize(
    ("expression", "value", "expected"),
    [
        *((name, 5, True) for name in ("token", "next_token", "eosTokenId", "top.ids[i + 1]", "tokens[-1]")),
        *(
            (name, 300, False)
            for name in ("max_tokens", "tokens", "len(ids)", "token_count", "step", "width")
        ),
        ("best_id", 300, True),
        ("request_id", 7, False),
        ("prompt_ids", [1, 2], True),
        ("banned", [300, 900], True),
        ("banned", [300, 901], False),
        ("sizes", [300, 900], False),
        ("cuts", [300, 600, 900], False),
    ],
)
def test_token_ids_are_told_from_other_integers(expression, value, expected):
    variable = Variable("", type(value).__name__, "", ids=value if isinstance(value, list) else [value])
    assert are_token_ids(expression, variable, {300, 600, 900}) == expected


def test_the_engine_gets_nats_and_fractions():
    assert float(Rule("entropy", "1 bit").for_engine().value) == pytest.approx(math.log(2))
    assert float(Rule("probability", "12.5%").for_engine().value) == 0.125


def test_a_tape_with_a_hole_or_none_at_all_says_so():
    session = Session(recording="old.pierec")
    session.apply([events.RunStarted("a.py", "", [], 0, run=number) for number in (1, 2)])
    session.apply(
        [events.Taped(first, 5, data, run=1) for first, data in ((0, b"a"), (10, b"c"), (15, b"d"))]
    )
    holed, old = session.runs
    assert holed.tape.record(holed, Moment(5)).tape == [b"a"]
    with pytest.raises(NoTape, match="ends before that moment: the window missed a part"):
        holed.tape.record(holed, Moment(6))
    with pytest.raises(NoTape, match="recorded before runs had tapes"):
        old.tape.record(old, None)


def test_hovering_reads_names_but_never_calls_or_prose():
    line = 'x = ctx.model.name + run().size + "ctx"  # ctx'
    found = [
        name_at(line, line.index(part) + 1) for part in ("ctx", "model", "size", 'ctx"', " ctx.", "# ctx")
    ]
    assert found == ["ctx", "ctx.model", "", "", "ctx", ""]
    source = "a = 1\ndef f(\n    b,\n):\n    def g():\n        c\n    d\ne"
    assert [function_at(source, line) for line in (1, 3, 6, 7, 8)] == [None, 2, 5, 2, None]
