"""Records a server's requests, for `serve --record`. The server never waits for the disk."""

import asyncio
from contextlib import suppress

from engine.protocol import events
from engine.protocol.errors import EngineError
from engine.protocol.values import Failure
from workbench.recordings import library
from workbench.recordings.recorder import Recorder
from workbench.server import log
from workbench.server.backlog import Entry, size_of

_MOST_WAITING = 64 << 20  # While more bytes than this wait for the disk, requests are not recorded.


class RequestRecording:
    """It is one of the gateway's followers."""

    def __init__(self, budget: int) -> None:
        """Raises EngineError if the folder cannot be made."""
        self.folder = library.served_folder()
        try:
            library.make_folder(self.folder)
        except OSError as error:
            raise EngineError(f"Cannot record to {self.folder}: {error.strerror}.") from None
        self.recorder = Recorder(self._hear, budget=budget, serving=True)
        self._loop = asyncio.get_running_loop()
        self._waiting = 0
        self._behind = False

    def take(self, batch: list[events.Event], entries: list[Entry], /) -> None:
        behind = self._waiting > _MOST_WAITING // (2 if self._behind else 1)
        if behind and not self._behind:
            log.warning("The disk is too slow, so some requests are not recorded.")
            self.recorder.cut_requests()
        self._behind = behind
        kept = [pair for pair in zip(batch, entries, strict=True) if self._wants(pair[1])]
        self._waiting += (size := size_of(entry for _, entry in kept))

        def note_taken() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._release, size)

        self.recorder.post([event for event, _ in kept], note_taken)

    def lose_engine(self, report: str) -> None:
        self.recorder.lose_engine(events.RunEnded("failed", failure=Failure("trap", report)))

    def remove(self, account: str) -> None:
        """A removed user's recordings stay until they are pruned."""

    def _wants(self, entry: Entry) -> bool:
        """The recorder always learns of models, and of the ends of the runs that it may be following."""
        if entry.run and not entry.run.top.brief_start:
            return False
        return not self._behind or entry.scope == "engine" or entry.kind is events.RunEnded

    def _release(self, size: int) -> None:
        self._waiting -= size

    @staticmethod
    def _hear(problem: str | None) -> None:
        if problem:
            log.warning("%s", problem)
