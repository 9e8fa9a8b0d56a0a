"""Folds a recording into its runs' trees of tokens, only as far as someone asks."""

import threading
from collections.abc import Callable

from engine.protocol.events import Event, RunStarted
from workbench.recordings.format import Contents
from workbench.recordings.playback import Playback
from workbench.state.session.run_state import RunState
from workbench.state.session.session import Session


class RunTrees:
    """`read` gives a batch by its number from 1, or None if there is none yet."""

    def __init__(self, contents: Contents, read: Callable[[int], list[Event] | None]) -> None:
        self._playback, self._read, self._done = Playback(contents, Session()), read, 0
        # The key is a run's start and instance, since its id in the file can differ from the engine's.
        self._runs: dict[tuple[float, str], RunState] = {}
        self._lock = threading.Lock()

    def find(self, started: RunStarted) -> RunState | None:
        """Raises RecordingError."""
        key = started.time, started.instance
        with self._lock:
            while (key not in self._runs or self._runs[key].live) and (
                batch := self._read(self._done + 1)
            ) is not None:
                self._fold(batch)
                self._done += 1
            return self._runs.get(key)

    def _fold(self, batch: list[Event]) -> None:
        """Each run is taken as it starts, because a session lists only the latest."""
        first = 0
        for index, event in enumerate(batch):
            if isinstance(event, RunStarted):
                self._playback.fold(batch[first : index + 1])
                first = index + 1
                self._runs[event.time, event.instance] = self._playback.session.live[event.run or 0]
        self._playback.fold(batch[first:])
