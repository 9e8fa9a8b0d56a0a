"""Records what each pass took in and could see, and links it to the passes of any run that it needs."""

import weakref
from collections.abc import Mapping

from engine.protocol.events import PassSubmitted
from workbench.state.tokens.branches import Trace, Write


class Traces:
    """The traces of one engine. Each lives as long as its run, or a pass that depends on it, is kept."""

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
