"""LoRA matrices on the model's device, in slots, so that each row of a batch can pick its own."""

import re
from typing import NamedTuple

import numpy as np

from engine.backend.adapter import Geometry
from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at
from engine.scheduler.work import Floats

TENSORS_PER_PROJECTION = 5  # what `attach` adds to a graph

_WEIGHT = re.compile(rb"blk\.(\d+)\.attn_(q|k|v|qkv)\.weight")


class Projection(NamedTuple):
    """A matrix product that gives Q, K, V or all three."""

    node: int  # its index in the graph
    layer: int
    parts: list[int]  # 0 for Q, 1 for K, 2 for V
    inputs: int
    outputs: int

    @classmethod
    def of(cls, index: int, node: ggml.Tensor) -> "Projection | None":
        if node.op != ggml.op("MUL_MAT"):
            return None
        weight = tensor_at(node.src[0])
        if not (match := _WEIGHT.fullmatch(weight.name)):
            return None
        return cls(
            index, int(match[1]), [b"qkv".index(part) for part in match[2]], weight.ne[0], weight.ne[1]
        )


def geometry_of(projections: list[Projection], widths: set[tuple[int, ...]]) -> Geometry | None:
    """None unless every layer projects alike. `widths` are those of Q, K and V as attention sees them."""
    if not projections or len(widths) != 1:
        return None
    geometry = Geometry(projections[-1].layer + 1, projections[0].inputs, next(iter(widths)))
    covered = sorted((each.layer, part) for each in projections for part in each.parts)
    whole = covered == [(layer, part) for layer in range(geometry.layers) for part in range(3)]
    fitting = all(
        (each.inputs, each.outputs) == (geometry.hidden, sum(geometry.widths[part] for part in each.parts))
        for each in projections
    )
    return geometry if whole and fitting else None


class Bank:
    """Slot 0 stays zero, for rows without an adapter. A lower rank is padded with zeros."""

    def __init__(
        self, projections: list[Projection], geometry: Geometry, buffer_type: int, slots: int, rank: int
    ) -> None:
        self.slots = slots
        self.rank = rank
        self._geometry = geometry
        self._projections = projections
        shapes = []
        for each in projections:
            shapes += [
                (each.inputs, rank * len(each.parts), slots),
                (rank * len(each.parts), each.outputs, slots),
            ]
        self._memory = ggml.Allocation(shapes, buffer_type)
        self._pairs = list(zip(self._memory.tensors[::2], self._memory.tensors[1::2], strict=True))

    def close(self) -> None:
        self._memory.close()

    def fill(self, slot: int, layers: list[tuple[Floats, Floats]]) -> None:
        """Each layer's down and up matrix, with the scale folded in and outputs in the graph's order."""
        borders = np.cumsum([0, *self._geometry.widths])
        for each, tensors in zip(self._projections, self._pairs, strict=True):
            down, up = layers[each.layer]
            rank, offset = len(up), borders[each.parts[0]]
            a = np.zeros((self.rank * len(each.parts), each.inputs), np.float32)
            b = np.zeros((each.outputs, len(a)), np.float32)
            for index, part in enumerate(each.parts):  # a fused product gets blocks along the diagonal
                inner, low, high = slice(index * rank, (index + 1) * rank), borders[part], borders[part + 1]
                a[inner] = down[:, part * rank : (part + 1) * rank].T
                b[low - offset : high - offset, inner] = up[:, low:high].T
            for tensor, values in zip(tensors, (a, b), strict=True):
                ggml.write(tensor, values, slot * values.nbytes)

    def attach(self, context: int, graph: int, projections: list[Projection], slots: int) -> None:
        """Turn each `W x` into `W x + B[slot] A[slot] x`. `slots` is the input that gives each row's slot."""
        nodes, tokens = ggml.nodes(graph), tensor_at(slots).ne[1]
        places: list[float] = list(range(len(nodes)))
        for each, (a, b) in zip(projections, self._pairs, strict=True):
            node = tensor_at(nodes[each.node])
            base = ggml.mul_mat(context, node.src[0], node.src[1])
            tensor_at(base).op_params = node.op_params  # its precision
            low = ggml.mul_mat_id(
                context, a, ggml.reshape_3d(context, node.src[1], each.inputs, 1, tokens), slots
            )
            delta = ggml.reshape_2d(context, ggml.mul_mat_id(context, b, low, slots), each.outputs, tokens)
            ggml.expand(graph, base)
            ggml.expand(graph, delta)
            # The node itself becomes the sum, since later nodes point to it.
            node.op, node.src[0], node.src[1] = ggml.op("ADD"), base, delta
            node.op_params[:] = [0] * len(node.op_params)
            places += [each.node - 0.5] * (ggml.node_count(graph) - len(places))
        ggml.reorder(graph, np.argsort(places, kind="stable"))
