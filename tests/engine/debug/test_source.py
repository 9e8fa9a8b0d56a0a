"""Debugging a Python inferlet by its lines."""

import time

import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import LineBreakpoint
from engine.protocol.errors import EngineError
from tests.engine.debug.support import Live, Past, breakpoints
from tests.support import in_main

pytestmark = pytest.mark.debugger

TASKS = """
    import asyncio, inferlet
    def double(x):
        y = 2 * x
        return y
    async def work(name, ctx):
        a = double(len(name))
        text = await ctx.generate(max_tokens=2, temperature=0)
        b = a + 1
        return b
    async def main():
        ctx = inferlet.Context()
        ctx.fill("One two")
        results = await asyncio.gather(work("a", ctx.fork()), work("bcd", ctx.fork()))
        return results
"""


def test_steps_follow_one_task_across_awaits_and_then_its_maker(engine):
    run = Live.launch(engine, TASKS, LineBreakpoint(6, "name == 'bcd'")).paused()
    assert (run.halt.reason, run.halt.line, run.halt.task) == ("breakpoint", 6, 3)
    tasks = run.tasks()
    assert [(each.name, each.awaits, each.line) for each in tasks.values()] == [
        ("main", "tasks 2, 3", None),
        ("work", "generate()", 13),
        ("work", "", 13),
    ]
    assert [tuple(getattr(frame, name) for name in ("function", "line")) for frame in tasks[2].frames] == [
        ("work", 7)
    ]
    assert run.locals((2, 0))["a"] == "2"
    context = run.variables()["ctx"].context
    opened = engine.wait_for(events.ContextOpened, run.number, lambda each: each.handle == context.handle)
    assert (opened.site.line, context.length) == (13, opened.length)
    steps = ["into", "over", "out", "over", "over", "over"]
    assert [(halt.task, halt.line) for halt in map(run.step, steps)] == [
        (3, 3),
        (3, 4),
        (3, 7),
        (3, 8),
        (3, 9),
        (1, 14),
    ]
    assert run.finish().value == [3, 7]


def test_hit_counts_log_messages_and_run_to_cursor(engine):
    source = in_main("total = 0\nfor i in range(9):\n\n    total += i\n    pass\nreturn total")
    run = Live.launch(
        engine, source, LineBreakpoint(5, "i % 2", 3), LineBreakpoint(7, "i < 2", log='{i} is "{total:.1f}"')
    )
    assert (run.paused().halt.line, run.locals()["i"]) == (6, "5")
    run.ask(commands.SetBreakpoints, breakpoints())
    assert (run.step(to_line=8).line, run.locals()["total"]) == (8, "36")
    logged = [(each.line, each.text) for each in run.finish().of(events.BreakpointLogged)]
    assert logged == [(7, '0 is "0.0"'), (7, '1 is "1.0"')]


def test_changes_reach_locals_globals_and_items_and_are_replayed(engine):
    source = "K = 1\nasync def main():\n    n, box = 2, {'x': [3]}\n    pass\n    return K * n * box['x'][0]"
    run = Live.launch(engine, source, 4).paused()
    (inner,) = run.ask(commands.ReadChildren, run.variables()["box"].reference)
    (item,) = run.ask(commands.ReadChildren, inner.reference)
    assert run.execute("[n * each for each in box['x']]").value.text == "[6]"
    assert run.execute(f"{item.target} = 7; n = 5; K = 11; print(n)").output == "5\n"
    result = run.finish()
    assert result.value == 385
    assert [each.kind for each in result.of(events.Intervened)] == ["variable"]
    assert Past(engine, run.number).visit.value == "385"


