"""Our time per token on today's vocabularies, against llama.cpp with its own sampler.

The models have one narrow layer and random weights, so that a decode is about as short as on a GPU.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.peers.bare import BareLoop, Sampling
from benchmarks.product import Product
from benchmarks.racing import HEADER, Lap, Standing, Target
from benchmarks.table.field import Field
from engine.backend.miniature import FIXED_TOKENS, Shape, write_llama
from engine.protocol.home import cache_dir

_SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95)
_SHAPE = Shape(width=64, heads=1, layers=1, context=4096)
_PROMPT = [300 + 7 * index for index in range(16)]
_SPREAD = 3.0  # The logits have this standard deviation, which is like that of a trained model.
_SIZES = {"GPT-2": 50_257, "Qwen 3.5": 248_320, "Gemma 4": 262_144}
_TARGETS = {("Qwen 3.5", 1): 1.15, ("Qwen 3.5", 32): 1.0}
_STEPS = {1: 128, 32: 12}
_PROGRAM = f"""
import inferlet

async def main():
    ctx = inferlet.Context()
    ctx.extend({_PROMPT})
    while True:
        end = len(ctx.tokens) + int(await inferlet.receive())
        while left := end - len(ctx.tokens):
            if (await ctx.generate(left, **{_SAMPLING._asdict()})).finish_reason == "stop":
                ctx.append(ctx.model.stop_ids[0])
        ctx.rewind(end - {len(_PROMPT)} - 1)
""".encode()


def model_of(size: int) -> Path:
    """Returns a Q8_0 model with so many tokens."""
    path = cache_dir() / "benchmark-vocabularies" / f"one-layer-{size}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(draft := path.with_suffix(".part"), size)
        draft.replace(path)
    return path


def _write(path: Path, size: int) -> None:
    random, width = np.random.default_rng(0), _SHAPE.width

    def matrix(name: str, rows: int) -> tuple[np.ndarray, str]:
        spread = np.float32((_SPREAD if name == "output" else 1.0) / width**0.5)
        values = random.standard_normal((rows, width), np.float32) * spread
        return gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), "Q8_0"

    words = (f"▁w{number}" for number in range(size - FIXED_TOKENS))
    write_llama(path, _SHAPE, words, "MOSTLY_Q8_0", matrix)


def _race(field: Field, name: str, streams: int) -> Iterator[Standing]:
    steps, product = _STEPS[streams], field.product
    runs = product.start_waiting(_PROGRAM, streams)

    def ours(_: int) -> Lap:
        seconds, drawn = product.advance(runs, steps)
        return Lap(seconds / streams, drawn)

    def theirs(sampling: Sampling | None, bare: BareLoop, _: int) -> Lap:
        bare.start(_PROMPT)
        seconds = bare.generate(steps, sampling) if sampling else bare.step(_PROMPT[:1] * steps)
        return Lap(seconds / streams, streams * steps)

    with_sampler = field.bare(partial(theirs, _SAMPLING), Target(_TARGETS.get((name, streams))), 256, streams)
    rivals = [
        with_sampler._replace(name="with its sampler"),
        field.bare(partial(theirs, None), Target(None), 256, streams),
    ]
    work = f"{_SIZES[name]:,} tokens, as {name}; {streams} {'stream' if streams == 1 else 'streams'}"
    yield from field.race(work, ours, rivals, 9)
    product.stop(runs)


def measure(usual: Product, _: Path, rounds: int | None, __: int) -> bool:
    print(f"the time per token on one-layer models\n\n{HEADER}")
    met = True
    for name, size in _SIZES.items():
        path = model_of(size)
        with closing(Product(str(path), usual.model.threads)) as product:
            for streams in _STEPS:
                with Field(product, path, rounds) as field:
                    for standing in _race(field, name, streams):
                        print(standing, flush=True)
                        met &= standing.met
    return met
