"""Keeps the past events that a late reader needs: the engine's start, models, states, exports and the store."""

from collections.abc import Hashable

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.events import Event


class Snapshot:
    def __init__(self) -> None:
        self._events: dict[Hashable, Event] = {}

    def note(self, event: Event) -> None:
        match event:
            case events.EngineStarted():
                self._events = {"engine": event}
            case events.ModelLoaded():
                self._keep((event.model.name, None), event, True)
            case events.StatesChanged():
                self._keep((event.model, "states"), event, True)
            case events.EnginePaused():
                self._keep("paused", event, True)
            case events.ModelUnloaded():
                self._events = {
                    key: old
                    for key, old in self._events.items()
                    if not (isinstance(key, tuple) and key[0] == event.name)
                } | {(event.name, None): event}
            case events.ResourcesChanged(action="exported" | "released"):
                self._keep(
                    (event.model, event.kind, event.name, event.space), event, event.action == "exported"
                )
            case events.StoreChanged():
                self._keep((None, event.key, event.space), event, event.text is not None)

    def events(self) -> list[Event]:
        return [replace(old, run=None) for old in self._events.values()]

    def before(self, first: Event) -> list[Event]:
        """Returns the events that must open a recording whose own first event is `first`."""
        needed = (old for old in self.events() if type(old) is not events.ModelUnloaded)
        return [replace(old, time=first.time) for old in needed]

    def _keep(self, key: Hashable, event: Event, in_force: bool) -> None:
        self._events.pop(key, None)
        if in_force:
            self._events[key] = event
