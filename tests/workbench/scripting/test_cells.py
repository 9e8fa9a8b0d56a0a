"""Functions from a notebook's cells or a script, and source text, as programs."""

import importlib
import math
import sys
from pathlib import Path

import pytest

from workbench import EngineError, RunFailed

GREETING = "Hello"


def shout(text):
    return f"{GREETING}, {text}!".upper()


def test_a_cells_function_runs_in_the_sandbox_under_any_name(cell):
    cell("import inferlet, sys")
    cell("""
        async def probe(prompt: str, file: inferlet.File | None = None, n: int = 2):
            ctx = inferlet.Context()
            ctx.fill(prompt)
            before = len(ctx.tokens)
            await ctx.distribution()
            return sys.platform, before > 0, n
        """)
    assert cell("engine.run(probe, prompt='Hi').value") == ["wasi", True, 2]
    assert cell("(await engine.start(probe, prompt='Hi', n=3)).value") == ["wasi", True, 3]
    with pytest.raises(RuntimeError, match=r"Pass your function to `engine\.run`"):
        cell("await probe('Hi')")
    with pytest.raises(EngineError, match="without calling it"):
        cell("engine.run(probe('Hi'))")


def test_imports_helpers_classes_and_constants_come_along_and_give_what_they_give_in_the_notebook(cell):
    Path("beside.py").write_text("def double(x):\n    return 2 * x")
    cell("""
        import functools, re, urllib.parse, math as m, numpy as np
        from collections import Counter
        from dataclasses import dataclass
        from random import Random
        from typing import Literal, NamedTuple
        from beside import double
        Mode = Literal["a", "b"]
        WORD, LIMITS, MEAN = re.compile("A+", re.I), {"x": (1,), 2: {m.inf}}, np.mean([1, 2])
        """)
    cell("@dataclass\nclass Point:\n    x: int = 1")
    cell("@dataclass\nclass Point:\n    x: int = 2")
    cell("""
        class Pair(NamedTuple):
            left: int
        class Far(Point):
            def reach(self):
                return self.x * MEAN
        def loud(function):
            @functools.wraps(function)
            def wrapper():
                return function() + "!"
            return wrapper
        @loud
        def word():
            return "é" if even(4) else "no"
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        square = lambda x: x * x  # a comment
        STEP = 1
        def stepped(x, é="é", step=(
            STEP)): return x + step
        STEP, alias, TABLE = 100, square, {"even": even, "root": m.sqrt}
        async def main():
            return "main"
        """)
    cell("""
        async def everything(mode: Mode = "a"):
            return [
                await main(), word(), Far().reach(), Pair(1).left, alias(3), stepped(1), STEP, double(4), mode,
                TABLE["even"](3), TABLE["root"](4), WORD.findall("baAb"), str(LIMITS), Counter("aab")["a"],
                urllib.parse.quote("a b"), Random(1).random() < 1,
            ]
        """)
    expected = cell("await everything('b')")
    assert expected[:7] == ["main", "é!", 3.0, 1, 9, 2, 100]
    assert cell("engine.run(everything, mode='b').value") == expected
    cell("def odd(n): return True")
    assert cell("engine.run(everything).value[9]") is True


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (
            "import pandas; x = pandas.DataFrame({'a': [1]})",
            r"DataFrame\. Pass it as a parameter .*list\[dict\]",
        ),
        ("import numpy; x = [numpy.zeros(2)]", r"ndarray\. Pass it as a parameter .*inferlet\.Array"),
        ("import numpy as x", "is the module numpy.*pass the result as a parameter"),
        ("from numpy import mean as x", "comes from numpy"),
        (
            "def outer(k):\n    def x(): return k\n    return x\nx = outer(1)",
            "closure: it uses `k`.*parameter",
        ),
        ("x = 'a' * 2_000_000", "too large.*parameter"),
        ("x = []; x.append(x)", "holds itself"),
        ("x = engine", "type Engine"),
        ("exec('def x(): pass')", "no source text"),
        ("x, y = lambda: 1, lambda: 2", "several lambdas"),
    ],
)
def test_what_cannot_come_along_is_named_before_anything_runs(cell, setup, message):
    cell(setup)
    cell("def helper(): return x\nasync def probe(): return helper()\nengine.last_run = None")
    with pytest.raises(EngineError, match=f"`helper` uses `x`, which .*{message}"):
        cell("engine.start(probe)")
    assert cell("engine.last_run") is None


def test_a_traceback_has_the_cells_and_their_lines(cell):
    cell("import math\n\n\ndef invert(x):\n    return 1 / math.floor(x)")
    cell("x = 0\nasync def probe():\n    print('before')\n    return invert(x)")
    with pytest.raises(RunFailed) as caught:
        cell("engine.run(probe)")
    lines = [line.strip() for line in str(caught.value).splitlines() if "~" not in line]
    assert lines[1:5] == [
        *("Cell In[2], line 4, in probe", "return invert(x)"),
        *("Cell In[1], line 5, in invert", "return 1 / math.floor(x)"),
    ]
    with pytest.raises(RunFailed, match=r"Cell In\[4\], line 2: .*'a' has the type set"):
        cell("async def probe(\n    a: set): pass\nengine.run(probe)")


def test_a_cells_function_can_launch_another_and_be_swept(cell):
    cell("import inferlet\nasync def worker(n): return n * n")
    cell("async def boss(n: int): return await inferlet.launch(worker, n=n)")
    assert cell("engine.run(boss, sweep={'n': [2, 3]}).rows") == [{"n": 2, "value": 4}, {"n": 3, "value": 9}]


def test_a_scripts_indented_function_keeps_its_strings_and_its_line_numbers(recorded):
    async def greet(name: str):
        text = """a
        b"""
        return shout(name), text, math.sqrt(len(name) - 1)

    assert recorded[0].run(greet, name="Ada Q").value == ["HELLO, ADA Q!", "a\n        b", 2]
    line = greet.__code__.co_firstlineno + 3
    with pytest.raises(RunFailed, match=rf'test_cells\.py", line {line}, in greet'):
        recorded[0].run(greet, name="")


def test_a_reloaded_function_runs_its_new_text_and_an_edit_alone_changes_nothing(
    recorded, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited.py").write_text("async def probe(): return 'old'")
    module = importlib.import_module("edited")
    try:
        assert recorded[0].run(module.probe).value == "old"
        file.write_text("async def probe(): return 'newer'")
        assert recorded[0].run(module.probe).value == "old"
        assert recorded[0].run(importlib.reload(module).probe).value == "newer"
    finally:
        del sys.modules["edited"]


def test_source_text_is_a_program(recorded):
    source = """
        # coding: latin-1
        async def main(n: int):
            return "é" * n
    """
    assert recorded[0].run(source, n=2).value == "éé"
    assert recorded[0].run("def main(): return 1").value == 1
    with pytest.raises(RunFailed, match="SyntaxError"):
        recorded[0].run("def main(:\n")
    with pytest.raises(EngineError, match="not a value of the type int"):
        recorded[0].run(3)
