"""One loaded model. Create it and run its batches on one thread; its tokenizer and chat work on any."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from engine.backend import sampling
from engine.backend.chat import Chat
from engine.backend.native.decoder import Decoder
from engine.backend.native.weights import Weights
from engine.backend.template import ChatTemplate
from engine.backend.tokenizer import Tokenizer
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_KV_TOKENS, MAX_THREADS, ModelOptions
from engine.scheduler.work import PAGE_SIZE, Batch, Chunk, pages_for

gc.freeze()  # or every full collection would walk torch's objects, for a tenth of a second


def usable_cores() -> int:
    """Physical cores, or fewer if this process is confined to fewer."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else 0
    physical = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    return min(physical, allowed or physical)


class Backend:
    describe = staticmethod(sampling.describe)
    sample = staticmethod(sampling.sample)
    score = staticmethod(sampling.score)

    def __init__(
        self, path: Path, options: ModelOptions, on_progress: Callable[[float], bool] = lambda _: True
    ) -> None:
        if not 1 <= options.kv_tokens <= MAX_KV_TOKENS:
            raise EngineError(f"--kv-tokens must be from 1 to {MAX_KV_TOKENS:,}, not {options.kv_tokens:,}.")
        if options.threads is not None and not 1 <= options.threads <= MAX_THREADS:
            raise EngineError(f"--threads must be from 1 to {MAX_THREADS}, not {options.threads}.")
        torch.set_num_threads(1)  # a row is too small to share out, and the cores are ggml's
        weights = Weights(path, options.gpu_layers, on_progress)
        self.threads = options.threads or usable_cores()
        self.pages = pages_for(options.kv_tokens)
        self.description = weights.description
        self.device = weights.device
        self.trained_context = weights.trained_context
        self.takes_all_cores = self.device == "CPU" and self.threads >= usable_cores()
        self._max_position = 2**31 - 1 if weights.has_rope else weights.trained_context - 1
        self._decoder = Decoder(weights, self.pages, options.kv_type, self.threads)
        self.tokenizer = tokenizer = Tokenizer(weights)
        spellings = [
            tokenizer.decode([] if token is None else [token]) for token in (weights.bos, weights.eos)
        ]
        self.chat = Chat(tokenizer, ChatTemplate(weights.chat_template, *spellings))

    def close(self) -> None:
        self._decoder.close()

    def check_tokens(self, tokens: list[int]) -> None:
        size = len(self.tokenizer.pieces)
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            wrong = next(token for token in tokens if not 0 <= token < size)
            raise ValueError(f"token id {wrong} is not in the vocabulary, whose ids run from 0 to {size - 1}")

    def check_position(self, position: int) -> None:
        if not 0 <= position <= self._max_position:
            raise ValueError(f"position {position} is outside this model's range, 0 to {self._max_position}")

    def check(self, chunk: Chunk) -> None:
        """Raise ValueError for a pass that would make ggml abort. Safe on any thread."""
        count, slots = len(chunk.tokens), chunk.start + len(chunk.tokens)
        if not count or len(chunk.positions) != count:
            raise ValueError(
                f"a pass needs a position for each token, not {len(chunk.positions)} for {count}"
            )
        self.check_tokens(chunk.tokens.tolist())
        positions = chunk.positions.tolist()
        self.check_position(min(positions))
        self.check_position(max(positions))
        if chunk.start < 0 or len(chunk.pages) != pages_for(slots):
            raise ValueError(f"{slots} slots do not fill {len(chunk.pages)} pages of {PAGE_SIZE}")
        pages = chunk.pages.tolist()
        if not 1 <= min(pages) <= max(pages) <= self.pages:
            raise ValueError(f"pages are numbered from 1 to {self.pages}")
        if chunk.mask is not None and chunk.mask.shape != (count, slots):
            raise ValueError(f"the mask has shape {chunk.mask.shape}, not {(count, slots)}")
        if list(chunk.outputs) != sorted({index for index in chunk.outputs if 0 <= index < count}):
            raise ValueError(f"outputs must rise and lie below {count}")

    def run(self, batch: Batch) -> tuple[list[Any], float]:
        """Returns each readout's result, or its exception, and the seconds that the batch took."""
        started = time.perf_counter()
        for copy in batch.copies:
            self._decoder.copy(copy.source, copy.target, copy.count)
        if batch.chunks:
            for row, values in zip(batch.rows, self._decoder.forward(batch.chunks), strict=True):
                row.values = values
        results: list[Any] = []
        for readout in batch.readouts:
            assert readout.row.values is not None
            try:
                results.append(readout.compute(readout.row.values))
            except ArithmeticError as error:  # must not fail the rest of the batch
                results.append(error)
        return results, time.perf_counter() - started
