"""Arrays under the debugger: in variables and watches, in the past, and in a what-if."""

import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import LineBreakpoint
from tests.engine.debug.support import Live, Past

pytestmark = pytest.mark.debugger

SOURCE = """
    import inferlet
    async def main():
        grid = inferlet.Array(range(12)).reshape(3, 4) / 2
        for step in range(3):
            grid = grid + 1
            total = grid.sum()
        ctx = inferlet.Context()
        ctx.fill("One")
        size = (await (await ctx.logits())[:5]).size + (await ctx.hidden()).ndim
        inferlet.log(grid=grid)
        return total, size
"""


def test_watches_compute_with_arrays_and_leave_the_replay_whole(engine):
    run = Live.launch(engine, SOURCE, LineBreakpoint(6, "grid.max() > 7")).paused()
    assert run.locals()["step"] == "1"
    grid = run.variables()["grid"]
    assert grid.text == "<Array float32 [3, 4]: 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, …>"
    children = {each.name: each for each in run.ask(commands.ReadChildren, grid.reference)}
    assert (list(children), children["shape"].text) == (["dtype", "shape", "0", "1", "2"], "(3, 4)")
    last = run.ask(commands.ReadChildren, children["2"].reference)
    assert [each.text for each in last[2:]] == ["6.0", "6.5", "7.0", "7.5"]
    assert run.evaluate("(grid.T @ grid)[0, 0].item()").text == "56.0"
    assert run.evaluate("grid[[0, 2], -1].tolist()").text == "[3.5, 7.5]"
    assert "would change the run" in run.evaluate("grid[0].logits()").text
    original = run.finish()
    assert original.value == [69, 6]

    past = Past(engine, run.number, back="line")
    assert (past.locals()["grid"], past.locals()["total"]) == (
        "<Array float32 [3, 4]>",
        "<Array float32 []: 69>",
    )
    assert "the past has only an array's shape" in past.evaluate("grid.sum()").text
    assert past.evaluate("total.item() + 1").text == "70.0"
    what_if = Live.branch(engine, run.number, past.halt.moment)
    what_if.execute("total = grid.min()")
    result = what_if.finish()
    assert result.value == [3, 6]
    assert result.of(events.Logged)[0].arrays == original.of(events.Logged)[0].arrays != []


def test_a_what_if_goes_on_after_refused_operations(engine):
    source = """
        import contextlib, inferlet
        async def main():
            row = inferlet.Array(range(20))
            for wrong in (lambda: row[20], lambda: row[[20]], lambda: row.load(inferlet.File("a", b"a"))):
                with contextlib.suppress(IndexError, ValueError):
                    wrong()
            doubled, tripled = row * 2, row * 3
            return doubled.tolist(), tripled.tolist()
    """
    run = Live.launch(engine, source, 8).paused()
    moment = run.halt.moment
    run.stop()
    assert Live.branch(engine, run.number, moment).finish().value == [[*range(0, 40, 2)], [*range(0, 60, 3)]]


def test_a_watch_that_makes_a_vector_changes_no_later_draw(engine):
    source = """
        import inferlet
        async def main():
            size = inferlet.model().hidden_size
            ctx = inferlet.Context()
            ctx.fill("One")
            return (await ctx.generate(8, temperature=5)).ids
    """
    run = Live.launch(engine, source, 4).paused()
    assert run.evaluate("inferlet.Vector([2] * size).max().item()").text == "2.0"
    assert run.finish().value == Live.launch(engine, source, 4).paused().finish().value
