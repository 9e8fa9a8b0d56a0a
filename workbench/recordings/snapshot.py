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
                # A model that has lost a worker is loaded again without an unload. Its first load stays, since
                # the order of the first loads decides which model is the default.
                name = event.model.name
                is_again = type(self._events.get((name, None))) is events.ModelLoaded
                self._drop_model(name, spared=(name, None) if is_again else None)
                self._events[name, "again" if is_again else None] = event
            case events.StatesChanged():
                self._keep((event.model, "states"), event, True)
            case events.EnginePaused():
                self._keep("paused", event, True)
            case events.ModelUnloaded():
                self._drop_model(event.name)
                self._events[event.name, None] = event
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

    def _drop_model(self, name: str, spared: Hashable = None) -> None:
        self._events = {
            key: old
            for key, old in self._events.items()
            if key == spared or not (isinstance(key, tuple) and key[0] == name)
        }

    def _keep(self, key: Hashable, event: Event, in_force: bool) -> None:
        self._events.pop(key, None)
        if in_force:
            self._events[key] = event
