"""What the editor's assistant finds in a program, through its real process."""

import asyncio
import re

import pytest

from tests.test_docs import PROGRAMS
from workbench.assist.client import Assistant
from workbench.assist.messages import Question
from workbench.client.programs import examples
from workbench.state.workspace.templates import TEMPLATES

START = "import asyncio\nimport inferlet\n\nasync def main():\n    ctx = inferlet.Context()  # 😀\n"
AWAIT = "This call needs await"


@pytest.fixture(scope="module")
def ask():
    assistant = Assistant()
    yield lambda *question, **more: asyncio.run(assistant.ask(Question(*question, **more)))
    assistant.close()


def marks(ask, source, **more):
    return [
        (source[each.start : each.end], each.message) for each in ask("problems", source, **more).problems
    ]


def test_each_kind_of_mistake_is_marked_where_it_is(ask):
    mistakes = {
        "print('😀', cxt)": ("cxt", "cxt is not defined. Did you mean ctx?"),
        "Queue()": ("Queue", "Queue is not defined. Did you mean inferlet.Queue?"),
        "inferlet.snd('a')": ("snd", "inferlet has no member snd. Did you mean send?"),
        "from inferlet import Contxt": ("Contxt", "inferlet has no member Contxt. Did you mean Context?"),
        "[f.usr('a') for f in [ctx.fork()]]": ("usr", "Context has no member usr. Did you mean user?"),
        "(await ctx.generate()).text": ("text", "Generation has no member text"),
        "def f(c: inferlet.Context | None): c.undo()": ("undo", "Context has no member undo"),
        "await ctx.generate(max_token=1)": (
            "max_token",
            "Context.generate takes no argument max_token. Did you mean max_tokens?",
        ),
        "await ctx.fill('a')": ("ctx.fill('a')", "This gives None, which cannot be awaited"),
        "ctx.generate(1)": ("ctx.generate(1)", AWAIT),
        "print(f'{ctx.generate(2)}')": ("ctx.generate(2)", AWAIT),
        "text = ctx.generate(3); print(text)": ("ctx.generate(3)", AWAIT),
        "odds = ctx.distribution(); ctx.append(odds.ids[0])": ("ctx.distribution()", AWAIT),
        "ctx.user(inferlet.receive())": ("inferlet.receive()", AWAIT),
        "print(inferlet.call('tool'))": ("inferlet.call('tool')", AWAIT),
        "asyncio.sleep(1)": ("asyncio.sleep(1)", AWAIT),
        "def g(): ctx.logits()": ("ctx.logits()", AWAIT + ", in an async function"),
        "type Pair[T] = tuple[T, T]\n    return ctx.generate(4)": ("ctx.generate(4)", AWAIT),
    }
    assert marks(ask, START + "".join(f"    {line}\n" for line in mistakes)) == list(mistakes.values())
    assert marks(ask, START + "    print(cxt\n") == marks(ask, "") == []
    assert ask("problems", "#" * 400_000).problems is None


def test_code_that_runs_is_not_marked_however_loosely_it_is_typed(ask):
    lines = [
        "later = ctx.generate(); print(await later)",
        "task = asyncio.create_task(ctx.generate()); task.cancel()",
        "await asyncio.gather(*[ctx.generate() for _ in 'ab'], inferlet.receive())",
        "await inferlet.map(lambda text: ctx.score(text), ['a'])",
        "inferlet.Queue().forward([1]); run = inferlet.launch('x'); run.cancel()",
        "def hand_over(): return ctx.generate()",
        "async def start(): return inferlet.launch('x')",
        "def make(): global late; late = 1",
        "print(late, __file__, t'{ctx}')",
        "ctx.tag = 1; print(ctx.tag)",
        "hasattr(ctx, 'new') and ctx.new",
        "inferlet.Context(enable_thinking=False); inferlet.log(anything=1)",
        "best = None if ctx.tokens else ctx; best.fork()",
        "class Box: pass",
        "match ctx.generate():\n        case Box(): pass\n        case found: await found",
        "def generic[T](item: T): return ctx.generate()",
        "print(Box().later); number: int = 'text'",
        "ctx.silenced  # type: ignore",
        "import somewhere; somewhere.anything(key=1)",
    ]
    source = START + "".join(f"    {line}\n" for line in lines)
    assert marks(ask, source + "    wrong\n") == [("wrong", "wrong is not defined")]


def test_no_example_template_or_program_of_the_manual_is_marked(ask):
    sources = [*(path.read_text("utf-8") for path in examples().values()), *TEMPLATES.values(), *PROGRAMS]
    assert len(sources) > 60
    for source in sources:  # The last line shows that the check has run.
        assert marks(ask, source + "\nzzz\n") == [("zzz", "zzz is not defined")], source


def test_modules_count_as_they_are_in_the_editor_and_are_never_run(ask, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    (tmp_path / "pack").mkdir()
    files = {"gi.py": "def old(): ...", "random.py": "", "pack/__init__.py": "", "pack/part.py": "a = 1"}
    for name, text in files.items():
        (tmp_path / name).write_text(trap + text)
    source = "import gi, random\nfrom pack import part\nrandom.choice, gi.old, gi.new, part.a, part.b"
    place = {"path": str(tmp_path / "program.py")}
    assert [code for code, _ in marks(ask, source, **place)] == ["new", "b"]
    place["unsaved"] = {str(tmp_path / "gi.py"): "def new(): ...", str(tmp_path / "pack/part.py"): "\nb = 1"}
    assert [code for code, _ in marks(ask, source, **place)] == ["old", "a"]
    found = ask("definition", source, len(source), **place).place
    assert (found.path, found.line, found.library) == (str(tmp_path / "pack/part.py"), 2, False)
    ask("names", source, source.index("old"), **place)  # jedi likes to import a module called gi.
    relative = ask("definition", "from .part import a", 18, path=str(tmp_path / "pack/other.py")).place
    assert relative.path == str(tmp_path / "pack/part.py")
    assert not (tmp_path / "ran").exists()
    assert (tmp_path / "pack/part.py").read_text() == trap + "a = 1"


def test_the_sdks_names_are_told_from_all_others(ask):
    source = (
        START
        + "    text = await ctx.generate(temperature=0)\n    inferlet.send(text.ids, text.upper)  # fork"
    )
    expected = {
        "Context": "Context",
        "generate": "Context.generate",
        "temperature": "Context.generate.temperature",
        "send": "send",
        "ids": "Generation.ids",
        **dict.fromkeys(["upper", "ctx", "asyncio", "await", "fork"]),
    }
    found = {word: ask("sdk name", source, re.search(word, source).start() + 1).sdk_name for word in expected}
    assert found == expected
