"""Records events on a thread of its own. A slow disk makes runs wait, but a full one does not stop them."""

import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from engine.protocol import events
from workbench.recordings import library
from workbench.recordings.format import Writer
from workbench.recordings.snapshot import Snapshot
from workbench.state.levels import Level, in_summary

_T = TypeVar("_T")

_GATHER_SECONDS = 0.5  # of events in one transaction
_BATCH_EVENTS = 2000  # so that a reader can show the first at once
_MOST_WAITING = 100  # batches from the engine, which come 20 a second at most
_SLACK = 4 << 20  # that a recording may grow by between two looks at the budget


class Recorder:
    """A recording lasts from when a run starts until none is left, so runs that overlap share one.

    It goes to `target`, or else into the library, within `budget` bytes. `on_news` is called on the
    recorder's thread, with what went wrong or with None. A new `level` holds from the next recording on.
    """

    def __init__(
        self,
        on_news: Callable[[str | None], None],
        target: Path | None = None,
        budget: int = 0,
        level: Level = "full",
    ) -> None:
        self.level = level
        self.budget = budget
        self.library = library.Library()
        self.paths: dict[tuple[int | None, float], Path] = {}  # by a run's id and start
        self._on_news = on_news
        self._target = target
        self._inbox: queue.SimpleQueue[list[events.Event] | Callable[[], object] | None] = queue.SimpleQueue()
        self._waiting = threading.Semaphore(_MOST_WAITING)
        self._snapshot, self._live = Snapshot(), set[int | None]()
        self._writer: Writer | None = None
        self._path, self._limit = Path(), 0
        self._lock: Any = None
        self._unwritten: list[events.Event] = []
        self._held = self._lost = False
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def feed(self, batch: list[events.Event]) -> None:
        """Blocks while the disk is far behind."""
        while batch and self._thread.is_alive():
            if self._waiting.acquire(timeout=1):
                self._inbox.put(batch)
                return

    def call(self, job: Callable[[], _T]) -> "Future[_T]":
        """Run it on the recorder's thread, once all that was fed is on disk."""
        future: Future[_T] = Future()

        def attempt() -> None:
            self._write()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(attempt)
        return future

    def hold(self, held: bool) -> None:
        """While it is held, a recording outlasts its runs, so that one after another can share it."""

        def change() -> None:
            self._held = held
            if not (held or self._live):
                self._finish(whole=True)

        self._inbox.put(change)

    def cut_off(self) -> None:
        """The engine has died."""
        self._inbox.put(lambda: self._finish(whole=False))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        due = None
        while True:
            try:
                item = self._inbox.get(timeout=due and max(due - time.monotonic(), 0))
            except queue.Empty:
                item = self._write
            if item is None:
                self._finish(whole=False)
                return
            if callable(item):
                item()
            else:
                self._take(item)
                self._waiting.release()
            if due and time.monotonic() >= due:
                self._write()
            due = (due or time.monotonic() + _GATHER_SECONDS) if self._unwritten else None

    def _take(self, batch: Iterable[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.RunStarted):
                if not (self._live or self._writer or self._lost):
                    self._begin(event)
                self._live.add(event.run)
                if self._writer:
                    self.paths[event.run, event.time] = self._path
            self._snapshot.note(event)
            if self._writer and (self._writer.level == "full" or in_summary(event)):
                self._unwritten.append(event)
            if isinstance(event, events.RunEnded) and event.run in self._live:
                self._live.remove(event.run)
                if not (self._live or self._held):
                    self._finish(whole=True)
            if len(self._unwritten) >= _BATCH_EVENTS:
                self._write()

    def _begin(self, first: events.Event) -> None:
        if not (self._target or self.budget):
            return
        try:
            self._path, self._limit = self._target or library.new_path(), 0
            if not self._target:
                self._lock = library.lock_of(self._path)
                self._lock.acquire()
            self._writer, snapshot = Writer(self._path, self.level), self._snapshot.before(first)
            self._unwritten = [each for each in snapshot if self._writer.level == "full" or in_summary(each)]
        except (OSError, sqlite3.Error) as error:
            self._give_up(f"This run is not being recorded: {_reason(error)}.")

    def _write(self) -> None:
        batch, self._unwritten = self._unwritten, []
        if not (batch and self._writer):
            return
        try:
            self._writer.add(batch)
            if not self._target and (size := self._path.stat().st_size) > self._limit:
                if (room := self.library.prune(self.budget)) < 0:
                    self._give_up(
                        "The recording has been cut off: it alone fills the budget. Raise that under Recordings."
                    )
                self._limit = size + min(room, _SLACK)
                self._on_news(None)
        except (OSError, sqlite3.Error) as error:
            self._give_up(f"The recording {self._path} has been cut off: {_reason(error)}. The run goes on.")

    def _give_up(self, reason: str) -> None:
        self._release(whole=False)
        self._lost = True  # a later run of the same recording must not replace what was written
        self._on_news(reason)

    def _finish(self, whole: bool) -> None:
        self._write()
        self._live.clear()
        self._lost = False
        if self._writer:
            self._release(whole)
            self._on_news(None)

    def _release(self, whole: bool) -> None:
        writer, lock, self._writer, self._lock = self._writer, self._lock, None, None
        with suppress(OSError, sqlite3.Error):  # it then counts as cut off
            if writer:
                writer.close(whole)
        if lock:
            lock.release()
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
