"""What a guest can and cannot do, and how it fails."""

import os

import pytest

from engine.protocol import events
from engine.protocol.commands import CloseInput, SendMessage, Stop
from engine.protocol.errors import EngineError
from engine.protocol.values import Program, Site
from engine.sandbox.interface import Interface
from tests.support import MODEL, Engine, in_main


def test_an_exception_shows_the_users_lines_and_none_of_ours(engine):
    failure = engine.run("""
        import asyncio, inferlet

        async def helper(ctx):
            ctx.rewind(3)

        async def main():
            await asyncio.gather(helper(inferlet.Context()))
    """).failure
    assert failure.site == Site("test.py", 4)
    assert [
        line.strip() for line in failure.traceback.splitlines() if "~" not in line and "^" not in line
    ] == [
        "Traceback (most recent call last):",
        'File "test.py", line 7, in main',
        "await asyncio.gather(helper(inferlet.Context()))",
        'File "test.py", line 4, in helper',
        "ctx.rewind(3)",
        "ValueError: n must be from 0 to 0, not 3",
    ]


def test_a_syntax_error_names_its_line(engine):
    failure = engine.run("async def main():\n    x = 1\n    return (x +\n").failure
    assert (failure.kind, failure.site.line) == ("syntax", 3)
    assert "return (x +" in failure.traceback
    assert failure.traceback.count("File ") == 1


def test_the_sandboxs_newer_python_reads_the_source(engine):
    assert (
        engine.run(
            "type Count = int\ndef same[T](x: T): return x\nasync def main(n: Count = 2): return same(n)"
        ).value
        == 2
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("#", "# coding: latin-1").encode("latin-1"),
    ],
    ids=["bom", "crlf", "cr", "tabs", "utf-16", "coding line"],
)
def test_source_runs_however_it_was_saved(engine, form):
    failure = engine.run(
        Program("a.py", form("#\nasync def main():\n    raise ValueError('café')\n"))
    ).failure
    assert (failure.message, failure.site.line) == ("ValueError: café", 3)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"x = 1\ny = '\xe9'", "line 2 is not valid utf-8"),
        (b"# coding: klingon", "coding line"),
        (b"#" * (5 << 20), "4 MiB limit"),
    ],
    ids=["bytes", "coding", "size"],
)
def test_what_is_not_source_is_refused_by_name(engine, source, reason):
    with pytest.raises(EngineError, match=reason):
        engine.launch(Program("a.py", source))


def test_a_guest_sees_no_files_environment_or_host_packages(engine, tmp_path):
    (tmp_path / "secret").write_text("x")
    errors, environment = engine.do(f"""
        import os, socket
        errors = []
        for attempt in (
            lambda: open({str(tmp_path / "secret")!r}).read(),
            lambda: open({str(tmp_path / "new")!r}, "w"),
            lambda: os.listdir("/"),
            lambda: socket.socket(),
            lambda: __import__("numpy"),
        ):
            try:
                attempt()
            except Exception as error:
                errors.append(type(error).__name__)
        return errors, list(os.environ)
    """).value
    assert errors == [*["FileNotFoundError"] * 3, "PermissionError", "ModuleNotFoundError"]
    assert not {"HOME", "PATH", "PIE_WORKBENCH_HOME"} & set(environment)
    assert os.listdir(tmp_path) == ["secret"]  # noqa: PTH208


def test_runs_share_no_state(engine):
    assert engine.do("import json\njson.leak = 1\nreturn hasattr(json, 'leak')").value is True
    assert engine.do("import json\nreturn hasattr(json, 'leak')").value is False


def test_real_asyncio_and_the_standard_library_work(engine):
    assert engine.do("""
        import graphlib, time, xml.etree.ElementTree as xml
        order = []
        async def after(delay):
            await asyncio.sleep(delay)
            order.append(delay)
        async with asyncio.TaskGroup() as group:
            group.create_task(after(0.1))
            group.create_task(after(0.01))
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)
        except TimeoutError:
            order.append("timeout")
        start = time.monotonic()
        time.sleep(0.05)
        await asyncio.sleep(0.05)
        return order, time.monotonic() - start >= 0.1, xml.fromstring("<a>b</a>").text, "é".encode("cp1252")[0]
    """).value == [[0.01, 0.1, "timeout"], True, "b", 0xE9]


def test_output_and_messages_keep_their_order(engine):
    result = engine.do(
        "import sys\nprint('a', end='')\ninferlet.send('b')\nprint('c', file=sys.stderr)\nprint('é' * 99999)"
    )
    said = [(getattr(e, "stream", "sent"), e.text) for e in result.of((events.Output, events.MessageSent))]
    assert said[:2] == [("stdout", "a"), ("sent", "b")]
    assert "".join(text for stream, text in said if stream == "stderr") == "c\n"
    assert result.output == "ac\n" + "é" * 99999 + "\n"


