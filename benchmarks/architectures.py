"""Compares paged decoding with stock llama.cpp, for each GGUF file in a folder. Exits 1 if one is wrong.

    python -m benchmarks.architectures FOLDER [NAME ...]

It prints a line for each file, with tabs between its name, its verdict, the errors and its points.
Each model reads a prompt that is longer than its window, on scattered pages.
Three forks then take batched steps in a changing order.
They go on with several tokens at once, and are rewound. Stock llama.cpp decodes each text by itself.
Then every point that the model offers is read and patched, and the results must agree with each other.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import Weights, take_error
from engine.backend.workspace import Workspace
from engine.protocol.errors import EngineError
from engine.protocol.points import POINTS, Edit, Point
from engine.scheduler.work import BATCH_TOKENS, EMBEDDED, PAGE_SIZE, Chunk, Floats, Read, Vector, pages_for

_TOLERANCE = 0.002  # This is a share of the logits' range.
_FORKS, _STEPS, _PAST_WINDOW = 3, 6, 102
_EMBEDS_IN_LAYERS = "gemma3n", "gemma4"  # Each layer looks the token up too, so no vector stands for it.
_Row = tuple[list[int], Floats]  # This is a text, and the logits that follow it.


class Paged:
    """Keeps a few texts on scattered pages. They share the whole pages of their prompt."""

    def __init__(self, weights: Weights, prompt: list[int]) -> None:
        self.shared = len(prompt) // PAGE_SIZE
        count = self.shared + 3 * _FORKS
        self.space = Workspace(Decoder(weights, 2 * count, "f16", 1))
        free = (np.random.default_rng(0).permutation(2 * count) + 1).tolist()
        self.pages = [free[: self.shared] + free[self.shared + 3 * fork :][:3] for fork in range(_FORKS)]
        self.texts: list[list[int]] = [[] for _ in range(_FORKS)]

    def fork(self) -> None:
        source = self.pages[0][self.shared] * PAGE_SIZE
        for fork in range(1, _FORKS):
            self.space.decoder.copy(source, self.pages[fork][self.shared] * PAGE_SIZE, PAGE_SIZE)
            self.texts[fork] = self.texts[0][:]

    def chunk(self, fork: int, tokens: list[int], outputs: int) -> Chunk:
        start = len(self.texts[fork])
        self.texts[fork] += tokens
        pages = np.array(self.pages[fork][: pages_for(start + len(tokens))], np.int32)
        positions = np.arange(start, start + len(tokens), dtype=np.int32)
        wanted = tuple(range(len(tokens) - outputs, len(tokens)))
        return Chunk(pages, start, np.array(tokens, np.int32), positions, outputs=wanted)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        return self.space.decoder.forward(chunks, self.space.prepare(chunks, [None] * len(chunks))).copy()

    def append(self, parts: dict[int, list[int]], outputs: int) -> list[_Row]:
        """Adds tokens to some forks, in one batch. Returns the rows of each part's last `outputs` tokens."""
        logits = self.forward([self.chunk(fork, tokens, outputs) for fork, tokens in parts.items()])
        texts = [self.texts[fork] for fork in parts]
        ends = [text[: len(text) - back] for text in texts for back in reversed(range(outputs))]
        return list(zip(ends, logits, strict=True))


def _paged_rows(paged: Paged, prompt: list[int], draw: Any) -> Iterator[_Row]:
    cuts = [0, *range(5, len(prompt), BATCH_TOKENS), len(prompt)]
    for low, high in pairwise(cuts):
        yield from paged.append({0: prompt[low:high]}, outputs=int(high == len(prompt)))
    paged.fork()
    for step in range(_STEPS):
        yield from paged.append({(fork + step) % _FORKS: draw(1) for fork in range(_FORKS)}, outputs=1)
    yield from paged.append({2: draw(5), 0: draw(5)}, outputs=3)
    del paged.texts[1][-2:], paged.texts[2][-3:]
    yield from paged.append({1: draw(1), 2: draw(1)}, outputs=1)
    if not paged.space.decoder.states:  # A hybrid model's batches have chunks of one length.
        yield from paged.append({0: draw(1), 1: draw(4), 2: draw(2)}, outputs=1)


def _stock_logits(weights: Weights, context: Any, held: list[int], text: list[int]) -> Floats:
    """`held` is the text that the context has. What it shares with this one is kept, if llama.cpp can do that."""
    memory = llama.llama_get_memory(context)
    differences = (index for index, pair in enumerate(zip(held, text, strict=False)) if pair[0] != pair[1])
    keep = min(next(differences, len(held)), len(text) - 1)
    if weights.is_hybrid or not llama.llama_memory_seq_rm(memory, 0, keep, -1):
        llama.llama_memory_clear(memory, True)
        keep = 0
    for low in range(keep, len(text), BATCH_TOKENS):
        part = text[low : low + BATCH_TOKENS]
        tokens = (llama.llama_token * len(part))(*part)
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(part))):
            raise RuntimeError(take_error())
    held[:] = text
    return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (weights.vocabulary_size,)).copy()


def _error(ours: Floats, expected: Floats) -> float:
    finite = np.isfinite(expected)
    return float(
        np.nan_to_num(np.abs(ours[finite] - expected[finite]).max() / np.ptp(expected[finite]), nan=1)
    )


