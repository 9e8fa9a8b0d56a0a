"""Pie's own clients on `serve`, against the same runs on a local engine."""

import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from blake3 import blake3
from pie_client import Event, PieClient

from benchmarks.product import Product
from benchmarks.racing import SETTLE_SECONDS
from engine.protocol.commands import Launch
from engine.protocol.values import Program

_CLIENTS, _THROUGHPUT, _TURN = 32, 0.95, 16
_CONNECTIONS, _MESSAGES = 200, 100
_STREAMING = b"""
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.fill("Once upon a time, in a village at the edge of a great forest,")
    while True:
        end = len(ctx.tokens) + int(await inferlet.receive())
        while left := end - len(ctx.tokens):
            async for text in ctx.stream(left, temperature=0.8, top_p=0.95):
                print(text, end="", flush=True)
        inferlet.send("done")
"""
_ECHO = b"""
import inferlet

async def main():
    while True:
        inferlet.send(await inferlet.receive())
"""


@contextmanager
def served(model: Path, threads: int, *flags: str) -> Iterator[str]:
    """Runs `serve`, and gives its ws:// URL."""
    options = ["--model", str(model), "--threads", str(threads), "--port", "0", *flags]
    command = [sys.executable, "-P", "-m", "workbench", "serve", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@asynccontextmanager
async def _instances(url: str, count: int, source: bytes) -> AsyncIterator[list[Any]]:
    """Each on a connection of its own."""
    async with AsyncExitStack() as stack:
        clients = await asyncio.gather(*(stack.enter_async_context(PieClient(url)) for _ in range(count)))
        await asyncio.gather(*(client.authenticate("benchmark") for client in clients))
        await clients[0].upload_program(source)
        digest = blake3(source).hexdigest()
        instances = await asyncio.gather(*(client.launch_instance(digest) for client in clients))
        yield instances
        await asyncio.gather(*(instance.terminate() for instance in instances))


async def _next_message(instance: Any) -> str:
    while (received := await instance.recv())[0] == Event.Stdout:
        pass
    if received[0] != Event.Message:
        raise RuntimeError(received)
    return str(received[1])


async def _round(product: Product, url: str, tokens: int) -> list[tuple[float, float]]:
    """The seconds of each turn but the one with the prompt: served, and local."""
    runs = [product.ask(Launch(Program("benchmark.py", _STREAMING))) for _ in range(_CLIENTS)]
    pairs = []
    async with _instances(url, _CLIENTS, _STREAMING) as instances:
        for _ in range(tokens // _TURN):
            started = time.perf_counter()
            for instance in instances:
                await instance.send(str(_TURN))
            await asyncio.gather(*map(_next_message, instances))
            served = time.perf_counter() - started
            await asyncio.sleep(SETTLE_SECONDS)
            pairs.append((served, product.answer_seconds(runs, str(_TURN))))
            await asyncio.sleep(SETTLE_SECONDS)
    product.stop(runs)
    return pairs[1:]


async def _echoed(url: str) -> int:
    """How many messages came back in their place."""

    async def converse(number: int, instance: Any) -> int:
        texts = [f"{number} {index}" for index in range(_MESSAGES)]
        for text in texts:
            await instance.send(text)
        return sum([text == await asyncio.wait_for(_next_message(instance), 60) for text in texts])

    async with _instances(url, _CONNECTIONS, _ECHO) as instances:
        return sum(await asyncio.gather(*(converse(*each) for each in enumerate(instances))))


def measure(product: Product, model: Path, rounds: int | None, tokens: int) -> bool:
    rounds = rounds or 4
    with served(model, product.model.threads) as url:
        pairs = [pair for _ in range(rounds) for pair in asyncio.run(_round(product, url, tokens))]
        started = time.perf_counter()
        echoed, seconds = asyncio.run(_echoed(url)), time.perf_counter() - started
    rates = [f"{_CLIENTS * _TURN / median(side):.0f}" for side in zip(*pairs, strict=True)]
    low, ratio, high = quantiles(local / served for served, local in pairs)
    print(f"{rounds} rounds of {_CLIENTS} streaming runs of {tokens} tokens, in turns of {_TURN}\n")
    print("| Tokens a second, served | Local | Ratio | Middle half | Target |\n|---|---|---|---|---|")
    print(
        f"| {' | '.join(rates)} | {ratio:.2f} | {low:.2f} to {high:.2f} "
        f"| {_THROUGHPUT}{'' if ratio >= _THROUGHPUT else ', MISSED'} |"
    )
    sent = _CONNECTIONS * _MESSAGES
    print(
        f"\n{_CONNECTIONS} connections: {echoed:,} of {sent:,} messages came back in order, in {seconds:.1f} s"
    )
    return ratio >= _THROUGHPUT and echoed == sent
