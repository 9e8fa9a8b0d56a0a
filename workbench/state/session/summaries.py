"""Applies the summary level per run, so that a long job can run beside runs that are kept in full."""

from collections.abc import Mapping

from engine.protocol import events
from workbench.state.levels import in_summary
from workbench.state.provenance import Provenance

_PAUSES = events.RunPaused, events.RunResumed  # Without these, nobody could resume a summarized run.


class Summaries:
    """Decides which events to keep. Call `keeps` with every event, in order and on one thread."""

    def __init__(self, expected: Mapping[int, Provenance]) -> None:
        self._expected = expected
        self._brief: set[int | None] = set()
        self._full: set[int | None] = set()

    def keeps(self, event: events.Event) -> bool:
        if isinstance(event, events.RunStarted):
            launch = self._expected.get(event.launch)
            brief = launch.summary if launch else event.parent in self._brief
            (self._brief if brief else self._full).add(event.run)
        elif isinstance(event, events.RunEnded):
            self._brief.discard(event.run)
            self._full.discard(event.run)
        elif self._brief and (event.run in self._brief or not self._full):  # Batches belong to no run.
            return in_summary(event) or isinstance(event, _PAUSES)
        return True
