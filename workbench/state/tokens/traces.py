"""Records what each pass took in and could see, and links it to the passes of any run that it needs."""

import weakref

from engine.protocol.events import PassSubmitted, PatchDefined, SteeringDefined, ValuesDefined
from workbench.state.tokens.branches import KnownPatch, Trace, Write


class Definitions:
    """What one run's events have given a name."""

    def __init__(self) -> None:
        self.steerings: dict[int, tuple[list[int], bytes]] = {}
        self.values: dict[int, bytes] = {}
        self._patches: dict[int, KnownPatch] = {}

    def add(self, event: SteeringDefined | ValuesDefined | PatchDefined) -> None:
        if isinstance(event, SteeringDefined):
            self.steerings[event.name] = event.layers, event.data
        elif isinstance(event, ValuesDefined):
            self.values[event.name] = event.data
        elif event.patch.values in self.values:
            self._patches[event.name] = KnownPatch(event.patch, self.values[event.patch.values])

    def patches(self, names: list[int]) -> dict[int, KnownPatch]:
        """Leaves out those that the window has missed."""
        return {name: self._patches[name] for name in names if name in self._patches}


class Traces:
    """The traces of one engine. Each lives as long as its run, or a pass that depends on it, is kept."""

    def __init__(self) -> None:
        self._traces: weakref.WeakValueDictionary[int, Trace] = weakref.WeakValueDictionary()

    def write(self, pass_id: int, row: int) -> Write | None:
        trace = self._traces.get(pass_id)
        return Write(trace, row) if trace else None

    def add(self, event: PassSubmitted, defined: Definitions) -> Trace:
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
            trace.steering = defined.steerings.get(event.steering)
            trace.whole &= bool(trace.steering)
        if event.patches or event.given:
            trace.patches = list(defined.patches(event.patches).values())
            trace.given = [(row, defined.values[name]) for row, name in event.given if name in defined.values]
            trace.whole &= len(trace.patches) == len(event.patches) and len(trace.given) == len(event.given)
        self._traces[event.pass_id] = trace
        return trace
