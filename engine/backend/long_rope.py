"""Chooses LongRoPE's factors by a text's length, and computes cells again that have the other factors.

A model with LongRoPE rotates all of a text's keys and queries by its short factors, until the text is longer
than the original context. From then on it rotates all of them by its long factors, the earlier ones too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.backend.layout import cells_of
from engine.scheduler.work import BATCH_TOKENS, EMBEDDED, PAGE_SIZE, Chunk, Floats, Mask, pages_for

# Inputs can share a chunk if they agree in their kernel, in being vectors, and in their adapter and edits.
_FIELDS = [("token", "i4"), ("position", "i4"), ("vector", "O"), ("tiled", "?"), ("wiring", "O")]


class LongRope:
    def __init__(self, original: int, short: Floats, long: Floats, cells: int) -> None:
        self.original = original  # A text of more tokens than this takes the long factors.
        self._factors = short, long
        self._long = np.zeros(cells, bool)  # This says which factors each cell was computed with.
        self._inputs = np.zeros(cells, _FIELDS)

    def is_long(self, chunk: Chunk) -> bool:
        return bool(chunk.positions.max() >= self.original) if chunk.long is None else chunk.long

    def factors(self, chunk: Chunk) -> Floats:
        return self._factors[self.is_long(chunk)]

    def replays(self, chunk: Chunk) -> Iterator[tuple[Chunk, Any]]:
        """Yields chunks, each with its adapter, that give the chunk's factors to the cells that it sees."""
        long = self.is_long(chunk)
        if (self._long.reshape(-1, PAGE_SIZE)[chunk.pages].ravel()[: chunk.start] == long).all():
            return
        cells = cells_of(chunk)[: chunk.start]
        for seen in _sights(chunk):
            while (stale := seen & (self._long[cells] != long)).any():
                low = int(stale.argmax())
                inputs = self._inputs[cells[low : low + BATCH_TOKENS]]
                embedded, wiring = inputs["token"] == EMBEDDED, inputs["wiring"][0]
                alike = stale[low : low + len(inputs)] & (embedded == embedded[0])
                alike &= (inputs["tiled"] == inputs["tiled"][0]) & [
                    each == wiring for each in inputs["wiring"]
                ]
                inputs = inputs[: int(alike.argmin()) or len(inputs)]
                high, (variant, edits) = low + len(inputs), wiring or (None, ())
                replay = Chunk(
                    chunk.pages[: pages_for(high)],
                    low,
                    inputs["token"].copy(),
                    inputs["position"].copy(),
                    np.tri(len(inputs), high, low, dtype=bool) & seen[:high],
                    vectors=inputs["vector"].tolist() if embedded[0] else None,
                    edits=edits,
                    tiled=bool(inputs["tiled"][0]),
                    long=long,
                )
                yield replay, variant
                self._long[cells[low:high]] = long

    def note_inputs(self, chunks: Sequence[Chunk], variants: Sequence[Any]) -> None:
        """Remembers what the chunks are about to write."""
        for chunk, variant in zip(chunks, variants, strict=True):
            slots = np.arange(chunk.start, chunk.start + len(chunk.tokens))
            cells, inputs = chunk.pages[slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE, self._inputs
            wirings = np.empty(1, object)
            wirings[0] = (variant, chunk.edits) if variant or chunk.edits else None
            self._long[cells] = self.is_long(chunk)
            inputs["token"][cells], inputs["position"][cells] = chunk.tokens, chunk.positions
            inputs["tiled"][cells], inputs["wiring"][cells] = chunk.is_tiled, wirings
            inputs["vector"][cells] = chunk.vectors or None

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        for source, target, count in moves:
            for array in (self._long, self._inputs):
                array[target : target + count] = array[source : source + count]

    def forget(self, pages: Sequence[int]) -> None:
        """Lets go of the adapters and vectors of these pages."""
        self._inputs.reshape(-1, PAGE_SIZE)[list(pages)] = 0


def _sights(chunk: Chunk) -> Iterator[Mask]:
    """Yields the earlier slots that each input sees. One pass may continue several texts."""
    if chunk.mask is not None:
        yield from chunk.mask[:, : chunk.start]
        return
    seen = np.ones(chunk.start, bool)
    for low, high in chunk.hidden:
        seen[low:high] = False
    yield seen
