"""A quiet engine gives back what a burst took, and keeps what runs and the prefix cache need."""

import sys

import psutil
import pytest

from engine.protocol import events
from engine.protocol.commands import SendMessage
from tests.support import Engine, in_main, wait_until

SCORE = "await ctx.score(' and so on')"
PROMPT = "ctx = inferlet.Context(); ctx.extend(list(range(5, 205)))"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux drops released pages at once")
def test_freed_pages_go_back_to_the_system_while_held_and_cached_ones_keep_their_contents(tiny):
    with Engine(tiny, kv_tokens=40_000, kv_type="f32", threads=1, gpu_layers=0) as engine:
        process = psutil.Process(engine.client.pid)
        expected = engine.do(f"{PROMPT}\nreturn {SCORE}").value  # Its pages stay in the cache.
        other = PROMPT.replace("5, 205", "6, 206")
        holder = engine.launch(
            in_main(f"""
            {other}
            fork = ctx.fork()
            before = {SCORE}
            await inferlet.receive()
            ctx = fork
            return before, {SCORE}
        """)
        )
        engine.wait_for(events.RunWaiting, holder)
        writer = engine.launch(
            in_main("""
            queue, kept = inferlet.Queue(), [inferlet.Page.allocate(3) for _ in range(600)]
            await asyncio.gather(*(queue.forward([7] * 48, pages) for pages in kept))
            await inferlet.receive()
        """)
        )
        engine.wait_for(events.RunWaiting, writer)
        written = 600 * 48 * 4096  # A token has 4 layers x 2 heads x 64 values x K and V x 4 bytes.
        goal = process.memory_info().rss - 0.8 * written
        engine.ask(SendMessage(writer, "end"))
        wait_until(lambda: process.memory_info().rss < goal)
        engine.ask(SendMessage(holder, "go"))
        before, after = engine.finish(holder).value
        assert after == pytest.approx(before, abs=1e-4)
        assert engine.do(f"{PROMPT}\nreturn {SCORE}").value == pytest.approx(expected, abs=1e-4)
