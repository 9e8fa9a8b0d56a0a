"""What a model's graph tells about its layers, its attention and its pool."""

import ctypes
import re
from collections.abc import Iterable
from typing import NamedTuple

from engine.backend.native import ggml, points
from engine.backend.native.bank import geometry_of
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import (
    FACTORS,
    KEYS,
    QUERY,
    ROWS,
    SINKS,
    TEMPERATURES,
    VALUES,
    Landmarks,
    stored,
)
from engine.backend.patterns import Scoring
from engine.protocol.points import POINTS, PointShapes

_ORIGINAL_LENGTH = 4  # This is a parameter of a rope node.
_HINT = 1  # This parameter of a matrix product marks it as a Hadamard rotation.


class AttentionLayer(NamedTuple):
    number: int  # This counts the graph's attention nodes.
    keys: int  # This is the pool's tensor.
    scoring: Scoring


class Anatomy:
    def __init__(self, nodes: list[int], marks: Landmarks, depth: int, states: Iterable[int]) -> None:
        """`depth` is the number of layers. `states` are the tensors of the recurrent cache."""
        attention = [tensor_at(nodes[index]) for index in marks.attention]
        shapes = [[tensor_at(node.src[part]).ne for part in (QUERY, KEYS, VALUES)] for node in attention]
        self.offers_row_lists = all(node.src[ROWS] for node in attention)
        self.head_size, self.heads = shapes[-1][0][0], shapes[-1][0][2]
        self.left_to_cpu = [  # Each attention node that its device cannot compute has its head size here.
            shape[0][0]
            for index, shape in zip(marks.attention, shapes, strict=True)
            if not ggml.runs_beside(nodes[index], stored(nodes[index], KEYS))
        ]
        self.has_alibi = any(ctypes.c_float.from_buffer(node.op_params, 4).value for node in attention)
        self.has_temperatures = TEMPERATURES in marks.inputs
        self.hidden_size = 0 if marks.hidden is None else tensor_at(nodes[marks.hidden]).ne[0]
        outputs = [tensor_at(nodes[index]) for index in marks.layers]
        plain = all(each.ne[0] == self.hidden_size and each.ne[2] == 1 for each in outputs)
        readable = len(outputs) == depth and plain and _is_the_only_way(nodes, marks.layers[-1])
        self.layers = depth if readable else 0  # 0 means that they cannot be read.
        found = points.find(nodes, marks, bool(self.layers))
        self.pruned = {site for site, each in found.items() if each.pruned}
        self.points: PointShapes = {}
        for point, layer in sorted(found, key=lambda site: (POINTS.index(site[0]), site[1])):
            self.points.setdefault(point, {})[layer] = found[point, layer].shape
        self.attention = {
            layer: _attention_layer(nodes, marks, found["pattern", layer].places[0][0])
            for layer in self.points.get("pattern", ())
        }
        self.has_attention = {each.scoring.heads for each in self.attention.values()} == {self.heads}
        self.embeddings = _embedding_table(nodes)
        # LongRoPE takes its long factors for a text of more tokens than this. 0 means that there are none.
        self.original_length, self.stock_is_long = 0, False
        for rope in (tensor_at(nodes[index]) for index in marks.long_rope[:1]):
            self.original_length = rope.op_params[_ORIGINAL_LENGTH]
            self.stock_is_long = b"long" in tensor_at(rope.src[FACTORS]).name

        # Each tensor of the pool has its rows here, if the host holds them.
        caches = [tensor_at(nodes[index]).view_src for index in marks.stores]
        self.pool = {cache: ggml.host_rows(cache) for cache in caches}
        self.buffer_types = {
            int(re.findall(rb"\d+", cache.name)[-1]): ggml.buffer_type(cache.buffer)
            for cache in map(tensor_at, [*self.pool, *states])
        }
        for layer in range(1, depth):  # A layer without a cache of its own goes with the one before it.
            if layer - 1 in self.buffer_types:
                self.buffer_types.setdefault(layer, self.buffer_types[layer - 1])
        projections = [each for each in marks.projections if each.target[0] in self.buffer_types]
        self.projections = {each.target: each for each in projections}
        widths = {tuple(part[0] * part[2] for part in parts) for parts in shapes}
        self.geometry = geometry_of(projections, widths)  # None means that adapters cannot be trained.


def _attention_layer(nodes: list[int], marks: Landmarks, index: int) -> AttentionLayer:
    node = tensor_at(nodes[index])
    scale, alibi, cap = (ctypes.c_float * 3).from_buffer(node.op_params)
    sinks = ggml.values(node.src[SINKS])[0] if node.src[SINKS] else None
    scoring = Scoring(node.ne[1], scale, cap, alibi, sinks)
    return AttentionLayer(marks.attention.index(index), stored(nodes[index], KEYS), scoring)


def _embedding_table(nodes: list[int]) -> int:
    """Returns the weight whose rows are the tokens' embeddings, or 0 if it cannot be read as it is.

    llama.cpp puts it in a buffer that can look rows up. A tied output matrix is a copy, which may be repacked.
    """
    for address, node in zip(nodes, map(tensor_at, nodes), strict=True):
        if node.op == ggml.op("GET_ROWS") and tensor_at(node.src[0]).name == b"token_embd.weight":
            rotated = any(  # A rotated table goes through a matrix first.
                each.op == ggml.op("MUL_MAT")
                and tensor_at(each.src[1]).view_src == address
                and each.op_params[_HINT]
                for each in map(tensor_at, nodes)
            )
            return int(node.src[0]) if ggml.is_on_host(node.src[0]) and not rotated else 0
    return 0


def _is_the_only_way(nodes: list[int], index: int) -> bool:
    """Returns whether no later node reads a result from before this node. Some heads mix all layers' outputs."""
    earlier = set(nodes[:index])
    return all(earlier.isdisjoint(tensor_at(node).src) for node in nodes[index + 1 :])
