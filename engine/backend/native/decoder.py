"""Runs chunks through a model whose KV cache is our pool of pages."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engine.backend import activations
from engine.backend.activations import Part
from engine.backend.adapters.adapter import Matrices, Target
from engine.backend.decode_steps import Steps
from engine.backend.layout import (
    CPU_STEP,
    GPU_STEP,
    Layout,
    Site,
    Tap,
    Window,
    biases,
    cells_of,
    lay_out,
    padded,
    width_of,
    with_distances,
    with_padding,
)
from engine.backend.long_rope import LongRope
from engine.backend.native import ggml, reduction, self_check
from engine.backend.native.llama_context import LlamaContext
from engine.backend.native.survey import Unpageable
from engine.backend.native.weights import Weights
from engine.backend.sampling.summary import Summaries
from engine.backend.states import States
from engine.protocol.errors import EngineError
from engine.protocol.values import GREEDY_BELOW, KvType
from engine.scheduler.work import (
    BATCH_TOKENS,
    EMBEDDED,
    PAGE_SIZE,
    BatchSizes,
    Chunk,
    Floats,
    Ints,
    Read,
    cells_for,
    pages_for,
    states_for,
)

_LEAST_INVERSE = 1e-30  # An inverse temperature of 0 would meet a logit at minus infinity.


class Decoder:
    """Not thread-safe. ggml aborts on a bad index, so chunks must be validated before they come here."""

    def __init__(
        self, weights: Weights, pages: int, kv_type: KvType, threads: int, state_bytes: int = 0
    ) -> None:
        """`state_bytes` is the size of a hybrid model's recurrent state. It limits how many are kept."""
        if kind := weights.unpageable:
            raise EngineError(f"{weights.path.name} is {kind}, which paged KV does not support.")
        self._weights = weights
        slots = states_for(pages, state_bytes) * weights.is_hybrid
        self._spare_cell = (pages + 1) * PAGE_SIZE  # A replay's keys and values go here, and are never read.
        self._context = LlamaContext(
            weights, cells := cells_for(pages + bool(slots)), kv_type, threads, slots
        )
        self._graph = graph = self._context.graph
        self.states = States(slots, cells, graph.recurrent.copy) if slots else None
        # A device that copies the rows of each list has room for as many as one layer's pool has.
        self._most_rows = self._context.cells if weights.traits.copies_rows else math.inf
        self.rank_step = weights.traits.rank_step
        self.long_rope: LongRope | None = None
        try:
            self._fit_and_check(cells)
        except BaseException as error:
            self.close()
            if isinstance(error, Unpageable):
                raise EngineError(
                    f"{weights.path.name} uses {error}, which paged KV does not support."
                ) from None
            raise
        anatomy = graph.anatomy
        self.geometry = anatomy.geometry
        self.shapes = {target: (each.inputs, each.outputs) for target, each in anatomy.projections.items()}
        self.paired_head = anatomy.head_size if weights.rotates_neighbours else None
        self.has_embeddings = anatomy.hidden_size == weights.input_size and weights.takes_vectors
        self.hidden = graph.hidden  # of the last `forward`, for the same rows as its logits
        self.points = anatomy.points
        self.layers, self.heads, self.hidden_size = anatomy.layers, anatomy.heads, anatomy.hidden_size
        self.attention_layers, self.has_attention = list(anatomy.attention), anatomy.has_attention
        self.state_bytes = graph.recurrent.row_bytes
        self.can_summarize = graph.reduces_on_device()  # `summarize` works elsewhere too, but saves nothing.
        self.batch_sizes = BatchSizes(
            *(min(size, self._context.most_tokens) for size in weights.traits.batches)
        )

    @property
    def warning(self) -> str | None:
        """Says what will make the model slower than its device suggests."""
        if not (sizes := self._graph.anatomy.left_to_cpu):
            return None
        return (
            f"llama.cpp has no GPU kernel for this model's attention, whose heads have size {sizes[0]}. "
            f"So {len(sizes)} of its layers attend on the CPU, which is slow. Compare it with --gpu-layers 0."
        )

    def _fit_and_check(self, cells: int) -> None:
        check, graph = self_check.SelfCheck(self._context, self._weights), self._graph
        self._use_window(check.window)
        if original := graph.anatomy.original_length:
            self.long_rope = LongRope(original, *self._weights.rope_factors(), cells)
        check.compare(self._forward_new)
        if self.states:
            self.states.forget(self_check.PAGES)
        if self._weights.ignored_window and not check.window:
            graph.sliding = [True] * len(graph.sliding)
            self._use_window(Window(self._weights.ignored_window))
            self._context.discard_graph()

    def _use_window(self, window: Window | None) -> None:
        self._window, self._alibi = window, self._graph.anatomy.has_alibi
        # A mask that depends on distances needs the position of each cell.
        self._cell_positions = np.zeros(self._context.cells if window or self._alibi else 0, np.int32)
        self._steps = Steps(window, self._cell_positions)

    @property
    def has_row_lists(self) -> bool:
        """Whether attention reads just each context's cells. If not, it spans a window of the pool."""
        return self._graph.has_row_lists

    @property
    def picks_kernel(self) -> bool:
        """Whether each token's attention kernel can be chosen."""
        return self._weights.device == "CPU" and self._graph.has_row_lists

    def rounds_alike(self) -> bool:
        """Returns whether a few tokens get the same logits in one batch and alone. It overwrites page 1."""
        tokens = np.arange(8, dtype=np.int32)
        return bool(np.array_equal(self._last_logits(tokens, 0), self._last_logits(tokens, 7)))

    def _last_logits(self, tokens: Ints, cut: int) -> Floats:
        """Runs a page's worth of tokens in page 1. The first `cut` of them form a chunk of their own."""
        page, positions = np.array([1], np.int32), np.arange(len(tokens), dtype=np.int32)
        last = Chunk(page, cut, tokens[cut:], positions[cut:], outputs=tuple(range(len(tokens) - cut)))
        for chunk in [Chunk(page, 0, tokens[:cut], positions[:cut]), last][not cut :]:
            logits = self._forward_new([chunk])
        return np.array(logits[-1])

    def _forward_new(self, chunks: Sequence[Chunk]) -> Floats:
        """Runs chunks that go on from the last ones, and so need no replay."""
        if self.states:
            self.states.note_inputs(chunks, [None] * len(chunks))
        return self.forward(chunks)

    def close(self) -> None:
        self._context.close()
        del self._weights

    def forward(self, chunks: Sequence[Chunk], slots: list[int] | None = None) -> Floats:
        """Store the chunks' keys and values, and return a row of logits for each output, valid until the next call.

        The inputs must be all tokens or all vectors. `slots` gives each chunk's adapter, as in a `Layout`.
        A hybrid model's chunks must be equally long, and must all have outputs or all have none.
        Under LongRoPE, all chunks must take the same factors.
        It also fills in the chunks' reads. Raises OverflowError if an adapter or an edit made a value infinite.
        """
        return self._decode(chunks, slots, None)

    def summarize(
        self, chunks: Sequence[Chunk], slots: list[int] | None, temperatures: Sequence[float]
    ) -> tuple[Summaries, Callable[[int], Floats]]:
        """Like `forward`, for chunks with one output, one temperature and no reads. The logits stay on the device.

        The function that it also returns fetches a copy of one row, until the next decode. A row with a NaN, or
        without a finite maximum, has a total that is NaN. A greedy temperature counts as `GREEDY_BELOW`.
        """
        assert len(temperatures) == len(chunks) == sum(len(c.outputs) == 1 and not c.reads for c in chunks)
        inverses = np.maximum(1 / np.maximum(temperatures, GREEDY_BELOW), _LEAST_INVERSE)
        reduced = self._decode(chunks, slots, inverses.astype(np.float32))
        decodes = self._context.decodes

        def whole_row(index: int) -> Floats:
            if self._context.decodes != decodes:
                raise RuntimeError("these logits are gone, since the model has gone on")
            return self._graph.logit_row(range(len(chunks))[index])

        return reduction.summaries_of(reduced, whole_row), whole_row

    def _decode(self, chunks: Sequence[Chunk], slots: list[int] | None, inverses: Floats | None) -> Floats:
        step = CPU_STEP if self._weights.device == "CPU" and len(chunks) > 1 else GPU_STEP
        layout = self._lay_out(chunks, step)
        if inverses is not None:
            layout = layout._replace(inverse_temperatures=inverses)
        if self._graph.anatomy.has_temperatures:
            layout = layout._replace(temperatures=self._context.temperatures(layout.positions))
        if self.long_rope:
            layout = layout._replace(factors=self.long_rope.factors(chunks[0]))
        if slots:
            layout = layout._replace(slots=np.array(slots, np.int32).repeat([len(c.tokens) for c in chunks]))
        outputs, parts = layout.outputs, None
        if any(chunk.edits or chunk.reads for chunk in chunks):
            parts = activations.parts_of(chunks)
            layout = self._with_taps(layout, chunks, parts)
        if chunks[0].again:
            layout = layout._replace(write_cells=np.full_like(layout.write_cells, self._spare_cell))
        self._context.prepare(layout)
        states = self.states if self._graph.given is None else None  # The head reads and writes no state.
        self._graph.recurrent.sources = states.begin(chunks) if states else [0]
        vectors = None
        if chunks[0].vectors and chunks[0].tokens[0] == EMBEDDED:
            vectors = [vector.values for chunk in chunks for vector in chunk.vectors or () if vector]
        logits = self._context.decode(layout, len(chunks), vectors)
        if (slots or layout.taps) and layout.may_overflow and not self._graph.stayed_finite():
            raise self._overflow(layout)
        if parts:
            self._fill(layout, parts)
        if layout.headless:
            last: Site = "resid_post", self.layers - 1
            logits = self._run_head(self._copied(layout, last, np.array(outputs))) if outputs else logits[:0]
        if layout.taps and layout.may_overflow and len(logits) and np.isnan(logits.max()):
            raise self._overflow(layout)
        if states:
            states.finish(chunks)
        return logits

    def _overflow(self, layout: Layout) -> OverflowError:
        # Left in the pool, such values would spoil every pass that shares a kernel's tile with them.
        self._graph.clear_cells(layout.write_cells.tolist())
        if layout.banks:
            return OverflowError("an adapter made the activations overflow; lower its alpha or sigma")
        return OverflowError("a patch or a steering vector made the activations overflow; use smaller values")

    def _with_taps(self, layout: Layout, chunks: Sequence[Chunk], parts: list[Part]) -> Layout:
        """llama.cpp drops the tokens without outputs in the last layer, so a token that is read there needs one.

        The head costs as much as several layers. So it then runs afterwards, on the true outputs alone.
        """
        taps = activations.taps_of(chunks, parts, self.points)
        read = {row for site in self._graph.anatomy.pruned & taps.keys() for row in taps[site].rows}
        if read.issubset(layout.outputs):
            return layout._replace(taps=taps)
        if layout.outputs:
            last = taps.setdefault(("resid_post", self.layers - 1), Tap())
            last.rows = sorted({*last.rows, *layout.outputs})
        kept = read.union(layout.outputs or [len(chunks[0].tokens) - 1])  # The first chunk must have one.
        return layout._replace(taps=taps, outputs=sorted(kept), headless=True)

    def _copied(self, layout: Layout, site: Site, tokens: Ints) -> Floats:
        assert self._graph.taps
        return self._graph.taps.rows(site, np.searchsorted(layout.taps[site].rows, tokens))

    def _fill(self, layout: Layout, parts: list[Part]) -> None:
        for part in parts:
            read = part.read
            for values, layer in zip(read.values, read.layers, strict=True):
                rows = self._copied(layout, (read.point, layer), part.tokens)
                if read.point == "pattern":
                    weights = self._pattern(layout, part, layer, rows)
                    slots = np.arange(weights.shape[2])
                    values[
                        :, part.entries[:, None], slots if read.columns is None else read.columns[slots]
                    ] = weights
                elif read.point == "z":
                    rows = rows.reshape(len(rows), -1, values.shape[-1])
                    values[part.entries] = rows if read.heads is None else rows[:, read.heads]
                else:
                    values[part.entries] = rows
            read.filled[part.entries] = True

    def _pattern(self, layout: Layout, part: Part, layer: int, queries: Floats) -> Floats:
        """Returns the weights of the slots that the read has columns for, by head, query and slot."""
        read, (number, pool, scoring) = part.read, self._graph.anatomy.attention[layer]
        mask = biases(layout, part.chunk, part.tokens, self._graph.sliding[number])
        weights = scoring.weights(queries, ggml.rows_of(pool, cells_of(part.chunk)), mask, read.heads)
        return weights[:, :, : read.values.shape[-1] if read.columns is None else len(read.columns)]

    def _lay_out(self, chunks: Sequence[Chunk], step: int) -> Layout:
        # With ALiBi, a step changes every entry of its mask.
        is_roomy = self._most_rows == math.inf or len(chunks) * width_of(chunks, step) <= self._most_rows
        if self._graph.has_row_lists and not self._alibi and is_roomy and Steps.fit(chunks):
            return self._steps.lay_out(chunks, step)
        self._steps.note_other_writes()
        layout = lay_out(chunks, self._graph.has_row_lists, step, self.picks_kernel, self._most_rows)
        if len(self._cell_positions):
            self._cell_positions[layout.write_cells] = layout.positions
            layout = with_distances(layout, self._cell_positions, self._window, self._alibi)
        return with_padding(layout) if layout.shape.padding else layout

    def attend(self, chunk: Chunk, slots: list[int] | None) -> Floats:
        """For a single input: its attention by layer, head and slot."""
        if not self.has_attention:
            raise self._unusual("attention")
        read = Read("pattern", self.attention_layers, chunk.positions, (self.heads,), keys=chunk.start + 1)
        self.forward([chunk._replace(reads=(read,))], slots)
        return read.values[:, :, 0]

    def lens(self, chunk: Chunk, slots: list[int] | None) -> Floats:
        """For a single input: each layer's logits."""
        if not self.layers:
            raise self._unusual("lens")
        read = Read("resid_post", range(self.layers), chunk.positions, (self.hidden_size,))
        self.forward([chunk._replace(reads=(read,))], slots)
        return self.head(read.values[:, 0])

    def head(self, states: Floats) -> Floats:
        """The logits that these would give as the last layer's outputs."""
        blocks = range(0, len(states), BATCH_TOKENS)
        return np.concatenate([self._run_head(states[low : low + BATCH_TOKENS]).copy() for low in blocks])

    def _run_head(self, states: Floats) -> Floats:
        zeros = np.zeros(len(states), np.int32)  # on page 0, which stays as it is since no layer runs
        chunk = Chunk(zeros[: pages_for(len(states))], 0, zeros, zeros, None, tuple(range(len(states))))
        self._graph.given = np.array(states, np.float32)
        try:
            return self.forward([chunk])
        finally:
            self._graph.given = None

    def embeddings(self, ids: Sequence[int] | None) -> Floats:
        """Returns the vectors that stand for these tokens as inputs, or for all tokens."""
        if not (table := self._graph.anatomy.embeddings):
            raise ValueError(
                f"the token embeddings of {self._weights.path.name} cannot be read: its graph is unusual"
            )
        wanted = np.arange(self._weights.vocabulary_size) if ids is None else np.array(ids, np.int64)
        rows = np.empty((len(wanted), ggml.tensor_at(table).ne[0]), np.float32)
        for low in range(0, len(wanted), BATCH_TOKENS):  # In blocks, so that no second table is made.
            rows[low : low + BATCH_TOKENS] = ggml.rows_of(table, wanted[low : low + BATCH_TOKENS])
        rows *= np.float32(self._graph.token_scale)
        return rows

    def _unusual(self, what: str) -> EngineError:
        return EngineError(f"The {what} of {self._weights.path.name} cannot be read: its graph is unusual.")

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a source cell, a target cell and a count."""
        self._graph.move_cells(moves)
        for record in (self.states, self.long_rope):
            if record:
                record.move(moves)
        self._steps.note_other_writes()
        for source, target, count in moves if len(self._cell_positions) else ():
            self._cell_positions[target : target + count] = self._cell_positions[source : source + count]

    def copy(self, source: int, target: int, count: int) -> None:
        self.move([(source, target, count)])

    def release_memory(self, pages: Sequence[int]) -> None:
        """Gives the system the working memory, and the memory of `pages`, whose contents are lost."""
        marks, host = np.zeros(max(pages, default=0) + 2, bool), self._context.host
        marks[list(pages)] = True
        stretches = (np.diff(marks).nonzero()[0].reshape(-1, 2) + 1) * PAGE_SIZE  # first and end cells
        for tensor in map(ggml.tensor_at, self._graph.pool_tensors):
            host.release(tensor.data, (stretches * tensor.nb[1]).tolist())
        rows = self.states.forget(pages) if self.states else []
        for tensor in map(ggml.tensor_at, self._graph.recurrent.tensors):
            host.release(tensor.data, [(row * tensor.nb[1], (row + 1) * tensor.nb[1]) for row in rows])
        if self.long_rope:
            self.long_rope.forget(pages)
        self._context.release_scratch()

    def open_bank(self, sign: int, ranks: dict[Target, int], slots: int) -> None:
        self._context.discard_graph()
        self._graph.open_bank(sign, {key: padded(rank, self.rank_step) for key, rank in ranks.items()}, slots)

    def fill_bank(self, sign: int, slot: int, matrices: Matrices) -> None:
        self._graph.banks[sign].fill(slot, matrices)
