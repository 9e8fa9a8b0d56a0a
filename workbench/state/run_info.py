"""Describes a run: how it was launched, its place among other runs, and its status."""

from pathlib import Path
from typing import Any, Literal, Self

from engine.protocol import events
from engine.protocol.values import Failure
from workbench.state.provenance import Provenance


class RunInfo:
    """This is all that a token, a row or a tape knows of its run. `RunState.of` gives the whole run."""

    def __init__(
        self, number: int, started: events.RunStarted, parent: Self | None, recording: Path | None
    ) -> None:
        self.number = number  # Unlike `id`, it goes on counting when the engine restarts.
        self.id, self.instance = started.run or 0, started.instance
        self.program, self.source, self.component = started.program, started.source, started.component
        self.entry, self.arguments, self.seed = started.entry, started.arguments, started.seed
        self.files, self.tools = started.files, started.tools
        self.user = started.user  # It is set if a server's client launched the run.
        self.origin = started.origin  # A what-if repeats that run up to a moment.
        self.parent: Self | None = parent
        self.recording = recording
        self.provenance = Provenance()
        self.series: list[Self] = [self]  # The runs of a sweep, or copies, share this list.
        self.name, self.pinned = "", False  # Either keeps the run's recording from becoming a summary.
        self.started = started.time
        self.ended: float | None = None
        self.status: Literal["running", "waiting", "paused", "disconnected"] | events.Status = "running"
        self.failure: Failure | None = None
        self.value: str | None = None

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def controllable(self) -> bool:
        """Whether the run is live in the engine, and not only at the shown moment of a recording."""
        return self.live and not self.recording

    @property
    def top(self) -> Self:
        """The run that the user started, at or above this one."""
        return self.lineage()[-1]

    @property
    def summary(self) -> bool:
        """Whether only a summary of the run is kept, without its tokens, passes, pages and tape."""
        return self.top.provenance.summary or self.top.provenance.kept

    @property
    def setting(self) -> dict[str, Any]:
        return self.top.provenance.setting

    def lineage(self) -> list[Self]:
        """Returns this run, then its parent, and so on."""
        runs = [self]
        while parent := runs[-1].parent:
            runs.append(parent)
        return runs
