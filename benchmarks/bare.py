"""The limit that we measure against: llama.cpp with its stock cache, and nothing but `llama_decode`."""

import time
from pathlib import Path

import llama_cpp.llama_cpp as llama

from engine.backend.native.weights import Weights


class BareLoop:
    def __init__(self, path: Path, threads: int) -> None:
        self._weights = Weights(path)
        options = llama.llama_context_default_params()
        options.n_ctx = 1024
        options.n_threads = options.n_threads_batch = threads
        context = llama.llama_init_from_model(self._weights.handle, options)
        assert context
        self._context = context

    def seconds_per_token(self, prompt: list[int], tokens: list[int]) -> float:
        """Decode the very tokens that the inferlet drew. It samples nothing, which favours this side."""
        memory = llama.llama_get_memory(self._context)
        assert memory
        llama.llama_memory_clear(memory, False)
        self._decode(prompt)
        started = time.perf_counter()
        for token in tokens:
            self._decode([token])
        return (time.perf_counter() - started) / len(tokens)

    def _decode(self, tokens: list[int]) -> None:
        array = (llama.llama_token * len(tokens))(*tokens)
        if llama.llama_decode(self._context, llama.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        llama.llama_synchronize(self._context)
