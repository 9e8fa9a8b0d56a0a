"""What it costs to record a token's distribution, over drawing the token alone."""

import random
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.product import Product
from engine.backend.backend import Backend
from engine.backend.sampling import softmax, summary
from engine.protocol import events, wire
from engine.protocol.values import ModelOptions, Sampler
from engine.scheduler.work import Batch, Chunk, Floats, LogitRow, pages_for

_TARGET = 0.04
_SAMPLER = Sampler(0.8, top_p=0.95)


def _draw_only(logits: Floats, uniform: float) -> int:
    """The engine's own way to draw, without anything that only the record needs."""
    blocks = logits.reshape(-1, summary.BLOCK)
    source = torch.from_numpy(blocks)
    maxima, factor = source.amax(1).numpy(), summary.scale(_SAMPLER.temperature)
    peak = float(maxima.max())
    wanted, count = _SAMPLER.top_p * (source - peak).mul_(factor).exp2_().sum().item(), summary.LEADERS
    while True:
        ids, _ = summary.best(blocks, maxima, min(count, len(logits)))
        sums = np.exp2(np.subtract(logits[ids], peak, dtype=float) * factor).cumsum()
        if sums[-1] >= wanted or count >= len(logits):
            return int(ids[softmax.find(sums[: sums.searchsorted(wanted) + 1], uniform)[0]])
        count *= 12


def _recording(backend: Backend) -> Callable[[Floats, float], int]:
    """The draw, its events, and their way to a client."""
    pieces, known = backend.tokenizer.pieces, set[int]()

    def draw(logits: Floats, uniform: float) -> int:
        choice = backend.sample(logits, _SAMPLER, uniform)
        known.update(new := sorted(set(choice.ids) - known))
        spelled = events.Vocabulary("", new, [pieces[token] for token in new], [])
        wire.decode_events(wire.encode([spelled, events.TokenChosen(1, "", choice, 1, None)]))
        return choice.token

    return draw


def _seconds(
    backend: Backend, draw: Callable[[Floats, float], int], prompt: list[int], count: int, seed: int
) -> tuple[float, list[int]]:
    """The mean time of a draw. Each follows a real decode, which has emptied the processor's caches."""
    tokens, done, seconds, uniforms = prompt[:], 0, 0.0, random.Random(seed)
    for _ in range(count):
        pages, row = np.arange(1, pages_for(len(tokens)) + 1, dtype=np.int32), LogitRow(0, lasting=False)
        new, positions = np.array([tokens[done:], range(done, len(tokens))], np.int32)
        backend.run(Batch(chunks=[Chunk(pages, done, new, positions, None, (len(new) - 1,))], rows=[[row]]))
        assert row.values is not None
        done, started = len(tokens), time.perf_counter()
        tokens.append(draw(row.values, uniforms.random()))
        seconds += time.perf_counter() - started
    return seconds / count, tokens


def measure(product: Product, model: Path, rounds: int | None, tokens: int) -> bool:
    rounds, backend = rounds or 10, Backend(model, ModelOptions(threads=product.model.threads))
    results = []
    for seed in range(rounds):
        whole = product.decode(tokens, seed)
        recorded, ours = _seconds(backend, _recording(backend), whole.prompt, tokens, seed)
        alone, theirs = _seconds(backend, _draw_only, whole.prompt, tokens, seed)
        if ours != theirs:
            raise RuntimeError("the same seed gave different tokens, so the sides did different work")
        results.append(
            (whole.seconds_per_token, alone, recorded, (recorded - alone) / whole.seconds_per_token)
        )
    backend.close()
    *times, share = map(median, zip(*results, strict=True))
    print(f"{rounds} rounds of {tokens} tokens\n")
    print(
        "| Time per token | Drawing alone | Drawing and recording | Share of recording | Target |\n|---|---|---|---|---|"
    )
    print(
        f"| {' | '.join(f'{each * 1e3:.2f} ms' for each in times)} | {share:.1%} | {_TARGET:.0%}{', MISSED' * (share > _TARGET)} |"
    )
    return bool(share <= _TARGET)