def test_a_watch_can_read_the_engine_but_change_nothing(engine):
    body = "import random, time\nctx, xs = inferlet.Context(), [1]\nctx.fill('Hi there')\nreturn [xs, len(ctx.tokens), random.random()]"
    run = Live.launch(engine, in_main(body), 6).paused()
    assert run.evaluate("ctx.model.detokenize(ctx.tokens)").text == "'Hi there'"
    assert not run.evaluate("random.random(), time.time(), time.sleep(1e6), print(1)").error
    for source in ("xs.pop()", "ctx.fill('x')", "inferlet.broadcast('t', 'x')", "(xs := 2)"):
        assert "would change the run" in run.evaluate(source).text
    result = run.finish()
    assert result.value == engine.do(body).value
    assert Past(engine, run.number).visit.value == result.text


@pytest.mark.parametrize(
    "loop",
    [
        "while True: n += 1",
        "while True:\n    n += 1",
        "[n := n + 1 for _ in iter(int, 1) if n < 0 or (n := n + 1) < 0]",
    ],
)
def test_pause_stops_a_tight_loop(engine, loop):
    run = Live.launch(engine, in_main(f"n = 0\nprint('go')\n{loop}"))
    engine.wait_for(events.Output, run.number)
    run.ask(commands.Pause)
    count = int(run.paused().evaluate("n").text)
    assert int(Past(engine, run.number, run.halt.moment).evaluate("n").text) == count > 0
    assert run.stop().events[-1].status == "stopped"


def test_pause_holds_native_code_and_says_why_it_shows_nothing(engine):
    run = Live.launch(engine, in_main("print('go')\nsum(iter(int, 1))"))
    engine.wait_for(events.Output, run.number)
    run.ask(commands.Pause)
    assert "built-in function" in run.paused().halt.text
    with pytest.raises(EngineError, match="cannot be shown"):
        run.tasks()
    assert run.stop().events[-1].status == "stopped"


def test_a_plain_run_can_be_paused_changed_and_replayed(engine):
    run = Live(
        engine, engine.launch(in_main("n = 1\nword = await inferlet.receive()\nn += 1\nreturn word * n"))
    )
    engine.wait_for(events.RunWaiting, run.number)
    run.ask(commands.Pause)
    assert (run.paused().halt.line, run.tasks()[1].awaits) == (4, "receive()")
    engine.ask(commands.SendMessage(run.number, "ab"))
    assert run.step("over").line == 5
    run.execute("n = 2")
    line_five = run.halt.moment
    assert run.finish().text == Past(engine, run.number).visit.value == "ababab"
    assert Past(engine, run.number, line_five, "line").locals() == {"n": "1"}


def test_an_uncaught_exception_stops_with_its_frames_and_the_other_tasks(engine):
    source = """
        import asyncio
        async def divide(a, b):
            await asyncio.sleep(0)
            return a / b
        async def main():
            idle = asyncio.create_task(asyncio.sleep(99))
            await asyncio.gather(divide(4, 2), divide(1, 0))
    """
    run = Live.launch(engine, source).paused()
    for at in (run, Past(engine, engine.run(source).events[0].run)):
        assert (at.halt.reason, at.halt.line, at.halt.text) == (
            "exception",
            4,
            "ZeroDivisionError: division by zero",
        )
        assert at.locals() == {"a": "1", "b": "0"}
        assert [each.awaits for each in at.tasks().values()] == ["", "sleep()"]
    assert at.back().halt.line == 4
    assert run.finish().failure.site.line == 4


def test_the_clock_stands_still_while_paused(engine):
    body = "import time\nstart = time.monotonic()\nnap = asyncio.create_task(asyncio.sleep(0.5))\nawait asyncio.sleep(0)\npass\nawait asyncio.sleep(0)\nreturn [time.monotonic() - start < 0.5, nap.done()]"
    run = Live.launch(engine, in_main(body), 7).paused()
    time.sleep(0.7)
    assert run.finish().value == [True, False]


