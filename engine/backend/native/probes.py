"""Extra outputs for the graph of a single token: its attention scores, and the logit lens."""

import ctypes
import functools
import re
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at
from engine.scheduler.work import Floats

Probe = Literal["attention", "lens", "head"]  # the last runs only what follows the layers

TENSORS_PER_LAYER, TENSORS_OF_HEAD = 4, 16  # what a probe adds to a graph, at most
_QUERY, _KEYS, SINKS = 0, 1, 4  # sources of a flash-attention node
LAYER_OUTPUT = re.compile(rb"l_out-\d+")
_ROW_WISE = ("RMS_NORM", "NORM", "MUL", "ADD", "MUL_MAT", "SCALE", "UNARY")


class Scores(NamedTuple):
    """One layer's products of the query with the keys that were asked for, and some padding."""

    tensor: int
    scale: float
    cap: float

    def weights(self, hidden: NDArray[np.bool_]) -> Floats:
        """By head and key. Those that are `hidden` get none."""
        width, _, heads, _ = tensor_at(self.tensor).ne
        products = np.empty((heads, width), np.float32)
        ggml.read(self.tensor, products)
        scores = products[:, : len(hidden)] * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores[:, hidden] = -np.inf
        weights: Floats = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        return weights


def add_scores(context: int, graph: int, attention: list[int], cells: int) -> list[Scores]:
    """Flash attention never stores its weights, so the products are computed again, for the input `cells`."""
    found = []
    for node in map(tensor_at, attention):
        scale, _, cap = (ctypes.c_float * 3).from_buffer(node.op_params)
        view = tensor_at(node.src[_KEYS])
        keys = ggml.get_rows(context, view.view_src, cells)
        keys = ggml.reshape_3d(context, keys, view.ne[0], view.ne[2], tensor_at(cells).ne[0])
        product = ggml.mul_mat(context, ggml.permute(context, keys, 0, 2, 1, 3), node.src[_QUERY])
        found.append(Scores(ggml.add_output(graph, product), scale, cap))
    return found


def add_lens(context: int, graph: int, nodes: list[int], logits: int) -> int:
    """Repeat all that follows the last layer, on every layer's output. Gives the tensor, or 0 if it cannot."""
    layers = [node for node in nodes if LAYER_OUTPUT.fullmatch(tensor_at(node).name)]
    if not layers:
        return 0
    stack = functools.reduce(lambda left, right: ggml.concat(context, left, right, 1), layers)
    allowed = set(map(ggml.op, _ROW_WISE))

    def repeated(address: int) -> int:
        node = tensor_at(address)
        if address == layers[-1]:
            return stack
        if node.op == ggml.op("NONE"):  # a weight
            return address
        if node.op == ggml.op("GET_ROWS"):  # it picks the tokens that have outputs
            return repeated(node.src[0])
        if node.op not in allowed:
            raise LookupError
        twin = tensor_at(address := ggml.new_matrix(context, node.ne[0], len(layers)))
        twin.op, twin.op_params = node.op, node.op_params
        for slot, source in enumerate(node.src):
            twin.src[slot] = source and repeated(source)
        return address

    try:
        return ggml.add_output(graph, repeated(logits))
    except LookupError:
        return 0
