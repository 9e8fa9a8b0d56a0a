"""Sends a model's batches to its thread, one at a time, and hands out their results."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Protocol

from engine.journal import Journal
from engine.protocol.events import BatchRan, BatchStarted, CommandEnded, CommandQueued, StatesChanged
from engine.resources.pages import PagePool
from engine.runtime.ids import Ids
from engine.runtime.serving import run_ahead
from engine.runtime.serving.engine_pause import EnginePause
from engine.runtime.serving.loading import Loaded
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import LEVELS, Batch, Pass, Readout, Task, Work, seats_for

if TYPE_CHECKING:
    from engine.backend.backend import Outcome

_GATHER_SECONDS = 0.05  # A batch waits at most this long for woken guests to submit again.
_GLANCE_SECONDS = 0.0005
# Handing out so many results leaves a core free for a while. The client can read the earlier events on that one.
_CROWD = 16

_Errors = Mapping[int, Exception | None]  # The keys are the runs to wake after a batch.


class Owners(Protocol):
    """The runs whose work a model carries out."""

    @property
    def pause(self) -> EnginePause: ...

    def settle(self) -> bool:
        """Lets woken guests run, and says whether all of them have."""

    def returning_soon(self) -> list[int]:
        """Returns the runs that are in the middle of a turn, in a host call that should end at once."""

    def has_lone_run(self) -> bool: ...
    def await_lone_guest(self, since: float) -> bool:
        """Returns whether the only live run is still at work, and a batch that has waited `since` should wait on."""

    def is_live(self, owner: int) -> bool: ...

    def after_batch(self, owner: int, error: Exception | None) -> None:
        """Wakes the run's guest, or fails the run. `settle` must follow before the event loop goes on."""


