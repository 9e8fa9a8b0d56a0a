"""Turns the edits and reads of a batch's chunks into taps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engine.backend.layout import Site, Tap
from engine.protocol.points import POINTS, Edit, Edits, PointShapes
from engine.scheduler.work import Chunk, Ints, Read


class Part(NamedTuple):
    """What one chunk gives to a read."""

    read: Read
    chunk: Chunk
    entries: Ints  # These index the read's positions.
    tokens: Ints  # For each entry, this is the token's index in the batch.


def check_edits(edits: Edits, points: PointShapes) -> None:
    """Raises ValueError for an edit that does not fit a model with these points."""
    for edit in edits:
        where = f"{edit.point} of layer {edit.layer}"
        if edit.point == "pattern" or not (shape := points.get(edit.point, {}).get(edit.layer)):
            raise ValueError(f"this model cannot change {where}")
        if edit.heads is not None:
            if edit.point != "z" or not _are_indices(edit.heads, shape[0]):
                raise ValueError(f"{where} does not have those heads, or one is listed twice")
            shape = len(edit.heads), shape[1]
        if edit.positions is not None and not _are_indices(edit.positions, 2**31):
            raise ValueError(f"the positions for {where} must differ, and must not be negative")
        width = math.prod(shape)
        if len(edit.values) not in (4, 4 * width, 4 * width * len(edit.positions or [0])):
            raise ValueError(
                f"{len(edit.values) // 4} values do not fit {where}, where a position has {width}"
            )
        if not np.isfinite(np.frombuffer(edit.values, "<f4")).all():
            raise ValueError(f"the values for {where} must be finite")


def _are_indices(numbers: Sequence[int], end: int) -> bool:
    return bool(numbers) and min(numbers) >= 0 and max(numbers) < end and len(set(numbers)) == len(numbers)


def parts_of(chunks: Sequence[Chunk]) -> list[Part]:
    parts = []
    for chunk, first in _with_offsets(chunks):
        for read in chunk.reads:
            entries, inputs = _matches(read.positions, chunk.positions)
            if len(entries):
                parts.append(Part(read, chunk, entries, first + inputs))
    return parts


def taps_of(chunks: Sequence[Chunk], parts: list[Part], points: PointShapes) -> dict[Site, Tap]:
    """Returns the taps in the model's order. An edit that misses the batch's positions needs none."""
    taps: dict[Site, Tap] = defaultdict(Tap)
    count = sum(len(chunk.tokens) for chunk in chunks)
    for chunk, first in _with_offsets(chunks):
        for edit in sorted(chunk.edits, key=lambda edit: not edit.adds):
            entries, inputs = None, np.arange(len(chunk.tokens), dtype=np.int32)
            if edit.positions is not None:
                entries, inputs = _matches(np.array(edit.positions, np.int32), chunk.positions)
            if len(inputs):
                shape = points[edit.point][edit.layer]
                _enter(taps[edit.point, edit.layer], edit, entries, first + inputs, (count, *shape))
    rows: dict[Site, set[int]] = defaultdict(set)
    for part in parts:
        for layer in part.read.layers:
            rows[part.read.point, layer].update(part.tokens.tolist())
    for site, tokens in rows.items():
        taps[site].rows = sorted(tokens)
    return dict(sorted(taps.items(), key=lambda item: (item[0][1], POINTS.index(item[0][0]))))


def _enter(tap: Tap, edit: Edit, entries: Ints | None, tokens: Ints, shape: tuple[int, ...]) -> None:
    """Enters an edit for some tokens of the batch. `entries` are their indices among the edit's positions."""
    if tap.addend is None:  # Adding minus zero keeps every bit of every number.
        tap.addend = np.full((shape[0], math.prod(shape[1:])), -0.0, np.float32)
    where = tokens if edit.heads is None else (tokens[:, None], np.array(edit.heads))
    values = np.frombuffer(edit.values, "<f4")
    if len(values) > 1:
        values = values.reshape(-1, len(edit.heads) if edit.heads else shape[1], *shape[2:])
        values = values[entries] if len(values) > 1 else values
    if edit.adds:
        tap.addend.reshape(shape)[where] += values
        return
    if tap.keep is None:  # A point without heads needs just one factor for each token.
        tap.keep = np.ones_like(tap.addend if len(shape) > 2 else tap.addend[:, :1])
    tap.addend.reshape(shape)[where] = values
    (tap.keep.reshape(shape) if len(shape) > 2 else tap.keep)[where] = 0


def _with_offsets(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, int]]:
    """Yields each chunk with the index of its first token in the batch."""
    first = 0
    for chunk in chunks:
        yield chunk, first
        first += len(chunk.tokens)


def _matches(wanted: Ints, positions: Ints) -> tuple[Ints, Ints]:
    """Returns the indices into both arrays at which they are equal. A tree of drafts repeats positions."""
    near = ((wanted >= positions.min()) & (wanted <= positions.max())).nonzero()[0]
    entries, inputs = (wanted[near, None] == positions).nonzero()
    return near[entries].astype(np.int32), inputs.astype(np.int32)
