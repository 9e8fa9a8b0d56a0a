"""Copies and clears rows of the cache's tensors. On a device, all tensors share a call, so it is waited for once."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_size_t, c_void_p

import numpy as np

from engine.backend.native import ggml
from engine.backend.native.ggml import tensor_at

Move = tuple[int, int, int]  # This is a source row, a target row and a count.

_MOST_STAGED = 64 << 20  # Rows that pass through the host do so in groups of tensors, of about so many bytes.
_copy_many = ggml.bind("ggml_backend_tensor_copy_n", None, c_void_p, c_void_p, c_size_t, slow=True)


def copy(tensors: Mapping[int, np.ndarray | None], moves: Sequence[Move]) -> None:
    """Copies rows within each tensor, which comes with its `host_rows`. No source may be an earlier move's target."""
    sources, targets = (_index([(move[end], move[2]) for move in moves]) for end in (0, 1))
    on_devices = []
    for tensor, rows in tensors.items():
        if rows is None:
            on_devices.append(tensor)
        else:
            rows[targets] = rows[sources]
    if on_devices and (moves := [move for move in moves if move[2]]):
        # A device copies in any order, so it must not write what it also reads.
        are_apart = not np.isin(np.r_[targets], np.r_[sources]).any()
        (_copy_in_place if are_apart else _copy_through_host)(on_devices, moves)


def clear(tensors: Sequence[int], rows: Sequence[int]) -> None:
    strides = [tensor_at(tensor).nb[1] for tensor in tensors]
    pieces = [
        (each, row * size, size, 0) for each, size in zip(tensors, strides, strict=True) for row in rows
    ]
    ggml.write_pieces(pieces, np.zeros(max(strides), np.uint8))


def _index(stretches: list[tuple[int, int]]) -> slice | np.ndarray:
    """Returns an index for stretches of rows. Each is a first row and a count."""
    if len(stretches) == 1:
        return slice(stretches[0][0], sum(stretches[0]))
    return np.concatenate([np.arange(first, first + count) for first, count in stretches])


def _copy_in_place(tensors: list[int], moves: Sequence[Move]) -> None:
    views = [[_view(each, move[end], move[2]) for each in tensors for move in moves] for end in (0, 1)]
    sources, targets = ((c_void_p * len(own))(*map(ctypes.addressof, own)) for own in views)
    _copy_many(sources, targets, len(sources))


def _view(tensor: int, first: int, count: int) -> ggml.Tensor:
    view = ggml.Tensor.from_buffer_copy(tensor_at(tensor))
    view.view_src, view.view_offs = tensor, first * view.nb[1]
    view.data += view.view_offs
    view.ne[1:], view.nb[2:] = (count, 1, 1), (count * view.nb[1],) * 2
    return view


def _copy_through_host(tensors: list[int], moves: Sequence[Move]) -> None:
    reads: list[ggml.Piece] = []
    writes: list[ggml.Piece] = []
    staged = 0
    for tensor in tensors:
        stride = tensor_at(tensor).nb[1]
        for source, target, count in moves:
            reads.append((tensor, source * stride, count * stride, staged))
            writes.append((tensor, target * stride, count * stride, staged))
            staged += count * stride
        if staged >= _MOST_STAGED or tensor == tensors[-1]:
            ggml.read_pieces(reads, data := np.empty(staged, np.uint8))
            ggml.write_pieces(writes, data)
            reads, writes, staged = [], [], 0
