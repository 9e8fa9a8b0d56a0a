"""A generation that stays on the model's thread, or on a device, draws what it would draw a step at a time."""

import itertools

import pytest

from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.values import ModelOptions
from tests import mock_device
from tests.support import Engine

# `stream` asks for one token at a time, so the engine cannot know the next draw.
_BOTH_WAYS = """
import asyncio
import inferlet

async def main(forks: int, top_k: int = 0, top_p: float = 1.0):
    async def continuation(seed, whole):
        ctx = base.fork()
        settings = dict(temperature=0.9, top_k=top_k, top_p=top_p, seed=seed)
        for _ in range(2):
            if whole:
                await ctx.generate(37, **settings)
            else:
                async for _ in ctx.stream(37, **settings):
                    pass
            ctx.rewind(3)
        return ctx.tokens

    base = inferlet.Context()
    base.extend(range(20, 29))
    return [await asyncio.gather(*(continuation(n, whole) for n in range(forks))) for whole in (True, False)]
"""
_CANCELLED = """
import asyncio
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.extend(range(20, 29))
    for delay in (0.001, 0.003, 0.007, 0.015, 0.03):
        task = asyncio.ensure_future(ctx.generate(32, temperature=1.5))
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
        ctx.extend([30, 31])
    return ctx.tokens, (await ctx.distribution(8)).probs
"""
_LONG = """
import inferlet

async def main(whole: bool):
    ctx = inferlet.Context()
    ctx.extend(range(20, 29))
    while len(ctx.tokens) < 400:
        if whole:
            await ctx.generate(400 - len(ctx.tokens), temperature=0.9)
        else:
            async for _ in ctx.stream(400 - len(ctx.tokens), temperature=0.9):
                pass
        ctx.append(30)
    return ctx.tokens
"""
_BESIDE_CLOSED_CONTEXTS = """
import asyncio
import inferlet

async def main():
    async def leave_passes_behind():
        while True:
            await asyncio.sleep(0.005)
            with inferlet.Context() as other:
                other.extend(range(100, 115))
                other.fork().close()

    results = []
    for whole in (False, True, True, True):
        ctx = inferlet.Context()
        ctx.extend(range(20, 29))
        sibling = asyncio.ensure_future(leave_passes_behind())
        for seed in range(3):
            if whole:
                await ctx.generate(60, temperature=0.9, seed=seed)
            else:
                async for _ in ctx.stream(60, temperature=0.9, seed=seed):
                    pass
        sibling.cancel()
        results.append(ctx.tokens)
    return results
"""


@pytest.fixture(scope="module")
def small(tiny):
    with Engine(tiny, kv_type="f32", kv_tokens=2048) as engine:
        yield engine


@pytest.mark.parametrize("flags", ["--forks=1", "--forks=3 --top-k=20 --top-p=0.9"])
def test_generate_and_stream_draw_the_same_and_each_token_has_its_own_pass_and_time(small, flags):
    small.take_events()
    result = small.run(_BOTH_WAYS, *flags.split())
    whole, stepwise = result.value
    assert whole == stepwise
    assert len(whole[0]) > 40
    batches = [event for event in small.events if isinstance(event, events.BatchRan)]
    ran = {number for batch in batches for number, _ in batch.passes}
    assert {each.pass_id for each in result.of(events.TokenChosen)} <= ran
    assert [event.time for event in small.events] == sorted(event.time for event in small.events)
    # Events that came between the steps can delay a few of the times.
    overlaps = [b.time - b.seconds < a.time - 1e-5 for a, b in itertools.pairwise(batches)]
    assert sum(overlaps) < len(overlaps) / 10


def test_steps_that_were_run_ahead_for_a_cancelled_call_leave_no_trace(small, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    tokens, probs = small.run(_CANCELLED).value
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny.parent, dtype=torch.float32)(
            torch.tensor([tokens])
        ).logits[0, -1]
    assert probs == pytest.approx(logits.softmax(0).topk(8).values.tolist(), rel=1e-3)


def test_runs_that_take_pages_in_the_middle_of_a_generation_change_none_of_its_tokens(small):
    expected = small.run(_LONG, "--whole=false").value
    run, visitors = small.launch(_LONG, "--whole=true"), set()
    while not (visitors and small.has_ended(run, within=0.002)):
        visit = (
            "ctx = inferlet.Context()\nctx.extend(range(40, 55))\nreturn (await ctx.distribution(1)).ids[0]"
        )
        visitors.add(small.do(visit).value)
    assert small.finish(run).value == expected
    assert len(visitors) == 1


def test_the_pass_of_a_closed_context_does_not_overwrite_a_page_that_was_filled_ahead(small):
    stepwise, *whole = small.run(_BESIDE_CLOSED_CONTEXTS).value
    assert len(stepwise) > 60
    assert whole == [stepwise] * 3


def test_a_device_that_keeps_its_logits_draws_the_same(small, tiny):
    with mock_device.worker() as address, Engine() as engine:
        engine.ask(LoadModel(str(tiny), ModelOptions(2048, "f32", workers=(address,))))
        for flags in ("--forks=2 --top-k=20", "--forks=1 --top-p=0.9", "--forks=1"):
            assert engine.run(_BOTH_WAYS, *flags.split()).value == small.run(_BOTH_WAYS, *flags.split()).value
