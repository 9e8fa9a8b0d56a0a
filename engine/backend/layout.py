"""Turns the chunks of a batch into attention's row lists and masks. A cell is one KV slot of the pool."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.protocol.points import Point
from engine.scheduler.scheduler import SHORT_PASS
from engine.scheduler.work import PAGE_SIZE, TILE, Chunk, Floats, Ints

# A steady width lets llama.cpp reuse its graph. GPU kernels need the larger step. On the CPU every head of
# every token scans the padding too, so the smaller one saves about 2% of a wide batch.
GPU_STEP, CPU_STEP = 256, 64
HIDDEN = np.uint16(0xFC00)  # minus infinity in half precision
_OFFSETS = np.arange(PAGE_SIZE, dtype=np.int32)
TRAINED, FILES = 1, -1  # These signs tell the two banks of adapters apart.

Site = tuple[Point, int]  # This is a point of one layer.


class Shape(NamedTuple):
    """The batch's tokens attend in `slices` equal groups. Each group attends to `width` columns."""

    slices: int
    width: int
    first_cell: int = 0
    padding: int = 0  # So many empty queries follow the tokens, so that ggml takes its tiled kernel.


class Window(NamedTuple):
    """A query sees the last `size` positions. If it is `chunked`, it sees back to a multiple of that size."""

    size: int
    chunked: bool = False

    def start(self, positions: Any) -> Any:
        """Returns the first position that a query at each of these positions sees."""
        return positions - (positions % self.size if self.chunked else self.size - 1)


@dataclass(slots=True)
class Tap:
    """What a batch does at one site. Each token's activations `x` become `x * keep + addend`."""

    keep: Floats | None = None
    addend: Floats | None = None
    rows: list[int] = field(default_factory=list)  # The results of these tokens are copied out.


class Layout(NamedTuple):
    shape: Shape
    tokens: Ints
    positions: Ints
    write_cells: NDArray[np.int64]
    # `rows[slice, column]` is a cell, or -1 for padding. Without rows, column j is cell `first_cell + j`.
    rows: Ints | None
    mask: NDArray[np.uint16]  # [token, column]
    outputs: list[int]
    slots: Ints | None = None  # Each token has its adapter's slot here, times the sign of that bank.
    near_mask: NDArray[np.uint16] | None = None  # The layers with a sliding window use this mask.
    taps: Mapping[Site, Tap] = {}  # They are in the model's order.
    headless: bool = False  # If this is true, `outputs` pass through all layers, but get no logits.
    # A decode step reuses the flat rows and masks of an earlier layout. These ranges of them have changed.
    changed: Sequence[tuple[int, int]] = ()
    temperatures: Floats | None = None  # Some models scale each token's queries by its entry here.
    factors: Floats | None = None  # These are LongRoPE's.
    picks_kernel: bool = False  # If this is true, the size of a slice selects its kernel.
    inverse_temperatures: Floats | None = None  # If each output has one here, the device reduces the logits.

    @property
    def serves_outputs(self) -> bool:
        """Returns whether `of_outputs` would change neither the queries nor their kernel."""
        count, shape = len(self.tokens), self.shape
        return count == (len(self.outputs) or 1) and count // shape.slices + shape.padding < TILE

    @property
    def kept(self) -> list[int]:
        """Returns the tokens that llama.cpp takes through the whole model. It needs at least one."""
        return self.outputs or [len(self.tokens) - 1]

    @property
    def wiring(self) -> object:
        """Returns all about the taps and the head that shapes a graph."""
        taps = [
            (site, tap.keep is None, tap.addend is None, len(tap.rows)) for site, tap in self.taps.items()
        ]
        return taps, self.headless, self.inverse_temperatures is None

    @property
    def may_overflow(self) -> bool:
        return bool(self.banks) or any(tap.addend is not None for tap in self.taps.values())

    @property
    def banks(self) -> list[int]:
        """Returns the signs of the adapter banks that this layout uses."""
        slots = self.slots
        return [] if slots is None else [sign for sign in (TRAINED, FILES) if (sign * slots > 0).any()]


