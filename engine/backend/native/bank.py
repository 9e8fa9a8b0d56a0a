"""LoRA matrices on the model's devices, in slots, so that each row of a batch can pick its own."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from engine.backend.adapters.adapter import Geometry, Matrices, Target
from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at

TENSORS_PER_TARGET = 7  # what `attach` adds to a graph for one bank, with its two matrices

_WEIGHT = re.compile(
    rb"blk\.(\d+)\.(attn_(?:q|k|v|qkv|output|gate|qkv_gate)|ffn_(?:gate|up|down)(?:_shexp)?"
    rb"|ssm_(?:in|out|alpha|beta|beta_alpha)|shortconv\.(?:in|out)_proj)\.weight"
)
_QKV = {"attn_q": [0], "attn_k": [1], "attn_v": [2], "attn_qkv": [0, 1, 2]}


class Projection(NamedTuple):
    """A matrix product that an adapter can add to."""

    node: int  # its index in the graph
    target: Target
    inputs: int
    outputs: int

    @classmethod
    def of(cls, index: int, node: ggml.Tensor) -> "Projection | None":
        if node.op != ggml.op("MUL_MAT"):
            return None
        weight = tensor_at(node.src[0])
        if not (match := _WEIGHT.fullmatch(weight.name)):
            return None
        return cls(index, (int(match[1]), match[2].decode()), weight.ne[0], weight.ne[1])


def geometry_of(projections: list[Projection], widths: set[tuple[int, ...]]) -> Geometry | None:
    """None unless every layer projects alike. `widths` are those of Q, K and V as attention sees them."""
    parts = {each: _QKV[each.target[1]] for each in projections if each.target[1] in _QKV}
    if not parts or len(widths) != 1:
        return None
    geometry = Geometry(projections[-1].target[0] + 1, next(iter(parts)).inputs, next(iter(widths)))
    covered = sorted((each.target[0], part) for each in parts for part in parts[each])
    whole = covered == [(layer, part) for layer in range(geometry.layers) for part in range(3)]
    fitting = all(
        (each.inputs, each.outputs) == (geometry.hidden, sum(geometry.widths[part] for part in parts[each]))
        for each in parts
    )
    return geometry if whole and fitting else None


class Bank:
    """Slot 0 stays zero, for rows without an adapter. A lower rank, or a target left out, is padded with zeros."""

    def __init__(self, ranks: Mapping[Projection, int], buffer_types: Mapping[int, int], slots: int) -> None:
        """A layer's matrices go to the buffer type of its keys, and so to its own device."""
        self.pairs: dict[Target, tuple[int, int]] = {}
        self._memory: list[ggml.Allocation] = []
        try:
            for buffer_type in {buffer_types[each.target[0]] for each in ranks}:
                own = [each for each in ranks if buffer_types[each.target[0]] == buffer_type]
                shapes = [(each.inputs, ranks[each], slots) for each in own]
                shapes += [(ranks[each], each.outputs, slots) for each in own]
                self._memory.append(memory := ggml.Allocation(shapes, buffer_type))
                for index, each in enumerate(own):
                    self.pairs[each.target] = memory.tensors[index], memory.tensors[len(own) + index]
        except MemoryError:
            self.close()
            raise

    def close(self) -> None:
        for memory in self._memory:
            memory.close()

    def fill(self, slot: int, matrices: Matrices) -> None:
        for target, pair in matrices.items():
            for tensor, values in zip(self.pairs[target], pair, strict=True):
                padded = np.zeros(tensor_at(tensor).ne[1::-1], np.float32)
                padded[: values.shape[0], : values.shape[1]] = values
                ggml.write(tensor, padded, slot * padded.nbytes)


class Picks(NamedTuple):
    """A bank, and the inputs that give each row's slot. In the last layer, only the outputs' rows are left."""

    bank: Bank
    of_tokens: int
    of_outputs: int


def attach(
    context: int, splicer: ggml.Splicer, projections: list[Projection], banks: Sequence[Picks]
) -> None:
    """Turn each `W x` into `W x + B[slot] A[slot] x`."""
    for each in projections:
        if not (own := [picks for picks in banks if each.target in picks.bank.pairs]):
            continue
        node = tensor_at(splicer.nodes[each.node])
        total = ggml.mul_mat(context, node.src[0], node.src[1])
        tensor_at(total).op_params = node.op_params  # its precision
        rows, delta = node.ne[1] * node.ne[2], 0  # A recurrent layer has an axis for its sequences.
        flat = ggml.reshape_3d if ggml.is_contiguous(node.src[1]) else ggml.cont_3d
        inputs = flat(context, node.src[1], each.inputs, 1, rows)
        for bank, of_tokens, of_outputs in own:
            down, up = bank.pairs[each.target]
            slots = of_tokens if rows == tensor_at(of_tokens).ne[1] else of_outputs
            low = ggml.mul_mat_id(context, down, inputs, slots)
            total = ggml.add(context, total, delta) if delta else total
            delta = ggml.reshape_3d(context, ggml.mul_mat_id(context, up, low, slots), *node.ne[:3])
        splicer.put_before(each.node, total, delta)
        ggml.become(node, "ADD", total, delta)
