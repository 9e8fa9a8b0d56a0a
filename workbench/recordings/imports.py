"""The passes of other runs that computed the tokens that a saved run has imported.

The inspector needs those passes to compute the importer's tokens again. A saved recording holds them without a
run, and only as far as the importer got their tokens.
"""

from collections.abc import Iterator

from engine.protocol.events import BatchRan, DistributionRead, Event, PassSubmitted, TokenChosen
from engine.protocol.values import WriteId
from workbench.state.tokens.branches import Trace
from workbench.state.tokens.traces import Definitions, Traces


class ImportFinder:
    """Give it all the events of one engine, in order."""

    def __init__(self) -> None:
        self._others: dict[int, PassSubmitted] = {}
        self._imported: dict[int, int] = {}  # The saved runs have got so many of a pass's first tokens.
        self._named: dict[int, int] = {}  # The saved runs refer to so many of a pass's first tokens.
        self._followed: set[tuple[int, int, int]] = set()

    def note(self, event: Event, saved: bool) -> None:
        if isinstance(event, PassSubmitted) and not saved:
            self._others[event.pass_id] = event
        elif isinstance(event, PassSubmitted):
            for span in event.spans or ([(*event.after, event.cached)] if event.after else ()):
                self._follow(*span)
            for number, row in _references(event):
                self._named[number] = max(self._named.get(number, 0), row + 1)
        elif saved and isinstance(event, TokenChosen | DistributionRead) and event.pass_id in self._others:
            # The logits came with an imported context.
            self._follow(event.pass_id, event.row, self._others[event.pass_id].cached + event.row + 1)

    def passes(self) -> dict[int, PassSubmitted]:
        """Leaves out each pass that depends on a token, a vector or a patch that no saved run has got."""
        found: dict[int, PassSubmitted] = {}
        for number, count in sorted(self._imported.items()):
            old = self._others[number]
            flips = old.flips and [flip for flip in old.flips if flip[0] < count]
            known = all(
                other not in self._others or (other in found and row < len(found[other].tokens))
                for other, row in _references(old)
            )
            sees_more = any(edges and edges[-1] > old.cached + count for _, edges in flips or ())
            has_values = old.steering is not None or old.patches or old.given
            if known and not (sees_more or has_values) and self._named.get(number, 0) <= count:
                found[number] = PassSubmitted(
                    *(number, old.model, 0, old.tokens[:count], old.position, old.after, None, old.cached),
                    positions=old.positions and old.positions[:count],
                    spans=old.spans,
                    flips=flips,
                    adapter=old.adapter,
                    vectors=old.vectors,
                    tiled=[(low, min(high, count)) for low, high in old.tiled if low < count],
                    seq=old.seq,
                    time=old.time,
                )
        return found

    def _follow(self, number: int, row: int, count: int) -> None:
        """Notes that a saved run holds the last `count` slots of the chain that ends at this write."""
        while count > row and (other := self._others.get(number)):
            if (number, row, count) in self._followed:
                return
            self._followed.add((number, row, count))
            self._imported[number] = max(self._imported.get(number, 0), row + 1)
            count -= row + 1
            number, row = other.after or (0, 0)


def _references(event: PassSubmitted) -> Iterator[WriteId]:
    yield from filter(None, [event.after])
    yield from ((number, row) for number, row, _ in event.spans or ())
    yield from event.vectors


class ImportedTraces:
    """Holds the traces of those passes during playback, since no run does."""

    def __init__(self) -> None:
        self._traces: dict[int, Trace] = {}

    def take(self, event: Event, traces: Traces) -> bool:
        """Returns whether the event concerns nothing but such passes."""
        if isinstance(event, PassSubmitted) and event.run is None:
            self._traces[event.pass_id] = traces.add(event, Definitions())
            return True
        if not (self._traces and isinstance(event, BatchRan)):
            return False
        return all(number in self._traces for number, _ in event.passes)
