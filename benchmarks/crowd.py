"""Many inferlets at once: decoding together, and idle."""

import time
from pathlib import Path
from statistics import median

from benchmarks.bare import BareLoop
from benchmarks.product import Product
from benchmarks.single import SETTLE_SECONDS

_DECODING, _THROUGHPUT = 32, 0.85
_IDLE, _IDLE_BYTES, _IDLE_CORES, _IDLE_SECONDS = 1000, 3e6, 0.005, 10
_KINDS = {"Python SDK": False, "Pie 0.2 component": True}


def measure(product: Product, model: Path, rounds: int | None, tokens: int) -> bool:
    rounds = rounds or 7
    bare = BareLoop(model, product.model.threads, _DECODING)
    times: dict[str, list[tuple[float, float]]] = {kind: [] for kind in _KINDS}
    for seed in range(rounds + 1):
        for kind, component in _KINDS.items():
            ours = product.decode_together(_DECODING, tokens, component, seed)
            time.sleep(SETTLE_SECONDS)
            times[kind].append((ours.seconds_per_batch, bare.seconds_per_batch(ours.prompt, ours.streams)))
            time.sleep(SETTLE_SECONDS)
    print(f"{rounds} rounds of {_DECODING} runs of {tokens} tokens\n")
    print("| Guests | Tokens a second | Bare loop | Ratio | Range | Target |\n|---|---|---|---|---|---|")
    met = True
    for kind, (_, *pairs) in times.items():
        rates = [f"{_DECODING / median(side):.0f}" for side in zip(*pairs, strict=True)]
        ratios = [theirs / ours for ours, theirs in pairs]
        met &= (enough := median(ratios) >= _THROUGHPUT)
        print(
            f"| {kind} | {' | '.join(rates)} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {_THROUGHPUT}{'' if enough else ', MISSED'} |"
        )
    return met


def measure_idle(product: Product, *_: object) -> bool:
    print(f"{_IDLE:,} runs that wait for a message, watched for {_IDLE_SECONDS} s\n")
    print("| Guests | Memory each | CPU of all | Target |\n|---|---|---|---|")
    met = True
    for kind, component in _KINDS.items():
        size, cores = product.idle(_IDLE, component, _IDLE_SECONDS)
        met &= (enough := size <= _IDLE_BYTES and cores <= _IDLE_CORES)
        print(
            f"| {kind} | {size / 1e6:.2f} MB | {cores:.1%} of a core "
            f"| {_IDLE_BYTES / 1e6:.0f} MB, {_IDLE_CORES:.1%}{'' if enough else ', MISSED'} |"
        )
    return met
