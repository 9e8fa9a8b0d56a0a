"""Many inferlets at once: decoding together, and idle."""

import time
from pathlib import Path
from statistics import median, quantiles

from benchmarks.bare import BareLoop
from benchmarks.product import Guest, Product
from benchmarks.single import SETTLE_SECONDS

_DECODING, _THROUGHPUT, _TURN = 32, 0.85, 12
_IDLE, _IDLE_BYTES, _IDLE_CORES, _IDLE_SECONDS = 1000, 3e6, 0.005, 10
_KINDS: dict[str, Guest] = {
    "Python SDK": "sdk",
    "Pie 0.2, compiled": "compiled",
    "Pie 0.2, componentize-py": "componentize-py",
}


def measure(product: Product, model: Path, rounds: int | None, tokens: int) -> bool:
    """The sides take short turns, since a machine's speed drifts within seconds."""
    rounds = rounds or 3
    bare = BareLoop(model, product.model.threads, _DECODING)
    print(f"{rounds} rounds of {_DECODING} runs of {tokens} tokens, in turns of {_TURN}\n")
    print(
        "| Guests | Tokens a second | Bare loop | Ratio | Middle half | Target |\n|---|---|---|---|---|---|"
    )
    met = True
    for kind, guest in _KINDS.items():
        pairs = [pair for seed in range(rounds) for pair in _round(product, bare, guest, tokens, seed)]
        rates = [f"{_DECODING / median(side):.0f}" for side in zip(*pairs, strict=True)]
        low, ratio, high = quantiles(theirs / ours for ours, theirs in pairs)
        met &= (enough := ratio >= _THROUGHPUT)
        print(
            f"| {kind} | {' | '.join(rates)} | {ratio:.2f} | {low:.2f} to {high:.2f} "
            f"| {_THROUGHPUT}{'' if enough else ', MISSED'} |"
        )
    return met


def _round(
    product: Product, bare: BareLoop, guest: Guest, tokens: int, seed: int
) -> list[tuple[float, float]]:
    """Our seconds a batch and the bare loop's, for each turn but the one with the prompt."""
    runs, pairs = product.start_crowd(_DECODING, guest, seed), []
    bare.clear()
    for _ in range(tokens // _TURN):
        ours = product.advance(runs, _TURN)
        time.sleep(SETTLE_SECONDS)
        pairs.append((ours.seconds_per_batch, bare.seconds_per_batch(ours.streams)))
        time.sleep(SETTLE_SECONDS)
    product.stop(runs)
    return pairs[1:]


def measure_idle(product: Product, *_: object) -> bool:
    print(f"{_IDLE:,} runs that wait for a message, watched for {_IDLE_SECONDS} s\n")
    print("| Guests | Memory each | CPU of all | Target |\n|---|---|---|---|")
    met = True
    for kind, guest in _KINDS.items():
        size, cores = product.idle(_IDLE, guest, _IDLE_SECONDS)
        met &= (enough := size <= _IDLE_BYTES and cores <= _IDLE_CORES)
        print(
            f"| {kind} | {size / 1e6:.2f} MB | {cores:.1%} of a core "
            f"| {_IDLE_BYTES / 1e6:.0f} MB, {_IDLE_CORES:.1%}{'' if enough else ', MISSED'} |"
        )
    return met
