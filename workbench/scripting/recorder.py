"""Records the runs of an `Engine`, and reads their tokens back from the file."""

import threading
from concurrent.futures import Future
from pathlib import Path

from engine.protocol import events
from engine.protocol.errors import EngineError
from engine.protocol.values import Failure
from workbench.client.terminal import warn
from workbench.recordings.claims import Claimed
from workbench.recordings.format import RecordingError, read_batch, read_contents
from workbench.recordings.recorder import Recorder
from workbench.recordings.trees import RunTrees
from workbench.state.session.run_state import RunState


class EngineRecorder:
    def __init__(self, path: Path) -> None:
        """Raises EngineError."""
        self._path = path.expanduser().absolute()  # A notebook can change its folder later.
        try:
            self._recorder = Recorder(warn, self._path, in_place=True)
        except Claimed:
            raise EngineError(
                f"Another job, window or Engine is recording to {self._path}. Close that, or give another name."
            ) from None
        except RecordingError as error:
            raise EngineError(str(error)) from None
        self.annotate = self._recorder.annotate
        self._unfinished: set[tuple[int, int | None]] = set()
        self._engines = 0
        self._trees: RunTrees | None = None
        self._first: float | None = None  # The first run's start tells this recording from a later one.
        self._closed = False
        self._lock = threading.RLock()

    def feed(self, batch: list[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.RunStarted) and not event.parent:
                self._unfinished.add((self._engines, event.run))
                self._first = self._first or event.time
            elif isinstance(event, events.RunEnded) and event.status == "finished":
                self._unfinished.discard((self._engines, event.run))
        self._recorder.feed(batch)

    def lose_engine(self, report: str) -> None:
        self._engines += 1
        self._recorder.lose_engine(events.RunEnded("failed", failure=Failure("trap", report)))

    def flush(self) -> Future[None]:
        """The future is done once all that was fed is in the file."""
        with self._lock:
            if not self._closed:
                return self._recorder.call(lambda: None)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._recorder.close(not self._unfinished)

    def find(self, started: events.RunStarted) -> RunState | None:
        """Raises RecordingError."""
        self.flush().result()
        self._trees = self._trees or RunTrees(read_contents(self._path), self._read)
        return self._trees.find(started)

    def _read(self, number: int) -> list[events.Event] | None:
        if all(run.started != self._first for run in read_contents(self._path).runs):
            raise RecordingError(f"{self._path} is no longer the recording that this run went into.")
        return read_batch(self._path, number)
