"""The forks of one program share their batches."""

import pytest

from engine.protocol import events
from tests.support import Engine

_EACH_ADDS_A_TEXT = """
import asyncio
import inferlet

async def main():
    async def branch(ctx, word):
        ctx.fill(f" {word}")
        await ctx.generate(1)

    for _ in range(8):
        root = inferlet.Context()
        root.fill("The colour is")
        await root.distribution(1)
        await asyncio.gather(*(branch(root.fork(), word) for word in ("red", "green", "blue")))
"""
_EACH_HAS_A_SEED = """
import asyncio
import inferlet

async def main():
    adapter, root = inferlet.Adapter(population=4), inferlet.Context()
    root.fill("The colour is")
    for _ in range(4):
        forks = [root.fork() for _ in range(3)]
        for seed, ctx in enumerate(forks, 1):
            ctx.use_adapter(adapter, seed)
        await asyncio.gather(*(ctx.distribution(1) for ctx in forks))
"""


@pytest.fixture(scope="module")
def exact(quantized_gguf):
    """The engine waits for a lone guest only on an inexact model, and that would hide the fault."""
    with Engine(quantized_gguf, kv_tokens=1024) as engine:
        yield engine


@pytest.mark.parametrize("source", [_EACH_ADDS_A_TEXT, _EACH_HAS_A_SEED], ids=["texts", "adapters"])
def test_the_first_passes_of_three_forks_share_a_batch(exact, source):
    exact.take_events()
    exact.run(source)
    assert max(len(event.passes) for event in exact.events if isinstance(event, events.BatchRan)) == 3
