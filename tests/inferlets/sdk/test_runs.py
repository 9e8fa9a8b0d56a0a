"""Other runs, topics, the store, blobs, plots and spans."""

import subprocess
import sys
from pathlib import Path

import pytest

import inferlets
from engine.protocol import events
from engine.protocol.commands import CloseInput, SendBlob, Stop
from tests.support import MODEL, cli, in_main, program


def children(engine, run):
    return [event for event in engine.events if isinstance(event, events.RunStarted) and event.parent == run]


def test_a_launched_function_or_source_is_a_run_of_its_own_with_a_value_and_a_derived_seed(engine):
    source = """
        import asyncio, inferlet, random
        state = []
        async def child(a, b=2):
            state.append(a)
            return {"sum": a + b, "state": state, "luck": random.random()}
        async def main():
            state.append("parent's")
            text = inferlet.launch("def main(word): return word * 2", word="1")
            return await asyncio.gather(inferlet.launch(child, a=1), inferlet.launch(child, a=5, b=5), text)
    """
    run = engine.launch(source, seed=3)
    first, second, text = values = engine.finish(run).value
    assert (first["sum"], first["state"], second["sum"], text) == (3, [1], 10, "11")
    assert first["luck"] != second["luck"]
    assert [event.entry for event in children(engine, run)] == ["main", "child", "child"]
    assert engine.run(source, seed=3).value == values


def test_a_childs_failure_is_an_exception_and_cancelling_or_the_parents_end_stops_it(engine):
    run = engine.launch("""
        import asyncio, inferlet
        async def fail(): raise KeyError("k")
        async def spin():
            while True: pass
        async def nest(): await inferlet.launch(spin)
        async def main():
            try:
                await inferlet.launch(fail)
            except inferlet.RunFailed as error:
                print(error)
            try:
                await asyncio.wait_for(inferlet.launch(spin), 0.05)
            except TimeoutError:
                await inferlet.launch(nest)
    """)
    nest = engine.wait_until_event(
        lambda event: isinstance(event, events.RunStarted) and event.entry == "nest" and event.parent == run
    )
    grandchild = engine.wait_until_event(
        lambda event: isinstance(event, events.RunStarted) and event.parent == nest.run
    )
    assert engine.finish(children(engine, run)[1].run).events[-1].status == "stopped"
    engine.ask(Stop(run))
    assert engine.finish(run).output == "the run of fail() did not finish: KeyError: 'k'\n"
    assert engine.finish(grandchild.run).events[-1].status == "stopped"


def test_children_count_against_their_parents_limits(engine):
    start = "import asyncio, inferlet\nasync def idle(): await asyncio.Event().wait()\n"
    failure = engine.run(
        start + "async def main(): return [inferlet.launch(idle) for _ in range(65)]"
    ).failure
    assert "a run can have 64 others running under it" in failure.message


def test_the_command_line_shows_childrens_output_and_ends_with_the_first_run(tmp_path, quantized_gguf):
    source = """
        import inferlet
        async def child():
            try:
                await inferlet.receive()
            except EOFError:
                print("child")
            return "hidden"
        async def main():
            await inferlet.launch(child)
            return await inferlet.receive()
    """
    (tmp_path / "a.py").write_bytes(program(source).source)
    assert cli("run", tmp_path / "a.py", "--model", MODEL, stdin="mine\n").stdout == "child\nmine\n"


def test_topics_and_the_store(do):
    assert do("""
        async def collect(subscription):
            return [message async for message in subscription]
        with inferlet.subscribe("t") as subscription:
            try:
                await asyncio.wait_for(anext(subscription), 0.01)
            except TimeoutError:
                task = asyncio.create_task(collect(subscription))
            for text in "abc":
                inferlet.broadcast("t", text)
                await asyncio.sleep(0.01)
        inferlet.store.update(a="1", b="")
        return await task
    """) == ["a", "b", "c"]
    assert do(
        "return dict(inferlet.store), inferlet.store.pop('a'), inferlet.store.pop('b'), inferlet.store.get('a', 5)"
    ) == [{"a": "1", "b": ""}, "1", "", 5]


def test_blobs_go_both_ways(engine):
    run = engine.launch(in_main("while True: inferlet.send_blob((await inferlet.receive_blob())[::-1])"))
    blobs = [b"", bytes(range(256)) * 30_000]
    for command in (*(SendBlob(run, blob) for blob in blobs), CloseInput(run, blobs=True)):
        engine.ask(command)
    result = engine.finish(run)
    assert [event.data[::-1] for event in result.of(events.BlobSent)] == blobs
    assert result.failure.message == "EOFError: the input has ended, so no blob will come"


