"""Whatever the user does that changes nothing, the run gives its result, and its past is what was seen."""

import random

import pytest

from engine.protocol import commands, events
from tests.engine.debug.support import Live, Past, record_of

pytestmark = pytest.mark.debugger

SOURCE = """
    import asyncio, inferlet
    async def streamed(ctx):
        parts = []
        async for part in ctx.stream(3, 0):
            parts.append(part)
            inferlet.broadcast("walk", part)
        return parts
    async def by_hand(ctx):
        for step in range(2):
            top = await ctx.distribution(2)
            ctx.append(top.ids[0])
            await asyncio.sleep(0.001)
        return ctx.tokens
    async def main():
        ctx, news = inferlet.Context(), inferlet.subscribe("walk")
        ctx.fill("One two three")
        both = await asyncio.gather(streamed(ctx.fork()), by_hand(ctx.fork()), ctx.fork().generate(3, 0))
        heard = await anext(news)
        last = await streamed(ctx)
        out = await inferlet.Queue().forward([5, 6], sample=[0, 1], temperature=0)
        inferlet.send(heard)
        return [both, heard, last, out.tokens]
"""
STEPS = ("into", "into", "over", "over", "out", "token", "pass", "message")


def stacks(at):
    tasks = [each for each in at.tasks().values() if each.frames]
    return [(each.task, each.frames, at.locals((each.task, 0))) for each in tasks]


def walk(run, chance):
    """Every halt, with what it showed."""
    while True:
        yield run.halt, stacks(run)
        if chance.random() < 0.2:
            run.execute("int('1').bit_length()")
        if chance.random() < 0.2:
            run.ask(commands.Resume)
            run.engine.client.request(commands.Pause(run.number))
        else:
            run.ask(commands.Resume, chance.choice(STEPS))
        if not run.halts():
            return


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 36))])
def test_a_random_walk(engine, seed):
    chance, expected = random.Random(seed), engine.run(SOURCE).value
    run = Live.launch(engine, SOURCE, 15, 4, 9, 18, 20).paused()
    seen = list(walk(run, chance))
    result, record = engine.finish(run.number), record_of(engine, run.number)
    assert result.value == expected
    assert len(seen) > 5
    for halt, shown in seen:
        assert stacks(Past(engine, record, halt.moment)) == shown, halt
    for halt, shown in chance.sample(seen, 2):
        branch = Live.branch(engine, run.number, halt.moment)
        assert stacks(branch) == shown, halt
        again = branch.finish()
        assert (again.value, Past(engine, branch.number).visit.value) == (expected, result.text)
    past = Past(engine, record, chance.choice(result.of(events.TokenChosen)).moment)
    while past.halt.reason != "end":
        past.step(chance.choice(STEPS))
    assert past.visit.value == result.text
