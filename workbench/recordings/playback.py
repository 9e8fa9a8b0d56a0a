"""A recording, folded up to a moment. It reads a batch at a time, so its start shows at once."""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator

from engine.protocol import events
from workbench.recordings.format import Contents, RecordingError, read_batch, read_contents
from workbench.recordings.imports import ImportedTraces
from workbench.state.levels import in_summary
from workbench.state.session.session import Session

_STRETCH = 250  # events between two looks at the clock
_BUSY_SECONDS = 0.015  # for which it holds up the event loop


class Playback:
    def __init__(self, contents: Contents, host: Session) -> None:
        """Its runs take their numbers from the `host`, and keep them."""
        self.contents = contents
        self.moment = contents.start  # that it has reached
        self._host = host
        self._numbers: dict[int, int] = {}
        self._restart()

    async def seek(self, moment: float, on_step: Callable[[], None]) -> None:
        """Going back starts a new session. Raises RecordingError, and keeps what came before the damage."""
        if moment < self.session.traffic.time:
            level = (await asyncio.to_thread(read_contents, self.contents.path)).level
            self.contents = self.contents._replace(level=level)  # It may have been reduced meanwhile.
            self._restart()
        rested = time.perf_counter()
        while await self._fetch():
            stretch = self._batch[self._done : self._done + _STRETCH]
            due = stretch[: bisect_right(stretch, moment, key=lambda event: event.time)]
            self.fold(due)
            self._done += len(due)
            self.moment = self.session.traffic.time
            if len(due) < len(stretch):
                break
            if time.perf_counter() - rested > _BUSY_SECONDS:
                on_step()
                await asyncio.sleep(0)
                rested = time.perf_counter()
        self.moment = min(moment, self.contents.end)
        if self.contents.whole and moment >= self.contents.end:
            self._leave_runs()
        self.session.traffic.review(self.moment)

    def _restart(self) -> None:
        self.session = Session(self._number, self._host.blobs, self.contents.path)
        self.session.summary = self.contents.level == "summary"
        self.session.annotations = self.contents.annotations
        self._batch: list[events.Event] = []
        self._read = self._done = 0
        self._imported = ImportedTraces()

    def _number(self, run: int) -> int:
        if run not in self._numbers:
            self._numbers[run] = self._host.new_number(run)
        return self._numbers[run]

    async def _fetch(self) -> bool:
        while self._done == len(self._batch):
            if (batch := await asyncio.to_thread(read_batch, self.contents.path, self._read + 1)) is None:
                return False
            self._batch, self._done, self._read = batch, 0, self._read + 1
        return True

    def _for_session(self, batch: list[events.Event]) -> Iterator[events.Event]:
        """Yields the events that the session folds, and handles the others as their turns come."""
        session = self.session
        for event in filter(in_summary, batch) if session.summary else batch:
            if isinstance(event, events.EngineStarted) and session.engine == "ready":
                self._leave_runs()
                session.engine_closed()
                self._imported = ImportedTraces()
            if not self._imported.take(event, session.traffic.traces):
                yield event

    def _leave_runs(self) -> None:
        """The runs that have no end here went on on a server, which the window had left."""
        while self.session.live:
            self.session.live.popitem()[1].disconnect(self.session.traffic.time)

    def fold(self, batch: list[events.Event]) -> None:
        """Takes the next events, for a caller that reads them itself and never seeks. Raises RecordingError."""
        try:
            self.session.apply(self._for_session(batch))
        except (ArithmeticError, LookupError, ValueError, TypeError, AttributeError, MemoryError) as error:
            raise RecordingError(
                f"{self.contents.path} is damaged: its events make no sense ({error!r})."
            ) from None
        marks = {each.run: each for each in self.contents.runs if each.name or each.pinned}
        for run in self.session.runs if marks else ():
            if each := marks.get(run.id):
                run.name, run.pinned = each.name, bool(each.pinned)
