"""Keeps the latest events, which remote windows read at their own pace, and notes who may see each.

Old entries are dropped, except for a run's landmarks. A window needs those to be right again after a gap.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Raw
from msgspec.structs import replace

from engine.protocol import events, wire
from engine.protocol.spaces import Name
from workbench.recordings.snapshot import Snapshot

_ENDED_RUNS, _CAUSES = 1000, 4096
_ENTRY_BYTES = 160  # An entry costs this much besides its event.

Scope = Literal["engine", "batch", "space", "topic", "account", "private"]
_OF_THE_ENGINE = events.EngineStarted, events.ModelLoaded, events.ModelUnloaded, events.EnginePaused
# These hold only numbers.
_OF_BATCHES = events.BatchStarted, events.BatchRan, events.CommandEnded, events.StatesChanged


class Reader(Protocol):
    @property
    def waiting(self) -> int:
        """The number of bytes that the reader has yet to read."""


@dataclass(eq=False)
class ServedRun:
    id: int
    user: str | None
    account: str | None
    connection: int | None
    start: int  # This is the `seq` of the start of its top-level run.
    above: "ServedRun | None"  # This is its top-level run, or None if it is one itself.
    reader: Reader | None = None  # A top-level run is held while its reader is far behind.
    held: bool = False
    # A request's run has this. It is the run's start without the request's body, for when the run has ended.
    brief_start: "Entry | None" = None
    released_row: int = 0  # This is the `seq` of the last row that is no longer kept for its owner.
    landmarks: dict[Hashable, "Entry"] = field(default_factory=dict)

    @property
    def top(self) -> "ServedRun":
        return self.above or self


class Entry(NamedTuple):
    seq: int
    time: float
    kind: type[events.Event]
    data: Raw
    scope: Scope = "engine"
    run: ServedRun | None = None
    # This is a key, an export, a topic, an account, or the connection of a command.
    subject: Name | str | int | None = None

    @classmethod
    def of(cls, event: events.Event, *audience: Any) -> "Entry":
        return cls(event.seq, event.time, type(event), Raw(wire.encode(event)), *audience)


def name_in(event: events.Event) -> Name | None:
    """Returns the key or the export that an event changes."""
    match event:
        case (
            events.StoreChanged(key=text)
            | events.ResourcesChanged(action="exported" | "released", name=str(text))
        ):
            return Name(text, event.space)
    return None


def size_of(entries: Iterable[Entry]) -> int:
    return sum(len(entry.data) + _ENTRY_BYTES for entry in entries)


class Entries:
    """A queue of entries, in the order of their `seq`."""

    def __init__(self) -> None:
        self.items: list[Entry] = []
        self.waiting = 0

    def add(self, entry: Entry) -> None:
        self.items.append(entry)
        self.waiting += len(entry.data) + _ENTRY_BYTES

    def index(self, seq: int) -> int:
        return bisect_left(self.items, seq, key=lambda entry: entry.seq)

    def read(self, first: int, size: int) -> list[Entry]:
        """Returns the entries from the `seq` `first` on, up to the one that reaches `size` bytes."""
        start = end = self.index(first)
        while size > 0 and end < len(self.items):
            size -= len(self.items[end].data) + _ENTRY_BYTES
            end += 1
        return self.items[start:end]

    def drop_before(self, seq: int) -> None:
        self.waiting -= size_of(self.items[: (count := self.index(seq))])
        del self.items[:count]


class Backlog:
    def __init__(self, capacity: int) -> None:
        self.end = 1  # This is the `seq` of the next event.
        self.entries = Entries()
        self.live: dict[int | None, ServedRun] = {}
        self.ended: deque[ServedRun] = deque()
        self.snapshot = Snapshot()
        self.listeners = Counter[tuple[str | None, Name]]()  # The keys are accounts and topics.
        # These are the unread results of the top-level runs that windows have launched. They outlast the window.
        self.unread: dict[ServedRun, Entries] = {}
        self.death: str | None = None  # The engine is lost, for this reason.
        self._capacity = capacity
        self._ended_size = 0
        self._causes: OrderedDict[int | None, int | None] = OrderedDict()  # It maps commands to connections.

    @property
    def start(self) -> int:
        return self.entries.items[0].seq if self.entries.items else self.end

    def add(self, event: events.Event) -> Entry:
        self.end = event.seq + 1
        self.snapshot.note(event)
        if isinstance(event, events.RunStarted):
            top = parent.top if (parent := self.live.get(event.parent)) else None
            start = top.start if top else event.seq
            sender = event.user, event.account, event.connection
            self.live[event.run] = ServedRun(event.run or 0, *sender, start, top)
        run, (scope, subject) = self.live.get(event.run), self._audience(event)
        self.entries.add(entry := Entry.of(event, scope, run, subject))
        if run:
            self._mark(event, entry, run)
        return entry

    def trim(self) -> None:
        if oldest := self.entries.read(0, self.entries.waiting - (0 if self.death else self._capacity)):
            self.entries.drop_before(oldest[-1].seq + 1)

    def _audience(self, event: events.Event) -> tuple[Scope, Name | str | int | None]:
        match event:
            case events.CommandReceived():
                self._causes[event.seq] = event.connection
                if len(self._causes) > _CAUSES:
                    self._causes.popitem(last=False)
                return "private", event.connection
            case events.Progress() | events.JobEnded():
                if event.cause == 1:  # This is the sandbox's build, for which everybody waits.
                    return "engine", None
                if event.cause in self._causes:
                    self._causes.move_to_end(event.cause)
                return "private", self._causes.get(event.cause)
            case events.ResourcesChanged(action="freed") | events.PrefixesForgotten():
                return "batch", None
            case events.RequestRefused():
                return "account", event.account
            case events.Broadcast():
                return "topic", Name(event.topic, event.space)
        if name := name_in(event):
            return "space", name
        if isinstance(event, _OF_BATCHES):
            return "batch", None
        return "engine" if isinstance(event, _OF_THE_ENGINE) else "private", None

    def _mark(self, event: events.Event, entry: Entry, run: ServedRun) -> None:
        match event:
            case events.RunStarted(request=request) if request:
                run.landmarks[events.RunStarted] = entry
                run.brief_start = Entry.of(
                    replace(event, request=replace(request, body="")), entry.scope, run
                )
            case events.RunStarted() | events.RunWaiting() | events.RunProgress():
                run.landmarks[type(event)] = entry
            case events.RunBlocked():
                run.landmarks[event.on] = entry
            case events.ToolCalled():
                run.landmarks["call", event.call] = entry
            case events.ToolReturned():
                run.landmarks.pop(("call", event.call), None)
            case events.RunPaused() | events.RunResumed():
                run.landmarks[events.RunPaused] = entry
            case events.Vocabulary():
                run.landmarks["vocabulary", entry.seq] = entry
            case events.ContextOpened():
                run.landmarks[event.context] = entry
            case events.ContextClosed():
                run.landmarks.pop(event.context, None)
            case events.SubscriptionChanged(action="opened"):
                self.listeners[run.account, Name(event.topic, event.space)] += 1
            case events.SubscriptionChanged(action="closed"):
                self.listeners -= Counter([(run.account, Name(event.topic, event.space))])
            case events.RunEnded():
                run.landmarks = {0: run.brief_start or run.landmarks[events.RunStarted], 1: entry}
                self.ended.append(self.live.pop(event.run))
                self._ended_size += size_of(run.landmarks.values())
                while len(self.ended) > _ENDED_RUNS or self._ended_size > self._capacity:
                    self._ended_size -= size_of(self.ended.popleft().landmarks.values())
