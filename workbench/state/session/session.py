"""Folds the engine's events into everything that the window knows of the engine."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.values import Failure, ModelInfo
from workbench.state.blobs import Blobs
from workbench.state.provenance import Provenance
from workbench.state.session import tapes
from workbench.state.session.run_state import RunState
from workbench.state.session.served import ServedRequest
from workbench.state.session.summaries import Summaries
from workbench.state.tokens.branches import Token
from workbench.state.traffic.traffic import Traffic

KEPT_RUNS = 200  # The list keeps so many top-level runs, so many runs under them, and so many requests.
KEPT_REQUEST_BYTES = 128 << 20  # The listed requests that have ended take about this much memory at most.
_KEPT_REFUSALS = 100
_TOKEN_BYTES, _DRAW_BYTES = 500, 6000  # These are a token's memory, and that of a draw with its pass.
_RATE_SECONDS = 1.0
_BURST_SECONDS = 0.05  # Tokens that arrive this close together may come from one batch.
_MISSED = "The window was cut off or fell behind here, so some tokens and passes are not shown."
_OURS = {
    *(events.TokenChosen, events.DistributionRead, events.BlobSent, events.Taped, events.Gap),
    *(events.RunStarted, events.RunPaused, events.RunEnded, events.RequestRefused),
    *(events.Progress, events.JobEnded, events.ModelLoaded, events.ModelUnloaded, events.EngineStarted),
}


def _size_of(run: RunState) -> int:
    """Estimates a run's memory. A request's text is kept as the body, the input, the console and the tape."""
    text = len(run.request.http.body) + 3 * len(run.request.input or "") if run.request else 0
    tokens = sum(len(branch.tokens) for branch in run.tree.branches)
    return text + _TOKEN_BYTES * tokens + _DRAW_BYTES * run.tree.generated


class Selection(NamedTuple):
    """The moment that every panel shows. Without a token, panels follow the run as it goes."""

    run: RunState | None = None
    token: Token | None = None


class Session:
    """The state of the window's engine, or of one `recording`."""

    def __init__(
        self,
        number: Callable[[int], int] | None = None,
        blobs: Blobs | None = None,
        recording: Path | None = None,
    ) -> None:
        self.engine: Literal["starting", "ready", "dead"] = "starting"
        self.recording = recording
        self.summary = False  # It is set if the whole recording is a summary.
        self.expected: dict[int, Provenance] = {}  # The key is the id of a launch that is under way.
        self.annotations: Mapping[int, str] = {}  # A recording has these. The key is a run's id.
        self._summaries = Summaries(self.expected)
        self.user: str | None = None  # The window has logged in to a server under this name.
        self.models: dict[str, ModelInfo] = {}
        self.missed = 0  # This counts the events that were lost in gaps.
        self.dropped = 0  # This counts the runs that have left the list.
        self.loads = 0  # This counts the times that a model was loaded.
        self.halts = 0  # This counts the times that a run has paused.
        self.refusals: deque[events.RequestRefused] = deque(maxlen=_KEPT_REFUSALS)
        self.refused = 0  # This counts them all.
        self.debugs_requests = False  # New requests get the window's breakpoints.
        self.selected: RunState | None = None  # Newer requests do not push this one out of the list.
        self.jobs: dict[int | None, events.Progress] = {}
        self.blobs = blobs or Blobs()
        self.runs: list[RunState] = []
        self.live: dict[int, RunState] = {}  # The key is the engine's id of the run.
        self.traffic = Traffic(self.runs, self.live, self.models)
        self._gap = events.Gap(0, -1)  # This is the latest one.
        counter = itertools.count(1)
        self.new_number = number or (lambda _: next(counter))  # It maps a run's id to its number.
        self._token_times: deque[float] = deque(maxlen=4096)
        self._taped = 0  # This is an upper bound on the bytes of all tapes.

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
        """Updates the status bar's figures from an event that a summary leaves out."""
        if isinstance(event, events.TokenChosen | events.DistributionRead):
            self._token_times.append(event.time)
            if isinstance(event, events.TokenChosen) and (run := self.live.get(event.run or 0)):
                run.tree.generated += event.choice.sampler is not None
        elif isinstance(event, events.PagesChanged | events.ResourcesChanged | events.PassSubmitted):
            if pool := self.traffic.pools.get(event.model):
                pool.count(event)
            if isinstance(event, events.PassSubmitted) and (run := self.live.get(event.run or 0)):
                run.note_work(event.time)
        elif isinstance(event, events.PrefixesForgotten | events.StatesChanged):
            self.traffic.apply(event, None)

    def _apply(self, event: events.Event, run: RunState | None) -> None:
        match event:
            case events.TokenChosen() | events.DistributionRead():
                self._token_times.append(event.time)
            case events.Taped():
                self._taped += len(event.data)
                if self._taped > tapes.KEPT_BYTES:
                    self._trim_tapes()
            case events.RunPaused():
                self.halts += 1
            case events.BlobSent() if run:
                self.blobs.add((run.number, run.blobs_sent), event.data)
            case events.RunStarted():
                self._add_run(event)
            case events.RunEnded():
                self.live.pop(event.run or 0, None)
                if run and run.request:
                    self._make_room_for_requests()
            case events.RequestRefused():
                self.refusals.append(event)
                self.refused += 1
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
                self.engine = "ready"
            case events.Gap(run=None):
                self.missed += event.last - event.first + 1
                self._gap = event
                for owner in self.live.values():
                    owner.transcript.add("notice", _MISSED)

    def engine_died(self, report: str) -> None:
        """Fails the live runs, and keeps what they have produced."""
        for run in self.live.values():
            run.end(events.RunEnded("failed", failure=Failure("trap", report), time=time.time()))
        self._forget_engine()

    def engine_closed(self) -> None:
        for run in self.live.values():
            run.end(events.RunEnded("stopped", time=time.time()))
        self._forget_engine()

    def disconnect(self) -> None:
        """Notes that the window has left a server, whose runs may continue."""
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

    def _trim_tapes(self) -> None:
        """Drops the tapes of the oldest runs that have ended, until the rest fit."""
        self._taped = sum(run.tape.size for run in self.runs)
        for run in self.runs:
            if self._taped > tapes.KEPT_BYTES and run.tape.size and not run.live:
                self._taped -= run.tape.size
                run.tape.drop()

    def _add_run(self, event: events.RunStarted) -> None:
        left = (old for old in self.runs if old.status == "disconnected" and old.instance == event.instance)
        former, parent = next(left, None), self.live.get(event.parent or 0)
        number = former.number if former else self.new_number(event.run or 0)
        self.live[event.run or 0] = run = RunState(number, event, parent, self.recording, self.traffic)
        run.own = run.user == self.user or bool(self.recording)
        ours = self.debugs_requests if run.request else run.own
        run.debugged = event.debugged and (ours or bool(parent and parent.debugged))
        if run.request:
            self._adopt_request(run, run.request)
        if former:
            run.name, run.pinned, run.environment = former.name, former.pinned, former.environment
            former.successor = run
            run.provenance = replace(former.provenance, summary=False)
            run.results.former = run.results.former if parent else former.results.rows
            self.runs.remove(former)
            former.series.remove(former)
        elif self.recording:
            run.provenance = Provenance.decode(self.annotations.get(run.id, "{}"))
            run.provenance = replace(run.provenance, summary=run.provenance.summary or self.summary)
        else:
            run.provenance = self.expected.get(event.launch, run.provenance)
        if series := run.provenance.series:
            earlier = (old.series for old in reversed(self.runs) if old.provenance.series == series)
            run.series = next(earlier, [])
            run.series.append(run)
        if self._gap.first <= event.seq <= self._gap.last:
            run.transcript.add("notice", _MISSED)
        self.runs.append(run)
        if not run.top.request:
            self._make_room(children=parent is not None)

    def _adopt_request(self, run: RunState, new: ServedRequest) -> None:
        """Only the first answer's run has the body, but any of them can start first."""
        run.built_in = not run.debugged
        for other in self.runs if new.http.count > 1 else ():
            if other.request and other.request.http.id == new.http.id:
                other.request.body = new.body = new.body or other.request.body

    def _make_room_for_requests(self) -> None:
        """Drops the oldest requests, with the runs under them. They never take the room of other runs."""
        families: dict[RunState, list[RunState]] = {}
        for run in self.runs:
            if (top := run.top if run.parent else run).request:
                families.setdefault(top, []).append(run)
        count = size = 0
        for family in reversed(families.values()):
            if not any(run.live or run.name or run.pinned or run is self.selected for run in family):
                count, size = count + 1, size + sum(map(_size_of, family))
                if count > KEPT_RUNS or (size > KEPT_REQUEST_BYTES and count > 1):
                    for run in family:
                        self.forget(run)

    def _make_room(self, children: bool) -> None:
        """Drops the oldest spare run if there are too many. Child runs and top-level runs count apart.

        A series counts as one run, because its table needs all of its runs.
        """
        alike = (run for run in self.runs if bool(run.parent) == children and not run.top.request)
        units = {id(run.series): run.series for run in alike}
        spare = (unit for unit in units.values() if not self._needs(unit))
        for run in next(spare, []) if len(units) > KEPT_RUNS else []:
            self.forget(run)

    def forget(self, run: RunState) -> None:
        """Drops a run that has ended from the list."""
        self.runs.remove(run)
        self.dropped += 1
        self.traffic.forget_run(run)

    def _needs(self, series: list[RunState]) -> bool:
        last = series[-1]
        index, count = last.provenance.place or (0, 1)
        sweeping = index + 1 < count and last.status in ("finished", "failed")
        recorded = self.recording and not last.parent and any(run.results.shown for run in series)
        return bool(sweeping or recorded or any(run.live or run.name or run.pinned for run in series))
