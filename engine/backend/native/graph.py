"""Points llama.cpp's attention at our pages, through its backend-sampler hooks.

llama.cpp builds the model's graph as usual. `backend_apply` then runs once per build, before memory is
planned, and rewires each attention node to a row list and a mask of ours. `backend_set_input` runs once per
decode, after llama.cpp has filled its inputs and before any copy to a device, and writes our addressing.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.adapters.adapter import Geometry, Target
from engine.backend.layout import Layout
from engine.backend.native import bank, ggml, probes, recurrent, residual
from engine.backend.native.bank import Bank, Picks, Projection, geometry_of
from engine.backend.native.ggml import tensor_at
from engine.scheduler.work import Floats

# Any other input may depend on positions or cells in a way that we do not rewrite.
_KNOWN_INPUTS = (
    "inp_tokens",
    "inp_embd",
    "inp_mixed",
    "inp_scale_rows",
    "inp_pos",
    "out_ids",
    "attn_inp_k",
    "self_kq_mask",
    recurrent.SOURCES,
)
_QUERY, _KEYS, _VALUES, _MASK, _ROWS = 0, 1, 2, 3, 5  # sources of a flash-attention node
_OUR_TENSORS = 20
_ROOM = 2040  # the tensors that we can have llama.cpp set aside; it measures them in a graph of 2,048


class Unpageable(Exception):
    """The graph has a feature that pages cannot serve."""


@dataclass
class _Landmarks:
    """Where things are in a graph, as node indices. The order of nodes is fixed for a given count."""

    attention: list[int] = field(default_factory=list)
    sliding: list[bool] = field(default_factory=list)  # for each of those: whether a window would apply
    stores: list[int] = field(default_factory=list)  # one node for each distinct list of cells to write
    positions: tuple[int, int] | None = None  # node, source
    state_sources: tuple[int, int] | None = None  # node, source
    clearing: list[int] = field(default_factory=list)  # These nodes clear a recurrent state.
    logits: int = -1
    hidden: int | None = None  # the output of the final norm
    layers: list[int] = field(default_factory=list)  # their outputs
    projections: list[Projection] = field(default_factory=list)


class PagedGraph:
    """While `layout` is None the graph is left as llama.cpp built it."""

    def __init__(self, context: Any, may_gather: bool, layers: int, chains: int) -> None:
        """llama.cpp calls the build hook `chains` times: once for each output that a sequence may have."""
        self._may_gather, self._depth, self._chains = may_gather, layers, chains
        self._last_chain = f"logits_seq_0_{chains - 1}".encode()
        self.recurrent = recurrent.RecurrentCache()
        self.attention_layers: list[int] = []
        self.layout: Layout | None = None
        self.probe: probes.Probe | None = None
        self.scores: list[probes.Scores] = []  # what that has added to the graph
        self.lens = 0
        self.given: np.ndarray | None = None  # for a probe: the cells to score, or the head's inputs
        self.layers = self.heads = 0  # no layers: their outputs cannot be found
        self.has_attention = True
        self._given = self._outputs = 0
        self._addends: dict[int, int] = {}  # by layer
        self._taps: list[int] = []
        self.sliding: list[bool] = []  # by layer
        self.has_row_lists = False
        self.geometry: Geometry | None = None  # None: adapters do not fit this model
        self.head_size = 0
        self.hidden_size: int | None = None
        self.banks: dict[int, Bank] = {}  # by sign
        self.projections: dict[Target, Projection] = {}
        self._picks: dict[int, Picks] = {}  # of the banks that the graph uses
        self._buffer_types: dict[int, int] = {}  # by layer
        self._spare = 0  # tensors that the stock graph leaves
        self._cells = llama.llama_n_ctx(context)
        self._landmarks: dict[int, _Landmarks] = {}
        self._pool: dict[int, np.ndarray | None] = {}  # its tensors, with their rows if the host has them
        self._error: BaseException | None = None
        self._inputs_written = False
        self._shown: np.ndarray | None = None  # the mask that the graph's inputs hold
        self._standing: np.ndarray | None = None  # the same, for the decode under way
        self._stores: list[int] = []
        self._near_mask = 0
        self._wiring: object = None  # of the last graph
        self._marked = False
        self._positions = self._rows = self._mask = self._logits = self._hidden = self._total = 0

        # llama.cpp keeps pointers to the name and the table, so both live as long as this object.
        self._name = ctypes.create_string_buffer(b"paged")
        self._hooks = hooks = llama.llama_sampler_i()
        name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: ctypes.addressof(self._name))
        hooks.name = ctypes.cast(name, llama.llama_sampler_i_name)
        hooks.apply = llama.llama_sampler_i_apply(lambda *_: None)
        hooks.backend_init = llama.llama_sampler_i_backend_init(lambda *_: True)
        hooks.backend_apply = llama.llama_sampler_i_backend_apply(self._guarded(self._on_build))
        hooks.backend_set_input = llama.llama_sampler_i_backend_set_input(self._guarded(self._on_inputs))
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        llama.llama_sampler_chain_add(self._chain, llama.llama_sampler_init(ctypes.pointer(hooks), None))
        self.attached = llama.llama_set_sampler(context, 0, self._chain)

    def close(self) -> None:
        """Call after the context has been freed."""
        llama.llama_sampler_free(self._chain)
        for each in self.banks.values():
            each.close()

    def open_bank(self, sign: int, ranks: dict[Target, int], slots: int) -> None:
        """The graph must be built again before it next runs."""
        if old := self.banks.pop(sign, None):
            old.close()
        by_projection = {self.projections[target]: rank for target, rank in ranks.items()}
        self.banks[sign] = Bank(by_projection, self._buffer_types, slots)

    def use(self, layout: Layout) -> None:
        """For the next decode."""
        self.layout, self._standing, self._shown = layout, self._shown, None

    def check_room(self, layout: Layout) -> None:
        """Call before a graph is built for it."""
        needed = _OUR_TENSORS + residual.TENSORS_PER_LAYER * (
            self.layers if layout.taps else len(layout.steering)
        )
        needed += sum(bank.TENSORS_PER_TARGET * len(self.banks[sign].pairs) for sign in layout.banks)
        needed += len(self.sliding) * bool(layout.shape.padding)
        if self.probe:
            needed += probes.TENSORS_PER_LAYER * len(self.sliding) + probes.TENSORS_OF_HEAD
        if needed > self._spare:
            raise MemoryError("llama.cpp's graph has no room for so many adapted matrices in so deep a model")

    def check(self) -> None:
        """Call after each decode. Raises what a hook could not: ctypes swallows exceptions."""
        error, self._error = self._error, None
        written, self._inputs_written = self._inputs_written, False
        if error:
            raise error
        if not written:
            raise RuntimeError("llama.cpp did not ask for the paged inputs")

    def logits(self, rows: int) -> Floats:
        return ggml.borrow(self._logits, rows)

    def hidden(self, row: int) -> Floats:
        return _row(self._hidden, row)

    def tapped(self, row: int) -> Floats:
        """Every layer's output for one output."""
        return np.array([_row(tensor, row) for tensor in self._taps])

    def stayed_finite(self) -> bool:
        """For a decode with adapters. An overflow that could spoil the pool reaches the last layer's attention."""
        return bool(np.isfinite(_row(self._total, 0)).all())

    @property
    def pool_tensors(self) -> list[int]:
        return list(self._pool)

    def clear_cells(self, cells: list[int]) -> None:
        for tensor in self._pool:
            zeros = np.zeros(tensor_at(tensor).nb[1], np.uint8)
            for cell in cells:
                ggml.write(tensor, zeros, cell * len(zeros))

    def move_cells(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a source, a target and a count. No source may be an earlier one's target."""
        # Under flash attention V is not transposed, so a token is one contiguous row of each tensor.
        ggml.copy_rows(self._pool, moves)

    def _guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                hook(*arguments)
            except BaseException as error:
                self._error = self._error or error

        return guarded

    def _on_build(self, _: Any, context: int, graph: int, data: Any) -> None:
        chain = tensor_at(data.contents.logits).name
        data.contents.logits = None  # we sample nothing here, so llama.cpp adds no nodes for us
        if not ggml.node_count(graph):  # llama.cpp is measuring how much room in the graph each chain needs
            for _ in range(_ROOM // self._chains + 2):
                ggml.add_input(context, graph, ggml.F32, 1)
            return
        if chain != self._last_chain:
            return
        nodes, self._standing = ggml.nodes(graph), None
        if not (marks := self._landmarks.get(len(nodes))):
            marks, self._spare = self._survey(nodes), ggml.spare_tensors(context, graph)
        self._logits = nodes[marks.logits]
        self._hidden = 0 if marks.hidden is None else nodes[marks.hidden]
        self._stores = [tensor_at(nodes[index]).src[1] for index in marks.stores]
        self._positions = (
            tensor_at(nodes[marks.positions[0]]).src[marks.positions[1]] if marks.positions else 0
        )
        tokens = tensor_at(self._stores[0]).ne[0]
        layout = self.layout
        if layout is None or tokens != len(layout.tokens):  # a graph built only to reserve memory
            return
        if marks.state_sources:
            sources = tensor_at(nodes[marks.state_sources[0]]).src[marks.state_sources[1]]
            self.recurrent.rewire([nodes[index] for index in marks.clearing], sources)
        slices, width, _, padding = layout.shape
        mask_shape = width, tokens // slices + padding, 1, slices
        self._near_mask = self._mask = ggml.add_lasting_input(context, graph, ggml.F16, *mask_shape)
        self._rows = (
            ggml.add_lasting_input(context, graph, ggml.I32, width, slices) if self.has_row_lists else 0
        )
        if layout.near_mask is not None:
            self._near_mask = ggml.add_lasting_input(context, graph, ggml.F16, *mask_shape)
        splicer = ggml.Splicer(graph, nodes)
        replaced: dict[int, None] = {}
        for index, slides in zip(marks.attention, marks.sliding, strict=True):
            node = tensor_at(nodes[index])
            replaced |= dict.fromkeys((node.src[_MASK], node.src[_ROWS]))
            self._rewire(node, layout, self._near_mask if slides else self._mask)
            if padding:
                _pad_queries(context, splicer, index, padding)
        self._extend(context, splicer, marks, layout)
        for tensor in filter(None, replaced):
            ggml.keep_allocated(context, graph, tensor)
        self._mark_rewiring(context, graph, layout)

    def _mark_rewiring(self, context: int, graph: int, layout: Layout) -> None:
        """ggml gives a graph the last one's allocation if it has as many tensors and they fit.

        But they may live longer in one that is wired otherwise. So each new wiring gains or loses a leaf.
        """
        all_out = len(layout.tokens) == (len(layout.outputs) or 1)  # decides which picks the last layer reads
        banks = [(self.banks[sign], all_out) for sign in layout.banks]
        if (
            wiring := (banks, [*layout.steering], layout.taps, self.probe, layout.shape.padding)
        ) != self._wiring:
            self._wiring, self._marked = wiring, not self._marked
        if self._marked:
            ggml.add_input(context, graph, ggml.F32, 1)

    def _extend(self, context: int, splicer: ggml.Splicer, marks: _Landmarks, layout: Layout) -> None:
        """With adapters, steering, taps and a probe."""
        graph, nodes, tokens = splicer.graph, splicer.nodes, len(layout.tokens)
        self._picks = {
            sign: Picks(
                self.banks[sign],
                ggml.add_input(context, graph, ggml.I32, 1, tokens),
                ggml.add_input(context, graph, ggml.I32, 1, len(layout.outputs) or 1),
            )
            for sign in layout.banks
        }
        bank.attach(context, splicer, marks.projections if self._picks else [], list(self._picks.values()))
        self._addends = {
            layer: residual.steer(context, splicer, marks.layers[layer]) for layer in layout.steering
        }
        if layout.taps:
            self._outputs = ggml.add_input(context, graph, ggml.I32, len(layout.outputs) or 1)
            self._taps = [residual.tap(context, splicer, index, self._outputs) for index in marks.layers]
        splicer.finish()
        if self._picks:
            self._total = ggml.add_total(context, graph, nodes[marks.attention[-1]])
        if self.probe == "attention":
            self._given = ggml.add_input(context, graph, ggml.I32, layout.shape.width)
            self.scores = probes.add_scores(
                context, graph, [nodes[index] for index in marks.attention], self._given
            )
        elif self.probe == "lens":
            self.lens = probes.add_lens(context, graph, nodes, self._logits)
        elif self.probe == "head":
            self._given = residual.cut_off(context, graph, nodes, marks.layers[-1])

    def _rewire(self, node: ggml.Tensor, layout: Layout, mask: int) -> None:
        """Shapes and offsets may change only here: some backends cache a graph once it has run."""
        slices, width, first_cell, _ = layout.shape
        for source in (_KEYS, _VALUES):
            view = tensor_at(node.src[source])
            if view.op == ggml.op("CPY"):  # an F32 pool: skip llama.cpp's cast to F16
                view.flags &= ~ggml.FLAG_COMPUTE
                node.src[source] = view.src[0]
                view = tensor_at(view.src[0])
            view.ne[1] = self._cells if self.has_row_lists else width
            view.view_offs += first_cell * view.nb[1]
            view.data += first_cell * view.nb[1]
        node.src[_MASK] = mask
        node.src[_ROWS] = self._rows or None
        # The same memory, seen as `slices` groups of tokens, each with its own row list.
        tokens = len(layout.tokens) // slices
        query = tensor_at(node.src[_QUERY])
        query.ne[1], query.ne[3], query.nb[3] = tokens, slices, query.nb[1] * tokens
        node.ne[2], node.ne[3], node.nb[3] = tokens, slices, node.nb[2] * tokens

    def _survey(self, nodes: list[int]) -> _Landmarks:
        marks = _Landmarks()
        stores: dict[int, int] = {}
        inputs: dict[int, str] = {}
        widths, attention_layers = set(), []
        marks.clearing = self.recurrent.survey(nodes)
        for index, address in enumerate(nodes):
            node = tensor_at(address)
            if node.op == ggml.op("FLASH_ATTN_EXT"):
                if node.op_params[1]:  # max_bias
                    raise Unpageable("ALiBi attention")
                marks.attention.append(index)
                attention_layers.append(len(marks.layers))
                self.has_row_lists = self._may_gather and bool(node.src[_ROWS])
                parts = [tensor_at(node.src[source]).ne for source in (_QUERY, _KEYS, _VALUES)]
                widths.add(tuple(part[0] * part[2] for part in parts))
                self.head_size, self.heads = parts[0][0], parts[0][2]
                self.has_attention &= not node.src[probes.SINKS]
            elif projection := Projection.of(index, node):
                marks.projections.append(projection)
            elif node.op == ggml.op("SET_ROWS") and tensor_at(node.view_src).name.startswith(b"cache_"):
                stores[node.src[1]] = index
                self._pool[node.view_src] = ggml.host_rows(node.view_src)
                cache = tensor_at(node.view_src)
                self._buffer_types[int(cache.name.rpartition(b"l")[2])] = ggml.buffer_type(cache.buffer)
            if probes.LAYER_OUTPUT.fullmatch(node.name) and not node.view_src:
                marks.layers.append(index)
            elif node.name == b"result_output":
                marks.logits = index
            elif node.name == b"result_norm":
                marks.hidden, self.hidden_size = index, node.ne[0]
            for slot, source in enumerate(node.src):
                if source and tensor_at(source).flags & ggml.FLAG_INPUT:
                    inputs[source] = tensor_at(source).name.decode()
                    if inputs[source] == "inp_pos":
                        marks.positions = index, slot
                    elif inputs[source] == recurrent.SOURCES:
                        marks.state_sources = index, slot
        if not marks.attention or not stores or marks.logits < 0:
            raise Unpageable("a graph without cached flash attention")
        for source, name in inputs.items():
            if source not in stores and not name.startswith(_KNOWN_INPUTS):
                raise Unpageable(f"the graph input {name!r}")
        # Both kinds of layer call their mask the same. That of the sliding ones is made second, so lies higher.
        masks = [tensor_at(nodes[index]).src[_MASK] for index in marks.attention]
        self.sliding = marks.sliding = [mask == max(masks) for mask in masks]
        self.layers = self._depth if len(marks.layers) == self._depth and self.hidden_size else 0
        self.attention_layers = attention_layers if self.layers else list(range(len(attention_layers)))
        for cache in map(tensor_at, self.recurrent.tensors):
            self._buffer_types[int(cache.name.rpartition(b"l")[2])] = ggml.buffer_type(cache.buffer)
        for layer in range(1, self._depth):  # A layer without a cache of its own goes with the one before it.
            if layer - 1 in self._buffer_types:
                self._buffer_types.setdefault(layer, self._buffer_types[layer - 1])
        marks.stores = list(stores.values())
        marks.projections = [each for each in marks.projections if each.target[0] in self._buffer_types]
        self.projections = {each.target: each for each in marks.projections}
        self.geometry = geometry_of(marks.projections, widths)
        self._landmarks[len(nodes)] = marks
        return marks

    def _on_inputs(self, _: Any) -> None:
        self._inputs_written = True
        if (layout := self.layout) is None:
            return
        for store in self._stores:
            ggml.write(store, layout.write_cells)
        if self._positions:
            positions = layout.positions
            if tensor_at(self._positions).ne[0] > len(
                positions
            ):  # M-RoPE has four axes, and text uses three.
                positions = np.concatenate([positions, positions, positions, 0 * positions])
            ggml.write(self._positions, positions)
        if self.recurrent.tensors:
            self.recurrent.write_sources()
        if layout.slots is not None:
            for sign, picks in self._picks.items():
                slots = np.maximum(sign * layout.slots, 0)
                ggml.write(picks.of_tokens, slots)
                ggml.write(picks.of_outputs, slots[layout.outputs or [-1]])
        for layer, rows in layout.steering.items():
            whole = tensor_at(self._addends[layer]).ne[1] == len(rows)
            ggml.write(self._addends[layer], rows if whole else rows[layout.outputs or [-1]])
        if layout.taps:
            ggml.write(self._outputs, np.array(layout.outputs or [len(layout.tokens) - 1], np.int32))
        if self.given is not None:
            ggml.write(self._given, self.given)
        patch = self._standing is layout.mask
        for tensor, values in (
            (self._rows, layout.rows),
            (self._mask, layout.mask),
            (self._near_mask, layout.near_mask),
        ):
            if values is not None and patch:
                for low, high in layout.changed:
                    ggml.write(tensor, values[low:high], low * values.itemsize)
            elif values is not None:
                ggml.write(tensor, values)
        self._shown = layout.mask


def _pad_queries(context: int, splicer: ggml.Splicer, index: int, count: int) -> None:
    """Adds empty queries to an attention node. What follows it reads only the first rows of its result."""
    node = tensor_at(splicer.nodes[index])
    splicer.put_before(index, queries := ggml.pad(context, node.src[_QUERY], 0, count, 0, 0))
    node.src[_QUERY] = queries
    node.ne[2] += count
    node.nb[3] = node.nb[2] * node.ne[2]


def _row(tensor: int, row: int) -> Floats:
    values = np.empty(tensor_at(tensor).ne[0], np.float32)
    ggml.read(tensor, values, row * values.nbytes)
    return values
