"""A llama.cpp context whose cache is one flat array of cells, and the calls that decode a batch in it."""

import ctypes
from typing import Any

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.layout import Layout
from engine.backend.native import ggml, workers
from engine.backend.native.graph import PagedGraph
from engine.backend.native.host_memory import HostMemory
from engine.backend.native.spinning import SpinGuard
from engine.backend.native.survey import TEMPERATURES
from engine.backend.native.weights import Weights, failure, take_error
from engine.protocol.values import KvType
from engine.scheduler.work import BATCH_TOKENS, GPU_BATCHES, Floats, Ints

_KV_TYPES = {"f32": ggml.F32, "f16": ggml.F16, "q8_0": ggml.Q8_0}
_COUNTING = np.arange(GPU_BATCHES.tokens, dtype=np.int32)
_AXES = 4  # With M-RoPE, llama.cpp reads so many positions for each input that is a vector.
_KEPT_BLOCKS = 4096


def new_context(weights: Weights, cells: int, kv_type: KvType, threads: int, states: int = 0) -> Any:
    """Returns a llama.cpp context with so many cells. A hybrid model has `states` too."""
    options = llama.llama_context_default_params()
    options.n_ctx = cells
    options.n_batch = options.n_ubatch = weights.traits.batches.tokens
    options.n_outputs_max = BATCH_TOKENS
    options.n_seq_max = states + 1 if states else 2
    options.n_outputs_max_per_seq = BATCH_TOKENS if states else 1
    options.n_threads = options.n_threads_batch = threads
    options.type_k = options.type_v = _KV_TYPES[kv_type]
    options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    options.kv_unified = options.swa_full = options.no_perf = True
    with workers.honest([place.handle for place in weights.places]):
        context = llama.llama_init_from_model(weights.handle, options)
    if not context:
        raise failure(f"Cannot create a {kv_type} KV pool for {weights.path.name}", take_error())
    return context


