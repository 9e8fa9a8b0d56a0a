"""The limit that we measure against: llama.cpp with its stock cache, and nothing but `llama_decode`."""

import time
from pathlib import Path

import llama_cpp.llama_cpp as llama

from engine.backend.native.weights import Weights


class BareLoop:
    def __init__(self, path: Path, threads: int, sequences: int = 1) -> None:
        self._weights = Weights(path)
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = (1024 if sequences == 1 else 256) * sequences, sequences
        options.n_threads = options.n_threads_batch = threads
        context = llama.llama_init_from_model(self._weights.handle, options)
        assert context
        self._context = context
        self._length = 0  # of each of the sequences that are decoded together

    def seconds_per_token(self, prompt: list[int], tokens: list[int]) -> float:
        """Decode the very tokens that the inferlet drew. It samples nothing, which favours this side."""
        self.clear()
        self._decode(prompt)
        started = time.perf_counter()
        for token in tokens:
            self._decode([token])
        return (time.perf_counter() - started) / len(tokens)

    def seconds_per_batch(self, streams: list[list[int]]) -> float:
        """Go on with a sequence for each stream. Each batch takes one token of every stream."""
        batch = llama.llama_batch_init(len(streams), 0, 1)
        batch.n_tokens = len(streams)
        for sequence in range(len(streams)):
            batch.n_seq_id[sequence], batch.seq_id[sequence][0], batch.logits[sequence] = 1, sequence, True
        steps, started = min(map(len, streams)), time.perf_counter()
        for step in range(steps):
            for sequence, stream in enumerate(streams):
                batch.token[sequence], batch.pos[sequence] = stream[step], self._length + step
            self._run(batch)
        seconds = time.perf_counter() - started
        self._length += steps
        llama.llama_batch_free(batch)
        return seconds / steps

    def clear(self) -> None:
        self._length = 0
        memory = llama.llama_get_memory(self._context)
        assert memory
        llama.llama_memory_clear(memory, False)

    def _decode(self, tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        self._run(llama.llama_batch_get_one(array, len(tokens)))

    def _run(self, batch: llama.llama_batch) -> None:
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        llama.llama_synchronize(self._context)
