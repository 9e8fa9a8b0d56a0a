"""Lays out a batch of decode steps by patching the last layout, so the cost does not grow with a context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.backend.layout import HIDDEN, Layout, Shape, Window, cells_of, padded
from engine.scheduler.work import PAGE_SIZE, Chunk, Ints


@dataclass(slots=True)
class _Slice:
    chunk: Chunk  # The slice was last laid out for this chunk.
    far: int | None = 0  # This many leading slots are outside the window. None means positions do not rise.


class Steps:
    """Keeps the last layout. `positions` has each cell's position, if the model has a `window`."""

    def __init__(self, window: Window | None, positions: Ints) -> None:
        self._window, self._positions = window, positions
        self._slices: list[_Slice | None] = []
        self._resize(Shape(0, 0))

    @staticmethod
    def fit(chunks: Sequence[Chunk]) -> bool:
        return all(len(chunk.tokens) == 1 and chunk.mask is None and not chunk.tiled for chunk in chunks)

    def note_other_writes(self) -> None:
        if self._window:
            self._slices = [None] * len(self._slices)

    def lay_out(self, chunks: Sequence[Chunk], step: int) -> Layout:
        width = padded(max([chunk.start for chunk in chunks]) + 1, step)
        if (len(chunks), width) != self._shape[:2]:
            self._resize(Shape(len(chunks), width))
        changed: list[tuple[int, int]] = []
        cells, tokens, positions, outputs = [], [], [], []
        for index, chunk in enumerate(chunks):
            page, offset = divmod(chunk.start, PAGE_SIZE)
            cells.append(cell := chunk.pages.item(page) * PAGE_SIZE + offset)
            tokens.append(chunk.tokens.item())
            positions.append(chunk.positions.item())
            if chunk.outputs:
                outputs.append(index)
            if self._window:
                self._positions[cell] = positions[-1]
            own = self._slices[index]
            if own and own.far is not None and self._continues(own.chunk, chunk):
                self._extend(own, index * width, chunk, cell, changed)
            else:
                self._rewrite(index, chunk)
                changed.append((index * width, (index + 1) * width))
        return Layout(
            self._shape,
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(cells, np.int64),
            self._rows,
            self._mask,
            outputs,
            near_mask=self._near_mask,
            changed=changed,
        )

    def _resize(self, shape: Shape) -> None:
        self._shape, self._slices = shape, [None] * shape.slices
        self._rows = np.empty(shape.slices * shape.width, np.int32)
        self._mask = np.empty(len(self._rows), np.uint16)
        self._near_mask = np.empty_like(self._mask) if self._window else None

    def _continues(self, last: Chunk, chunk: Chunk) -> bool:
        if chunk.start != last.start + 1 or chunk.hidden != last.hidden:
            return False
        if self._window and chunk.positions.item() < last.positions.item():
            return False
        return chunk.pages is last.pages or chunk.pages.tobytes().startswith(last.pages.tobytes())

    def _extend(
        self, own: _Slice, first: int, chunk: Chunk, cell: int, changed: list[tuple[int, int]]
    ) -> None:
        own.chunk, column = chunk, first + chunk.start
        self._rows[column], self._mask[column] = cell, 0
        changed.append((column, column + 1))
        if self._window and self._near_mask is not None and own.far is not None:
            self._near_mask[column], low = 0, first + own.far
            start = self._window.start(chunk.positions.item())
            while self._positions[self._rows[first + own.far]] < start:
                self._near_mask[first + own.far] = HIDDEN
                own.far += 1
            if first + own.far > low:
                changed.append((low, first + own.far))

    def _rewrite(self, index: int, chunk: Chunk) -> None:
        cells, part = cells_of(chunk), slice(index * self._shape.width, (index + 1) * self._shape.width)
        rows, mask = self._rows[part], self._mask[part]
        rows[: len(cells)], rows[len(cells) :] = cells, -1
        mask[: len(cells)], mask[len(cells) :] = 0, HIDDEN
        for low, high in chunk.hidden:
            mask[low:high] = HIDDEN
        self._slices[index] = own = _Slice(chunk)
        if self._window and self._near_mask is not None:
            positions = self._positions[cells]
            far = positions < self._window.start(chunk.positions.item())
            self._near_mask[part] = mask
            self._near_mask[part][: len(cells)][far] = HIDDEN
            own.far = int(far.sum()) if (positions[1:] >= positions[:-1]).all() else None
