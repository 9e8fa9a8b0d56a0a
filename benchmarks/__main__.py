"""Measures the product against a bare `llama_decode` loop, in interleaved rounds. Exits 1 on a miss."""

import argparse
import sys
import time
from statistics import median

from benchmarks.bare import BareLoop
from benchmarks.product import Product
from engine.models.sources import parse_source, ready_file

_SETTLE_SECONDS = 0.05  # lets the other side's threads stop spinning
# Each is a ratio to the bare loop's time per token.
_TARGETS = {
    "Time per token, `generate`": 1.20,
    "Time per token, `stream`": 1.20,
    "Warm launch": 2.0,
    "Time per token beside an endless loop": None,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a GGUF file, or what converts to one"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    product = Product(options.model, options.threads)
    try:
        path = ready_file(parse_source(options.model))
        if path is None:
            parser.error("for a repository of GGUF files, give the path of the downloaded file")
        bare = BareLoop(path, product.model.threads)
        rounds = [_round(product, bare, options.tokens, seed) for seed in range(options.rounds + 1)][1:]
    finally:
        product.close()

    steps, *measures = zip(*rounds, strict=True)
    print(
        f"{product.model.name} ({product.model.description}), {product.model.device}, {product.model.threads} threads"
    )
    print(
        f"Bare llama_decode: {median(steps) * 1e3:.2f} ms a token; {options.rounds} rounds of {options.tokens} tokens\n"
    )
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
    return int(missed)


def _round(product: Product, bare: BareLoop, tokens: int, seed: int) -> tuple[float, ...]:
    """Seconds for a bare step, then for each of the targets."""
    generated = product.decode(tokens, seed)
    time.sleep(_SETTLE_SECONDS)
    step = bare.seconds_per_token(generated.prompt, generated.tokens)
    time.sleep(_SETTLE_SECONDS)
    streamed = product.decode(tokens, seed, stream=True)
    if streamed.tokens != generated.tokens:
        raise RuntimeError("the same seed gave different tokens, so the sides did different work")
    launch = median(product.launch_seconds() for _ in range(5))
    crowded = product.decode_beside_spinner(tokens, seed)
    return step, generated.seconds_per_token, streamed.seconds_per_token, launch, crowded.seconds_per_token


if __name__ == "__main__":
    sys.exit(main())
