"""Our cost per token and memory per item, at a usual size and at ten times that.

The model has one small layer and random weights, so nearly all of a token's time is ours.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers.bare import BareLoop
from benchmarks.product import Product
from benchmarks.racing import Lap, Rival, Target, race
from engine.backend.native.weights import Weights
from engine.models.sources import parse_source, ready_file

_FACTOR, _TARGET, _TURN, _ROUNDS = 10, 1.10, 12, 15
_STREAM = b"""
import inferlet

async def main(length: int):
    ctx = inferlet.Context()
    ctx.extend([7 + at % 200 for at in range(length)])
    bias = dict.fromkeys(ctx.model.stop_ids, -float("inf"))
    await ctx.distribution()
    while count := int(await inferlet.receive()):
        await ctx.generate(count, 0.8, top_p=0.95, logit_bias=bias)
        ctx.rewind(count)
"""
_HOLDER = b"""
import inferlet

async def main(pages: int):
    held = [inferlet.Context() for _ in range(pages // 8)]
    for ctx in held:
        ctx.extend(range(7, 7 + 8 * 16))
        await ctx.distribution()
    await inferlet.receive()
"""
_CHATTER = b"""
import inferlet

async def main(count: int):
    for number in range(count):
        inferlet.broadcast("news", str(number))
"""

Pace = Callable[[], float]  # the seconds of a token, measured anew


class _Load(NamedTuple):
    name: str
    usual: int
    tokens_each: int  # that an item needs in the pool
    grow: Callable[[Product, int, ExitStack], Pace]


def _streams(product: Product, count: int = 1, length: int = 16) -> Pace:
    runs = product.start_waiting(_STREAM, count, f"--length={length}")
    return lambda: product.advance(runs, _TURN if count > 1 else 10 * _TURN).seconds_per_batch / count


def _context(product: Product, length: int, stack: ExitStack) -> Pace:
    """Less a bare step at that length, since attention has to read it all."""
    path = ready_file(parse_source(product.model.source))
    assert path
    bare = stack.enter_context(closing(BareLoop(Weights(path), 1, True, length + 2048)))
    bare.start([7] * length)
    ours = _streams(product, 1, length)
    return lambda: ours() - bare.step([7] * 8)


def _decoding(product: Product, count: int, _: ExitStack) -> Pace:
    return _streams(product, count)


def _idle(product: Product, count: int, _: ExitStack) -> Pace:
    product.start_crowd(count, "sdk")
    return _streams(product)


def _pages(product: Product, count: int, _: ExitStack) -> Pace:
    product.start_waiting(_HOLDER, 1, f"--pages={count}")
    return _streams(product)


def _events(product: Product, count: int, _: ExitStack) -> Pace:
    product.run(_CHATTER, [f"--count={count}"])
    return _streams(product)


_LOADS = [
    _Load("Tokens of context", 2000, 1, _context),
    _Load("Runs that decode", 32, 64, _decoding),
    _Load("Idle runs", 100, 0, _idle),
    _Load("Pages in use", 1024, 16, _pages),
    _Load("Past broadcasts", 20_000, 0, _events),
]


def measure(_: object, __: Path, rounds: int | None, ___: int) -> bool:
    from tests import tiny_models

    print(f"one stream on a tiny model, at a usual size and at {_FACTOR} times that\n")
    print("| Load | Usual | A token | Grown | Ratio | Middle half | Memory an item | Grown | Target |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        tiny_models.save(Path(folder), tiny_models.byte_level(), max_position_embeddings=32768, **shape)
        met = [_compare(folder, load, rounds or _ROUNDS) for load in _LOADS]
    return all(met)


def _compare(model: str, load: _Load, rounds: int) -> bool:
    def lap(pace: Pace, _: int) -> Lap:
        return Lap(pace())

    sides, sizes = [], []
    with ExitStack() as stack:
        for count in (load.usual, _FACTOR * load.usual):
            product = stack.enter_context(closing(Product(model, 1, 1024 + count * load.tokens_each)))
            _streams(product)()  # so that loading the runner is not counted
            before = product.own_bytes
            sides.append(partial(lap, load.grow(product, count, stack)))
            sizes.append((product.own_bytes - before) / count)
        (standing,) = race(load.name, sides[1], [Rival("", {"": sides[0]}, Target(_TARGET))], rounds)
    low, ratio, high = standing.quartiles
    met = standing.met and sizes[1] <= _TARGET * sizes[0]
    times = " | ".join(f"{median(side) * 1e6:.0f} µs" for side in (standing.theirs, standing.ours))
    print(
        f"| {load.name} | {load.usual:,} | {times} | {ratio:.2f} | {low:.2f} to {high:.2f} "
        f"| {sizes[0] / 1e3:,.2f} kB | {sizes[1] / 1e3:,.2f} kB | {_TARGET:g}{'' if met else ', MISSED'} |",
        flush=True,
    )
    return met
