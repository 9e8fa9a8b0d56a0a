"""Gives each event of a run to the follower of its launch."""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from engine.protocol.events import Event, RunEnded, RunStarted


class Follower:
    """Gets the events of one launched run, and of all the runs under it."""

    def __init__(self) -> None:
        self.launch_id = secrets.randbits(53) or 1
        self.run = 0  # The router sets this before it passes on the first event.

    def take(self, event: Event) -> None:
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        """No more events will come, although the run has not ended."""
        raise NotImplementedError


class Router:
    def __init__(self) -> None:
        self._expected: dict[int, Follower] = {}
        self._by_run: dict[int | None, Follower] = {}
        self._lock = threading.RLock()

    @contextmanager
    def expecting(self, follower: Follower) -> Iterator[int]:
        """Yields the id for the `Launch`. Stay inside until its reply, which follows the run's start."""
        self._expected[follower.launch_id] = follower
        try:
            yield follower.launch_id
        finally:
            del self._expected[follower.launch_id]

    def take(self, batch: Iterable[Event]) -> None:
        with self._lock:
            for event in batch:
                follower = self._by_run.get(event.run)
                if type(event) is RunStarted:
                    follower = self._by_run.get(event.parent) or self._expected.get(event.launch)
                if follower:
                    follower.run, self._by_run[event.run] = follower.run or event.run or 0, follower
                    follower.take(event)
                    if type(event) is RunEnded:
                        self._by_run.pop(event.run, None)

    def fail(self, error: Exception) -> None:
        with self._lock:
            followers, self._by_run = set(self._by_run.values()), {}
            for follower in followers:
                follower.fail(error)
