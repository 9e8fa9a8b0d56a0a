"""Picks the events of some runs out of a recording. An event is left out unless a rule here keeps it."""

from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.events import Event
from engine.protocol.values import BUFFERED
from workbench.recordings.format import read_batches
from workbench.recordings.imports import ImportFinder


def excerpt(path: Path, runs: Collection[int]) -> Iterator[list[Event]]:
    """Yields batches with the events of `runs`, and with what those runs have got from outside."""
    finders = [ImportFinder()]  # Each engine has its own, because it numbers its passes from 1.
    for batch in read_batches(path):
        for event in batch:
            if isinstance(event, events.EngineStarted):
                finders.append(ImportFinder())
            finders[-1].note(event, event.run in runs)
    sieves = (Sieve(runs, finder.passes()) for finder in finders)
    sieve = next(sieves)
    for batch in read_batches(path):
        kept: list[Event] = []
        for event in batch:
            if isinstance(event, events.EngineStarted):
                sieve = next(sieves, None) or Sieve(runs, {})  # A live recording may have grown.
            kept += sieve.take(event)
        yield kept


class Sieve:
    """Give it all the events of one engine, in order."""

    def __init__(self, runs: Collection[int], imported: dict[int, events.PassSubmitted]) -> None:
        self._runs, self._imported = runs, imported
        self._live: set[int | None] = set()
        self._standing: dict[
            Hashable, Event
        ] = {}  # These facts of the engine are kept once a run needs them.
        self._models: set[str] = set()
        self._passes: set[int] = set()
        self._commands: set[int | None] = set()
        self._pages: set[int] = set()
        self._cached: set[tuple[str, int]] = set()  # The runs have put these pages in the prefix cache.
        self._states: dict[str, list[int]] = {}  # For each model, the runs' pages in which a state ends.
        self._exports: set[Hashable] = set()
        # For each topic in each space, this counts the unread messages of each subscription.
        self._unread: dict[tuple[str, str], dict[int, int]] = {}

    def take(self, event: Event) -> list[Event]:
        kept = self._own(event) if event.run in self._runs else self._foreign(event)
        if not (kept or (self._live and self._standing)):
            return []
        standing, self._standing = [replace(old, time=event.time) for old in self._standing.values()], {}
        self._models.update(old.model.name for old in standing if isinstance(old, events.ModelLoaded))
        return [*standing, kept] if kept else standing

    def _own(self, event: Event) -> Event:
        match event:
            case events.RunStarted():
                self._live.add(event.run)
                return event if event.parent in self._runs else replace(event, parent=None)
            case events.RunEnded():
                self._live.discard(event.run)
            case events.PassSubmitted():
                self._passes.add(event.pass_id)
                self._cached.update((event.model, page) for page in event.reusable)
            case events.CommandQueued():
                self._commands.add(event.seq)
            case events.PagesChanged():
                self._pages.update(event.added)
                self._cached.update((event.model, page) for page in filter(None, [event.reusable]))
            case events.ResourcesChanged():
                self._pages.update(event.numbers if event.kind == "pages" else ())
                if event.action == "exported":
                    self._exports.add((event.model, event.kind, event.space, event.name))
            case events.Broadcast():
                self._deliver(event)
            case events.SubscriptionChanged(number, topic, action):
                unread = self._unread.setdefault((event.space, topic), {})
                if action == "opened":
                    unread[number] = 0
                elif action == "taken" and number in unread:
                    unread[number] -= 1
                elif action == "closed":
                    unread.pop(number, None)
        return event

    def _foreign(self, event: Event) -> Event | None:
        match event:
            case events.EngineStarted() | events.EnginePaused():
                self._standing[type(event)] = event
            case events.ModelLoaded():
                self._standing[event.model.name] = event
            case events.ModelUnloaded() if event.name in self._models:
                self._standing[event.name] = event
            case events.ModelUnloaded():
                self._standing.pop(event.name, None)
            case events.Gap(run=None) if self._live:
                return event
            case events.PassSubmitted():
                return self._imported.get(event.pass_id)
            case events.BatchStarted() | events.BatchRan():
                return self._batch(event)
            case events.CommandEnded() if event.cause in self._commands:
                return event
            case events.Broadcast() if self._deliver(event):
                return replace(event, run=None, task=None)
            case events.ResourcesChanged(action="freed") if self._live:
                return replace(event, numbers=[page for page in event.numbers if page in self._pages])
            case events.StatesChanged() if self._live:
                pages = [page for page in event.pages if page in self._pages]
                if pages != self._states.get(event.model, []):
                    self._states[event.model] = pages
                    return replace(event, pages=pages)
            case events.PrefixesForgotten() if self._live:
                if pages := [page for page in event.pages if (event.model, page) in self._cached]:
                    return replace(event, pages=pages, cause=None)
            case events.ResourcesChanged(model, kind, "released" | "exported", _, name):
                if (key := (model, kind, event.space, name)) in self._exports:  # It ends an export of ours.
                    self._exports.remove(key)
                    return replace(event, action="released", numbers=[], run=None, task=None)
        return None

    def _batch(self, event: events.BatchStarted | events.BatchRan) -> Event | None:
        passes = [each for each in event.passes if each[0] in self._passes]
        if isinstance(event, events.BatchRan):
            return replace(event, passes=passes) if passes else None
        commands = [each for each in event.commands if each in self._commands]
        return replace(event, passes=passes, commands=commands) if passes or commands else None

    def _deliver(self, message: events.Broadcast) -> bool:
        """Returns whether one of the runs has a subscription with room for a message."""
        unread = self._unread.get((message.space, message.topic), {})
        receivers = [number for number, count in unread.items() if count < BUFFERED]
        for number in receivers:
            unread[number] += 1
        return bool(receivers)
