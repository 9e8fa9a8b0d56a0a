"""Everything that the window knows of the engine, folded from its events."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.values import Failure, ModelInfo
from workbench.state import tapes
from workbench.state.blobs import Blobs
from workbench.state.branches import Token
from workbench.state.provenance import LaunchKey, Provenance
from workbench.state.runs import RunState
from workbench.state.summaries import Summaries, key_of
from workbench.state.traces import Traces
from workbench.traffic.traffic import Traffic

KEPT_RUNS = 200
_RATE_SECONDS = 1.0
_BURST_SECONDS = 0.05  # tokens as close as this may be those of one batch
_OURS = {
    *(
        events.TokenChosen,
        events.DistributionRead,
        events.BlobSent,
        events.RunStarted,
        events.RunEnded,
        events.Gap,
    ),
    *(events.Progress, events.JobEnded, events.ModelLoaded, events.ModelUnloaded, events.EngineStarted),
    *(events.Taped, events.RunPaused),
}


class Selection(NamedTuple):
    """The moment that every panel shows. Without a token, panels follow the run as it goes."""

    run: RunState | None = None
    token: Token | None = None


class Session:
    """Of the window's engine, or of one `recording`."""

    def __init__(
        self,
        number: Callable[[int], int] | None = None,
        blobs: Blobs | None = None,
        recording: Path | None = None,
    ) -> None:
        self.engine: Literal["starting", "ready", "dead"] = "starting"
        self.recording = recording
        self.summary = False  # the whole recording is at that level
        self.expected: dict[LaunchKey, Provenance] = {}  # of launches whose replies have yet to come
        self._summaries = Summaries(self.expected)
        self.user: str | None = None  # as whom the window has logged in to a server
        self.models: dict[str, ModelInfo] = {}
        self.missed = 0  # events
        self.loads = 0  # counts the models that have been loaded
        self.halts = 0  # and the times that a run has paused
        self.jobs: dict[int | None, events.Progress] = {}
        self.blobs = blobs or Blobs()
        self.runs: list[RunState] = []
        self.live: dict[int, RunState] = {}  # by the engine's id
        self.traces = Traces()
        self.traffic = Traffic(self.runs, self.live)
        counter = itertools.count(1)
        self.new_number = number or (lambda _: next(counter))  # for a run, given its id
        self._token_times: deque[float] = deque(maxlen=4096)
        self._taped = 0  # at least the bytes of all tapes

    def apply(self, batch: Iterable[events.Event]) -> None:
        live, traffic = self.live, self.traffic
        for event in batch:
            if not self._summaries.keeps(event):
                self._count(event)
                continue
            traffic.review(event.time)
            if run := live.get(event.run or 0):
                run.apply(event)
            traffic.apply(event, run)
            if type(event) in _OURS:
                self._apply(event, run)

    def _count(self, event: events.Event) -> None:
        """What a summary leaves out still shows in the status bar."""
        if isinstance(event, events.TokenChosen | events.DistributionRead):
            self._token_times.append(event.time)
            if isinstance(event, events.TokenChosen) and (run := self.live.get(event.run or 0)):
                run.generated += event.choice.sampler is not None
        elif isinstance(event, events.PagesChanged | events.ResourcesChanged):
            pages = isinstance(event, events.PagesChanged) or event.kind == "pages"
            if pages and (pool := self.traffic.pools.get(event.model)):
                pool.used = event.used

    def _apply(self, event: events.Event, run: RunState | None) -> None:
        match event:
            case events.TokenChosen() | events.DistributionRead():
                self._token_times.append(event.time)
            case events.Taped():
                self._taped += len(event.data)
                if self._taped > tapes.KEPT_BYTES:
                    self._taped = tapes.trim(self.runs, tapes.KEPT_BYTES)
            case events.RunPaused():
                self.halts += 1
            case events.BlobSent() if run:
                self.blobs.add((run.number, run.blobs_sent), event.data)
            case events.RunStarted():
                self._add_run(event)
            case events.RunEnded():
                self.live.pop(event.run or 0, None)
            case events.Progress():
                self.jobs[event.cause] = event
            case events.JobEnded():
                self.jobs.pop(event.cause, None)
            case events.ModelLoaded():
                self.models[event.model.name] = event.model
                self.loads += 1
            case events.ModelUnloaded():
                self.models.pop(event.name, None)
            case events.EngineStarted():
                self.engine, self.traces = "ready", Traces()
            case events.Gap():
                self.missed += (lost := event.last - event.first + 1)
                why = "was cut off or fell behind," if self.user else "fell behind"
                for owner in self.live.values():
                    owner.transcript.add("notice", f"The window {why} and missed {lost:,} events here.")

    def engine_died(self, report: str) -> None:
        """What the runs produced stays."""
        for run in self.live.values():
            run.end(events.RunEnded("failed", failure=Failure("trap", report), time=time.time()))
        self._forget_engine()

    def engine_closed(self) -> None:
        for run in self.live.values():
            run.end(events.RunEnded("stopped", time=time.time()))
        self._forget_engine()

    def disconnect(self) -> None:
        """From a server, whose runs may go on."""
        for run in self.live.values():
            run.disconnect(time.time())
        self._forget_engine()

    def _forget_engine(self) -> None:
        self.engine, self._summaries = "dead", Summaries(self.expected)
        for table in (self.live, self.models, self.jobs):
            table.clear()
        self.traffic.forget_engine()

    def tokens_per_second(self, now: float) -> float:
        times = self._token_times
        while times and times[0] < now - _RATE_SECONDS:
            times.popleft()
        span = times[-1] - times[0] if times else 0.0
        return (len(times) - 1) / span if span > _BURST_SECONDS else len(times) / _RATE_SECONDS

    def _add_run(self, event: events.RunStarted) -> None:
        left = (old for old in self.runs if old.status == "disconnected" and old.instance == event.instance)
        former = next(left, None)
        run = RunState(former.number if former else self.new_number(event.run or 0), event, self)
        if former:
            run.name, run.pinned, former.successor = former.name, former.pinned, run
            run.provenance, run.supply = replace(former.provenance, summary=False), former.supply
            self.runs.remove(former)
        elif not (event.parent or event.origin):
            run.provenance = self.expected.get(key_of(event), run.provenance)
        self.live[run.id] = run
        self._make_room()
        self.runs.append(run)

    def _make_room(self) -> None:
        """A sweep counts as one run, and goes whole: its table needs every setting."""
        if len(self.runs) < KEPT_RUNS:
            return
        units: dict[object, list[RunState]] = {}
        for run in self.runs:
            units.setdefault(run.provenance.series if run.provenance.place else run, []).append(run)
        spare = (unit for unit in units.values() if not any(map(self._needs, unit)))
        for run in next(spare, []) if len(units) >= KEPT_RUNS else []:
            self.runs.remove(run)
            self.traffic.forget_run(run)

    def _needs(self, run: RunState) -> bool:
        return bool(run.live or run.name or run.pinned or (self.recording and run.results.rows))
