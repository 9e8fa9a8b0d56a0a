"""Keeps track of a hybrid model's recurrent states, and plans the replays that rebuild missing ones.

A recurrent layer sums up all earlier tokens in one state. A chunk therefore needs the state that follows the
token before it. Every write to a KV cell gets a *stamp*, and a state is known by the stamp of its last token.
So whoever shares a page also shares its states, and nothing above the backend has to own one.

The states lie in the rows of llama.cpp's recurrent cache. A decode of n chunks can read any rows, and always
writes rows 0 to n - 1. A state in one of those rows is copied elsewhere first, if it is still of use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from engine.backend.layout import cells_of
from engine.protocol.points import Edits
from engine.scheduler.work import BATCH_TOKENS, EMBEDDED, PAGE_SIZE, Chunk, pages_for, seats_for

CHECKPOINT_TOKENS = 32  # A decoded state stays as a checkpoint if its length is a multiple of this.
_DECODE_COST = 16  # A replay costs as much as so many further tokens, however short it is.


@dataclass(eq=False, slots=True)
class _State:
    stamp: int
    row: int
    length: int  # It sums up so many tokens.
    page: int  # Its last token was in this page.
    parent: "_State | None"  # A replay would start from this state.
    used: int
    lasting: bool  # It stays as a checkpoint once a chunk has gone on from it.


class Replay(NamedTuple):
    """Chunks of one length that run again, only for their states. They all have this adapter."""

    chunks: list[Chunk]
    variant: Any


class States:
    """`copy` copies one row to another. The row after the last slot stays zero, for chunks that begin a text."""

    def __init__(self, slots: int, cells: int, copy: Callable[[int, int], None]) -> None:
        self.slots = slots
        self.replayed = 0  # This counts the tokens of all replays.
        self._copy = copy
        self._states: dict[int, _State] = {}
        self._rows: list[_State | None] = [None] * slots
        self._pinned: set[_State | None] = set()  # Chunks that wait for a replay need these.
        self._parents: list[_State | None] = []  # The states of the decode under way will have these.
        self._clock = self._last_stamp = 0
        self._stamps = np.zeros(cells, np.int64)
        self._copied = np.zeros(cells, bool)  # Another cell may have the same stamp.
        # A replay needs these for each cell: the token, its kernel, its vector, and its adapter and edits.
        self._tokens, self._tiled = np.zeros(cells, np.int32), np.zeros(cells, bool)
        self._vectors, self._wirings = np.full((2, cells), None)

    @property
    def pages(self) -> list[int]:
        """For each state, the page that held its last token."""
        return sorted(state.page for state in self._states.values())

    def next_replay(self, chunks: Sequence[Chunk]) -> Replay | None:
        """Returns what to run next, or None once all the chunks have their states."""
        if all(not chunk.start or self._stamp(chunk, chunk.start) in self._states for chunk in chunks):
            self._pinned = set()
            return None
        nearest = [self._nearest(chunk) for chunk in chunks]
        steps = [
            self._step(chunk, length) if (length := state.length if state else 0) < chunk.start else None
            for chunk, state in zip(chunks, nearest, strict=True)
        ]
        first, variant = next(filter(None, steps))
        group = {self._end_stamp(first): first}  # Forks share a replay.
        for chunk, own in filter(None, steps):
            alike = len(chunk.tokens) == len(first.tokens) and own == variant
            apart = first.tiled or first.vectors or chunk.tiled or chunk.vectors
            if alike and not apart and (len(group) + 1) * len(first.tokens) <= BATCH_TOKENS:
                group.setdefault(self._end_stamp(chunk), chunk)
        pairs = zip(steps, nearest, strict=True)
        self._pinned = {state for step, state in pairs if not (step and self._end_stamp(step[0]) in group)}
        self.replayed += len(group) * len(first.tokens)
        return Replay(list(group.values()), variant)

    def note_inputs(self, chunks: Sequence[Chunk], variants: Sequence[Any]) -> None:
        """Stamps the cells that the chunks are about to write, and drops the states of what those held."""
        for chunk, variant in zip(chunks, variants, strict=True):
            if chunk.again:
                continue
            count = len(chunk.tokens)
            cells: Any = _cell(chunk, chunk.start) if count == 1 else cells_of(chunk)[chunk.start :]
            cells = slice(cells, cells + 1) if count == 1 else cells
            for stamp in self._states.keys() & self._stamps[cells][~self._copied[cells]].tolist():
                self._drop(self._states[stamp])
            self._copied[cells] = False
            self._stamps[cells] = range(self._last_stamp + 1, self._last_stamp + 1 + count)
            self._last_stamp += count
            self._tokens[cells], self._tiled[cells] = chunk.tokens, chunk.is_tiled
            self._vectors[cells] = chunk.vectors or None
            self._wirings[cells] = _Wiring(variant, chunk.edits) if variant or chunk.edits else None

    def begin(self, chunks: Sequence[Chunk]) -> list[int]:
        """Clears the rows that a decode of these chunks will write. Returns the row that each chunk reads."""
        assert len(chunks) <= seats_for(self.slots)
        self._clock += 1
        sources = [self._states[self._stamp(chunk, chunk.start)] if chunk.start else None for chunk in chunks]
        rows = [state.row if state else self.slots for state in sources]
        seen: set[_State] = set()
        for chunk, state in zip(chunks, sources, strict=True):
            if state:  # Forks come back to their state, and so does a pass whose drafts may be rejected.
                state.lasting |= state in seen or len(chunk.outputs) > 1
                state.used = self._clock
                seen.add(state)
        self._parents = [state if not state or state.lasting else state.parent for state in sources]
        for state in seen:
            if not (state.lasting or state in self._pinned):
                self._drop(state)
        for state in filter(None, self._rows[: len(chunks)]):
            self._move_out(state, len(chunks), rows)
        return rows

    def finish(self, chunks: Sequence[Chunk]) -> None:
        """Notes the states that the decode has written."""
        for row, (chunk, parent) in enumerate(zip(chunks, self._parents, strict=True)):
            if (stamp := self._end_stamp(chunk)) in self._states:
                continue
            length = chunk.start + len(chunk.tokens)
            lasting = chunk.again or len(chunk.tokens) > 1 or not length % CHECKPOINT_TOKENS
            page = chunk.pages.item((length - 1) // PAGE_SIZE)
            self._states[stamp] = self._rows[row] = _State(
                stamp, row, length, page, parent, self._clock, lasting
            )

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        for source, target, count in moves:
            self._copied[source : source + count] = True
            for array in (
                self._stamps,
                self._copied,
                self._tokens,
                self._tiled,
                self._vectors,
                self._wirings,
            ):
                array[target : target + count] = array[source : source + count]

    def forget(self, pages: Sequence[int]) -> list[int]:
        """Forgets the cells of these pages, and all states whose cells are gone. Returns the free rows."""
        self._stamps.reshape(-1, PAGE_SIZE)[list(pages)] = 0
        for array in (self._vectors, self._wirings):
            array.reshape(-1, PAGE_SIZE)[list(pages)] = None
        states = list(self._states.values())
        for state, lives in zip(states, np.isin(list(self._states), self._stamps), strict=True):
            if not lives:
                self._drop(state)
        return [row for row, state in enumerate(self._rows) if not state]

    def _stamp(self, chunk: Chunk, length: int) -> int:
        stamp: int = self._stamps.item(_cell(chunk, length - 1))
        return stamp

    def _end_stamp(self, chunk: Chunk) -> int:
        return self._stamp(chunk, chunk.start + len(chunk.tokens))

    def _nearest(self, chunk: Chunk) -> _State | None:
        """Returns the latest state that the tokens before a chunk have."""
        stamps = self._stamps[cells_of(chunk)[: chunk.start]]
        found = np.isin(stamps, list(self._states)).nonzero()[0]
        return self._states[stamps.item(found[-1])] if len(found) else None

    def _step(self, chunk: Chunk, low: int) -> tuple[Chunk, Any]:
        """Returns the replay's next chunk, which begins at slot `low`, and its adapter."""
        # A long replay leaves a checkpoint near its end, since a second rewind often follows the first.
        near = (chunk.start - 1) // CHECKPOINT_TOKENS * CHECKPOINT_TOKENS
        high = min(near if near - low >= CHECKPOINT_TOKENS else chunk.start, low + BATCH_TOKENS)
        cells = cells_of(chunk)[low:high]
        tokens, tiled, wirings = self._tokens[cells], self._tiled[cells], self._wirings[cells]
        differs = (
            (tiled != tiled[0]) | (wirings != wirings[0]) | ((tokens == EMBEDDED) != (tokens[0] == EMBEDDED))
        )
        count, wiring = int(differs.argmax()) or len(cells), wirings[0] or _Wiring(None, ())
        replay = Chunk(
            chunk.pages[: pages_for(low + count)],
            low,
            tokens[:count],
            np.arange(low, low + count, dtype=np.int32),
            vectors=self._vectors[cells[:count]].tolist() if tokens[0] == EMBEDDED else None,
            edits=wiring.edits,
            tiled=bool(tiled[0]),
            again=True,
        )
        return replay, wiring.variant

    def _worth(self, state: _State | None) -> float:
        """A state is worth more if it would take longer to rebuild, and if it was used more recently."""
        if not state:
            return 0
        while state.parent and self._states.get(state.parent.stamp) is not state.parent:
            state.parent = state.parent.parent
        tokens = state.length - (state.parent.length if state.parent else 0)
        return np.inf if state in self._pinned else (tokens + _DECODE_COST) / (self._clock - state.used + 1)

    def _move_out(self, state: _State, written: int, read: list[int]) -> None:
        """Copies a state to a row that the decode leaves alone, or drops it if all those are worth more."""
        seats = seats_for(self.slots)
        # Rows past the seats come first, since no decode overwrites them.
        rows = [row for row in (*range(seats, self.slots), *range(written, seats)) if row not in read]
        worth, place = min(
            ((self._worth(self._rows[row]), place) for place, row in enumerate(rows)), default=(np.inf, 0)
        )
        if worth > self._worth(state):
            self._drop(state)
            return
        if other := self._rows[row := rows[place]]:
            self._drop(other)
        self._copy(state.row, row)
        self._rows[state.row], self._rows[row], state.row = None, state, row

    def _drop(self, state: _State) -> None:
        del self._states[state.stamp]
        self._rows[state.row] = None


@dataclass(frozen=True, slots=True)
class _Wiring:
    variant: Any  # This is an adapter's weights and a seed, or None.
    edits: Edits


def _cell(chunk: Chunk, slot: int) -> int:
    page: int = chunk.pages.item(slot // PAGE_SIZE)
    return page * PAGE_SIZE + slot % PAGE_SIZE
