"""One inferlet at a time, against a bare `llama_decode` loop."""

import time
from pathlib import Path
from statistics import median

from benchmarks.bare import BareLoop
from benchmarks.product import Product

SETTLE_SECONDS = 0.05  # lets the other side's threads stop spinning
# Each is a ratio to the bare loop's time per token.
_TARGETS = {
    "Time per token, `generate`": 1.20,
    "Time per token, `stream`": 1.20,
    "Warm launch": 2.0,
    "Time per token beside an endless loop": None,
}


def measure(product: Product, model: Path, rounds: int | None, tokens: int) -> bool:
    rounds = rounds or 40
    bare = BareLoop(model, product.model.threads)
    _, *results = [_round(product, bare, tokens, seed) for seed in range(rounds + 1)]
    steps, *measures = zip(*results, strict=True)
    print(f"Bare llama_decode: {median(steps) * 1e3:.2f} ms a token; {rounds} rounds of {tokens} tokens\n")
    print("| Measure | Median | Ratio to a bare step | Range | Target |\n|---|---|---|---|---|")
    missed = False
    for (name, target), seconds in zip(_TARGETS.items(), measures, strict=True):
        ratios = [ours / step for ours, step in zip(seconds, steps, strict=True)]
        miss = target is not None and median(ratios) > target
        missed |= miss
        print(
            f"| {name} | {median(seconds) * 1e3:.2f} ms | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {f'{target:.2f}' if target else 'none'}{', MISSED' if miss else ''} |"
        )
    return not missed


def _round(product: Product, bare: BareLoop, tokens: int, seed: int) -> tuple[float, ...]:
    """Seconds for a bare step, then for each of the targets."""
    generated = product.decode(tokens, seed)
    time.sleep(SETTLE_SECONDS)
    step = bare.seconds_per_token(generated.prompt, generated.tokens)
    time.sleep(SETTLE_SECONDS)
    streamed = product.decode(tokens, seed, stream=True)
    if streamed.tokens != generated.tokens:
        raise RuntimeError("the same seed gave different tokens, so the sides did different work")
    launch = median(product.launch_seconds() for _ in range(5))
    crowded = product.decode_beside_spinner(tokens, seed)
    return step, generated.seconds_per_token, streamed.seconds_per_token, launch, crowded.seconds_per_token