class Dispatcher:
    def __init__(
        self,
        name: str,
        loaded: Loaded,
        pool: PagePool,
        journal: Journal,
        ids: Ids,
        owners: Owners,
        undo: Callable[[Pass, Exception], None],
    ) -> None:
        """`undo` is called for each pass that has failed."""
        self._name, self._backend, self._thread = name, loaded.backend, loaded.thread
        self._pool, self._journal, self._ids = pool, journal, ids
        self._owners, self._pause, self._undo = owners, owners.pause, undo
        self._loop = asyncio.get_running_loop()
        self.scheduler = Scheduler(seats_for(self._backend.states), self._backend.batch_sizes)
        self.busy = False  # A batch is in flight or is about to form.
        self._state_pages: list[int] | None = None
        self._in_flight = Batch()
        self._lent: list[int] = []  # The batches that run ahead may write to these blank pages.
        self._caught: list[Work | Readout] | None = None  # While this is a list, it gets all submitted work.
        self._recent = deque([[0]], maxlen=3)  # These queues had passes in the latest batches.
        self._parts: list[tuple[int, int]] = []  # These are the batch's passes and their token counts.

    @property
    def owners(self) -> set[int]:
        """The runs that have work here."""
        return self.scheduler.owners | self._in_flight.owners

    @property
    def active_queues(self) -> set[int]:
        return self.scheduler.queues.union(*self._recent)

    def submit(self, work: Work | Readout) -> None:
        if type(work) is Task and work.owner:  # Run 0 emits nothing.
            self._announce(work)
        elif self._backend.original_length and type(work) is Pass:
            work.choose_factors(self._backend.original_length)
        if self._caught is None:
            self.scheduler.submit(work)
            self.wake()
        else:
            self._caught.append(work)

    def note_active(self, queue: int) -> None:
        """Counts a context as active although it has yet to submit its pass."""
        self._recent[-1].append(queue)

    def wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._loop.call_soon(self._dispatch, time.perf_counter() + _GATHER_SECONDS)

    def release_memory(self) -> None:
        blank = self._pool.blank if self.scheduler.idle else []  # The batch in flight ends first.
        pages = list(set(blank).difference(self._lent if self.busy else ()))

        def release() -> None:
            self._backend.release_memory(pages)
            self._loop.call_soon_threadsafe(self._note_states, self._backend.state_pages)

        self._thread.post(release)

    def _note_states(self, pages: list[int] | None) -> None:
        if pages is not None and pages != self._state_pages:
            self._state_pages = pages
            self._journal.emit(StatesChanged(self._name, pages))

    def _announce(self, task: Task) -> None:
        emit, priority = self._journal.emit, list(LEVELS)[task.priority]
        queued = CommandQueued(self._name, task.queue, task.name, priority, task.copy, task.moves)
        queued.run = task.owner
        task.event = event = emit(queued)
        task.on_end.append(lambda: emit(CommandEnded(cause=event)))

    def _dispatch(self, deadline: float) -> None:
        # Forming a batch while guests are still waking would split the load into two half batches.
        if not self._owners.settle() and time.perf_counter() < deadline:
            self._loop.call_soon(self._dispatch, deadline)
        elif self._expects_more(deadline):
            self._loop.call_later(_GLANCE_SECONDS, self._dispatch, deadline)
        elif self.scheduler.idle or (self._pause.holds_batches and not self.scheduler.only_reads_next):
            self.busy = False
            self._journal.pace(0)
            self._pause.note_rest()
        else:
            batch = self.scheduler.next_batch()
            if batch.passes:
                self._recent.append([work.queue for work in batch.passes])
            self._note_start(batch)
            self._start(batch)

    def _note_start(self, batch: Batch) -> None:
        chunks = zip(batch.passes, batch.chunks, strict=True)
        self._in_flight, self._parts = batch, [(work.id, len(chunk.tokens)) for work, chunk in chunks]
        if batch.passes or batch.tasks:
            self._pause.note_batch()
            self._journal.emit(BatchStarted(self._name, self._parts, [task.event for task in batch.tasks]))

    def _expects_more(self, deadline: float) -> bool:
        """Returns whether a run whose work waits is about to submit more, which should join the same batch."""
        if self.scheduler.idle:
            return False
        # On an inexact model, batches then follow from the program alone, so that its seed repeats it.
        if not self._backend.exact and self._owners.await_lone_guest(deadline):
            return True
        runs = self._owners.returning_soon()
        return bool(runs) and time.perf_counter() < deadline and not self.scheduler.owners.isdisjoint(runs)

    def _start(self, batch: Batch) -> None:
        self._lent = blank = self._pool.next_blank(run_ahead.pages_ahead(batch))
        is_quiet = partial(self._is_quiet, self._journal.latest)

        def run() -> None:
            try:
                steps = run_ahead.run_streak(self._backend.run, batch, blank, is_quiet)
            except Exception as error:
                self._loop.call_soon_threadsafe(self._failed, error)
            else:
                self._loop.call_soon_threadsafe(self._ran, steps)

        self._thread.post(run)

    def _is_quiet(self, since: float) -> bool:
        """Returns whether only the batch in flight needs the model, and nothing has happened after `since`.

        The model's thread calls this.
        """
        # On these models, a wrong guess would change more than free slots.
        if self._backend.states or self._backend.original_length:
            return False
        is_held = self._thread.has_jobs or self._pause.holds_batches
        return self._journal.latest == since and self.scheduler.idle and not is_held

    def _ran(self, steps: list[run_ahead.Step]) -> None:
        """Ends the batch in flight, and each later step that proves to be the right guess."""
        journal = self._journal
        seconds = sum(step.outcome.seconds for step in steps)  # For sending events, they count as one batch.
        # The last step has all pages of the earlier ones, and the blank pages that they have filled.
        if len(steps) > 1 and self.scheduler.will_change(steps[-1].batch.chunks):
            del steps[1:]
        errors, is_crowded = self._catch_up(steps), False
        if errors is None:
            journal.flush_ahead(seconds)
            if is_crowded := len(self._in_flight.readouts) >= _CROWD:
                journal.pace(seconds)
            errors = self._deliver(self._in_flight, outcome := steps[-1].outcome)
            is_lone = not self._backend.exact and self._owners.has_lone_run()
            self.scheduler.note_batch(outcome.seconds, is_lone)
        if not is_crowded:
            journal.pace(seconds)
        self._conclude(errors)

    def _catch_up(self, steps: list[run_ahead.Step]) -> _Errors | None:
        """Hands out the results of all steps but the last, which is then the batch in flight.

        It stops early if a step is not followed by its guess. It then returns that step's errors.
        """
        try:
            for step, guess in itertools.pairwise(steps):
                self._journal.past, self._caught = step.ended, []  # The events get the time of their step.
                errors = self._deliver(self._in_flight, step.outcome)
                submitted, self._caught = self._caught, None
                if self._pause.holds_batches or not (batch := run_ahead.confirmed(guess.batch, submitted)):
                    for work in submitted:
                        self.scheduler.submit(work)
                    return errors
                self._note_start(batch)
        finally:
            self._journal.past = None
        return None

    def _failed(self, error: Exception) -> None:
        for work in self._in_flight.passes:
            self._undo(work, error)
        self._conclude(dict.fromkeys(self._in_flight.owners, error))

    def _deliver(self, batch: Batch, outcome: "Outcome") -> _Errors:
        """Hands out a batch's results."""
        if batch.passes:
            number = next(self._ids.batches)
            self._journal.emit(BatchRan(number, self._name, self._parts, outcome.seconds, outcome.replayed))
            self._note_states(outcome.state_pages)
        errors: dict[int, Exception | None] = {work.owner: None for work in batch.passes if work.on_end}
        for index, error in outcome.errors.items():
            failed = batch.passes[index]
            errors[failed.owner] = error
            self._undo(failed, error)
        computed: list[Task | Readout] = [*batch.tasks, *batch.readouts]
        for work, result in zip(computed, outcome.results, strict=True):
            if not isinstance(result, Exception):
                errors.setdefault(work.owner, None)
                if isinstance(work, Task) or self._owners.is_live(work.owner):
                    work.deliver(result)
            elif not errors.get(work.owner):
                errors[work.owner] = result
        return errors

    def _conclude(self, errors: _Errors) -> None:
        batch, self._in_flight = self._in_flight, Batch()
        for work in (*batch.tasks, *batch.passes):
            if work.sent:
                work.end()
        for owner, error in errors.items():
            self._owners.after_batch(owner, error)
        self._dispatch(time.perf_counter() + _GATHER_SECONDS)
