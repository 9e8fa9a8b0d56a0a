"""Holds one run's state, and passes each of the run's events to the part that keeps such events."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.debugging import Halt, Visit
from engine.protocol.values import Site
from workbench.client.environment import RunEnvironment
from workbench.client.progress import Outlook, RunPace
from workbench.state.run_info import RunInfo
from workbench.state.session.plots import Plots
from workbench.state.session.results import Results
from workbench.state.session.served import ServedRequest
from workbench.state.session.tapes import KeptTape
from workbench.state.session.transcript import Transcript
from workbench.state.spelling import counted
from workbench.state.tokens.branches import Token
from workbench.state.traffic.activity import ActiveRun
from workbench.state.traffic.calls import answering, asking
from workbench.state.traffic.traffic import Traffic

_TRAFFIC_ONLY = {events.SubscriptionChanged, events.GuestRan, events.StoreChanged}


class RunState(ActiveRun):
    def __init__(
        self,
        number: int,
        started: events.RunStarted,
        parent: "RunState | None",
        recording: Path | None,
        traffic: Traffic,
    ) -> None:
        super().__init__(number, started, parent, recording, traffic.new_tree(self))
        self.traffic = traffic
        self.models = list(traffic.models.values())  # These were loaded when it began.
        self.modules: dict[str, events.ModuleRead] = {}  # They include those of the runs under it.
        self.environment: RunEnvironment | None = None  # It is set if this window has launched the run.
        self.own = True  # It is false for another user's run on a server.
        self.debugged = False  # This window has debugged it from its start, or has attached to it.
        self.built_in = False  # The window wrote its program.
        self.successor: RunState | None = None  # This is the same run, as a later connection has brought it.
        self.halted: HaltedRun | None = None  # It is set while the run is paused.
        self.tape, self.transcript, self.plots = KeptTape(), Transcript(), Plots()
        self.results: Results = parent.results if parent else Results(self)
        self.progress = RunPace(started.time)
        self.request = ServedRequest(started.request) if started.request else None
        self.repeated_input: str | None = None  # The run repeats a request's run, and got its input.
        self.repeats: int | None = None  # This is the number of that run.
        if self.request:
            self.request.take(started)

    @staticmethod
    def of(run: RunInfo) -> "RunState":
        assert isinstance(run, RunState)
        return run

    @property
    def explored(self) -> "RunState":
        """The run that this exploration grew from, or this run if it is not an exploration."""
        return self.of(graft.stock.branch.run).explored if (graft := self.tree.graft) else self

    @property
    def input(self) -> str | None:
        """The message that a repeat of the run must get, if the run answers a request or repeats one."""
        return self.request.input if self.request else self.repeated_input

    def module_of(self, site: Site) -> str:
        """Returns the site's file if that is a module, or "" if it is the run's program."""
        return site.file if site.file != self.program and self.source_of(site.file) else ""

    def source_of(self, module: str) -> str:
        """Returns the source that runs, of a module or with "" of the program. It is empty before the import."""
        if not module:
            return self.source
        return next((each.source for each in self.modules.values() if each.file == module), "")

    def outlook(self, now: float) -> Outlook | None:
        finished = (run for run in self.series if run.status == "finished" and not run.provenance.kept)
        earlier = [run.ended - run.started for run in finished if run.ended]
        return self.progress.outlook(now, self.provenance.place, earlier, self.status == "paused")

    def apply(self, event: events.Event) -> None:
        if self.request and type(event) is not events.RunEnded:
            self.request.take(event)
        if type(event) in _TRAFFIC_ONLY or self.tree.apply(event):
            while self.tree.moments.remarks:
                self.transcript.add("intervention", self.tree.moments.remarks.pop(0))
            return
        self.transcript.apply(event)
        match event:
            case events.Taped():
                self.tape.add(event)
            case events.Logged():
                self.results.add(event, self.tree)
            case events.Gap():
                self.results.note_gap(event)
            case events.RunProgress():
                self.progress.note(event)
            case events.Plotted():
                self.plots.add(event.name, event.x, event.y)
            case events.ModuleRead():
                for run in self.lineage():
                    run.modules.setdefault(event.name, event)
            case events.ToolCalled():
                self.transcript.add("tool", asking(event))
            case events.ToolReturned() if call := self.activity.open_calls.get(event.call):
                text = answering(call.event, event)
                self.transcript.add("tool" if event.error is None else "tool error", text)
            case events.BlobSent():
                self.blobs_sent += 1
                self.transcript.add("blob", f"a blob of {counted(len(event.data), 'byte')}", self.blobs_sent)
            case events.RunWaiting():
                self.note_wait("message", event.waiting)
            case events.RunBlocked() if event.on != "pages":  # The traffic judges a wait for pages.
                self.note_wait(event.on, event.blocked)
            case events.RunPaused():
                self.halted, self.status = HaltedRun(self, event.halt), "paused"
                self.tree.moments.first_halt = self.tree.moments.first_halt or event.halt.moment.entry
            case events.RunResumed():
                self.halted, self.status = None, "waiting" if self.awaited else "running"
            case events.Intervened():
                self.tree.moments.intervene(event)
            case events.RunEnded():
                self.end(event)

    def end(self, event: events.RunEnded) -> None:
        self.status, self.failure, self.ended = event.status, event.failure, event.time
        self.value, self.halted = event.value, None
        if self.request:
            self.request.take(replace(event, run=self.id))
        if event.hung_up:
            self.transcript.add("status", "The client hung up.")
        self.traffic.end(self, event.time)
        if not self.parent:
            self.results.end(event, self.tree.latest)
        rows, tokens = 0 if self.parent else len(self.results.rows), self.tree.generated
        counts = f" · {counted(tokens, 'token')}" * bool(tokens or not self.summary)
        counts += f" · {counted(rows, 'row')}" * bool(rows)
        self.transcript.end(event, f"after {event.time - self.started:.1f} s{counts} · seed {self.seed}")

    def disconnect(self, time: float) -> None:
        """Ends the run in the window, which has left the server. The run may continue there."""
        self.status, self.ended, self.halted = "disconnected", time, None
        self.traffic.end(self, time)
        self.transcript.add("status", "The window has left the server here. The run may be going on there.")


@dataclass(eq=False)
class HaltedRun:
    """A paused run. With a `visit`, a replay is paused instead, and the run itself may be in any state."""

    run: RunState
    halt: Halt
    visit: Visit | None = None
    left: bool = False  # It is set once the run has been told to continue.

    @property
    def past(self) -> bool:
        return self.visit is not None

    @property
    def number(self) -> int:
        """The id by which the engine knows the paused run or replay."""
        return self.visit.number if self.visit else self.run.id

    @property
    def horizon(self) -> float:
        """An event has happened by this pause if its `moment` is below this value."""
        return self.halt.moment.entry if self.past else math.inf

    @property
    def can_branch(self) -> bool:
        """Whether a what-if can start from this pause."""
        return self.past and (self.halt.reason != "end" or self.halt.inspectable)

    def has(self, token: Token) -> bool:
        """Returns whether the token was in its context, or was just being picked, at this pause."""
        return (token.joined or 0) < self.horizon or token.moment == self.halt.subject


def original_of(run: RunState, runs: Iterable[RunState]) -> RunState | None:
    """Returns the run that a what-if branches off from, if that is still kept. It may be in a recording."""
    if not (origin := run.origin):
        return None
    alike = [other for other in runs if (other.id, other.started) == (origin.run, origin.started)]
    return min(alike, key=lambda other: other.traffic is not run.traffic, default=None)


def offshoots_of(run: RunState, runs: Iterable[RunState]) -> list[RunState]:
    """Returns the what-ifs that branch off from `run`."""
    identity = run.id, run.started
    return [other for other in runs if other.origin and (other.origin.run, other.origin.started) == identity]
