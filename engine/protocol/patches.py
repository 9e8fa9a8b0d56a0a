"""Defines a patch as events describe it, and turns patches and steering into a pass's edits."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

from engine.protocol.points import Edit, Edits, Point

ONWARDS = 2**31 - 1  # A span with this end also covers the tokens that come later.

# Each span has its first position, its end, and the first position's row of the values. Spans are in order.
PatchSpans = tuple[tuple[int, int, int], ...]


class Patch(Struct, frozen=True):
    """Replaces a point of one layer, or one head of `z`, by the float32 numbers that `values` names.

    With a `row_bytes` of 0, every position gets all those numbers. A single number then fills the point.
    """

    point: Point
    layer: int
    head: int | None
    spans: PatchSpans
    values: int
    row_bytes: int = 0

    @property
    def end(self) -> int:
        return self.spans[-1][1] if self.spans else 0

    def covers(self, position: int) -> bool:
        return any(start <= position < end for start, end, _ in self.spans)

    def edit(self, data: bytes, positions: Sequence[int]) -> Edit | None:
        """Returns what it does to the inputs at `positions`, which must rise. `data` holds its values."""
        heads = None if self.head is None else (self.head,)
        if self.spans == ((0, ONWARDS, 0),):
            return Edit(self.point, self.layer, data, None, heads)
        covered: list[int] = []
        rows, size = [], self.row_bytes
        for start, end, row in self.spans:
            covered += (own := positions[bisect_left(positions, start) : bisect_left(positions, end)])
            rows += [row + position - start for position in own] if size else []
        if rows and (len(rows) * size != len(data) or rows != sorted(rows)):
            data = b"".join([data[row * size : (row + 1) * size] for row in rows])
        return Edit(self.point, self.layer, data, tuple(covered), heads) if covered else None


def steering_edits(layers: Sequence[int], data: bytes) -> Edits:
    """Returns the edits that add a vector to the output of each layer. `data` has one vector after another."""
    size = len(data) // max(len(layers), 1)
    vectors = (data[index * size : (index + 1) * size] for index in range(len(layers)))
    return tuple(
        Edit("resid_post", layer, each, adds=True) for layer, each in zip(layers, vectors, strict=True)
    )
