"""Extra outputs for the graph of a single token: its attention scores, and the logit lens."""

import ctypes
import functools
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at
from engine.backend.native.survey import KEYS, QUERY, SINKS
from engine.scheduler.work import Floats

Probe = Literal["attention", "lens", "head"]  # the last runs only what follows the layers

TENSORS_PER_LAYER, TENSORS_OF_HEAD = 4, 16  # what a probe adds to a graph, at most
_ROW_WISE = ("RMS_NORM", "NORM", "MUL", "ADD", "MUL_MAT", "SCALE", "UNARY")


class Scores(NamedTuple):
    """One layer's products of the query with the keys that were asked for, and some padding."""

    tensor: int
    scale: float
    cap: float
    alibi: float  # This is the exponent of ALiBi's smallest slope, or 0.
    sinks: Floats | float  # Each head has one more score, whose weight goes to no key.

    def weights(self, mask: NDArray[np.float16]) -> Floats:
        """Returns the weights by head and key. With sinks, a head's weights add up to less than 1."""
        scores = ggml.values(self.tensor)[:, : len(mask)] * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        scores += _slopes(len(scores), self.alibi)[:, None] * mask
        top = np.maximum(scores.max(1, keepdims=True), self.sinks)
        weights: Floats = np.exp(scores - top)
        weights /= weights.sum(1, keepdims=True) + np.exp(self.sinks - top)
        return weights


def _slopes(heads: int, alibi: float) -> np.ndarray:
    """Returns each head's factor for the mask. Heads past a power of two get the slopes in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    slopes: np.ndarray = np.exp2(-alibi * steps / whole)
    return slopes


def add_scores(context: int, graph: int, attention: list[int], cells: int) -> list[Scores]:
    """Flash attention never stores its weights, so the products are computed again, for the input `cells`."""
    found = []
    for node in map(tensor_at, attention):
        scale, alibi, cap = (ctypes.c_float * 3).from_buffer(node.op_params)
        view = tensor_at(node.src[KEYS])
        keys = ggml.get_rows(context, view.view_src, cells)
        keys = ggml.reshape_3d(context, keys, view.ne[0], view.ne[2], tensor_at(cells).ne[0])
        product = ggml.mul_mat(context, ggml.permute(context, keys, 0, 2, 1, 3), node.src[QUERY])
        sinks = ggml.values(node.src[SINKS]).T if node.src[SINKS] else -np.inf
        found.append(Scores(ggml.add_output(graph, product), scale, cap, alibi, sinks))
    return found


def add_lens(context: int, graph: int, layers: list[int], logits: int) -> int:
    """Repeat all that follows the last layer, on every layer's output. Gives the tensor, or 0 if it cannot."""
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