class LlamaContext:
    def __init__(self, weights: Weights, cells: int, kv_type: KvType, threads: int, states: int) -> None:
        self.host = HostMemory()
        with self.host:
            self._handle = new_context(weights, cells, kv_type, threads, states)
        self.cells = llama.llama_n_ctx(self._handle)  # llama.cpp rounds the number up.
        self._is_hybrid, self._vocabulary_size = bool(states), weights.vocabulary_size
        self._devices = [place.handle for place in weights.places]
        self._spin_guard = SpinGuard(threads)
        self._memory: Any = llama.llama_get_memory(self._handle)
        # With row lists, CUDA converts all of any other pool to f16 in every step, and Metal refuses f32.
        may_gather = kv_type == "f16" or not weights.on_own_gpu
        self.graph = PagedGraph(self._handle, may_gather, weights.layers, BATCH_TOKENS if states else 1)
        self.graph.truncates_yarn, self.graph.is_on_host = weights.truncates_yarn, not weights.places
        self._form: object = None  # A graph is built anew when this changes.
        self._toggle = 0
        self._batch_form: object = None  # The batch's sequences, positions and outputs were written for this.
        self._sequence_count = 0
        self.decodes = 0  # This also counts whatever else ends the life of the last decode's results.
        self._temperatures: dict[int, Floats] = {}  # The key is the number of a block of positions.

        self.most_tokens = size = llama.llama_n_ubatch(self._handle)  # A small pool makes it smaller.
        self._tokens, self._sequences = np.zeros((2, size), np.int32)
        self._positions = np.zeros(_AXES * size, np.int32)
        self._wanted = np.zeros(size, np.int8)
        self._ones = np.ones(size, np.int32)
        self._sequence_lists = self._sequences.ctypes.data + 4 * np.arange(size, dtype=np.uint64)
        self._batch = llama.llama_batch()  # It points into the arrays above.
        for name, array in (
            ("token", self._tokens),
            ("pos", self._positions),
            ("n_seq_id", self._ones),
            ("seq_id", self._sequence_lists),
            ("logits", self._wanted),
        ):
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, type(getattr(self._batch, name))))
        self._vectors = np.zeros((size, weights.input_size), np.float32)
        self._vector_batch = llama.llama_batch.from_buffer_copy(self._batch)
        self._vector_batch.token = None  # type: ignore[assignment]
        self._vector_batch.embd = self._vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]

    def close(self) -> None:
        self.decodes += 1
        llama.llama_free(self._handle)
        self.graph.close()

    def discard_graph(self) -> None:
        self._form = None

    def release_scratch(self) -> None:
        outputs = ctypes.cast(llama.llama_get_logits(self._handle), ctypes.c_void_p)
        self.host.release_scratch(outputs.value or 0)
        self.decodes += 1
        self.discard_graph()  # The mask and the row lists are gone, and a new graph writes them whole.

    def prepare(self, layout: Layout) -> None:
        """Call this before `decode`. Raises MemoryError if the graph has no room for the layout."""
        self.graph.use(layout)
        form = layout.shape, layout.banks, layout.wiring, self.graph.given is None
        if form != self._form:
            self.graph.check_room(layout)
            self._rebuild(form)

    def decode(self, layout: Layout, chunks: int, vectors: list[Any] | None) -> Floats:
        """Returns the logits of the layout's outputs, reduced if it says so. Any `vectors` replace its tokens."""
        count, outputs = len(layout.tokens), layout.outputs
        if (form := (count, chunks, outputs)) != self._batch_form:
            self._number_inputs(*form)
        sequences = self._sequence_count
        if vectors:
            self._vectors[:count] = vectors
        try:
            self._run(self._vector_batch if vectors else self._batch, layout.tokens)
        finally:
            for sequence in range(sequences):  # This forgets llama.cpp's bookkeeping, and not the data.
                llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        if layout.inverse_temperatures is not None:
            return self.graph.reduced_logits()
        if sequences > 1 and outputs and not self.graph.withholds(layout):
            # llama.cpp has fetched these already, since sequence 1 has no sampler.
            shape = len(outputs), self._vocabulary_size
            return np.ctypeslib.as_array(llama.llama_get_logits(self._handle), shape)
        return self.graph.logits(len(outputs))

    def _number_inputs(self, count: int, chunks: int, outputs: list[int]) -> None:
        """Gives the inputs their sequences and positions in llama.cpp. Decode steps in a row can keep them.

        The input hook fires only if sequence 0 has an output. Each sequence must have consecutive positions.
        """
        if self._is_hybrid:  # Each chunk is a sequence, since it has a state of its own.
            sequences, lead = chunks, count // chunks - 1
            np.divmod(_COUNTING[:count], count // chunks, self._sequences[:count], self._positions[:count])
        else:  # Sequence 0 may have just one output. If there are more, all other tokens are sequence 1.
            sequences, lead = 1 + (len(outputs) > 1), outputs[0] if outputs else count - 1
            self._positions[:count] = _COUNTING[:count]
            self._sequences[:count] = sequences - 1
            if sequences > 1:
                self._sequences[lead] = 0
                self._positions[lead + 1 : count] -= 1
        self._want(outputs or [lead], (count, chunks, outputs.copy()))
        self._sequence_count = sequences

    def _want(self, outputs: list[int], form: object) -> None:
        self._batch_form, self._wanted[:] = form, 0
        self._wanted[outputs] = 1

    def decode_stock(self, tokens: Ints, position: int) -> Floats:
        """Lets llama.cpp add tokens to its sequence 0, in its own way. Returns the last one's logits.

        llama.cpp writes to the first cells and recurrent states. Call `forget_stock` before the next `decode`.
        """
        self.graph.use(None)
        self._rebuild(None)
        self._sequences[:], self._positions[: len(tokens)] = 0, position + _COUNTING[: len(tokens)]
        self._want([len(tokens) - 1], None)
        self._run(self._batch, tokens)
        return np.array(self.graph.logits(1)[0])

    def move_stock(self, source: int, target: int) -> None:
        """Adds one sequence's cells to another. The target gets the source's recurrent state too."""
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        llama.llama_memory_seq_rm(self._memory, source, -1, -1)

    def forget_stock(self) -> None:
        llama.llama_memory_clear(self._memory, False)

    def temperatures(self, positions: Ints) -> Floats:
        """Returns the factor by which the model scales its queries at each position.

        Architectures differ in the formula. So llama.cpp works the factors out, for a block of positions at once.
        """
        blocks, offsets = np.divmod(positions, BATCH_TOKENS)
        if len(self._temperatures) > _KEPT_BLOCKS:
            self._temperatures.clear()
        for block in set(blocks.tolist()) - self._temperatures.keys():
            graph, watched = self.graph, self.graph.watched
            graph.dry, graph.watched = True, []
            try:
                self.decode_stock(np.zeros(BATCH_TOKENS, np.int32), block * BATCH_TOKENS)
                self._temperatures[block] = graph.watched[0].others[TEMPERATURES]
            finally:
                graph.dry, graph.watched = False, watched
                self.forget_stock()
        return np.array([self._temperatures[block][at] for block, at in zip(blocks, offsets, strict=True)])

    def _rebuild(self, form: object) -> None:
        # llama.cpp reuses a graph unless its own parameters change. This one matters only to draft heads.
        self._form, self._toggle = form, 1 - self._toggle
        llama.llama_set_nextn_layer_offset(self._handle, self._toggle)

    def _run(self, batch: llama.llama_batch, tokens: Ints) -> None:
        count = batch.n_tokens = len(tokens)
        self.decodes += 1
        self._tokens[:count] = tokens
        with self.host:  # The working memory and the output buffer grow on demand.
            status = llama.llama_decode(self._handle, batch)
        llama.llama_synchronize(self._handle)
        workers.check(self._devices)
        self._spin_guard.review()
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        self.graph.check()