def test_map_keeps_order_and_its_limit_and_stops_at_the_first_error(do):
    assert do("""
        running, peak, started = set(), [], []
        async def work(n):
            started.append(n)
            running.add(n)
            peak.append(len(running))
            await asyncio.sleep(0.01 * (n % 3))
            running.remove(n)
            return 6 // n
        values = await inferlet.map(work, iter(range(1, 8)), limit=3)
        started.clear()
        try:
            await inferlet.map(work, range(50), limit=2)
        except ZeroDivisionError:
            return values, max(peak), started, len(asyncio.all_tasks())
    """) == [[6, 3, 2, 1, 1, 1, 0], 3, [0, 1], 1]


def test_plots_and_spans_are_events_with_their_lines_and_an_open_span_ends_with_its_run(engine):
    result = engine.do("""
        with inferlet.span("outer"):
            with inferlet.span("inner"):
                inferlet.plot("loss", 2)
            inferlet.plot("loss", 1.5)
            inferlet.plot("other", -1, step=10)
            __import__("os").abort()
    """)
    assert [(e.name, e.x, e.y, e.site.line) for e in result.of(events.Plotted)] == [
        ("loss", 0, 2, 5),
        ("loss", 1, 1.5, 6),
        ("other", 10, -1, 7),
    ]
    outer, inner = result.of(events.SpanOpened)
    assert (outer.site.line, inner.site.line) == (3, 4)
    assert [(event.name, event.cause) for event in result.of(events.SpanClosed)] == [
        ("inner", inner.seq),
        ("outer", outer.seq),
    ]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            "inferlet.launch(lambda: 1)",
            "TypeError: program must be source text, or a function at the top level",
        ),
        ("inferlet.launch(main, x=1)", "TypeError: the arguments do not fit main()"),
        ("inferlet.launch('', x={1})", "TypeError: arguments must be JSON values"),
        ("await inferlet.launch('x = (')", "RunFailed: the run of main() did not finish: SyntaxError"),
        ("await inferlet.launch('x = 1')", "has no function `main`"),
        ("await inferlet.map(str, [1])", "TypeError: function must be an async function"),
        ("inferlet.plot('a', float('nan'))", "ValueError: value must be a finite number"),
        ("inferlet.log(a=[inferlet.Context().generate()])", "it holds a coroutine; is an `await` missing?"),
        ("inferlet.Array.load('w.npy')", "not str. Give main a parameter of the type inferlet.File"),
        ("inferlet.Array([1])[0] = 2", "TypeError: an array never changes; make a changed copy"),
        ("inferlet.send_blob('text')", "TypeError: data must be bytes, not str"),
        ("inferlet.store['a'] = 1", "TypeError: value must be a str, not int"),
        ("inferlet.subscribe('t' * 2000)", "ValueError: the topic has 2,000 characters"),
        (
            "import numpy.linalg",
            "No module named 'numpy'. It needs native code, which cannot run in the WebAssembly sandbox",
        ),
        ("import requests", "the standard library, `inferlet` and the modules beside it"),
        ("import ssl", "This part of the standard library needs native code"),
    ],
)
def test_misuse_raises_an_ordinary_exception(engine, misuse, message):
    assert (
        message
        in engine.do(
            f"try:\n    {misuse}\nexcept Exception as e:\n    return f'{{type(e).__name__}}: {{e}}'"
        ).text
    )


def test_the_standard_library_works_with_the_model_in_the_loop(do):
    assert do("""
        import dataclasses, importlib.util, json, re
        @dataclasses.dataclass(order=True)
        class Answer:
            text: str
        ctx = inferlet.Context()
        ctx.fill("1, 2, 3,")
        try:
            async with asyncio.timeout(0.05), asyncio.TaskGroup() as group:
                tasks = [group.create_task(ctx.fork().generate(9999, 0)) for _ in range(2)]
        except TimeoutError:
            answer = Answer(re.sub(r"\\s", "", await ctx.generate(2, 0)))
        return json.dumps(dataclasses.asdict(answer)), [task.cancelled() for task in tasks], importlib.util.find_spec("numpy")
    """) == ['{"text": "4"}', [True, True], None]


def test_using_the_sdk_outside_the_sandbox_says_how_to_run_a_program():
    result = subprocess.run(
        [sys.executable, "-c", "import inferlet; inferlet.Context()"],
        cwd=Path(inferlets.__file__).with_name("sdk"),
        capture_output=True,
        text=True,
    )
    assert "start its file with `pie-workbench run FILE`" in result.stderr


def test_a_child_that_needs_its_parents_pages_fails_alone(do):
    [error] = do("""
        held = inferlet.Page.allocate(254)
        try:
            await inferlet.launch("import inferlet\\ndef main(): inferlet.Page.allocate(4)")
        except inferlet.RunFailed as error:
            return [str(error)]
    """)
    assert "4 more pages are needed" in error
