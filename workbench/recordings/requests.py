"""Records each request to a server's endpoint in a file of its own, and deletes the oldest of those."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from engine.protocol import events
from engine.protocol.values import HttpRequest
from workbench.recordings import library
from workbench.recordings.excerpt import Sieve
from workbench.recordings.format import Writer
from workbench.recordings.snapshot import Snapshot
from workbench.state.session.served import caption, first_words

KEPT_REQUESTS = 2000
_PRUNE_SECONDS = 2  # Pruning reads the whole folder, so it is not done after every request.

RunKey = tuple[int | None, float]  # This is a run's id and its start.


@dataclass(eq=False)
class _File:
    request: HttpRequest
    path: Path
    runs: set[int] = field(default_factory=set)
    live: set[int] = field(default_factory=set)
    unwritten: list[events.Event] = field(default_factory=list)
    writer: Writer | None = None
    words: str | None = None
    lost: bool = False  # Nothing more is written.

    def __post_init__(self) -> None:
        self.sieve = Sieve(self.runs, {})


class RequestFiles:
    """Use it on the recorder's thread. With a `budget` of 0, requests are recorded nowhere."""

    def __init__(
        self, folder: Path, budget: int, shelf: library.Library, on_news: Callable[[str | None], None]
    ) -> None:
        self.budget = budget
        self.paths: dict[RunKey, Path] = {}
        self.pending = False  # There is work for `write`.
        self._folder, self._shelf, self._on_news = folder, shelf, on_news
        self._open: dict[str, _File] = {}  # The key is a request's id.
        self._by_run: dict[int | None, _File] = {}
        self._added = self._closed = 0  # These count bytes and files since the last pruning.
        self._pruned = 0.0
        self._failing = False

    @property
    def live(self) -> list[int]:
        return [run for run in self._by_run if run]

    def take(self, event: events.Event, snapshot: Snapshot) -> bool:
        """Returns whether the event belongs to a request. No other recording may then have it."""
        if type(event) is events.RunStarted:
            self._add_run(event, snapshot)
        if not (file := self._by_run.get(event.run)):
            if not event.run or type(event) is events.Broadcast:
                for each in self._open.values():
                    self._keep(each, event)
            return type(event) is events.RequestRefused
        self._keep(file, event)
        if type(event) is events.MessageReceived and file.words is None:
            file.words = first_words(event.text)
        elif type(event) is events.RunEnded:
            file.live.discard(event.run or 0)
            del self._by_run[event.run]
        return True

    def write(self, last: bool = False) -> None:
        """Writes what has gathered, closes the files of ended requests, and prunes when that is due."""
        for key, file in list(self._open.items()):
            self._write(file)
            if not file.live:
                self._close(self._open.pop(key), whole=True)
        due = time.monotonic() > self._pruned + _PRUNE_SECONDS or self._added > self.budget // 20
        if self._closed and (due or last):
            self.prune()
        self.pending = bool(self._closed)

    def cut(self, whole: bool) -> None:
        """Closes all files. Runs that go on are not recorded any further."""
        while self._open:
            self._write(file := self._open.popitem()[1])
            self._close(file, whole or not file.live)
            self.pending = True

    def forget_runs(self) -> None:
        self.cut(whole=True)
        self._by_run.clear()

    def prune(self) -> None:
        """Deletes the oldest recordings that are neither pinned nor named, until the rest fit."""
        self._added, self._closed, self._pruned = 0, 0, time.monotonic()
        loose = [each for each in self._shelf.listing(self._folder) if not each.kept] if self.budget else []
        gone, writing = set[Path](), {file.path for file in self._open.values()}
        size = 0
        for count, contents in enumerate(loose, 1):
            size += contents.size
            if (count > KEPT_REQUESTS or size > self.budget) and contents.path not in writing:
                with suppress(OSError):
                    gone |= {contents.path} if library.delete(contents.path) else set()
        self.paths = {key: path for key, path in self.paths.items() if path not in gone}
        if len(self.paths) > 16 * KEPT_REQUESTS:  # The user or another window has deleted these.
            self.paths = {key: path for key, path in self.paths.items() if path.exists()}
        self._on_news(None)

    def _add_run(self, event: events.RunStarted, snapshot: Snapshot) -> None:
        if not (request := event.request):
            file = self._by_run.get(event.parent)
        elif not (file := self._open.get(request.id)):
            path = self._folder / library.new_name()
            file = self._open[request.id] = _File(request, path, lost=not self.budget)
            for old in snapshot.before(event):
                self._keep(file, old)
        if file and event.run:
            self._by_run[event.run] = file
            file.runs.add(event.run)
            file.live.add(event.run)
            if not file.lost:
                self.paths[event.run, event.time] = file.path

    def _keep(self, file: _File, event: events.Event) -> None:
        self.pending = True
        if not file.lost:
            file.unwritten += file.sieve.take(event)

    def _write(self, file: _File) -> None:
        batch, file.unwritten = file.unwritten, []
        if file.lost or not batch:
            return
        try:
            if not file.writer:
                library.make_folder(self._folder)
                file.writer = Writer(file.path)
            file.writer.add(batch)
            file.writer.note("request", " · ".join(filter(None, [file.words, caption(file.request)])))
            if file.path.stat().st_size > self.budget:  # A program that never ends must not fill the disk.
                self._close(file, whole=False)
            self._failing = False
        except (OSError, sqlite3.Error) as error:
            deleted = file.writer and not file.path.exists()
            self._close(file, whole=False)
            if not (self._failing or deleted):
                self._failing = True
                reason = getattr(error, "strerror", None) or error
                self._on_news(f"Requests are answered, but cannot be recorded in {self._folder}: {reason}.")

    def _close(self, file: _File, whole: bool) -> None:
        writer, file.writer, file.lost = file.writer, None, True
        if writer:
            self._closed += 1
            with suppress(OSError, sqlite3.Error):
                writer.close(whole, durable=False)
                self._added += file.path.stat().st_size