def lay_out(
    chunks: Sequence[Chunk],
    row_lists: bool,
    step: int,
    picks_kernel: bool = False,
    most_rows: float = math.inf,
) -> Layout:
    """`row_lists` says whether the device can gather cells. If not, attention spans a window of the pool.

    With `picks_kernel`, each slice is one context in token order, and its size selects the kernel. A tiled
    chunk gets its kernel only if it is alone.

    If the row lists would have more than `most_rows` entries in all, the chunks share one list of all their cells.
    """
    cells = list(map(cells_of, chunks))
    counts = [len(chunk.tokens) for chunk in chunks]
    columns: list[Any]  # For each chunk, this says which columns of the mask are its slots.
    rows: Ints | None
    if not row_lists:
        first = min(int(own.min()) for own in cells) // step * step
        shape = Shape(1, padded(max(int(own.max()) for own in cells) + 1 - first, step), first)
        rows, columns = None, [own - first for own in cells]
    elif picks_kernel:
        tiled, common = len(chunks) == 1 and chunks[0].is_tiled, math.gcd(*counts)
        size = common if tiled else max(size for size in range(1, min(common + 1, TILE)) if not common % size)
        rows = _row_lists(cells, step).repeat([count // size for count in counts], axis=0)
        shape = Shape(len(rows), rows.shape[1], 0, max(TILE - size, 0) * tiled)
        columns = [slice(len(own)) for own in cells]
    elif _may_have_own_lists(chunks, step, most_rows):
        equal = min(counts) == max(counts)
        rows = _row_lists(cells, step) if equal else _row_lists(cells, step).repeat(counts, axis=0)
        shape, columns = Shape(*rows.shape), [slice(len(own)) for own in cells]
    else:  # For prefills of unequal length, one slice over all their cells keeps the fast tiled kernel.
        used = np.bincount(np.concatenate(cells)) > 0
        rows, places = _row_lists([used.nonzero()[0].astype(np.int32)], step), used.cumsum() - 1
        shape, columns = Shape(*rows.shape), [places[own] for own in cells]

    mask = np.full((sum(counts), shape.width), HIDDEN)
    outputs: list[int] = []
    offset = 0
    for chunk, count, where in zip(chunks, counts, columns, strict=True):
        mask[offset : offset + count, where] = _mask(chunk)
        outputs += [offset + index for index in chunk.outputs]
        offset += count
    tokens = np.concatenate([chunk.tokens for chunk in chunks])
    positions = np.concatenate([chunk.positions for chunk in chunks], dtype=np.int32)
    written = np.concatenate([own[c.start :] for c, own in zip(chunks, cells, strict=True)], dtype=np.int64)
    return Layout(shape, tokens, positions, written, rows, mask, outputs, picks_kernel=picks_kernel)


def width_of(chunks: Sequence[Chunk], step: int) -> int:
    """Returns the length of the chunks' row lists, if each has its own."""
    return padded(max([chunk.start + len(chunk.tokens) for chunk in chunks]), step)


def _may_have_own_lists(chunks: Sequence[Chunk], step: int, most_rows: float) -> bool:
    counts = [len(chunk.tokens) for chunk in chunks]
    if not (equal := min(counts) == max(counts)) and max(counts) > SHORT_PASS:
        return False
    # `of_outputs` gives each output a list, unless the whole batch has just one.
    lists = sum(chunk.most_rows for chunk in chunks) if equal else sum(counts)
    return len(chunks) == 1 or lists * width_of(chunks, step) <= most_rows


def cells_of(chunk: Chunk) -> Ints:
    return (chunk.pages[:, None] * PAGE_SIZE + _OFFSETS).ravel()[: chunk.start + len(chunk.tokens)]


def biases(layout: Layout, chunk: Chunk, tokens: Ints, near: bool) -> NDArray[np.float16]:
    """Returns the mask of some tokens of one chunk, by token and slot. With `near`, it is the window's."""
    (slices, width, first, _), cells = layout.shape, cells_of(chunk)
    columns: Any = cells - first
    if layout.rows is not None:
        row = layout.rows.reshape(slices, width)[tokens[0] // (len(layout.tokens) // slices)]
        in_order = np.array_equal(row[: len(cells)], cells)
        columns = slice(len(cells)) if in_order else np.searchsorted(row[row >= 0], cells)
    mask = layout.near_mask if near and layout.near_mask is not None else layout.mask
    return mask.reshape(-1, width)[tokens][:, columns].view(np.float16)


def with_distances(layout: Layout, positions: Ints, window: Window | None, alibi: bool) -> Layout:
    """Applies ALiBi's biases to the mask, and makes the mask of the window. `positions` has each cell's."""
    slices, width, first, _ = layout.shape
    keys = (positions[None, first : first + width] if layout.rows is None else positions[layout.rows])[
        :, None
    ]
    queries, mask = layout.positions.reshape(slices, -1, 1), layout.mask
    if alibi:
        with np.errstate(
            over="ignore"
        ):  # As in llama.cpp, a key that is too far for half precision is hidden.
            distances = (-np.abs(queries - keys)).astype(np.float16).view(np.uint16)
        mask = np.where(mask == HIDDEN, HIDDEN, distances.reshape(mask.shape))
    near = np.where((keys >= window.start(queries)).reshape(mask.shape), mask, HIDDEN) if window else None
    return layout._replace(mask=mask, near_mask=near)


def of_outputs(layout: Layout) -> Layout:
    """Returns the attention of the tokens with outputs, for layers that store no KV and so skip the others.

    Where that selects the kernel, each of those tokens is a slice of its own, to take the same one in every batch.
    """
    slices, width, first, _ = layout.shape
    picked = np.array(layout.kept)
    rows, near = layout.rows, layout.near_mask
    if rows is not None and (slices > 1 or layout.picks_kernel):
        rows = rows.reshape(slices, width)[picked // (len(layout.tokens) // slices)]
    elif rows is not None:
        rows = rows.reshape(1, width)
    return layout._replace(
        shape=Shape(1 if rows is None else len(rows), width, first),
        tokens=layout.tokens[picked],
        rows=rows,
        mask=layout.mask.reshape(-1, width)[picked],
        near_mask=None if near is None else near.reshape(-1, width)[picked],
    )


def with_padding(layout: Layout) -> Layout:
    """Gives the masks a row for each empty query, which sees nothing."""
    rows = (0, layout.shape.padding), (0, 0)
    near = None if layout.near_mask is None else np.pad(layout.near_mask, rows, constant_values=HIDDEN)
    return layout._replace(mask=np.pad(layout.mask, rows, constant_values=HIDDEN), near_mask=near)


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
