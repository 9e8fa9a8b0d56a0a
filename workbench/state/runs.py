"""One run, folded from its events."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from engine.protocol import events
from engine.protocol.values import Failure
from workbench.state.branches import Branch, Pieces, Token
from workbench.state.contexts import Contexts
from workbench.state.halts import Stand
from workbench.state.moments import Moments
from workbench.state.plots import Plots
from workbench.state.progress import Progress
from workbench.state.provenance import Provenance
from workbench.state.results import Results
from workbench.state.spelling import counted, dropped
from workbench.state.tapes import Tape
from workbench.state.transcript import Transcript
from workbench.traffic.activity import Activity, PassRecord

if TYPE_CHECKING:
    from workbench.state.session import Session
    from workbench.state.supply import Supply


_TRAFFIC_ONLY = {events.SubscriptionChanged, events.GuestRan, events.StoreChanged}


@dataclass(eq=False)
class Graft:
    """Where an exploration grows from: a token of another run, and the `anchor` that repeats it in its own."""

    stock: Token
    anchor: Token | None = None

    def settle(self, anchor: Token | None) -> None:
        """The tokens that it has repeated take on the looks and values of their originals."""
        self.anchor = own = anchor
        other: Token | None = self.stock
        while own and other and own.id == other.id:
            own.repeats, own.kind, own.total, own.bounded = (
                other.original,
                other.kind,
                other.total,
                other.bounded,
            )
            own.distribution, own.choice, own.rescored = other.distribution, other.choice, other.rescored
            own, other = own.previous, other.previous


class RunState:
    def __init__(self, number: int, started: events.RunStarted, session: "Session") -> None:
        self.session = session
        self.number = number  # unlike `id`, it goes on counting when the engine restarts
        self.id = started.run or 0
        self.program = started.program
        self.source = started.source
        self.parent = session.live.get(started.parent or 0)  # the run that launched it
        self.entry = started.entry
        self.arguments = started.arguments
        self.seed = started.seed
        self.files, self.tools = started.files, started.tools
        self.models = list(session.models.values())  # as it began
        self.modules: dict[str, events.ModuleRead] = {}  # with those of the runs under it
        self.provenance = Provenance()
        self.supply: Supply | None = None  # if this window has launched it
        self.origin = started.origin  # the run that it repeats, up to a moment
        self.instance = started.instance
        self.user = started.user  # if a server's client launched it
        self.own = self.user == session.user or bool(session.recording)
        # By this window: from its start, or since the window attached to it.
        self.debugged: bool = started.debugged and (self.own or bool(self.parent and self.parent.debugged))
        self.successor: RunState | None = None  # the same run, as a later connection has brought it
        self.stand: Stand | None = None  # while it is paused
        self.tape, self.moments = Tape(), Moments()
        self.name, self.pinned = "", False  # either keeps its recording from being pruned
        self.activity = Activity()
        self.started = started.time
        self.ended: float | None = None
        self.status: Literal["running", "waiting", "paused", "disconnected"] | events.Status = "running"
        self.awaited: set[str] = set()  # "message", "blob", or a kind of resource
        self.component = started.component
        self.blobs_sent = 0
        self.failure: Failure | None = None
        self.value: str | None = None
        self.transcript = Transcript()
        self.plots = Plots()
        self.results, self.progress = Results(self), Progress(started.time)
        self.branches: list[Branch] = []
        self.passes: list[PassRecord] = []
        self.generated = 0
        self.latest: Token | None = None  # the last token that has a distribution
        self.drafts: dict[Branch, Branch] = {}  # those that each context rejected
        self.graft: Graft | None = None
        self.built_in = False  # the window wrote its program
        self.edition = 0  # counts the changes to its tokens
        self.scorings = 0  # and those among them that gave old tokens new values
        self._contexts = Contexts(self, session.models, session.traces)
        self._passes: dict[int, PassRecord] = {}

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def controllable(self) -> bool:
        """It is live, and not just at this moment of a recording."""
        return self.live and not self.session.recording

    @property
    def summary(self) -> bool:
        """Its tokens, passes, pages and tape were not kept."""
        return self.session.summary or self.lineage()[-1].provenance.summary

    @property
    def setting(self) -> dict[str, Any]:
        return self.lineage()[-1].provenance.setting

    @property
    def series(self) -> "list[RunState]":
        """The runs of its sweep, or its copies, or else itself alone."""
        series = self.provenance.series
        return [run for run in self.session.runs if series and run.provenance.series == series] or [self]

    @property
    def explored(self) -> "RunState":
        """Itself, or the run that it is an exploration of."""
        return self.graft.stock.branch.run.explored if self.graft else self

    @property
    def vocabularies(self) -> list[Pieces]:
        return list(self._contexts.by_model.values())

    def lineage(self) -> list["RunState"]:
        """This run, the one that launched it, and so on up to the one that the user started."""
        runs = [self]
        while parent := runs[-1].parent:
            runs.append(parent)
        return runs

    def retotal(self) -> None:
        """Some tokens' probabilities have become known."""
        tokens = (token for branch in (*self.branches, *self.drafts.values()) for token in branch.tokens)
        for token in sorted(tokens, key=lambda token: token.position):
            token.add_up()

    def context(self, number: int) -> Branch | None:
        return self._contexts.by_id.get(number)

    def pieces(self, model: str) -> Pieces:
        return self._contexts.pieces(model)

    def find_pass(self, pass_id: int | None) -> PassRecord | None:
        return self._passes.get(pass_id or 0)

    def apply(self, event: events.Event) -> None:
        if type(event) in _TRAFFIC_ONLY:
            return
        match event:
            case (
                events.TokenChosen()
                | events.TokensAdded()
                | events.DistributionRead()
                | events.Rewound()
                | events.VisibilityChanged()
                | events.DraftsChecked()
            ):
                if branch := self._contexts.by_id.get(event.context):  # unknown only after a gap
                    self._contexts.apply(branch, event)
                    self.edition += 1
            case events.PassSubmitted() if event.queue in self._contexts.by_id:
                self._add_pass(event)
            case events.LogitsCombined() | events.ToolCalled() | events.ToolReturned():
                self._contexts.note(event)
            case events.Taped():
                self.tape.add(event)
            case events.PagesChanged():
                self.moments.change_pages(event)
            case events.Vocabulary():
                pieces = self._contexts.pieces(event.model)
                pieces.known.update(zip(event.ids, event.pieces, strict=True))
                pieces.special.update(event.special)
            case events.SteeringDefined():
                self._contexts.steerings[event.name] = event.layers, event.data
            case events.ContextOpened():
                self._contexts.open(event)
                self.results.contexts[event.handle] = self.branches[-1]
            case events.Logged():
                self.results.add(event)
            case events.RunProgress():
                self.progress.note(event)
            case events.ModuleRead():
                for run in self.lineage():
                    run.modules.setdefault(event.name, event)
            case events.Output():
                self.transcript.add(event.stream, event.text)
            case events.MessageSent():
                self.transcript.add("sent", event.text)
            case events.MessageReceived():
                self.transcript.add("received", event.text)
            case events.Plotted():
                self.plots.add(event.name, event.x, event.y)
            case events.Notice():
                self.transcript.add("notice", event.text)
            case events.RunWaiting():
                self._await("message", event.waiting)
            case events.RunBlocked():
                self._await(event.on, event.blocked)
            case events.BlobSent():
                self.blobs_sent += 1
                self.transcript.add("blob", f"a blob of {counted(len(event.data), 'byte')}", self.blobs_sent)
            case events.BlobReceived():
                self.transcript.add("received", f"a blob of {counted(event.size, 'byte')}")
            case events.Broadcast():
                self.transcript.add(
                    "broadcast", f"{event.topic}: {event.text}{'…' * (event.length > len(event.text))}"
                )
            case events.MessageDropped():
                self.transcript.add("notice", dropped(event))
            case events.RunPaused():
                self.stand, self.status = Stand(self, event.halt), "paused"
                self.moments.first_halt = self.moments.first_halt or event.halt.moment.entry
            case events.RunResumed():
                self.stand = None
                self._restate()
            case events.Intervened():
                self.moments.intervene(event)
                self.transcript.add("intervention", event.text)
            case events.BreakpointLogged():
                self.transcript.add("logged", f"line {event.line}: {event.text}")
            case events.RunEnded():
                self.end(event)

    def end(self, event: events.RunEnded) -> None:
        self.status, self.failure, self.ended = event.status, event.failure, event.time
        self.value, self.stand = event.value, None
        self.session.traffic.end(self, event.time)
        self.results.end(event)
        if event.value is not None:
            self.transcript.add("value", event.value)
        if failure := event.failure:
            place = f'  File "{failure.site.file}", line {failure.site.line}\n' if failure.site else ""
            self.transcript.add("error", failure.traceback.rstrip() or place + failure.message)
        seconds = event.time - self.started
        counts = f" · {counted(self.generated, 'token')}" * bool(self.generated or not self.summary)
        counts += f" · {counted(len(self.results.rows), 'row')}" * bool(self.results.rows)
        self.transcript.add(
            "status", f"{event.status.capitalize()} after {seconds:.1f} s{counts} · seed {self.seed}"
        )

    def disconnect(self, time: float) -> None:
        """The window hears no more of it."""
        self.status, self.ended, self.stand = "disconnected", time, None
        self.session.traffic.end(self, time)
        self.transcript.add("status", "The window has left the server here. The run may be going on there.")

    def _await(self, what: str, waiting: bool) -> None:
        (self.awaited.add if waiting else self.awaited.discard)(what)
        self._restate()

    def _restate(self) -> None:
        self.status = "paused" if self.stand else "waiting" if self.awaited else "running"

    def note_pick(self, token: Token) -> None:
        token.delayed = bool(token.previous and token.previous.time < self.activity.resumed)
        if token.origin != "scored":
            self.generated += 1
            self.session.traffic.pick(token)
        self.latest = token
        if record := self.find_pass(token.pass_id):
            record.token = token

    def _add_pass(self, event: events.PassSubmitted) -> None:
        branch, trace = self._contexts.by_id[event.queue], self._contexts.submit(event)
        traffic = self.session.traffic
        record = PassRecord(
            event.pass_id,
            len(self.passes),
            branch,
            len(event.tokens),
            event.cached,
            event.site,
            event.time,
            branch.tip,
            trace,
            traffic.queue(self, event.lane or event.queue, event.model, None if event.lane else branch),
            event.priority,
        )
        traffic.submit(record, event)
        self.passes.append(record)
        self._passes[record.id] = record
