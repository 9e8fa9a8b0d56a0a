"""Points llama.cpp's attention at our pages, through its backend-sampler hooks.

llama.cpp builds the model's graph as usual. `backend_apply` then runs once per build, before memory is
planned, and rewires each attention node to a row list and a mask of ours. `backend_set_input` runs once per
decode, after llama.cpp has filled its inputs and before any copy to a device, and writes our addressing.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llama_cpp.llama_cpp as llama
import numpy as np

from engine.backend.adapters.adapter import Target
from engine.backend.layout import Layout, Site, of_outputs
from engine.backend.native import bank, ggml, points, recurrent, reduction, rows, taps, withholding
from engine.backend.native.anatomy import Anatomy
from engine.backend.native.attention import AttentionInputs
from engine.backend.native.bank import Bank, Picks
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import (
    FACTORS,
    MASK,
    POSITIONS,
    ROWS,
    TEMPERATURES,
    Landmarks,
    source_at,
    survey,
)
from engine.scheduler.work import Floats

_OUR_TENSORS = 28 + withholding.TENSORS
_ROOM = 2040  # the tensors that we can have llama.cpp set aside; it measures them in a graph of 2,048


class Inputs(NamedTuple):
    """The values of a decode's inputs, as its nodes got them."""

    masks: list[np.ndarray]  # Each attention node has its mask here, by query and column.
    others: dict[str, np.ndarray]


