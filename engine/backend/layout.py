"""Turns the chunks of a batch into the addressing that attention reads. A cell is a slot of the pool."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.scheduler.scheduler import SHORT_PASS
from engine.scheduler.work import PAGE_SIZE, Chunk, Floats, Ints

# A steady width lets llama.cpp reuse its graph. GPU kernels need the larger step. On the CPU every head of
# every token scans the padding too, so the smaller one saves about 2% of a wide batch.
GPU_STEP, CPU_STEP = 256, 64
HIDDEN = np.uint16(0xFC00)  # minus infinity in half precision
_OFFSETS = np.arange(PAGE_SIZE, dtype=np.int32)
TRAINED, FILES = 1, -1  # the banks of adapters


class Shape(NamedTuple):
    """Tokens attend in `slices` equal groups, each to `width` columns."""

    slices: int
    width: int
    first_cell: int = 0


class Layout(NamedTuple):
    shape: Shape
    tokens: Ints
    positions: Ints
    write_cells: NDArray[np.int64]
    rows: Ints | None  # [slice, column]: a cell, or -1. Without it, column j is cell `first_cell + j`
    mask: NDArray[np.uint16]  # [token, column]
    outputs: list[int]
    slots: Ints | None = None  # for each token, its adapter's slot times the sign of its bank
    near_mask: NDArray[np.uint16] | None = None  # for the layers that have a sliding window
    steering: Mapping[int, Floats] = {}  # by layer: what is added to each token's row
    taps: bool = False  # every layer's output is wanted, for the outputs
    # If its rows and masks are flat, and the very arrays of an earlier layout: the ranges that have changed since.
    changed: Sequence[tuple[int, int]] = ()

    @property
    def banks(self) -> list[int]:
        """The signs of those that it needs."""
        return (
            [] if self.slots is None else [sign for sign in (TRAINED, FILES) if (sign * self.slots > 0).any()]
        )


def lay_out(chunks: Sequence[Chunk], row_lists: bool, step: int) -> Layout:
    """`row_lists` says whether the device can gather cells; if not, attention spans a window of the pool."""
    cells = list(map(cells_of, chunks))
    counts = [len(chunk.tokens) for chunk in chunks]
    columns: list[Any]  # for each chunk, where its slots lie in the mask
    rows: Ints | None
    if not row_lists:
        first = min(int(own.min()) for own in cells) // step * step
        shape = Shape(1, padded(max(int(own.max()) for own in cells) + 1 - first, step), first)
        rows, columns = None, [own - first for own in cells]
    elif (equal := min(counts) == max(counts)) or max(counts) <= SHORT_PASS:
        rows = _row_lists(cells, step) if equal else _row_lists(cells, step).repeat(counts, axis=0)
        shape, columns = Shape(*rows.shape), [slice(len(own)) for own in cells]
    else:  # ragged prefills: one slice over all their cells keeps the fast tiled kernel
        union = np.unique(np.concatenate(cells))
        rows = _row_lists([union], step)
        shape, columns = Shape(*rows.shape), [np.searchsorted(union, own) for own in cells]

    mask = np.full((sum(counts), shape.width), HIDDEN)
    outputs: list[int] = []
    offset = 0
    for chunk, count, where in zip(chunks, counts, columns, strict=True):
        mask[offset : offset + count, where] = _mask(chunk)
        outputs += [offset + index for index in chunk.outputs]
        offset += count
    return Layout(
        shape,
        np.concatenate([chunk.tokens for chunk in chunks]),
        np.concatenate([chunk.positions for chunk in chunks], dtype=np.int32),
        np.concatenate([own[c.start :] for c, own in zip(chunks, cells, strict=True)], dtype=np.int64),
        rows,
        mask,
        outputs,
    )


def addends(chunks: Sequence[Chunk], size: int) -> dict[int, Floats]:
    """For a layout's `steering`."""
    layers = sorted({layer for chunk in chunks if chunk.steering for layer in chunk.steering.layers})
    rows, low = np.zeros((len(layers), sum(len(chunk.tokens) for chunk in chunks), size), np.float32), 0
    for chunk in chunks:
        for layer, values in chunk.steering.layers.items() if chunk.steering else ():
            rows[layers.index(layer), low : low + len(chunk.tokens)] = values
        low += len(chunk.tokens)
    return dict(zip(layers, rows, strict=True))


def cells_of(chunk: Chunk) -> Ints:
    return (chunk.pages[:, None] * PAGE_SIZE + _OFFSETS).ravel()[: chunk.start + len(chunk.tokens)]


def within_window(layout: Layout, positions: Ints, window: int) -> NDArray[np.uint16]:
    """Its mask, without the cells whose `positions` lie `window` or more behind a token's."""
    slices, width, first = layout.shape
    seen = positions[None, first : first + width] if layout.rows is None else positions[layout.rows]
    behind = layout.positions.reshape(slices, -1, 1) - seen[:, None]
    return np.where(behind.reshape(layout.mask.shape) < window, layout.mask, HIDDEN)


def padded(width: int, step: int) -> int:
    return -(-width // step) * step


def _row_lists(cells: list[Ints], step: int) -> Ints:
    rows = np.full((len(cells), padded(max(map(len, cells)), step)), -1, np.int32)
    for row, own in zip(rows, cells, strict=True):
        row[: len(own)] = own
    return rows


def _mask(chunk: Chunk) -> NDArray[np.uint16] | int:
    count = len(chunk.tokens)
    if chunk.mask is not None:
        return np.where(chunk.mask, np.uint16(0), HIDDEN)
    if count == 1 and not chunk.hidden:
        return 0
    mask = np.zeros((count, chunk.start + count), np.uint16)
    mask[:, chunk.start :][~np.tri(count, dtype=bool)] = HIDDEN
    for low, high in chunk.hidden:
        mask[:, low:high] = HIDDEN
    return mask
