"""Holds a context's patches and steering, and the numbers that they put into passes."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
from blake3 import blake3

from engine.protocol.patches import ONWARDS, Patch, PatchSpans, steering_edits
from engine.protocol.points import Edits, Point
from engine.resources.memory_allowance import Charge

MAX_SPANS = 16_384  # The patches of one context can have so many spans together.

Site = tuple[Point, int, int | None]  # This is a point, a layer, and the head if the point is `z`.


def name_of(content: bytes) -> int:
    """Returns a hash that is small enough for every reader of JSON."""
    return int.from_bytes(blake3(content).digest(7)) >> 3


@dataclass(eq=False, slots=True, weakref_slot=True)
class Values:
    """Float32 numbers that a patch or an input holds."""

    name: int
    data: bytes
    charge: Charge


@dataclass(frozen=True)
class Steering:
    """The edits that add vectors to the outputs of some layers. `name` is a hash of them."""

    name: int
    edits: Edits = field(compare=False)

    @staticmethod
    def changed(earlier: "Steering | None", layer: int, vector: bytes | None) -> "Steering | None":
        """Returns `earlier` with that layer's vector replaced, or removed."""
        kept = [edit for edit in (earlier.edits if earlier else ()) if edit.layer != layer]
        edits = sorted([*kept, *(steering_edits([layer], vector) if vector else ())], key=lambda e: e.layer)
        return Steering(name_of(msgspec.msgpack.encode(edits)), tuple(edits)) if edits else None


class Applied(NamedTuple):
    """A patch with its values. `name` is a hash of both."""

    name: int
    patch: Patch
    values: Values

    @classmethod
    def of(cls, patch: Patch, values: Values) -> "Applied":
        return cls(name_of(msgspec.msgpack.encode(patch)), patch, values)

    def within(self, spans: PatchSpans) -> "tuple[Applied, ...]":
        """Returns the same patch on other spans, or nothing if there are none."""
        if spans == self.patch.spans:
            return (self,)
        return (self.of(msgspec.structs.replace(self.patch, spans=spans), self.values),) if spans else ()


def edits_of(patches: Iterable[Applied], positions: Sequence[int]) -> Edits:
    return tuple(filter(None, (each.patch.edit(each.values.data, positions) for each in patches)))


def spans_of(positions: Sequence[int], has_rows: bool) -> PatchSpans:
    """Returns the spans in which position `positions[i]` gets row `i`. If one is listed twice, its last row wins."""
    if isinstance(positions, range) and positions.step == 1:
        return _joined([(positions.start, positions.stop, 0)], has_rows)
    rows = {position: row * has_rows for row, position in enumerate(positions)}
    return _joined(((position, position + 1, rows[position]) for position in sorted(rows)), has_rows)


def _joined(pieces: Iterable[tuple[int, int, int]], has_rows: bool) -> PatchSpans:
    spans: list[tuple[int, int, int]] = []
    for start, end, row in pieces:
        if spans and spans[-1][1] == start and row == spans[-1][2] + (start - spans[-1][0]) * has_rows:
            start, _, row = spans.pop()
        if start < end:
            spans.append((start, end, row))
    return tuple(spans)


def _without(patch: Patch, holes: PatchSpans) -> tuple[PatchSpans, int]:
    """Returns the patch's spans outside the holes, and the first position that it has lost."""
    kept, lost, has_rows = [], ONWARDS, bool(patch.row_bytes)
    for start, end, row in patch.spans:
        low, index = start, bisect_right(holes, start, key=lambda hole: hole[1])
        while index < len(holes) and holes[index][0] < end:
            lost = min(lost, max(holes[index][0], start))
            kept.append((low, holes[index][0], row + (low - start) * has_rows))
            low, index = holes[index][1], index + 1
        kept.append((low, end, row + (low - start) * has_rows))
    return tuple(span for span in kept if span[0] < span[1]), lost


class Patches:
    """The patches of a context. No two overlap. It never changes, so forks share it."""

    def __init__(self, sites: Mapping[Site, tuple[Applied, ...]] | None = None) -> None:
        self._sites = {site: found for site, found in (sites or {}).items() if found}
        check_spans(sum(len(each.patch.spans) for each in self))
        self.start = min((each.patch.spans[0][0] for each in self), default=ONWARDS)

    def __iter__(self) -> Iterator[Applied]:
        return (each for found in self._sites.values() for each in found)

    def __bool__(self) -> bool:
        return bool(self._sites)

    @cached_property
    def end(self) -> int:
        """From this position on, all tokens have the same patches."""
        lasts = (each.patch.spans[-1] for each in self)
        return max((start if end == ONWARDS else end for start, end, _ in lasts), default=0)

    def reaching(self, position: int) -> list[Applied]:
        """Returns the patches that cover this position or a later one."""
        return [each for each in self if each.patch.end > position]

    def changed(self, spans: PatchSpans, new: Mapping[Site, Applied | None]) -> "tuple[Patches, int]":
        """Replaces what the sites have within the spans. Also returns the first position that may differ."""
        sites, first = dict(self._sites), ONWARDS
        for site, added in new.items():
            old = sites.get(site, ())
            if added and any(each.name == added.name for each in old):
                continue
            kept: list[Applied] = []
            for each in old:
                left, lost = _without(each.patch, spans)
                kept += each.within(left)
                first = min(first, lost)
            sites[site] = (*kept, added) if added else tuple(kept)
            first = min(first, spans[0][0]) if added else first
        return Patches(sites), first

    def cut(self, length: int) -> "Patches":
        """Returns the patches after a rewind. One that holds for later tokens then holds from `length` on."""
        if length >= self.end:
            return self

        def clipped(each: Applied) -> tuple[Applied, ...]:
            patch = each.patch
            spans = [(start, min(end, length), row) for start, end, row in patch.spans]
            spans += [(length, ONWARDS, 0)] * (patch.end == ONWARDS)
            return each.within(_joined(spans, bool(patch.row_bytes)))

        sites = self._sites.items()
        return Patches({site: tuple(new for each in found for new in clipped(each)) for site, found in sites})


def check_spans(count: int) -> None:
    if count > MAX_SPANS:
        raise ValueError(
            f"a context can have {MAX_SPANS:,} patches, where each layer, head and range of positions counts as one"
        )


NO_PATCHES = Patches()
