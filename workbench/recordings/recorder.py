"""Records events on a thread of its own. A slow disk makes runs wait, but a full one does not stop them."""

import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.values import Failure
from workbench.recordings import format, library
from workbench.recordings.claims import claim
from workbench.recordings.format import Contents, Writer
from workbench.recordings.requests import RequestFiles
from workbench.recordings.snapshot import Snapshot
from workbench.recordings.target import Target
from workbench.state.levels import Level

_T = TypeVar("_T")

_GATHER_SECONDS = 0.5  # of events in one transaction
_BATCH_EVENTS = 2000  # so that a reader can show the first at once
_MOST_WAITING = 100  # batches from the engine, which come 20 a second at most
_SLACK = 4 << 20  # that a recording may grow by between two looks at a large budget


class Recorder:
    """Records to `target` until it is closed, or else into the library, within `budget` bytes.

    A recording in the library lasts from when a run starts until none is left, so runs that overlap share one.
    Requests to a server's endpoint are no part of it. Each has a file of its own, within another `budget`.
    The callbacks are called on the recorder's thread. `on_news` gets a warning for the user, or None if the
    library has changed. `on_reduced` gets each recording that has just become a summary.
    """

    def __init__(
        self,
        on_news: Callable[[str | None], None],
        target: Path | None = None,
        budget: int = 0,
        level: Level = "full",
        on_reduced: Callable[[Contents], None] = lambda _: None,
        serving: bool = False,
        in_place: bool = False,
    ) -> None:
        """With `serving`, only requests are recorded. `in_place` is for the `Target`.

        Raises RecordingError if `target` is no place for a recording, or another job records to it.
        """
        self.level = level
        self.budget = 0 if serving else budget
        self.library = library.Library()
        folder = library.served_folder() if serving else library.requests_folder()
        self.requests = RequestFiles(folder, budget, self.library, on_news)
        self.paths: dict[tuple[int | None, float], Path] = {}  # by a run's id and start
        self.ids: dict[tuple[int | None, float], int] = {}  # Likewise, this has a run's id in its recording.
        self._on_news, self._on_reduced = on_news, on_reduced
        self._target = Target(target, in_place) if target else None
        self._inbox: queue.SimpleQueue[list[events.Event] | Callable[[], object] | None] = queue.SimpleQueue()
        self._waiting = threading.Semaphore(_MOST_WAITING)
        self._snapshot, self._live = Snapshot(), set[int]()
        self._writer: Writer | None = None
        self._path, self._limit = Path(), 0
        self._claim = ExitStack()
        self._unwritten: list[events.Event] = []
        self._held = self._lost = False
        self._offset = self._highest = 0  # The ids of a later engine's runs follow the highest id so far.
        self._time = 0.0  # This is the time of the latest event.
        self._reduction: Iterator[None] | None = None
        self._look_again = False  # The budget is to be checked once no reduction is under way.
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def feed(self, batch: list[events.Event]) -> None:
        """Blocks while the disk is far behind."""
        while batch and self._thread.is_alive():
            if self._waiting.acquire(timeout=1):
                self._inbox.put(batch)
                return

    def post(self, batch: list[events.Event], on_taken: Callable[[], None]) -> None:
        """Does what `feed` does, but never blocks. The caller must limit what is not yet taken."""

        def take() -> None:
            self._take(batch)
            on_taken()

        self._inbox.put(take)

    def cut_requests(self) -> None:
        """Cuts off the recordings of live requests, because some of their events will not be fed."""
        self._inbox.put(lambda: self.requests.cut(whole=False))

    def call(self, job: Callable[[], _T]) -> "Future[_T]":
        """Run it on the recorder's thread, once all that was fed is on disk."""
        future: Future[_T] = Future()

        def attempt() -> None:
            self._write()
            self.requests.write()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        self._inbox.put(attempt)
        return future

    def annotate(self, run: int, text: str) -> None:
        """Stores the provenance of a run of the present engine in the target."""
        self.call(lambda: format.annotate(self._path, run + self._offset, text) if self._writer else None)

    def hold(self, held: bool) -> None:
        """While it is held, a recording outlasts its runs and its engine, so that a sweep can share it."""

        def change() -> None:
            self._held = held
            self._finish_if_idle()

        self._inbox.put(change)

    def set_budget(self, budget: int) -> None:
        def change() -> None:
            self.budget, self.requests.budget, self._look_again = budget, budget, True
            self.requests.prune()

        self._inbox.put(change)

    def lose_engine(self, end: events.RunEnded | None) -> None:
        """Ends each live run with `end`. With None, the runs go on elsewhere, and get no end here."""
        self._inbox.put(lambda: self._end_runs(end))

    def close(self, complete: bool = True) -> None:
        """Records live runs as stopped. Only a `complete` job replaces an older recording at the target."""

        def finish() -> None:
            self._end_runs(events.RunEnded("stopped"))
            self.requests.write(last=True)
            whole = self._finish()
            target, self._target = self._target, None
            if target and (warning := target.close(complete and whole)):
                self._on_news(warning)

        self._inbox.put(finish)
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        due = None
        while True:
            try:
                wait = 0 if self._reduction or self._look_again else due and max(due - time.monotonic(), 0)
                item = self._inbox.get(timeout=wait)
            except queue.Empty:
                item = []
            else:
                if isinstance(item, list):
                    self._waiting.release()
            if item is None:
                return
            if callable(item):
                item()
            else:
                self._take(item)
            if overdue := due and time.monotonic() >= due:
                self._write()
                self.requests.write()
            if overdue or self._inbox.empty():
                self._reduce_a_little()
            pending = self._unwritten or self.requests.pending
            due = (None if overdue else due) or time.monotonic() + _GATHER_SECONDS if pending else None

    def _take(self, batch: Iterable[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.EngineStarted):
                self._end_runs(events.RunEnded("failed", failure=Failure("trap", "The engine was lost.")))
                self._offset = self._highest
            self._time = event.time
            if self.requests.take(event, self._snapshot):
                continue
            if isinstance(event, events.RunStarted):
                event = self._add_run(event)
            self._snapshot.note(event)
            if self._writer:
                self._unwritten.append(format.renumbered(event, self._offset))
            if isinstance(event, events.RunEnded) and event.run in self._live:
                self._live.remove(event.run)
                self._finish_if_idle()
            if len(self._unwritten) >= _BATCH_EVENTS:
                self._write()

    def _add_run(self, event: events.RunStarted) -> events.RunStarted:
        if not (self._live or self._writer or self._lost):
            self._begin(event)
        self._live.add(run := event.run or 0)
        if not self._writer:
            return event
        self._highest = max(self._highest, run + self._offset)
        self.paths[run, event.time], self.ids[run, event.time] = self._path, run + self._offset
        if (origin := event.origin) and (original := self.ids.get((origin.run, origin.started))):
            return replace(event, origin=replace(origin, run=original))
        return event

    def _end_runs(self, end: events.RunEnded | None) -> None:
        if end:
            now, live = max(self._time, time.time()), sorted({*self._live, *self.requests.live}, reverse=True)
            self._take([replace(end, run=run, time=now) for run in live])
        self._live.clear()
        self.requests.forget_runs()
        self._finish_if_idle()

    def _begin(self, first: events.Event) -> None:
        if not (self._target or self.budget):
            return
        try:
            self._path, self._limit = self._target.begin() if self._target else library.new_path(), 0
            if not self._target:
                self._claim.enter_context(claim(self._path))
            self._writer, self._unwritten = Writer(self._path, self.level), self._snapshot.before(first)
        except (OSError, sqlite3.Error) as error:
            self._give_up(f"This run is not being recorded: {_reason(error)}.")

    def _write(self) -> None:
        batch, self._unwritten = self._unwritten, []
        if not (batch and self._writer):
            return
        try:
            self._writer.add(batch)
            if not self._target and (size := self._path.stat().st_size) > self._limit:
                self._limit, self._look_again = size + min(self.budget // 20, _SLACK), True
                self._on_news(None)
        except (OSError, sqlite3.Error) as error:
            self._give_up(f"The recording {self._path} has been cut off: {_reason(error)}. The run goes on.")

    def _reduce_a_little(self) -> None:
        """Does one short step, so that neither the runs nor a quit have to wait for a large recording."""
        if self._look_again and not self._reduction:
            self._look_again, self._reduction = False, self._reduce() if self.budget else None
        if self._reduction:
            try:
                next(self._reduction)
            except StopIteration:
                self._reduction = None

    def _reduce(self) -> Iterator[None]:
        last = None
        for contents, error in self.library.reduce(self.budget, self._path if self._writer else None):
            if error:
                self._on_news(f"A recording is past the disk budget, but cannot be reduced. {_reason(error)}")
            elif contents is not last:
                if self._writer and contents.path == self._path:
                    self._writer.level = "summary"
                if not contents.reducing:
                    self._on_reduced(contents)
            last = contents
            yield
        if last:
            self._on_news(None)

    def _give_up(self, reason: str) -> None:
        self._release(whole=False)
        self._lost = True  # a later run of the same recording must not replace what was written
        self._on_news(reason)

    def _finish_if_idle(self) -> None:
        if not (self._live or self._held or self._target):
            self._finish()

    def _finish(self) -> bool:
        """Returns whether there was a recording, and all of it is on disk."""
        self._write()
        self._lost, self._offset, self._highest = False, 0, 0
        if not self._writer:
            return False
        whole, self._look_again = self._release(whole=True), True
        self._on_news(None)
        return whole

    def _release(self, whole: bool) -> bool:
        writer, self._writer = self._writer, None
        with self._claim, suppress(OSError, sqlite3.Error):  # it then counts as cut off
            if writer:
                writer.close(whole)
                return whole
        return False


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
