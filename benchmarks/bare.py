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

    def seconds_per_token(self, prompt: list[int], tokens: list[int]) -> float:
        """Decode the very tokens that the inferlet drew. It samples nothing, which favours this side."""
        self._clear()
        self._decode(prompt)
        started = time.perf_counter()
        for token in tokens:
            self._decode([token])
        return (time.perf_counter() - started) / len(tokens)

    def seconds_per_batch(self, prompt: list[int], streams: list[list[int]]) -> float:
        """Each batch takes one token of every stream. Only those batches are timed."""
        self._clear()
        batch = llama.llama_batch_init(max(len(prompt), len(streams)), 0, 1)

        def decode(entries: list[tuple[int, int, int]], wanted: bool) -> None:
            batch.n_tokens = len(entries)
            for index, (token, position, sequence) in enumerate(entries):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            self._run(batch)

        for sequence in range(len(streams)):
            decode([(token, position, sequence) for position, token in enumerate(prompt)], False)
        started = time.perf_counter()
        for position, tokens in enumerate(zip(*streams, strict=True), len(prompt)):
            decode([(token, position, sequence) for sequence, token in enumerate(tokens)], True)
        seconds = time.perf_counter() - started
        llama.llama_batch_free(batch)
        return seconds / len(streams[0])

    def _clear(self) -> None:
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
