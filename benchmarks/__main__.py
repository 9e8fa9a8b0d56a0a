"""Measures the product against bare llama.cpp, in interleaved rounds. Exits 1 if a target is missed."""

import argparse
import sys
from collections.abc import Callable

from benchmarks import capture, consistency, crowd, debugger, scrolling, serving, single, traffic
from benchmarks.product import Product
from engine.models.sources import parse_source, ready_file

_PARTS: dict[str, Callable[..., bool]] = {
    "single": single.measure,
    "crowd": crowd.measure,
    "idle": crowd.measure_idle,
    "capture": capture.measure,
    "debugger": debugger.measure,
    "scrolling": scrolling.measure,
    "traffic": traffic.measure,
    "recordings": traffic.measure_recordings,
    "serving": serving.measure,
    "consistency": consistency.measure,
    "cut-off": consistency.measure_cut_off,
    "rows": consistency.measure_memory,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=_PARTS, action="append", help="default: every part")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a GGUF file, or what converts to one"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument(
        "--rounds",
        type=int,
        help="default: 40 for single, 1 for consistency and cut-off, 3 for crowd, 4 for serving, 5 for traffic, 10 for the others",
    )
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    met = True
    for part in options.only or _PARTS:
        product = Product(options.model, options.threads)
        try:
            path, model = ready_file(parse_source(options.model)), product.model
            if path is None:
                parser.error("for a repository of GGUF files, give the path of the downloaded file")
            print(f"\n{part}: {model.name} ({model.description}), {model.device}, {model.threads} threads")
            met &= _PARTS[part](product, path, options.rounds, options.tokens)
        finally:
            product.close()
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
