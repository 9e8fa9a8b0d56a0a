"""Everything that the window knows of the engine, folded from its events."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from engine.protocol import events
from engine.protocol.values import Failure, ModelInfo
from workbench.state.blobs import Blobs
from workbench.state.branches import Token
from workbench.state.runs import PassRecord, RunState
from workbench.state.traces import Traces

KEPT_RUNS = 200
_RATE_SECONDS = 1.0


class Selection(NamedTuple):
    """The moment that every panel shows. Without a token, panels follow the run as it goes."""

    run: RunState | None = None
    token: Token | None = None


class Session:
    def __init__(self) -> None:
        self.engine: Literal["starting", "ready", "dead"] = "starting"
        self.models: dict[str, ModelInfo] = {}
        self.loads = 0  # counts the models that have been loaded
        self.pages_used: dict[str, int] = {}
        self.jobs: dict[int | None, events.Progress] = {}
        self.blobs = Blobs()
        self.runs: list[RunState] = []
        self.live: dict[int, RunState] = {}  # by the engine's id
        self._traces = Traces()
        self._unfinished: dict[int, PassRecord] = {}
        self._token_times: deque[float] = deque(maxlen=4096)

    def apply(self, batch: Iterable[events.Event]) -> None:
        for event in batch:
            if run := self.live.get(event.run or 0):
                run.apply(event)
            match event:
                case events.TokenChosen() | events.DistributionRead():
                    self._token_times.append(event.time)
                case events.BatchRan():
                    for pass_id, size in event.passes:
                        if (record := self._unfinished.get(pass_id)) and record.ran(size, event):
                            del self._unfinished[pass_id]
                case events.PassSubmitted() if run and (record := run.find_pass(event.pass_id)):
                    self._unfinished[record.id] = record
                case events.PagesChanged():
                    self.pages_used[event.model] = event.used
                case events.ResourcesChanged(kind="pages"):
                    self.pages_used[event.model] = event.used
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
                    self.pages_used[event.model.name] = 0
                    self.loads += 1
                case events.ModelUnloaded():
                    self.models.pop(event.name, None)
                case events.EngineStarted():
                    self.engine, self._traces = "ready", Traces()
                case events.Gap():
                    lost = event.last - event.first + 1
                    for owner in self.live.values():
                        owner.transcript.add(
                            "notice", f"The window fell behind and missed {lost:,} events here."
                        )

    def engine_died(self, report: str) -> None:
        """What the runs produced stays."""
        self.engine = "dead"
        for run in self.live.values():
            run.end(events.RunEnded("failed", failure=Failure("trap", report), time=time.time()))
        for table in (self.live, self.models, self.jobs, self._unfinished):
            table.clear()

    def tokens_per_second(self, now: float) -> float:
        times = self._token_times
        while times and times[0] < now - _RATE_SECONDS:
            times.popleft()
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 and times[-1] > times[0] else 0.0

    def _add_run(self, event: events.RunStarted) -> None:
        run = RunState(
            self.runs[-1].number + 1 if self.runs else 1,
            event,
            self.live.get(event.parent or 0),
            self.models,
            self._traces,
        )
        self.live[run.id] = run
        if len(self.runs) >= KEPT_RUNS and (oldest := next((old for old in self.runs if not old.live), None)):
            self.runs.remove(oldest)
        self.runs.append(run)
