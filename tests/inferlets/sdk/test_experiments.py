"""Files, modules, tools and rows, from the guest to a real host."""

import asyncio
import hashlib
import json
import threading
from typing import Literal

import jsonschema
import pytest
from blake3 import blake3

from engine.models.convert import convert
from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import InputFile
from tests import tiny_models
from tests.engine.debug.support import Live, Past, record_of
from tests.inferlets.test_gallery import replayed
from tests.support import Hosting, in_main, program
from workbench.client.environment import RunEnvironment, read_files
from workbench.client.programs import examples, read_program
from workbench.client.tools import Toolbox

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}"
    "{% if m.role == 'tool' %} {{ m.name }}{% endif %}] {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ '[assistant] ' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    tokenizer = tiny_models.save(folder, tiny_models.byte_level())
    convert(folder, folder / "tiny.gguf", "tiny", "F32", lambda *_: None)
    with Hosting(folder / "tiny.gguf", threads=1, chat_template=TEMPLATE) as lab:
        lab.tokenizer = tokenizer
        yield lab


def test_files_are_those_that_the_user_named(lab, tmp_path):
    source = """
        import hashlib, inferlet
        async def main(one: inferlet.File, more: list[inferlet.File], none: inferlet.File | None = None):
            return [(each.name, hashlib.md5(each.bytes()).hexdigest()) for each in (one, *more)], none
        """
    contents = {"a, b.bin": bytes(range(256)) * 4000, "田中.txt": b""}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    arguments = ["--one=田中.txt", "--more", "a, b.bin", "田中.txt"]
    wanted = lab.ask(commands.Describe(program(source), arguments)).files
    files = read_files([*wanted, "not named"], arguments, tmp_path)
    result = replayed(lab, lab.hosted(RunEnvironment(), source, *arguments, files=files))
    names = ["田中.txt", "a, b.bin", "田中.txt"]
    assert result.value == [[[name, hashlib.md5(contents[name]).hexdigest()] for name in names], None]
    assert {each.argument: each.digest for each in result.events[0].files} == {
        name: blake3(data).hexdigest() for name, data in contents.items()
    }

    assert "was not handed over" in lab.run(source, *arguments).failure.message
    assert "can default only to None" in lab.run("async def main(f: File = 'secret'): pass").failure.message
    with pytest.raises(EngineError, match="Cannot read gone: No such file"):
        read_files(["gone"], ["gone"], tmp_path)
    with pytest.raises(EngineError, match="the limit is 64"):
        lab.start(RunEnvironment(), source, files=[InputFile("x", "x", bytes(65 << 20))])


def test_siblings_are_read_when_imported_and_shadow_nothing(lab, tmp_path):
    sources = {
        "helper.py": "from pack import inner\nVALUE = inner.VALUE + 1\ndef fail():\n    raise KeyError(7)\n",
        "pack/__init__.py": "",
        "pack/inner.py": "VALUE = 1",
        "plain/leaf.py": "# coding: latin-1\nVALUE = 'é'",
        "unused.py": "SECRET = 'kept'",
        "binary.py": "\0",
        **dict.fromkeys(["json.py", "fractions.py", "inferlet.py"], "raise SystemExit('shadowed')"),
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "latin-1")
    body = "import fractions, importlib, json, helper\nreturn helper.VALUE, importlib.import_module('plain.leaf').VALUE"
    result = replayed(lab, lab.hosted(RunEnvironment(tmp_path), in_main(body)))
    assert result.value == [2, "é"]
    read = {each.name: each for each in result.of(events.ModuleRead)}
    assert list(read) == ["helper", "pack", "pack.inner", "plain", "plain.leaf"]

    for body, reason in [
        ("import binary", "cannot import binary: it holds NUL bytes"),
        ("import pack.nothing", "No module named 'pack.nothing'"),
        ("import absent", "the modules beside it"),
        ("import helper; helper.fail()", 'File "helper.py", line 4, in fail\n    raise KeyError(7)'),
    ]:
        assert reason in lab.hosted(RunEnvironment(tmp_path), in_main(body)).failure.traceback
    (tmp_path / "pack/inner.py").write_text("VALUE = 5")
    again = in_main("import helper; return helper.VALUE")
    assert [lab.hosted(RunEnvironment(tmp_path, modules=known), again).value for known in (read, None)] == [
        2,
        6,
    ]


def test_a_tools_exception_and_time_out_are_exceptions_and_hold_up_no_other_run(lab):
    release = threading.Event()

    def add(a: int, b: int = 10) -> dict:
        return {"sum": a + b}

    async def later(unit: Literal["m", "s"]):
        await asyncio.sleep(0)
        return [unit]

    box = Toolbox(
        {"add": add, "later": later, "hang": lambda: release.wait(), "broken": lambda: 1 / 0, "odd": object}
    )
    body = """
        async def attempt(name, **arguments):
            try:
                return await inferlet.call(name, **arguments)
            except inferlet.ToolError as error:
                return str(error)
        return await asyncio.gather(
            attempt("add", a=1), attempt("later", unit="m"), attempt("hang"), attempt("broken"),
            attempt("add", a="x"), attempt("odd"), attempt("missing"),
        )
        """
    result = replayed(lab, lab.hosted(RunEnvironment(tools=box, tool_seconds=0.5), in_main(body)))
    total, unit, *errors = result.value
    assert (total, unit) == ({"sum": 11}, ["m"])
    reasons = [
        "did not return within 0.5 s",
        "ZeroDivisionError",
        "do not fit",
        "not JSON",
        "there are add, later",
    ]
    assert [reason in error for reason, error in zip(reasons, errors, strict=True)] == [True] * 5
    assert "given none" in lab.do("await inferlet.call('add', a=1)").failure.message

    waiting = lab.start(RunEnvironment(tools=box), in_main("return await inferlet.call('hang')"))
    lab.wait_for(events.ToolCalled, waiting)
    assert lab.do("return 1").value == 1
    release.set()
    assert lab.finish(waiting).value is True