class PagedGraph:
    """While `layout` is None the graph is left as llama.cpp built it."""

    anatomy: Anatomy  # The first build sets this.

    def __init__(self, context: Any, may_gather: bool, layers: int, chains: int) -> None:
        """llama.cpp calls the build hook `chains` times: once for each output that a sequence may have."""
        self._may_gather, self._depth, self._chains = may_gather, layers, chains
        self._last_chain = f"logits_seq_0_{chains - 1}".encode()
        self._cells = llama.llama_n_ctx(context)
        self.recurrent = recurrent.RecurrentCache()
        self.has_row_lists = False
        self.sliding: list[bool] = []  # For each attention node, this says whether the window applies.
        self.axes = np.ones((1, 1), np.int32)  # M-RoPE has four axes. Those with a 1 get a text's positions.
        self.truncates_yarn = True  # If this is false, the ends of YaRN's ramp are not rounded.
        self.is_on_host = False  # If this is true, the host can read the logits where they are computed.
        self.token_scale = 0.0  # The first decode finds the factor for a token's embedding.
        self.banks: dict[int, Bank] = {}  # by sign

        # These describe the next decode.
        self.layout: Layout | None = None
        self.given: Floats | None = None  # If these are set, only the head runs, and they are its inputs.
        self.dry = False  # If this is true, llama.cpp fills the inputs of its own graph and computes nothing.
        self.watched: list[Inputs] | None = None  # If this is a list, each decode adds its inputs.

        # These belong to the graph in use.
        self.taps: taps.Taps | None = None
        self._reduction: reduction.Reduction | None = None
        self._borrowed: Floats | None = None
        self._given = self._logits = self._hidden = self._total = self._factors = self._token_scales = 0
        self._inputs: dict[str, int] = {}
        self._stores: set[int] = set()
        self._masks: list[int] = []
        self._of_tokens: AttentionInputs | None = None
        self._of_outputs: AttentionInputs | None = None
        self._picks: dict[int, Picks] = {}  # of the banks that the graph uses
        self._spare = 0  # tensors that the stock graph leaves
        self._shown: np.ndarray | None = None  # the mask that the graph's inputs hold
        self._standing: np.ndarray | None = None  # the same, for the decode under way
        self._wiring: object = None
        self._counts, self._marked = (0, 0), False

        self._landmarks: dict[int, Landmarks] = {}  # The key is a graph's number of nodes.
        self._points: dict[int, dict[Site, points.Found]] = {}  # The key is the same.
        self._error: BaseException | None = None
        self._inputs_written = False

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
        by_projection = {self.anatomy.projections[target]: rank for target, rank in ranks.items()}
        self.banks[sign] = Bank(by_projection, self.anatomy.buffer_types, slots)

    def use(self, layout: Layout | None) -> None:
        """For the next decode."""
        self.layout, self._standing, self._shown = layout, self._shown, None

    def check_room(self, layout: Layout) -> None:
        """Call before a graph is built for it."""
        needed = _OUR_TENSORS + taps.tensors_for(layout)
        needed += sum(bank.TENSORS_PER_TARGET * len(self.banks[sign].pairs) for sign in layout.banks)
        needed += len(self.sliding) * bool(layout.shape.padding)
        needed += reduction.TENSORS * (layout.inverse_temperatures is not None)
        if needed > self._spare:
            what = "adapted matrices" if layout.banks else "patched and read points"
            raise MemoryError(f"llama.cpp's graph has no room for so many {what} in so deep a model")

    def check(self) -> None:
        """Call after each decode. Raises what a hook could not: ctypes swallows exceptions."""
        error, self._error = self._error, None
        written, self._inputs_written = self._inputs_written, False
        if error:
            raise error
        if not written:
            raise RuntimeError("llama.cpp did not ask for the paged inputs")

    def withholds(self, layout: Layout) -> bool:
        """Returns whether llama.cpp must not fetch the logits. From a GPU, its fetch is quicker than ours."""
        is_in_reach = self.is_on_host and len(layout.outputs) > 1 and not layout.headless
        return is_in_reach or layout.inverse_temperatures is not None

    def logits(self, count: int) -> Floats:
        """Returns the first rows. On the host, a graph gives the same array each time, which its decodes overwrite."""
        if self._borrowed is not None and len(self._borrowed) == count:
            return self._borrowed
        logits = ggml.borrow(self._logits, count)
        self._borrowed = logits if ggml.is_on_host(self._logits) else None
        return logits

    def logit_row(self, row: int) -> Floats:
        return _row(self._logits, row)

    def reduced_logits(self) -> Floats:
        assert self._reduction
        return self._reduction.read()

    def reduces_on_device(self) -> bool:
        """Returns whether the last decode's logits are on a device that could have reduced them."""
        return not ggml.is_on_host(self._logits) and reduction.is_possible(self._logits)

    def hidden(self, row: int) -> Floats:
        return _row(self._hidden, row)

    def stayed_finite(self) -> bool:
        """For a decode with adapters or edits. An overflow that could spoil the pool reaches the last attention."""
        return bool(np.isfinite(_row(self._total, 0)).all())

    @property
    def pool_tensors(self) -> list[int]:
        return list(self.anatomy.pool)

    def clear_cells(self, cells: list[int]) -> None:
        rows.clear(self.pool_tensors, cells)

    def move_cells(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Each is a source, a target and a count. No source may be an earlier one's target."""
        # Under flash attention V is not transposed, so a token is one contiguous row of each tensor.
        rows.copy(self.anatomy.pool, moves)

    def _guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            try:
                hook(*arguments)
            except BaseException as error:
                self._error = self._error or error

        return guarded

    def _on_build(self, _: Any, context: int, graph: int, data: Any) -> None:
        chain = tensor_at(data.contents.logits)
        data.contents.logits = None  # we sample nothing here, so llama.cpp adds no nodes for us
        if not ggml.node_count(graph):  # llama.cpp is measuring how much room in the graph each chain needs
            for _ in range(_ROOM // self._chains + 2):
                ggml.add_input(context, graph, ggml.F32, 1)
            return
        if chain.name != self._last_chain:
            return
        nodes, self._standing, self._borrowed = ggml.nodes(graph), None, None
        if not (marks := self._landmarks.get(len(nodes))):
            # A chain gets one row of a padded copy of the logits.
            marks = self._survey(nodes, tensor_at(chain.view_src).src[0])
            self._spare = ggml.spare_tensors(context, graph)
        self._logits, self._reduction = nodes[marks.logits], None
        self._hidden = 0 if marks.hidden is None else nodes[marks.hidden]
        self._token_scales = source_at(nodes, marks.token_scales)
        self._stores = {tensor_at(nodes[index]).src[1] for index in marks.stores}
        self._inputs = {name: source_at(nodes, place) for name, place in marks.inputs.items()}
        for index in () if self.truncates_yarn else marks.ropes:
            ggml.rope_set_truncate(nodes[index], False)
        tokens = tensor_at(next(iter(self._stores))).ne[0]
        # A graph for another number of tokens is built only to reserve memory.
        if self.layout and tokens == len(self.layout.tokens):
            self._rewire(context, ggml.Splicer(graph, nodes), marks, self.layout)
        elif self.dry:
            ggml.switch_off(nodes)
        if self.watched is not None:  # Later, a node may point to a device's copy of its input.
            self._masks = [source_at(nodes, (index, MASK)) for index in marks.attention]
            places = {f"number {number}": place for number, place in enumerate(marks.kept)}
            if marks.long_rope:
                places["rope_factors"] = marks.long_rope[0], FACTORS
            self._inputs |= {name: source_at(nodes, place) for name, place in places.items()}

    def _survey(self, nodes: list[int], logits: int) -> Landmarks:
        marks = survey(nodes, logits)
        marks.clearing = self.recurrent.survey(nodes)
        if not self._landmarks:
            self.anatomy = Anatomy(nodes, marks, self._depth, self.recurrent.tensors)
            self.has_row_lists = self._may_gather and self.anatomy.offers_row_lists
        self._landmarks[len(nodes)] = marks
        return marks

    def _rewire(self, context: int, splicer: ggml.Splicer, marks: Landmarks, layout: Layout) -> None:
        graph, nodes = splicer.graph, splicer.nodes
        # The taps come first. They are found in the stock graph, and the other changes build on theirs.
        self.taps = taps.Taps(context, splicer, self._find(nodes, marks), layout) if layout.taps else None
        if sources := self._inputs.get(recurrent.SOURCES):
            self.recurrent.rewire([nodes[index] for index in marks.clearing], sources)
        self._of_tokens = AttentionInputs(context, graph, layout)
        apart = bool(marks.pruned) and not layout.serves_outputs
        self._of_outputs = AttentionInputs(context, graph, of_outputs(layout)) if apart else None
        replaced: dict[int, None] = {}
        for index, slides in zip(marks.attention, self.sliding, strict=True):
            node = tensor_at(nodes[index])
            replaced |= dict.fromkeys((node.src[MASK], node.src[ROWS]))
            inputs = self._of_outputs if self._of_outputs and index in marks.pruned else self._of_tokens
            inputs.attach(splicer, index, slides, self._cells)
        if layout.factors is not None:
            self._factors = ggml.add_input(context, graph, ggml.F32, len(layout.factors))
            for index in marks.long_rope:
                tensor_at(nodes[index]).src[FACTORS] = self._factors
        self._extend(context, splicer, marks, layout)
        for tensor in filter(None, replaced):
            ggml.keep_allocated(context, graph, tensor)
        self._mark_rewiring(context, graph, layout)

    def _find(self, nodes: list[int], marks: Landmarks) -> dict[Site, points.Found]:
        if len(nodes) not in self._points:
            self._points[len(nodes)] = points.find(nodes, marks, bool(self.anatomy.layers))
        return self._points[len(nodes)]

    def _mark_rewiring(self, context: int, graph: int, layout: Layout) -> None:
        """ggml gives a graph the last one's allocation if it has as many tensors and they fit.

        But they may live longer in one that is wired otherwise. So a new wiring may need another leaf.
        """
        all_out = len(layout.tokens) == (len(layout.outputs) or 1)  # decides which picks the last layer reads
        banks = [(self.banks[sign], all_out) for sign in layout.banks]
        attention = layout.shape.padding, bool(self._of_outputs)
        if (
            wiring := (banks, layout.wiring, self.given is None, attention, self.withholds(layout))
        ) != self._wiring:
            self._wiring, self._marked = wiring, ggml.counts(graph) == self._counts
        if self._marked:
            ggml.add_input(context, graph, ggml.F32, 1)
        self._counts = ggml.counts(graph)

    def _extend(self, context: int, splicer: ggml.Splicer, marks: Landmarks, layout: Layout) -> None:
        """Adds the adapters, the check for overflows and the reduction, and switches off the layers or the head."""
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
        splicer.finish()
        if layout.may_overflow:
            self._total = ggml.add_total(context, graph, nodes[max(set(marks.attention) - marks.pruned)])
        if self.withholds(layout):
            self._logits = withholding.withhold(context, graph, self._logits)
        if layout.inverse_temperatures is not None:
            self._reduction = reduction.Reduction(context, graph, self._logits)
        if layout.headless:
            ggml.switch_off(nodes[marks.layers[-1] + 1 :])
        if self.given is not None:
            self._given = taps.cut_off(context, graph, nodes, marks.layers[-1])

    def _on_inputs(self, _: Any) -> None:
        self._inputs_written = True
        if not self.token_scale:
            self.token_scale = ggml.values(self._token_scales).item(0) if self._token_scales else 1.0
        if self.layout and not self._error:
            self._write_addressing(self.layout)
            self._write_extensions(self.layout)
        if self.watched is not None and not self._error:
            others = {name: ggml.values(tensor).ravel() for name, tensor in self._inputs.items()}
            others.pop(recurrent.SOURCES, None)
            self.watched.append(Inputs(list(map(ggml.values, self._masks)), others))

    def _write_addressing(self, layout: Layout) -> None:
        for store in self._stores:
            ggml.write(store, layout.write_cells)
        if positions := self._inputs.get(POSITIONS):
            ggml.write(positions, layout.positions if len(self.axes) == 1 else self.axes * layout.positions)
        if layout.temperatures is not None:
            ggml.write(self._inputs[TEMPERATURES], layout.temperatures)
        if layout.factors is not None:
            ggml.write(self._factors, layout.factors)
        if self.recurrent.tensors:
            self.recurrent.write_sources()
        assert self._of_tokens
        self._of_tokens.write(layout, patch=self._standing is layout.mask)
        if self._of_outputs:
            self._of_outputs.write(of_outputs(layout), patch=False)
        self._shown = layout.mask

    def _write_extensions(self, layout: Layout) -> None:
        if layout.slots is not None:
            for sign, picks in self._picks.items():
                slots = np.maximum(sign * layout.slots, 0)
                ggml.write(picks.of_tokens, slots)
                ggml.write(picks.of_outputs, slots[layout.kept])
        if self.taps:
            self.taps.write(layout)
        if self._reduction and layout.inverse_temperatures is not None:
            self._reduction.write(layout.inverse_temperatures)
        if self.given is not None:
            ggml.write(self._given, self.given)


def _row(tensor: int, row: int) -> Floats:
    values = np.empty(tensor_at(tensor).ne[0], np.float32)
    ggml.read(tensor, values, row * values.nbytes)
    return values
