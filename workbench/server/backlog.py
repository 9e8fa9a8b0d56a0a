"""The latest events, for remote windows to read at their own pace, each with whom it concerns.

What outlasts them are the landmarks: the few events without which a window would be wrong for good after a gap.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Raw

from engine.protocol import events, wire
from workbench.server.limits import MAX_TRANSFER

_ENDED_RUNS, _CAUSES = 1000, 4096
_ENTRY_BYTES = 160  # besides its event's

Scope = Literal["engine", "shared", "topic", "private"]
_OF_THE_ENGINE = (
    *(events.EngineStarted, events.ModelLoaded, events.ModelUnloaded, events.EnginePaused, events.Gap),
    *(events.BatchStarted, events.BatchRan, events.CommandEnded),  # numbers only
)


@dataclass(eq=False)
class Run:
    user: str | None
    connection: int | None
    start: int  # the position of its top-level run's start
    told: bool = False  # no window is waiting to hear of its end
    live: bool = True
    landmarks: dict[Hashable, "Entry"] = field(default_factory=dict)


class Entry(NamedTuple):
    position: int
    time: float
    data: Raw
    scope: Scope
    run: Run | None
    subject: str | int | None  # a topic; or the connection that asked
    ends: bool  # it is its run's last


class Backlog:
    def __init__(self, capacity: int) -> None:
        self.end = 1  # the next position. It is an event's `seq`, unless the server has added events
        self.live: dict[int | None, Run] = {}
        self.listeners = Counter[tuple[str | None, str]]()  # by user and topic
        self._capacity = capacity
        self._batches: deque[list[Entry]] = deque()
        self._size = 0
        self._ended: deque[Run] = deque()
        self._ended_size = 0
        self._landmarks: dict[Hashable, Entry] = {}
        self._causes: OrderedDict[int | None, int | None] = OrderedDict()  # commands, and their connections

    @property
    def start(self) -> int:
        return self._batches[0][0].position if self._batches else self.end

    @property
    def runs(self) -> list[Run]:
        return [*self._ended, *self.live.values()]

    def add(self, batch: list[events.Event], readers: Iterable[int]) -> None:
        """`readers` are the positions of the connected ones, for whom there is room for a blob or two more."""
        if batch:
            self._batches.append(entries := [self._enter(event) for event in batch])
            self._size += _size(entries)
        needed = min(readers, default=self.end)
        while len(self._batches) > 1:
            extra = 2 * MAX_TRANSFER * (self._batches[0][-1].position >= needed)
            if self._size <= self._capacity + extra:
                break
            self._size -= _size(self._batches.popleft())

    def since(self, position: int) -> Iterator[list[Entry]]:
        batches = []
        for batch in reversed(self._batches):
            if batch[-1].position < position:
                break
            batches.append(batch)
        return ([entry for entry in batch if entry.position >= position] for batch in reversed(batches))

    def landmarks(self, low: int, high: int) -> list[Entry]:
        tables = [self._landmarks, *(run.landmarks for run in self.runs)]
        return sorted(
            (entry for table in tables for entry in table.values() if low <= entry.position < high),
            key=lambda entry: entry.position,
        )

    def _enter(self, event: events.Event) -> Entry:
        position = max(self.end, event.seq)
        self.end = position + 1
        if isinstance(event, events.RunStarted):
            parent = self.live.get(event.parent)
            self.live[event.run] = Run(event.user, event.connection, parent.start if parent else position)
        run, (scope, subject) = self.live.get(event.run), self._audience(event)
        ends = type(event) is events.RunEnded
        entry = Entry(position, event.time, Raw(wire.encode(event)), scope, run, subject, ends)
        self._mark_engine(event, entry)
        if run:
            self._mark_run(event, entry, run)
        return entry

    def _audience(self, event: events.Event) -> tuple[Scope, str | int | None]:
        match event:
            case events.CommandReceived():
                self._causes[event.seq] = event.connection
                if len(self._causes) > _CAUSES:
                    self._causes.popitem(last=False)
                return "private", event.connection
            case events.Progress() | events.JobEnded():
                if event.cause == 1:  # the sandbox's build, for which everybody waits
                    return "engine", None
                if event.cause in self._causes:
                    self._causes.move_to_end(event.cause)
                return "private", self._causes.get(event.cause)
            case events.StoreChanged() | events.ResourcesChanged(action="exported" | "released" | "freed"):
                return "shared", None
            case events.Broadcast():
                return "topic", event.topic
        return "engine" if isinstance(event, _OF_THE_ENGINE) else "private", None

    def _mark_engine(self, event: events.Event, entry: Entry) -> None:
        marks = self._landmarks
        match event:
            case events.EngineStarted() | events.EnginePaused():
                marks[type(event)] = entry
            case events.ModelLoaded():
                marks[event.model.name, None] = entry
            case events.ModelUnloaded():
                for key in [key for key in marks if isinstance(key, tuple) and key[0] == event.name]:
                    del marks[key]
                marks[event.name, None] = entry
            case events.ResourcesChanged(action="exported"):
                marks[event.model, event.kind, event.name] = entry._replace(run=None)
            case events.ResourcesChanged(action="released"):
                marks.pop((event.model, event.kind, event.name), None)
            case events.StoreChanged(text=str()):
                marks[None, event.key] = entry._replace(run=None)
            case events.StoreChanged():
                marks.pop((None, event.key), None)

    def _mark_run(self, event: events.Event, entry: Entry, run: Run) -> None:
        match event:
            case events.RunStarted() | events.RunWaiting():
                run.landmarks[type(event)] = entry
            case events.RunPaused() | events.RunResumed():
                run.landmarks[events.RunPaused] = entry
            case events.Vocabulary():
                run.landmarks["vocabulary", entry.position] = entry
            case events.ContextOpened():
                run.landmarks[event.context] = entry
            case events.ContextClosed():
                run.landmarks.pop(event.context, None)
            case events.SubscriptionChanged(action="opened"):
                self.listeners[run.user, event.topic] += 1
            case events.SubscriptionChanged(action="closed"):
                self.listeners -= Counter([(run.user, event.topic)])
            case events.RunEnded():
                run.live, run.landmarks = False, {0: run.landmarks[events.RunStarted], 1: entry}
                self._ended.append(self.live.pop(event.run))
                self._ended_size += _size(run.landmarks.values())
                while len(self._ended) > _ENDED_RUNS or self._ended_size > self._capacity:
                    oldest = self._ended.popleft()
                    self._ended_size -= _size(oldest.landmarks.values())
                    oldest.landmarks = {}


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(entry.data) + _ENTRY_BYTES for entry in entries)
