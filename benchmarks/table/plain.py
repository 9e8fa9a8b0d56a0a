"""Work that needs no program: single streams, a long prompt and many streams at once."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.peers.bare import BareLoop
from benchmarks.peers.server import Server
from benchmarks.product import CROWD_PROMPT, SPINNING, Guest
from benchmarks.racing import Lap, Standing, Target
from benchmarks.table.field import DRAW, SERVER_TOP_P, Field, draws, per_token, timed
from engine.protocol.commands import Launch, Stop
from engine.protocol.values import Program

GENERATE = (
    DRAW
    + b"""
async def main(prompt: list[int], count: int, temperature: float = 0.8):
    ctx = inferlet.Context()
    ctx.extend(prompt)
    await draw(ctx, count, temperature)
"""
)
_STREAM = b"""
import inferlet

async def main(prompt: list[int], count: int):
    ctx = inferlet.Context()
    ctx.extend(prompt)
    while left := len(prompt) + count - len(ctx.tokens):
        async for _ in ctx.stream(left, 0.8, top_p=0.95):
            pass
        if len(ctx.tokens) < len(prompt) + count:
            ctx.append(ctx.model.stop_ids[0])
"""
_SHORT, _TOKENS, _LONG, _TURN, _ANSWER = 32, 48, 2048, 8, 32


def one_stream(field: Field) -> Iterator[Standing]:
    def ours(source: bytes, number: int) -> Lap:
        chosen = draws(field.run(source, number, field.prompt(_SHORT, number), f"--count={_TOKENS + 1}"))
        return Lap(per_token(chosen), _SHORT + len(chosen) - 1)

    def crowded(number: int) -> Lap:
        spinner = field.product.ask(Launch(Program("spin.py", SPINNING)))
        try:
            return ours(GENERATE, number)
        finally:
            field.product.ask(Stop(spinner))

    def contested(number: int) -> Lap:
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(field.threads)]
        try:
            return ours(GENERATE, number)
        finally:
            for each in rivals:
                each.kill()
                each.wait()

    def theirs(bare: BareLoop, number: int) -> Lap:
        tokens = field.prompt(_SHORT + _TOKENS, number)
        bare.start(tokens[:_SHORT])
        return Lap(bare.step(tokens[_SHORT:]), bare.length)

    bare = field.bare(theirs, Target(1.06), 256)
    yield from field.race("One stream, top-p, `generate`", partial(ours, GENERATE), [bare], 24)
    yield from field.race("One stream, top-p, `stream`", partial(ours, _STREAM), [bare], 24)
    alone = [bare._replace(name="bare and alone", target=Target(None))]
    yield from field.race("One stream beside an endless guest", crowded, alone, 6)
    yield from field.race("One stream beside a busy program for each thread", contested, alone, 6)


def prefill(field: Field) -> Iterator[Standing]:
    def ours(number: int) -> Lap:
        return timed(lambda: _prefilled(field, number))

    def theirs(bare: BareLoop, number: int) -> Lap:
        return Lap(bare.start(field.prompt(_LONG, number)), bare.length)

    bare = field.bare(theirs, Target(1.05), _LONG, chunks=(256, 512))
    yield from field.race(f"Prefill of {_LONG:,} tokens", ours, [bare], 7)


def _prefilled(field: Field, number: int) -> int:
    (chosen,) = draws(field.run(GENERATE, number, field.prompt(_LONG, number), "--count=1"))
    return chosen.row + 1


def batches(field: Field) -> Iterator[Standing]:
    for count in (8, 32):
        yield from crowd(field, f"{count} inferlets, a batch", count, "sdk", 0.92)


def crowd(field: Field, work: str, count: int, guest: Guest, target: float) -> Iterator[Standing]:
    """The sides take short turns, since a machine's speed drifts within seconds."""
    runs = field.product.start_crowd(count, guest)
    field.product.take_turn(runs, 1)  # the prompts

    def ours(_: int) -> Lap:
        seconds, drawn = field.product.advance(runs, _TURN)
        return Lap(seconds, drawn)

    def theirs(bare: BareLoop, number: int) -> Lap:
        if not bare.length:
            bare.start(field.weights.tokenize(CROWD_PROMPT))
        return Lap(bare.step(field.prompt(_TURN, number)), count * _TURN)

    yield from field.race(work, ours, [field.bare(theirs, Target(target, True), 1024, count)], 16)
    field.product.stop(runs)


def slots(field: Field) -> Iterator[Standing]:
    """Whole jobs, from the first launch or request to the last answer."""

    def prompts(count: int, number: int) -> list[list[int]]:
        return [field.prompt(8, number * count + index) for index in range(count)]

    def ours(count: int, number: int) -> Lap:
        flags = [
            [f"--prompt={','.join(map(str, each))}", f"--count={_ANSWER}"] for each in prompts(count, number)
        ]
        return timed(lambda: len(draws(field.product.run_together(GENERATE, flags, number))))

    def theirs(count: int, server: Server, number: int) -> Lap:
        ask = partial(server.complete, prompts(count, number), _ANSWER, **SERVER_TOP_P)
        return timed(lambda: sum(len(answer["tokens"]) for answer in ask()))

    for count in (8, 32):
        server = field.server(partial(theirs, count), Target(1, True), count, 256)
        yield from field.race(f"{count} inferlets, {_ANSWER} tokens each", partial(ours, count), [server], 7)
