"""Measures the product against its peers, in interleaved rounds. Exits 1 if a target is missed."""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing

from benchmarks import (
    burst,
    capture,
    chatting,
    consistency,
    crowd,
    debugger,
    endpoint,
    growth,
    hybrid,
    patching,
    racing,
    reuse,
    scrolling,
    serving,
    table,
    traffic,
    vocabulary,
)
from benchmarks.product import Product
from benchmarks.table.field import Field
from engine.models.sources import parse_source, ready_file
from engine.protocol.values import KvType

_RACES = {**table.ROWS, "components": crowd.components, "patching": patching.heads}
# These parts have a model and a type of pool of their own.
_OWN_MODELS: dict[str, tuple[str, KvType]] = {"patching": (patching.MODEL, "f32")}
_OTHERS: dict[str, Callable[..., bool]] = {
    "vocabulary": vocabulary.measure,
    "growth": growth.measure,
    "idle": crowd.measure_idle,
    "burst": burst.measure,
    "capture": capture.measure,
    "debugger": debugger.measure,
    "scrolling": scrolling.measure,
    "chatting": chatting.measure,
    "traffic": traffic.measure,
    "recordings": traffic.measure_recordings,
    "serving": serving.measure,
    "endpoint": endpoint.measure,
    "consistency": consistency.measure,
    "cut-off": consistency.measure_cut_off,
    "rows": consistency.measure_memory,
    "prefix": reuse.measure_prefix,
    "chat": reuse.measure_chat,
    "room": reuse.measure_room,
    "rounding": reuse.measure_rounding,
    "rewind": hybrid.measure_rewind,
    "turns": hybrid.measure_turns,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only",
        choices=[*_RACES, *_OTHERS],
        nargs="+",
        action="extend",
        help="default: the rows of the main table",
    )
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a GGUF file, what converts to one, or `hybrid` for one with random weights",
    )
    parser.add_argument("--threads", type=int, help="for every side; default: the engine's own choice")
    parser.add_argument("--rounds", type=int, help="at least 2; default: each part has its own")
    parser.add_argument("--tokens", type=int, default=128, help="for capture and serving")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("a spread needs at least 2 rounds")

    if options.model == "hybrid":
        options.model = str(hybrid.random_model())

    usual: tuple[str, KvType] = options.model, "f16"
    met, table_of = True, None  # A table of that model is being printed.
    for part in options.only or table.ROWS:
        source, kv_type = _OWN_MODELS.get(part, usual)
        with closing(Product(source, options.threads, kv_type=kv_type)) as product:
            path, model = ready_file(parse_source(source)), product.model
            if path is None:
                parser.error("for a repository of GGUF files, give the path of the downloaded file")
            if not (table_of == source and part in _RACES):
                print(f"\n{model.name} ({model.description}), {model.device}, {model.threads} threads")
                print(f"\n{racing.HEADER}" if part in _RACES else f"{part}: ", end="\n" * (part in _RACES))
            table_of = source if part in _RACES else None
            if part in _RACES:
                with Field(product, path, options.rounds) as field:
                    for standing in _RACES[part](field):
                        print(standing, flush=True)
                        met &= standing.met
            else:
                met &= _OTHERS[part](product, path, options.rounds, options.tokens)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
