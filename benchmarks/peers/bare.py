"""The limit: llama.cpp with its stock cache, and nothing but `llama_decode`. Only `generate` samples."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp.llama_cpp as llama

from engine.backend.native.weights import Weights

_BATCH = 2048


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float


class BareLoop:
    def __init__(
        self, weights: Weights, threads: int, flash: bool, length: int, sequences: int = 1, chunk: int = 512
    ) -> None:
        """`length` is the room of each sequence."""
        self._weights, self._sequences = weights, sequences
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = length * sequences, sequences
        options.n_batch, options.n_ubatch = _BATCH, chunk
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = (
            llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        context = llama.llama_init_from_model(weights.handle, options)
        assert context
        self._context = context
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        self.length = 0  # of each sequence

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)

    def start(self, prompt: Sequence[int]) -> float:
        """Begin every sequence anew, with copies of one prefill. Returns the seconds in `llama_decode`."""
        memory = llama.llama_get_memory(self._context)
        assert memory
        llama.llama_memory_clear(memory, False)
        self.length, last = len(prompt), len(prompt) - 1
        inputs = [(token, at, 0, at == last) for at, token in enumerate(prompt)]
        seconds = sum(self._decode(inputs[low : low + _BATCH]) for low in range(0, len(prompt), _BATCH))
        for sequence in range(1, self._sequences):
            llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        return seconds

    def step(self, tokens: Sequence[int]) -> float:
        """Add the tokens to every sequence, one a batch. Returns the mean seconds of a batch."""
        seconds = sum(
            self._decode([(token, at, sequence, True) for sequence in range(self._sequences)])
            for at, token in enumerate(tokens, self.length)
        )
        self.length += len(tokens)
        return seconds / len(tokens)

    def generate(self, steps: int, sampling: Sampling) -> float:
        """Lets llama.cpp's own sampler draw each sequence's tokens. Returns the mean seconds of a batch."""
        chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in (
            llama.llama_sampler_init_top_k(sampling.top_k),
            llama.llama_sampler_init_top_p(sampling.top_p, 1),
            llama.llama_sampler_init_temp(sampling.temperature),
            llama.llama_sampler_init_dist(0),
        ):
            llama.llama_sampler_chain_add(chain, stage)
        seconds, tokens = 0.0, [0] * self._sequences
        for at in range(self.length, self.length + steps):
            seconds += self._decode([(token, at, sequence, True) for sequence, token in enumerate(tokens)])
            started = time.perf_counter()
            tokens = [llama.llama_sampler_sample(chain, self._context, row) for row in range(len(tokens))]
            seconds += time.perf_counter() - started
        self.length += steps
        llama.llama_sampler_free(chain)
        return seconds / steps

    def _decode(self, inputs: list[tuple[int, int, int, bool]]) -> float:
        batch = self._batch
        batch.n_tokens = len(inputs)
        for row, values in enumerate(inputs):
            batch.token[row], batch.pos[row], batch.seq_id[row][0], batch.logits[row] = values
            batch.n_seq_id[row] = 1
        started = time.perf_counter()
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        llama.llama_synchronize(self._context)
        return time.perf_counter() - started
