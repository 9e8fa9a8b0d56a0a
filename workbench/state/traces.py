"""What each pass took in and could see, linked to the passes that it depends on, also those of other runs."""

import weakref
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from engine.protocol.events import PassSubmitted

if TYPE_CHECKING:
    from workbench.state.branches import Branch, Token


class Write(NamedTuple):
    """One input of a pass."""

    trace: "Trace"
    row: int

    @property
    def before(self) -> "Write | None":
        """What the slot before its own held."""
        return Write(self.trace, self.row - 1) if self.row else self.trace.after

    @property
    def depth(self) -> int:
        """How many writes lead up to it, by way of `before`."""
        return self.trace.depth + self.row

    def sees(self, other: "Write") -> bool:
        """For an earlier write of its own context."""
        trace, event = self.trace, self.trace.event
        if not (event.flips or event.spans) and event.cached == trace.depth:
            return True
        slot = event.cached + other.row if other.trace is trace else trace.slot_of(other)
        return slot is not None and (slot > event.cached + self.row or not bisect_right(self.edges, slot) % 2)

    @property
    def edges(self) -> list[int]:
        """Of the ranges of slots in which its mask is not the causal one."""
        flips = self.trace.event.flips or []
        found = bisect_right(flips, self.row, key=lambda change: change[0])
        return flips[found - 1][1] if found else []


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Trace:
    event: PassSubmitted
    after: Write | None
    spans: list[tuple[Write | None, int]]  # its cached slots: the last of each stretch, and its length
    vectors: list[Write]
    depth: int
    whole: bool  # every pass that it names is known
    inputs: "list[Token | None]"
    bulks: tuple[tuple[int, int], ...] = ()  # the ranges of its rows that ran as large chunks
    steering: tuple[list[int], bytes] | None = None  # as in a recipe
    heir: "Branch | None" = None  # the last context that went on from it

    @property
    def steered(self) -> list[int]:
        """The layers to whose output a vector was added."""
        return self.steering[0] if self.steering else []

    @property
    def looks_ahead(self) -> bool:
        event = self.event
        return any(edges and edges[-1] > event.cached + row + 1 for row, edges in event.flips or ())

    def slot_of(self, write: Write) -> int | None:
        end = 0
        for last, count in self.spans:
            end += count
            if last and 0 <= last.depth - write.depth < count:
                return end - 1 - (last.depth - write.depth)
        return None


class Traces:
    """Those of one engine. Each lasts for as long as a run, or a pass that depends on it, is kept."""

    def __init__(self) -> None:
        self._traces: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()

    def write(self, pass_id: int, row: int) -> Write | None:
        trace = self._traces.get(pass_id)
        return Write(trace, row) if trace else None

    def add(self, event: PassSubmitted, steerings: Mapping[int, tuple[list[int], bytes]]) -> Trace:
        after = event.after and self.write(*event.after)
        whole = bool(after or not event.after)
        spans = [(after, event.cached)]
        if event.spans:
            spans = [(self.write(pass_id, row), count) for pass_id, row, count in event.spans]
            whole &= all(last or not span[0] for (last, _), span in zip(spans, event.spans, strict=True))
        vectors = [write for source in event.vectors if (write := self.write(*source))]
        whole &= len(vectors) == len(event.vectors)
        depth = after.depth + 1 if after else 0
        trace = Trace(event, after, spans, vectors, depth, whole, [None] * len(event.tokens))
        if event.steering is not None:
            trace.steering = steerings.get(event.steering)
            trace.whole &= bool(trace.steering)
        self._traces[event.pass_id] = trace
        return trace
