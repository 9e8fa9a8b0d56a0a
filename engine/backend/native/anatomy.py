"""What a model's graph tells about its layers, its attention and its pool."""

import ctypes
import re
from collections.abc import Iterable

from engine.backend.native import ggml
from engine.backend.native.bank import geometry_of
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import FACTORS, KEYS, QUERY, ROWS, SINKS, TEMPERATURES, VALUES, Landmarks

_ORIGINAL_LENGTH = 4  # This is a parameter of a rope node.


class Anatomy:
    def __init__(self, nodes: list[int], marks: Landmarks, depth: int, states: Iterable[int]) -> None:
        """`depth` is the number of layers. `states` are the tensors of the recurrent cache."""
        attention = [tensor_at(nodes[index]) for index in marks.attention]
        shapes = [[tensor_at(node.src[part]).ne for part in (QUERY, KEYS, VALUES)] for node in attention]
        self.offers_row_lists = all(node.src[ROWS] for node in attention)
        self.head_size, self.heads = shapes[-1][0][0], shapes[-1][0][2]
        sinks = [tensor_at(node.src[SINKS]) for node in attention if node.src[SINKS]]
        self.has_attention = all(query[2] == self.heads for query, _, _ in shapes)
        self.has_attention &= all(each.op == ggml.op("NONE") for each in sinks)  # Only weights can be read.
        self.has_alibi = any(ctypes.c_float.from_buffer(node.op_params, 4).value for node in attention)
        self.has_temperatures = TEMPERATURES in marks.inputs
        self.hidden_size = 0 if marks.hidden is None else tensor_at(nodes[marks.hidden]).ne[0]
        outputs = [tensor_at(nodes[index]) for index in marks.layers]
        plain = all(each.ne[0] == self.hidden_size and each.ne[2] == 1 for each in outputs)
        readable = len(outputs) == depth and plain and _is_the_only_way(nodes, marks.layers[-1])
        self.layers = depth if readable else 0  # 0 means that they cannot be read.
        self.attention_layers = [
            sum(output < index for output in marks.layers) if self.layers else place
            for place, index in enumerate(marks.attention)
        ]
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


def _is_the_only_way(nodes: list[int], index: int) -> bool:
    """Returns whether no later node reads a result from before this node. Some heads mix all layers' outputs."""
    earlier = set(nodes[:index])
    return all(earlier.isdisjoint(tensor_at(node).src) for node in nodes[index + 1 :])