def test_broken_conditions_and_reprs_are_reported_and_the_run_goes_on(engine):
    source = """
        class Raises:
            def __repr__(self): raise KeyError("oops")
        class Loops:
            def __repr__(self):
                while True:
                    try: pass
                    except Exception: pass
        async def main():
            a, b, many, fine = Raises(), Loops(), [Loops()] * 500, 1
            fine += 1
            fine += 1
            return fine
    """
    run = Live.launch(
        engine, source, LineBreakpoint(10, "fine >"), LineBreakpoint(11, log="{missing}")
    ).paused()
    assert (run.halt.reason, run.halt.line) == ("problem", 10)
    assert "SyntaxError" in run.halt.text
    shown = run.variables()
    assert "KeyError: 'oops'" in shown["a"].text
    assert "did not return" in shown["b"].text
    assert [shown[name].error for name in ("a", "b", "many", "fine")] == [True, True, False, False]
    assert "did not return" in run.execute("while True: pass").value.text
    assert "NameError" in run.step().text
    assert run.finish().value == 3


def test_a_repr_stuck_in_native_code_costs_the_guest_but_not_the_run(engine):
    source = """
        import inferlet
        class Stuck:
            def __repr__(self): return str(sum(iter(int, 1)))
        async def main():
            ctx, news, stuck = inferlet.Context(), inferlet.subscribe("stuck"), Stuck()
            ctx.fill("One two three")
            print("once")
            text = await ctx.generate(max_tokens=3, temperature=0)
            return text + await anext(news)
    """
    run = Live.launch(engine, source, ("probability", "1")).paused()
    assert "could not be interrupted" in run.locals()["stuck"]
    assert run.paused().halt.candidate
    engine.ask(commands.Publish("stuck", "!"))
    result = run.finish()
    plain = engine.do("ctx = inferlet.Context()\nctx.fill('One two three')\nreturn await ctx.generate(3, 0)")
    assert (result.output, result.text) == ("once\n", plain.text + "!")
    assert Past(engine, run.number).visit.value == result.text


def test_huge_and_cyclic_values_open_lazily(engine):
    body = "big, loop, text, number = list(range(2_000_000)), {}, 'ab' * 10**6, 7**100_000\nloop['me'] = loop\npass"
    run = Live.launch(engine, in_main(body), 5).paused()
    shown = run.variables()
    assert max(len(each.text) for each in shown.values()) < 400
    assert (shown["big"].children, shown["loop"].text) == (2_000_000, "{'me': {…}}")
    page = run.ask(commands.ReadChildren, shown["big"].reference, 1_999_950)
    assert [each.text for each in page] == [str(number) for number in range(1_999_950, 2_000_000)]
    inner = shown["loop"]
    for _ in range(3):
        (inner,) = run.ask(commands.ReadChildren, inner.reference)
    assert inner.target == "loop['me']['me']['me']"
    run.stop()


def test_launched_runs_inherit_the_breakpoints(engine):
    source = "import inferlet\ndef child(n):\n    return n + 1\nasync def main():\n    return await inferlet.launch(child, n=4)"
    parent = Live.launch(engine, source, 3)
    started = engine.wait_until_event(
        lambda each: getattr(each, "parent", 0) == parent.number and hasattr(each, "seed")
    )
    child = Live(engine, started.run).paused()
    child.execute("n = 9")
    child.finish()
    assert engine.finish(parent.number).value == 10


def test_a_statement_of_several_lines_is_one_hit(engine):
    body = """
        for n in range(2):
            total = sum(
                [k * n
                 for k in range(3)],
                start=await asyncio.sleep(0, 1),
            )
        task = asyncio.create_task(asyncio.sleep(9))
        asyncio.get_running_loop().call_soon(task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            pass
    """
    points = [LineBreakpoint(line, log="{n}") for line in (4, 12)]
    result = engine.finish(Live.launch(engine, in_main(body), *points).number)
    assert [(each.line, each.text) for each in result.of(events.BreakpointLogged)] == [
        (4, "0"),
        (4, "1"),
        (12, "1"),
    ]