def _error_against_stock(weights: Weights, rows: list[_Row]) -> float:
    options = llama.llama_context_default_params()
    options.n_ctx = max(len(text) for text, _ in rows)
    options.n_threads = options.n_threads_batch = 1
    context, held = llama.llama_init_from_model(weights.handle, options), list[int]()
    rows = sorted(rows, key=lambda row: row[0])
    return max(_error(ours, _stock_logits(weights, context, held, text)) for text, ours in rows)


def _views(paged: Paged, draw: Any, architecture: str) -> dict[str, float]:
    """Returns an error for each view into the model that it has. Each must lead to the model's own logits."""
    decoder, errors = paged.space.decoder, {}
    chunk = paged.chunk(0, draw(1), outputs=1)
    (logits,) = paged.forward([chunk])
    if decoder.layers:
        last = Read("resid_post", [decoder.layers - 1], chunk.positions, (decoder.hidden_size,))
        paged.forward([chunk._replace(reads=(last,))])
        state = last.values[0]
        steering = Edit("resid_post", decoder.layers - 1, state[:, ::-1].tobytes(), adds=True)
        steered = paged.forward([chunk._replace(edits=(steering,))])
        errors["layers"] = _error(steered, decoder.head(state + state[:, ::-1]))
        errors["lens"] = _error(decoder.lens(chunk, paged.space.prepare([chunk], [None]))[-1], logits)
    if decoder.has_attention:
        errors["attention"] = (
            float(decoder.attend(chunk, paged.space.prepare([chunk], [None])).sum(2).max()) - 1
        )
    if decoder.has_embeddings and architecture not in _EMBEDS_IN_LAYERS:
        vectors = [Vector(decoder.embeddings(chunk.tokens.tolist())[0])]
        fed = chunk._replace(tokens=np.array([EMBEDDED], np.int32), vectors=vectors)
        errors["embeddings"] = _error(paged.forward([fed])[0], logits)
    return errors


def _points(paged: Paged, draw: Any) -> dict[str, float]:
    """Reads and patches every point at several tokens. Returns how far the results are from what must hold."""
    chunk, points = paged.chunk(1, draw(3), outputs=1), paged.space.decoder.points

    def run(*edits: Edit) -> tuple[Floats, dict[tuple[Point, int], Floats]]:
        reads = {
            (point, layer): Read(point, [layer], chunk.positions, shape, keys=chunk.start + 3)
            for point, layers in points.items()
            for layer, shape in layers.items()
        }
        logits = paged.forward([chunk._replace(edits=edits, reads=tuple(reads.values()))])
        return logits, {site: read.values[0] for site, read in reads.items()}

    logits, found = run()
    errors = {"reads": _error(logits, paged.forward([chunk])), "sums": 0.0, "patches": 0.0}
    for (point, layer), values in found.items():
        if point == "pattern":
            continue
        changed = values[::-1] + 1
        patched, seen = run(Edit(point, layer, changed.tobytes(), tuple(chunk.positions.tolist())))
        wrong = np.array_equal(patched, logits) or not np.array_equal(seen[point, layer], changed)
        errors["patches"] = max(errors["patches"], float(wrong))
        if point in ("resid_pre", "z", "attn_out") and ("resid_mid", layer) in seen:
            total = seen["resid_pre", layer] + seen.get(("attn_out", layer), np.nan)
            errors["sums"] = max(errors["sums"], _error(total, seen["resid_mid", layer]))
    return errors


def _offered(decoder: Decoder) -> str:
    """Lists the model's points. One that some layers lack has its number of layers."""
    counts = {point: len(decoder.points.get(point, ())) for point in POINTS}
    return " ".join(
        point if count == decoder.layers else f"{point}({count})" for point, count in counts.items() if count
    )


def _judge(path: Path) -> tuple[str, str]:
    weights, random = Weights(path, 0, places=[]), np.random.default_rng(1)

    def draw(count: int) -> list[int]:
        return list(random.integers(3, min(weights.vocabulary_size, 128), count).tolist())

    prompt = draw(max(weights.window, 32) + _PAST_WINDOW)
    try:
        paged = Paged(weights, prompt)
    except EngineError as error:
        return "refused", str(error).removeprefix(f"{path.name} ")
    errors = {"logits": _error_against_stock(weights, list(_paged_rows(paged, prompt, draw)))}
    errors |= _views(paged, draw, weights.architecture) | _points(paged, draw)
    details = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    verdict = "matches" if max(errors.values()) < _TOLERANCE else "wrong"
    return verdict, f"{details}\t{_offered(paged.space.decoder)}"


def _report(path: Path, pipe: Connection) -> None:
    pipe.send(_judge(path))


def _judge_apart(path: Path) -> tuple[str, str]:
    """Judges a file in a process of its own, since ggml aborts on an error."""
    processes = multiprocessing.get_context("fork")
    ours, theirs = processes.Pipe()
    (process := processes.Process(target=_report, args=(path, theirs))).start()
    process.join()
    return ours.recv() if ours.poll() else ("crashed", f"exit code {process.exitcode}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the files with these names, without .gguf")
    arguments, counts = parser.parse_args(), Counter[str]()
    for path in sorted(arguments.folder.glob("*.gguf")):
        if path.stem in (arguments.names or [path.stem]):
            verdict, details = _judge_apart(path)
            counts[verdict] += 1
            print(path.stem, verdict, details, sep="\t", flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()), file=sys.stderr)
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