def test_a_branch_repeats_no_call_that_was_answered(lab):
    calls = []
    host = RunEnvironment(tools=Toolbox({"count": lambda: calls.append(0) or len(calls)}))
    body = """
        ctx = inferlet.Context()
        ctx.fill('a')
        first = await inferlet.call('count')
        under_way = inferlet.call('count')
        print('here')
        return first, await under_way, await inferlet.call('count')
        """
    result = lab.hosted(host, in_main(body))
    assert result.value == [1, 2, 3]
    past = Past(lab, result.events[0].run).back().back()
    while "here" in past.visit.output:
        past = past.back()
    number = lab.ask(
        commands.StartWhatIf(record_of(lab, result.events[0].run), past.halt.moment, supplies=host.supplies())
    )
    assert Live(lab, number).paused().finish().value == [1, 4, 5]


def test_the_template_gets_tool_definitions_and_tool_turns(lab):
    def add(a: int, b: int = 10):
        """Adds."""

    body = """
        ctx = inferlet.Context(tools=inferlet.tools())
        ctx.user("Sum?")
        ctx.assistant(tool_calls=[{"name": "add", "arguments": {"a": 1}}, {"name": "sub", "arguments": {}}])
        ctx.tool("11")
        ctx.tool("no")
        await ctx.distribution()
        return ctx.tokens, inferlet.tools()
        """
    tokens, tools = lab.hosted(RunEnvironment(tools=Toolbox([add])), in_main(body)).value
    assert (tools[0]["function"]["description"], tools[0]["function"]["parameters"]["required"]) == (
        "Adds.",
        ["a"],
    )
    calls = [
        {"type": "function", "function": {"name": name, "arguments": given}}
        for name, given in (("add", {"a": 1}), ("sub", {}))
    ]
    messages = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "11"},
        {"role": "tool", "name": "sub", "content": "no"},
    ]
    options = {"chat_template": TEMPLATE, "add_generation_prompt": True, "return_dict": False}
    assert tokens == lab.tokenizer.apply_chat_template(messages, tools, **options)


def test_even_a_random_model_makes_calls_that_fit_their_schemas(lab):
    def pick(colour: Literal["red", "green"], urgent: bool):
        return colour

    box = Toolbox([pick])
    result = replayed(lab, lab.hosted(RunEnvironment(tools=box), read_program(examples()["tool_agent"])))
    (call,) = result.of(events.ToolCalled)
    jsonschema.validate(json.loads(call.arguments), box.definitions[0].parameters)
    assert result.of(events.Logged)[0].row["result"] in ("red", "green")


def test_rows_name_the_tokens_that_produced_them_and_map_reports_progress(lab):
    result = lab.do(
        """
        async def item(n):
            ctx = inferlet.Context()
            ctx.extend([5] * n)
            texts = await inferlet.map(lambda _: ctx.fork().generate(2, allowed=[40]), range(2))
            inferlet.log(n=n, nothing=float("nan"))
            return texts[1]
        texts = await inferlet.map(item, [3, 4, 5], limit=2)
        inferlet.log(best={"text": texts[0]})
        """
    )
    opened = result.of(events.ContextOpened)
    lengths = {each.handle: each.length for each in opened}
    *items, last = result.of(events.Logged)
    for each in items:
        assert each.row["nothing"] == "nan"
        assert [(lengths[handle], start) for handle, start, _ in each.spans] == [
            (0, 0),
            *[(each.row["n"],) * 2] * 2,
        ]
    assert [(lengths[handle], *span) for handle, *span in last.spans] == [(3, 3, 5)]
    assert [(each.done, each.total) for each in result.of(events.RunProgress)] == [(n, 3) for n in range(4)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("", "needs columns"),
        ("x={1}", "JSON values"),
        ("x=2**70", "64 bits"),
        ("x=eval('[' * 40 + ']' * 40)", "nested 32 deep"),
    ],
)
def test_a_row_that_no_table_could_hold_is_refused(lab, row, reason):
    assert reason in lab.do(f"inferlet.log({row})").failure.message


def test_after_a_rewind_a_row_has_the_tokens_from_there_on(lab):
    body = (
        "ctx = inferlet.Context(); ctx.extend([5] * 9); inferlet.log(n=0); ctx.rewind(4); inferlet.log(n=1)"
    )
    assert [each.spans[0][1] for each in lab.do(body).of(events.Logged)] == [0, 5]
