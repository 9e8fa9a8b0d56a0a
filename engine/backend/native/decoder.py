"""Runs chunks through a model whose KV cache is our pool of pages."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.adapters.adapter import Matrices, Target
from engine.backend.decode_steps import Steps
from engine.backend.layout import (
    CPU_STEP,
    GPU_STEP,
    Layout,
    addends,
    cells_of,
    lay_out,
    with_padding,
    within_window,
)
from engine.backend.native import ggml
from engine.backend.native.graph import PagedGraph, Unpageable
from engine.backend.native.host_memory import HostMemory
from engine.backend.native.probes import Probe
from engine.backend.native.spinning import SpinGuard
from engine.backend.native.weights import Weights, failure, take_error
from engine.backend.states import States
from engine.protocol.errors import EngineError
from engine.protocol.values import KvType
from engine.scheduler.work import (
    BATCH_TOKENS,
    EMBEDDED,
    PAGE_SIZE,
    Chunk,
    Floats,
    Ints,
    cells_for,
    states_for,
)

_KV_TYPES = {"f32": ggml.F32, "f16": ggml.F16, "q8_0": ggml.Q8_0}
_SELF_CHECK_TOLERANCE = 0.05  # of the logits' range; wrong addressing is off by far more


def new_context(weights: Weights, cells: int, kv_type: KvType, threads: int, states: int = 0) -> Any:
    """Returns a llama.cpp context whose cache is one flat array of cells. A hybrid model has `states` too."""
    kind = _KV_TYPES[kv_type]
    options = llama.llama_context_default_params()
    options.n_ctx = cells
    options.n_batch = options.n_ubatch = BATCH_TOKENS
    options.n_seq_max = states + 1 if states else 2
    options.n_outputs_max_per_seq = BATCH_TOKENS if states else 1
    options.n_threads = options.n_threads_batch = threads
    options.type_k = options.type_v = kind
    options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    options.kv_unified = options.swa_full = options.no_perf = True
    context = llama.llama_init_from_model(weights.handle, options)
    if not context:
        raise failure(f"Cannot create a {kv_type} KV pool for {weights.path.name}", take_error())
    return context


class Decoder:
    """Not thread-safe. ggml aborts on a bad index, so chunks must be validated before they come here."""

    def __init__(
        self, weights: Weights, pages: int, kv_type: KvType, threads: int, state_bytes: int = 0
    ) -> None:
        """`state_bytes` is the size of a hybrid model's recurrent state. It limits how many are kept."""
        if kind := weights.unpageable:
            raise EngineError(f"{weights.path.name} is {kind}, which paged KV does not support.")
        self._weights = weights
        self._host = HostMemory()
        slots = states_for(pages, state_bytes) * weights.is_hybrid
        self._spare_cell = (pages + 1) * PAGE_SIZE  # A replay's keys and values go here, and are never read.
        with self._host:
            self._context = new_context(
                weights, cells := cells_for(pages + bool(slots)), kv_type, threads, slots
            )
        self._spin_guard = SpinGuard(threads)
        self._memory: Any = llama.llama_get_memory(self._context)
        # With row lists, CUDA converts all of any other pool to f16 in every step, and Metal refuses f32.
        may_gather = kv_type == "f16" or not weights.on_own_gpu
        self._graph = PagedGraph(self._context, may_gather, weights.layers, BATCH_TOKENS if slots else 1)
        self.states = States(slots, cells, self._graph.recurrent.copy) if slots else None
        self._form: object = None  # of the graph in use
        self._toggle = 0
        self._window = weights.window
        self._cell_positions = np.zeros(llama.llama_n_ctx(self._context) if weights.window else 0, np.int32)
        self._steps = Steps(self._window, self._cell_positions)

        self._tokens, self._positions, self._sequences = np.zeros((3, BATCH_TOKENS), np.int32)
        self._wanted = np.zeros(BATCH_TOKENS, np.int8)
        self._counting = np.arange(BATCH_TOKENS, dtype=np.int32)
        self._ones = np.ones(BATCH_TOKENS, np.int32)
        self._sequence_lists = self._sequences.ctypes.data + 4 * np.arange(BATCH_TOKENS, dtype=np.uint64)
        self._batch = llama.llama_batch()  # it points into the arrays above
        for name, array in (
            ("token", self._tokens),
            ("pos", self._positions),
            ("n_seq_id", self._ones),
            ("seq_id", self._sequence_lists),
            ("logits", self._wanted),
        ):
            setattr(self._batch, name, ctypes.cast(array.ctypes.data, type(getattr(self._batch, name))))
        self._vectors = np.zeros((BATCH_TOKENS, weights.input_size), np.float32)
        self._vector_batch = llama.llama_batch.from_buffer_copy(self._batch)
        self._vector_batch.token = None  # type: ignore[assignment]
        self._vector_batch.embd = self._vectors.ctypes.data_as(ctypes.POINTER(ctypes.c_float))  # type: ignore[assignment]
        try:
            self._self_check()
        except BaseException:
            self.close()
            raise
        self.geometry = self._graph.geometry
        self.shapes = {
            target: (each.inputs, each.outputs) for target, each in self._graph.projections.items()
        }
        self.paired_head = self._graph.head_size if weights.rotates_neighbours else None
        self.has_embeddings = self._graph.hidden_size == weights.input_size
        self.hidden = self._graph.hidden  # of the last `forward`, for the same rows as its logits
        self.tapped = self._graph.tapped
        self.layers, self.heads = self._graph.layers, self._graph.heads
        self.attention_layers, self.state_bytes = (
            self._graph.attention_layers,
            self._graph.recurrent.row_bytes,
        )
        self.hidden_size, self.has_attention = self._graph.hidden_size or 0, self._graph.has_attention

    @property
    def picks_kernel(self) -> bool:
        """Whether each token's attention kernel can be chosen."""
        return self._weights.device == "CPU" and self._graph.has_row_lists

    def rounds_alike(self) -> bool:
        """Returns whether a few tokens get the same logits in one batch and alone. It overwrites page 1."""
        return bool(
            np.array_equal(self._last_logits(self._counting[:8], 0), self._last_logits(self._counting[:8], 7))
        )

    def _last_logits(self, tokens: Ints, cut: int) -> Floats:
        """Runs a page's worth of tokens in page 1. The first `cut` of them form a chunk of their own."""
        page, positions = np.array([1], np.int32), self._counting[: len(tokens)]
        last = Chunk(page, cut, tokens[cut:], positions[cut:], outputs=tuple(range(len(tokens) - cut)))
        for chunk in [Chunk(page, 0, tokens[:cut], positions[:cut]), last][not cut :]:
            if self.states:
                self.states.note_inputs([chunk], [None])
            logits = self.forward([chunk])
        return np.array(logits[-1])

    def close(self) -> None:
        llama.llama_free(self._context)
        self._graph.close()
        del self._weights

    def forward(self, chunks: Sequence[Chunk], slots: list[int] | None = None) -> Floats:
        """Store the chunks' keys and values, and return a row of logits for each output, valid until the next call.

        The inputs must be all tokens or all vectors. `slots` gives each chunk's adapter, as in a `Layout`.
        A hybrid model's chunks must be equally long, and must all have outputs or all have none.
        Raises OverflowError if one of those made a value infinite.
        """
        step = CPU_STEP if self._weights.device == "CPU" and len(chunks) > 1 else GPU_STEP
        layout = self._lay_out(chunks, step)
        if slots:
            layout = layout._replace(slots=np.array(slots, np.int32).repeat([len(c.tokens) for c in chunks]))
        if any(chunk.steering or chunk.taps for chunk in chunks):
            taps = any(chunk.taps for chunk in chunks)
            layout = layout._replace(steering=addends(chunks, self.hidden_size), taps=taps)
        if self._graph.probe == "attention":
            self._graph.given = np.resize(cells_of(chunks[0]), layout.shape.width).astype(np.int32)
        if chunks[0].again:
            layout = layout._replace(write_cells=np.full_like(layout.write_cells, self._spare_cell))
        self._prepare(layout)
        states = None if self._graph.probe == "head" else self.states  # The head reads and writes no state.
        self._graph.recurrent.sources = states.begin(chunks) if states else [0]
        batch = self._batch
        if chunks[0].vectors and chunks[0].tokens[0] == EMBEDDED:
            vectors = [vector.values for chunk in chunks for vector in chunk.vectors or () if vector]
            self._vectors[: len(vectors)], batch = vectors, self._vector_batch
        logits = self._decode(batch, layout.tokens, layout.outputs, len(chunks))
        if slots and not self._graph.stayed_finite():
            # Left in the pool, they would spoil every pass that shares a kernel's tile with them.
            self._graph.clear_cells(layout.write_cells.tolist())
            raise OverflowError("an adapter made the activations overflow; lower its alpha or sigma")
        if states:
            states.finish(chunks)
        return logits

    def _lay_out(self, chunks: Sequence[Chunk], step: int) -> Layout:
        if self._graph.has_row_lists and Steps.fit(chunks):
            return self._steps.lay_out(chunks, step)
        self._steps.note_other_writes()
        layout = lay_out(chunks, self._graph.has_row_lists, step, self.picks_kernel)
        if self._window:
            self._cell_positions[layout.write_cells] = layout.positions
            layout = layout._replace(near_mask=within_window(layout, self._cell_positions, self._window))
        return with_padding(layout) if layout.shape.padding else layout

    def attend(self, chunk: Chunk, slots: list[int] | None) -> tuple[Floats, Floats]:
        """For a single input: what `forward` gives, and its attention by layer, head and slot."""
        if not self.has_attention:
            raise self._unusual("attention")
        logits, graph = self._probe(chunk._replace(tiled=False), slots, "attention"), self._graph
        hidden = np.zeros(chunk.start + 1, bool) if chunk.mask is None else ~chunk.mask[0]
        far = hidden
        if self._window:
            far = hidden | (chunk.positions[0] - self._cell_positions[cells_of(chunk)] >= self._window)
        pairs = zip(graph.scores, graph.sliding, strict=True)
        return logits, np.stack([layer.weights(far if slides else hidden) for layer, slides in pairs])

    def lens(self, chunk: Chunk, slots: list[int] | None) -> Floats:
        """For a single input: each layer's logits."""
        self._probe(chunk, slots, "lens")
        if not (lens := self._graph.lens):
            raise self._unusual("lens")
        return ggml.borrow(lens, ggml.tensor_at(lens).ne[1]).copy()

    def head(self, states: Floats) -> Floats:
        """The logits that these would give as the last layer's outputs."""
        parts = []
        for low in range(0, len(states), PAGE_SIZE):
            self._graph.given = given = np.ascontiguousarray(states[low : low + PAGE_SIZE])
            zeros = np.zeros(len(given), np.int32)  # on page 0, which stays as it is since no layer runs
            chunk = Chunk(zeros[:1], 0, zeros, zeros, None, tuple(range(len(given))))
            parts.append(self._probe(chunk, None, "head").copy())
        return np.concatenate(parts)

    def _probe(self, chunk: Chunk, slots: list[int] | None, probe: Probe) -> Floats:
        self._graph.probe = probe
        try:
            return self.forward([chunk], slots)
        finally:
            self._graph.probe = self._graph.given = None

    def _unusual(self, what: str) -> EngineError:
        return EngineError(f"The {what} of {self._weights.path.name} cannot be read: its graph is unusual.")

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a source cell, a target cell and a count."""
        self._graph.move_cells(moves)
        if self.states:
            self.states.move(moves)
        self._steps.note_other_writes()
        for source, target, count in moves if self._window else ():
            self._cell_positions[target : target + count] = self._cell_positions[source : source + count]

    def copy(self, source: int, target: int, count: int) -> None:
        self.move([(source, target, count)])

    def release_memory(self, pages: Sequence[int]) -> None:
        """Gives the system the working memory, and the memory of `pages`, whose contents are lost."""
        marks = np.zeros(max(pages, default=0) + 2, bool)
        marks[list(pages)] = True
        stretches = (np.diff(marks).nonzero()[0].reshape(-1, 2) + 1) * PAGE_SIZE  # first and end cells
        for tensor in map(ggml.tensor_at, self._graph.pool_tensors):
            self._host.release(tensor.data, (stretches * tensor.nb[1]).tolist())
        rows = self.states.forget(pages) if self.states else []
        for tensor in map(ggml.tensor_at, self._graph.recurrent.tensors):
            self._host.release(tensor.data, [(row * tensor.nb[1], (row + 1) * tensor.nb[1]) for row in rows])
        outputs = ctypes.cast(llama.llama_get_logits(self._context), ctypes.c_void_p)
        self._host.release_scratch(outputs.value or 0)
        self._form = None  # The mask and the row lists are gone, and a new graph writes them whole.

    def open_bank(self, sign: int, ranks: dict[Target, int], slots: int) -> None:
        self._form = None
        self._graph.open_bank(sign, ranks, slots)

    def fill_bank(self, sign: int, slot: int, matrices: Matrices) -> None:
        self._graph.banks[sign].fill(slot, matrices)

    def _prepare(self, layout: Layout) -> None:
        self._graph.use(layout)
        if (
            form := (layout.shape, layout.banks, self._graph.probe, *layout.steering, layout.taps)
        ) != self._form:
            self._graph.check_room(layout)
            # llama.cpp reuses a graph unless its own parameters change. This one matters only to draft heads.
            self._form, self._toggle = form, 1 - self._toggle
            llama.llama_set_nextn_layer_offset(self._context, self._toggle)

    def _decode(self, batch: llama.llama_batch, tokens: Ints, outputs: list[int], chunks: int = 1) -> Floats:
        # The input hook fires only if sequence 0 has an output. Each sequence must have consecutive positions.
        count = batch.n_tokens = len(tokens)
        self._tokens[:count] = tokens
        self._wanted[:count] = 0
        if self.states:  # Each chunk is a sequence, since it has a state of its own.
            sequences, lead = chunks, count // chunks - 1
            np.divmod(
                self._counting[:count], count // chunks, self._sequences[:count], self._positions[:count]
            )
        else:  # Sequence 0 may have just one output. If there are more, all other tokens are sequence 1.
            sequences, lead = 1 + (len(outputs) > 1), outputs[0] if outputs else count - 1
            self._positions[:count] = self._counting[:count]
            self._sequences[:count] = sequences - 1
            if sequences > 1:
                self._sequences[lead] = 0
                self._positions[lead + 1 : count] -= 1
        self._wanted[outputs or lead] = 1
        with self._host:  # The working memory and the output buffer grow on demand.
            status = llama.llama_decode(self._context, batch)
        llama.llama_synchronize(self._context)
        self._spin_guard.review()
        for sequence in range(sequences):  # forgets llama.cpp's bookkeeping, not the data
            llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {take_error()}")
        self._graph.check()
        if sequences > 1 and outputs:  # llama.cpp has fetched these already, since sequence 1 has no sampler
            shape = len(outputs), self._weights.vocabulary_size
            return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)
        return self._graph.logits(len(outputs))

    def _self_check(self) -> None:
        """Decode a few tokens the stock way and the paged way, and refuse the model if they differ."""
        name = self._weights.path.name
        tokens = np.array(self._weights.tokenize("One, two, three, four")[:PAGE_SIZE], np.int32)
        if self._weights.all_layers_slide and self._window:  # stock decoding would look past it
            tokens = tokens[: max(self._window, 2)]
        last = len(tokens) - 1
        try:
            if not self._graph.attached:
                raise Unpageable("a device without sampler hooks")
            (stock,) = self._decode(self._batch, tokens, [last]).copy()
        except Unpageable as feature:
            raise EngineError(f"{name} uses {feature}, which paged KV does not support.") from None
        self._graph.clear_cells(list(range(PAGE_SIZE)))  # Stock decoding has written to page 0.
        paged = self._last_logits(tokens, last)
        finite = np.isfinite(stock)
        if not finite.any() or np.isnan(stock).any():
            raise EngineError(f"{name} gives logits that are not numbers; the file is probably damaged.")
        error = np.abs(stock[finite] - paged[finite]).max()
        if not error <= _SELF_CHECK_TOLERANCE * np.ptp(stock[finite]):
            raise EngineError(f"{name} failed the paging self-check: its logits are off by {error:.3g}.")
