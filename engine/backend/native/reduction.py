"""Reduces each row of logits on the device that computed it, so that only its best tokens and three sums return."""

from collections.abc import Callable
from ctypes import c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np

from engine.backend.device_traits import REDUCED_ROWS
from engine.backend.native import ggml
from engine.backend.native.ggml import bind, tensor_at
from engine.backend.sampling.summary import Summaries
from engine.scheduler.work import BATCH_TOKENS, Floats

_LEADERS = 64
# A device breaks ties as it likes. With these further candidates, a tie at the last leader is nearly always whole.
_CANDIDATES = _LEADERS + 32
_TENSORS_PER_BLOCK = 18
TENSORS = 1 + _TENSORS_PER_BLOCK * BATCH_TOKENS // REDUCED_ROWS  # A graph gains at most so many.
_LOWEST = float(np.finfo(np.float32).min)

_view = bind("ggml_view_2d", c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_size_t, c_size_t)
_top_k = bind("ggml_top_k", c_void_p, c_void_p, c_void_p, c_int)
_sub = bind("ggml_sub", c_void_p, *[c_void_p] * 3)
_exp = bind("ggml_exp", c_void_p, c_void_p, c_void_p)
_clamp = bind("ggml_clamp", c_void_p, c_void_p, c_void_p, c_float, c_float)
_sum_rows = bind("ggml_sum_rows", c_void_p, c_void_p, c_void_p)


class _Block(NamedTuple):
    """The outputs for some rows, in the order in which they are computed."""

    ids: int
    values: int
    masses: int
    totals: int
    means: int


class Reduction:
    """The nodes that reduce one graph's logits. Blocks of rows take turns, which bounds the working memory."""

    def __init__(self, context: int, graph: int, logits: int) -> None:
        self._rows = tensor_at(logits).ne[1]
        self._scales = ggml.add_input(context, graph, ggml.F32, 1, self._rows)
        self._blocks = [
            _reduce(context, _block(context, logits, low), _block(context, self._scales, low))
            for low in range(0, self._rows, REDUCED_ROWS)
        ]
        for block in self._blocks:
            for tensor in block:
                ggml.add_output(graph, tensor)

    def write(self, inverse_temperatures: Floats) -> None:
        ggml.write(self._scales, inverse_temperatures)

    def read(self) -> Floats:
        """Returns the outputs of each row side by side, for `summaries_of`. An F32 holds any token's id exactly."""
        parts = ggml.values_of([tensor for block in self._blocks for tensor in block])
        count = len(_Block._fields)
        fields = [np.concatenate(parts[field::count]).reshape(self._rows, -1) for field in range(count)]
        return np.concatenate(fields, axis=1, dtype=np.float32)


def is_possible(logits: int) -> bool:
    """Returns whether the device that holds these logits has every kernel that a reduction needs."""
    if (size := tensor_at(logits).ne[0]) < _CANDIDATES:
        return False
    with ggml.scratch_context(_TENSORS_PER_BLOCK + 2) as context:
        _reduce(context, *(ggml.new_tensor(context, ggml.F32, width, REDUCED_ROWS) for width in (size, 1)))
        nodes = [tensor for tensor in ggml.tensors_in(context) if tensor_at(tensor).op]
        return all(ggml.runs_beside(node, logits) for node in nodes)


def summaries_of(reduced: Floats, whole_row: Callable[[int], Floats]) -> Summaries:
    """Puts the candidates in order. It asks for a whole row only if a tie goes on past its last candidate."""
    ids, values = reduced[:, :_CANDIDATES].astype(np.intp), reduced[:, _CANDIDATES : 2 * _CANDIDATES]
    masses, totals, means = reduced[:, 2 * _CANDIDATES :].T.astype(np.float64)
    order = np.lexsort((ids, -values))[:, :_LEADERS]
    leaders, logits = np.take_along_axis(ids, order, 1), np.take_along_axis(values, order, 1)
    for index in (logits[:, -1] == values.min(1)).nonzero()[0].tolist():
        row = whole_row(index)
        leaders[index] = np.argsort(-row, kind="stable")[:_LEADERS]
    return Summaries(leaders, logits, totals, means, masses)


def _block(context: int, matrix: int, low: int) -> int:
    (width, rows, *_), stride = tensor_at(matrix).ne, tensor_at(matrix).nb[1]
    return int(_view(context, matrix, width, min(rows - low, REDUCED_ROWS), stride, low * stride))


def _reduce(context: int, logits: int, scales: int) -> _Block:
    size, rows, *_ = tensor_at(logits).ne
    ids = _top_k(context, logits, _CANDIDATES)  # These come in no order.
    values = ggml.get_rows(context, ggml.reshape_3d(context, logits, 1, size, rows), ids)
    best = _top_k(context, ggml.reshape_2d(context, values, _CANDIDATES, rows), 1)
    shifted = _sub(context, logits, ggml.reshape_2d(context, ggml.get_rows(context, values, best), 1, rows))
    masses = _sum_rows(context, _exp(context, ggml.mul(context, shifted, scales)))
    weights = _exp(context, shifted)
    finite = _clamp(context, shifted, _LOWEST, 0)  # A token at minus infinity would give 0 times infinity.
    means = _sum_rows(context, ggml.mul(context, weights, finite))
    return _Block(ids, values, masses, _sum_rows(context, weights), means)