def test_messages_arrive_in_order_and_a_cancelled_receive_swallows_none(engine):
    run = engine.launch(
        in_main("""
        try:
            await asyncio.wait_for(inferlet.receive(), 0.01)
        except TimeoutError:
            inferlet.send("ready")
        got = await asyncio.gather(inferlet.receive(), inferlet.receive())
        try:
            while True:
                got.append(await inferlet.receive())
        except EOFError:
            return got
    """)
    )
    engine.wait_for(events.MessageSent, run)
    for text in ("one", "", "три"):
        engine.ask(SendMessage(run, text))
    engine.ask(CloseInput(run))
    assert engine.finish(run).value == ["one", "", "три"]


@pytest.mark.parametrize(
    "loop", ["while True: pass", "while True: await asyncio.sleep(0)", "sum(range(10**12))"]
)
def test_an_endless_loop_holds_up_nobody_and_ends_on_stop(engine, loop):
    spinner = engine.launch(in_main(f"print('spinning')\n{loop}"))
    engine.wait_for(events.Output, spinner)
    body = "ctx = inferlet.Context()\nctx.fill('The capital of France is')\nreturn await ctx.generate(2, 0)"
    assert engine.do(body).text == " Paris."
    engine.ask(Stop(spinner))
    assert engine.finish(spinner).events[-1].status == "stopped"


def test_stop_ends_a_long_prefill_within_a_chunk_and_a_long_context_gets_a_warning(quantized_gguf):
    with Engine(MODEL) as engine:
        run = engine.launch(in_main("ctx = inferlet.Context()\nctx.fill(' a' * 9000)\nawait ctx.generate()"))
        engine.wait_for(events.BatchRan)
        engine.ask(Stop(run))
        result = engine.finish(run)
        assert engine.do("ctx = inferlet.Context()\nctx.fill('a')\nawait ctx.generate(1)").failure is None
        (prefill,) = result.of(events.PassSubmitted)
        later = [e for e in engine.events[result.events[-1].seq :] if isinstance(e, events.BatchRan)]
        assert sum(batch.passes[0][0] == prefill.pass_id for batch in later) <= 1
        assert engine.pages_used == 0
    (warning,) = result.of(events.Notice)
    assert "9,000 tokens" in warning.text
    assert "8,192" in warning.text


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("bytearray(600 << 20)", "memory limit of 512 MiB"),
        ("keep = []\nwhile True: keep.append(bytes(3000))", "memory limit of 512 MiB"),
        ("def f(): f()\nf()", "RecursionError"),
        ("inferlet.send('x' * (33 << 20))", "the limit is 33,554,432"),
        ("return [inferlet.Context().generate()]", "is an `await` missing?"),
        ("input()", "use `await inferlet.receive()`"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("import os\nos.abort()", "crashed in the sandbox"),
        ("return {1, 2}", "cannot be shown as JSON"),
        ("from wit_world.imports import contexts\ncontexts.tail(1 << 30, 0)", "which it does not hold"),
    ],
)
def test_a_guest_that_goes_too_far_ends_alone_with_the_reason(engine, body, message):
    assert message in engine.do(body).failure.message
    assert engine.do("return 1").value == 1


def test_deep_data_is_freed_or_refused_without_a_crash(engine):
    assert (
        "RecursionError"
        in engine.do("""
        import json
        class Node:
            def __init__(self, parent): self.parent = parent
        node = None
        for _ in range(200_000):
            node = Node(node)
        node = None
        try:
            json.loads("[" * 200_000)
        except RecursionError as error:
            return repr(error)
    """).text
    )


def test_asyncio_run_works_in_a_plain_main_and_is_explained_elsewhere(engine):
    assert engine.run("import asyncio\ndef main(): return asyncio.run(asyncio.sleep(0.01, 5))").value == 5
    failure = engine.run("import asyncio\nasync def main(): pass\nasyncio.run(main())").failure
    assert ("remove this asyncio.run()" in failure.message, failure.site.line) == (True, 3)


def test_tasks_that_fail_alike_are_reported_once(engine):
    body = "async def fail(): raise KeyError(len('abc'))\nasync with asyncio.TaskGroup() as g:\n    for _ in range(5): g.create_task(fail())"
    assert engine.do(body).failure.traceback.count("KeyError: 3") == 1


def test_a_host_function_that_does_not_say_what_replay_does_with_it_is_refused():
    with pytest.raises(TypeError, match="must declare what replay does"):

        @Interface("test:api/mail").function
        def send_mail(run): ...
