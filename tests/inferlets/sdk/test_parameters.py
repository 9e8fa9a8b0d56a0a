import pytest

from engine.protocol.commands import Describe
from engine.protocol.values import Parameter
from tests.support import program

SOURCE = '''
    """What it does."""
    from typing import Literal, Optional
    LIMIT = 8
    async def main(
        text: str, max_n: int = LIMIT, rate: float = 2 ** -1, loud: bool = True, *,
        mode: Literal["a", 2] = "a", sizes: list[int] = [1], note: Optional[str] = "x", plain=1.5,
    ):
        return locals()
'''
DEFAULTS = {
    "text": "t",
    "max_n": 8,
    "rate": 0.5,
    "loud": True,
    "mode": "a",
    "sizes": [1],
    "note": "x",
    "plain": 1.5,
}


def test_the_signature_is_read_without_running_anything(engine):
    signature = engine.ask(Describe(program(SOURCE + "    while True: pass\n"))).signature
    assert signature.doc == "What it does."
    assert signature.parameters == [
        Parameter("text", "str", required=True),
        Parameter("max_n", "int", default=8),
        Parameter("rate", "float", default_code="2 ** (-1)"),
        Parameter("loud", "bool", default=True),
        Parameter("mode", "str", choices=["a", 2], default="a"),
        Parameter("sizes", "int", many=True, default=[1]),
        Parameter("note", "str", nullable=True, default="x"),
        Parameter("plain", "float", default=1.5),
    ]


@pytest.mark.parametrize(
    ("arguments", "changed"),
    [
        ("", {}),
        ("--max-n -3 --rate=1e-2", {"max_n": -3, "rate": 0.01}),
        ("--max_n 4 --text=--a=b", {"max_n": 4, "text": "--a=b"}),
        ("--no-loud --no-note", {"loud": False, "note": None}),
        ("--loud false --mode 2", {"loud": False, "mode": 2}),
        ("--sizes 2 3 --sizes 4,5", {"sizes": [2, 3, 4, 5]}),
        ("--sizes --loud", {"sizes": []}),
    ],
)
def test_flags_become_typed_values(engine, arguments, changed):
    assert engine.run(SOURCE, "--text", "t", *arguments.split()).value == DEFAULTS | changed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "missing --text"),
        ("--text t --max-n many", "--max-n must be a whole number, not 'many'"),
        ("--text t --mode b", "--mode must be one of a, 2, not 'b'"),
        ("--txt t", "did you mean --text?"),
        ("--text", "--text needs a value"),
        ("--text two words", "quote text that has spaces"),
        ("t", "'t' needs a flag"),
    ],
)
def test_a_wrong_argument_is_named(engine, arguments, message):
    failure = engine.run(SOURCE, *arguments.split()).failure
    assert failure.kind == "arguments"
    assert message in failure.message


@pytest.mark.parametrize(
    ("source", "message", "line"),
    [
        ("x = 1", "needs a function", 1),
        ("async def main(\n    a: set = None): pass", "'a' has the type set", 2),
    ],
)
def test_an_unusable_main_is_explained(engine, source, message, line):
    failure = engine.ask(Describe(program(source))).failure
    assert message in failure.message
    assert failure.site.line == line
