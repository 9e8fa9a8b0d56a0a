"""Serves a loaded model: it owns the pools and the scheduler, and sends batches to the model's thread."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from engine.backend.adapters.adapter import Adapter
from engine.backend.sampling.questions import Top
from engine.backend.text.pie_template import appending_template, plain_template
from engine.backend.text.template import ChatError
from engine.journal import Journal
from engine.protocol.events import (
    BatchRan,
    BatchStarted,
    CommandEnded,
    CommandQueued,
    PrefixesForgotten,
    ResourcesChanged,
    StatesChanged,
)
from engine.protocol.features import Feature, refusal
from engine.protocol.values import ModelInfo, ModelOptions, Priority, ResourceKind
from engine.resources.logits import LogitCache
from engine.resources.pages import PagePool
from engine.resources.pool import Pool
from engine.runtime.ids import Ids
from engine.runtime.pending_result import Result
from engine.runtime.serving import run_ahead
from engine.runtime.serving.adapter_revisions import Revisions
from engine.runtime.serving.engine_pause import EnginePause
from engine.runtime.serving.eviction import Evictor
from engine.runtime.serving.loading import Loaded
from engine.runtime.serving.recomputer import Recomputer
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import LEVELS, PAGE_SIZE, Batch, Pass, Readout, Task, Vector, Work, seats_for

if TYPE_CHECKING:
    from engine.backend.backend import Outcome

EMBEDDINGS, ADAPTERS, EMBEDS = 4096, 48, 50_000
_GATHER_SECONDS = 0.05  # A batch waits at most this long for woken guests to submit again.
_GLANCE_SECONDS = 0.0005
# Handing out so many results leaves a core free for a while. The client can read the earlier events on that one.
_CROWD = 16

Move = tuple[int, int, int]  # This is a source cell, a target cell and a number of slots.


@dataclass(eq=False, slots=True)
class Embedding:
    vector: Vector | None = None  # It belongs to the last submitted pass that writes this embedding.


@dataclass(eq=False, slots=True)
class Embed:
    """Pie 0.1.1's embedding. It holds an input for a pass, or the distribution that a pass gave."""

    input: tuple[int, int] | None = None  # This is a token and its position.
    output: Result[Top] | None = None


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
    def fail_holders(self, model: "ServedModel", pages: list[int], error: Exception) -> None: ...

    def after_batch(self, owner: int, error: Exception | None) -> None:
        """Wakes the run's guest, or fails the run. `settle` must follow before the event loop goes on."""


class ServedModel:
    def __init__(
        self,
        name: str,
        source: str,
        options: ModelOptions,
        loaded: Loaded,
        journal: Journal,
        ids: Ids,
        owners: Owners,
    ) -> None:
        self.name = name
        self.number = next(ids.models)
        self.backend = backend = loaded.backend
        self.tokenizer = backend.tokenizer
        self.info = ModelInfo(
            name,
            source,
            backend.description,
            backend.device,
            backend.threads,
            backend.pages,
            PAGE_SIZE,
            backend.trained_context,
            backend.digest,
            backend.warning,
            tuple((name, lora.revision) for name, lora in backend.loras.items()),
            backend.exact,
            replace(options, workers=(), relays=()),
            backend.lacks,
            backend.states,
            backend.state_bytes,
            backend.recommended,
        )
        self.usual_length = min(backend.trained_context, backend.max_position + 1)  # This needs no warning.
        self.pool = PagePool(backend.pages)
        others = [
            Pool("embeddings", EMBEDDINGS, Embedding),
            Pool("adapters", ADAPTERS, Adapter),
            Pool("embeds", EMBEDS, Embed),
        ]
        self.pools: dict[ResourceKind, Pool] = {pool.kind: pool for pool in (self.pool, *others)}
        self.evictor = Evictor(self.pool, lambda: self._scheduler.queues.union(*self._recent))
        self.logits = LogitCache(len(backend.tokenizer.pieces))
        self.revisions = Revisions(lora.weights for lora in backend.loras.values())
        self.recomputer = Recomputer(loaded, self.revisions, backend.pages * PAGE_SIZE)
        self.busy = False  # A batch is in flight or is about to form.
        self._journal = journal
        self._ids = ids
        self._owners = owners
        self._pause = owners.pause
        self._scheduler = Scheduler(seats_for(backend.states), backend.batch_sizes)
        self._state_pages: list[int] | None = None
        self._in_flight = Batch()
        self._ahead: deque[run_ahead.Step] = deque()  # These batches have run before they were formed.
        self._lent: list[int] = []  # Those batches may have written to these pages, which were blank.
        self._streak_seconds = 0.0  # The model's thread last worked for so long at a stretch.
        self._recent = deque([[0]], maxlen=3)  # These queues had passes in the latest batches.
        self._parts: list[tuple[int, int]] = []  # These are the batch's passes and their token counts.
        self._loaded = loaded
        self._loop = asyncio.get_running_loop()
        self._thread = loaded.thread
        self.call = loaded.thread.call  # It runs a job on the model's thread, between two batches.

    @property
    def owners(self) -> set[int]:
        """The runs that have work here."""
        return self._scheduler.owners | self._in_flight.owners

    @property
    def context_length(self) -> int:
        """So many tokens fit both the trained context and the pool. One page stays free, for the copy of a shared one."""
        return min(self.info.trained_context, (self.pool.capacity - 1) * PAGE_SIZE)

    @cached_property
    def prompt_template(self) -> tuple[str, str | None]:
        """The template for Pie's guests. If it is not the model's own, it comes with the reason."""
        leading = self.tokenizer.leading_bos
        bos = self.tokenizer.decode([] if leading is None else [leading])
        try:
            return appending_template(self.backend.template, bos), None
        except ChatError as error:
            return plain_template(bos), str(error).split(";")[0]

    def require(self, feature: Feature) -> None:
        if feature in self.info.lacks:
            raise ValueError(refusal(self.name, feature))

    def copying(self, move: Move, owner: int, queue: int, priority: Priority) -> Task:
        compute = partial(self.backend.copy, *move)
        return _slot_task(compute, [move], priority, name="copy slots", copy=move, owner=owner, queue=queue)

    def moving(self, moves: list[Move], owner: int, queue: int, priority: Priority) -> Task:
        move = partial(self.backend.move, moves)
        return _slot_task(move, moves, priority, name="compact slots", moves=moves, owner=owner, queue=queue)

    def note_freed(self, pages: list[int]) -> None:
        """Reports pages that were freed when their last command ended. Their run may have ended earlier."""
        self._journal.emit(ResourcesChanged(self.name, "pages", "freed", pages, None, self.pool.used))

    def forget(self, pages: list[int], cause: int | None = None) -> None:
        """Takes pages out of the prefix cache, and tells the clients."""
        self.pool.forget(pages)
        self._journal.emit(PrefixesForgotten(self.name, pages, cause=cause))

    def submit(self, work: Work | Readout) -> None:
        if type(work) is Task and work.owner:  # Run 0 emits nothing.
            self._announce(work)
        elif self.backend.original_length and type(work) is Pass:
            work.choose_factors(self.backend.original_length)
        self._scheduler.submit(work)
        self.wake()

    def note_active(self, queue: int) -> None:
        """Counts a context as active although it has yet to submit its pass."""
        self._recent[-1].append(queue)

    def before_bare_write(self, pages: list[int]) -> None:
        """A guest's own write must not reach contexts that got an exported page from the prefix cache."""
        if exposed := self.pool.of_exported_contexts.intersection(pages):
            self.evictor.evict_holders(exposed)

    def wake(self) -> None:
        if not self.busy:
            self.busy = True
            self._loop.call_soon(self._dispatch, time.perf_counter() + _GATHER_SECONDS)

    def set_priority(self, queue: int, priority: Priority) -> None:
        self._scheduler.set_priority(queue, LEVELS[priority])

    def abandon(self, owner: int) -> None:
        """Drops the commands of an ended run, except those whose effect someone could still notice."""

        def is_held(key: Hashable) -> bool:
            if isinstance(key, int):
                return self.pool.holders(key) > 0
            return key in self.pools["adapters" if isinstance(key, Adapter) else "embeddings"].items.values()

        for work in self._scheduler.abandon(owner, is_held):
            if isinstance(work, Pass):
                self.pool.forget(work.inputs.pages[(work.inputs.start + work.done) // PAGE_SIZE :].tolist())
            _end(work)

    def close(self) -> None:
        for work in self._scheduler.clear():
            _end(work)
        self.recomputer.close()
        self._loaded.close()

    def release_memory(self) -> None:
        blank = self.pool.blank if self._scheduler.idle else []  # The batch in flight ends first.
        pages = list(set(blank).difference(self._lent if self.busy else ()))

        def release() -> None:
            self.backend.release_memory(pages)
            self._loop.call_soon_threadsafe(self._note_states, self.backend.state_pages)

        self._thread.post(release)

    def _note_states(self, pages: list[int] | None) -> None:
        if pages is not None and pages != self._state_pages:
            self._state_pages = pages
            self._journal.emit(StatesChanged(self.name, pages))

    async def touch_workers(self) -> None:
        if self.backend.options.workers:
            await self._thread.call(self.backend.touch_devices)

    async def wait_closed(self) -> None:
        await self._thread.wait_ended()

    def _announce(self, task: Task) -> None:
        emit, priority = self._journal.emit, list(LEVELS)[task.priority]
        queued = CommandQueued(self.name, task.queue, task.name, priority, task.copy, task.moves)
        queued.run = task.owner
        task.event = event = emit(queued)
        task.on_end.append(lambda: emit(CommandEnded(cause=event)))

    def _dispatch(self, deadline: float) -> None:
        # Forming a batch while guests are still waking would split the load into two half batches.
        if not self._owners.settle() and time.perf_counter() < deadline:
            self._loop.call_soon(self._dispatch, deadline)
        elif self._expects_more(deadline):
            self._loop.call_later(_GLANCE_SECONDS, self._dispatch, deadline)
        elif self._scheduler.idle or (self._pause.holds_batches and not self._scheduler.only_reads_next):
            self.busy = False
            self._ahead.clear()
            self._journal.pace(0)
            self._pause.note_rest()
        else:
            self._in_flight = batch = self._scheduler.next_batch()
            chunks = zip(batch.passes, batch.chunks, strict=True)
            self._parts = [(work.id, len(chunk.tokens)) for work, chunk in chunks]
            if self._ahead and not run_ahead.is_same(self._ahead[0].batch, batch):
                self._ahead.clear()
                self._journal.past = None
            if batch.passes:
                self._recent.append([work.queue for work in batch.passes])
            if batch.passes or batch.tasks:
                self._pause.note_batch()
                self._journal.emit(BatchStarted(self.name, self._parts, [task.event for task in batch.tasks]))
            if self._ahead:
                self._catch_up(batch)
            else:
                self._start(batch)

    def _expects_more(self, deadline: float) -> bool:
        """Returns whether a run whose work waits is about to submit more, which should join the same batch."""
        if self._scheduler.idle:
            return False
        # On an inexact model, batches then follow from the program alone, so that its seed repeats it.
        if not self.backend.exact and self._owners.await_lone_guest(deadline):
            return True
        runs = self._owners.returning_soon()
        return bool(runs) and time.perf_counter() < deadline and not self._scheduler.owners.isdisjoint(runs)

    def _start(self, batch: Batch) -> None:
        self._lent = blank = self.pool.next_blank(run_ahead.PAGES_AHEAD * len(batch.chunks))
        is_quiet = partial(self._is_quiet, self._journal.latest)

        def run() -> None:
            try:
                steps = run_ahead.run_streak(self.backend.run, batch, blank, is_quiet)
            except Exception as error:
                self._loop.call_soon_threadsafe(self._failed, batch, error)
            else:
                self._loop.call_soon_threadsafe(self._ran, steps)

        self._thread.post(run)

    def _is_quiet(self, since: float) -> bool:
        """Returns whether only the batch in flight needs the model, and nothing has happened after `since`.

        The model's thread calls this.
        """
        # On these models, a wrong guess would change more than free slots.
        if self.backend.states or self.backend.original_length:
            return False
        is_held = self._thread.has_jobs or self._pause.holds_batches
        return self._journal.latest == since and self._scheduler.idle and not is_held

    def _ran(self, steps: list[run_ahead.Step]) -> None:
        self._streak_seconds = sum(step.outcome.seconds for step in steps)
        self._ahead.extend(steps)
        self._catch_up(steps[0].batch)

    def _catch_up(self, batch: Batch) -> None:
        """Ends a batch with the oldest outcome. Its events get the time at which it really ran."""
        guess, outcome, ended = self._ahead.popleft()
        if guess is not batch:
            run_ahead.hand_over(guess, batch)
        self._journal.past = ended if self._ahead else None
        self._finished(batch, outcome)
        self._journal.past = None

    def _failed(self, batch: Batch, error: Exception) -> None:
        for work in batch.passes:
            self._undo(work, error)
        self._conclude(batch, dict.fromkeys(batch.owners, error))

    def _undo(self, work: Pass, error: Exception) -> None:
        """Other runs may already have taken the failed pass's pages from the prefix cache."""
        written = work.inputs.pages[work.inputs.start // PAGE_SIZE :].tolist()
        cached = [page for page in written if page in self.pool.prefixes.entries]
        self.pool.undo_write(work.inputs.pages, work.inputs.start, work.id)
        if cached:
            self._owners.fail_holders(self, cached, error)
            self.forget([*cached, *self.pool.prefixes.entries])

    def _finished(self, batch: Batch, outcome: "Outcome") -> None:
        # For sending events, the steps that ran at a stretch count as one batch.
        is_last, is_crowded = not self._ahead, len(batch.readouts) >= _CROWD
        if is_last:
            self._journal.flush_ahead(self._streak_seconds)
        if is_last and is_crowded:
            self._journal.pace(self._streak_seconds)
        if batch.passes:
            number = next(self._ids.batches)
            self._journal.emit(BatchRan(number, self.name, self._parts, outcome.seconds, outcome.replayed))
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
        self._scheduler.note_batch(outcome.seconds, not self.backend.exact and self._owners.has_lone_run())
        if is_last and not is_crowded:
            self._journal.pace(self._streak_seconds)
        self._conclude(batch, errors)

    def _conclude(self, batch: Batch, errors: Mapping[int, Exception | None]) -> None:
        self._in_flight = Batch()
        for work in (*batch.tasks, *batch.passes):
            if work.sent:
                _end(work)
        for owner, error in errors.items():
            self._owners.after_batch(owner, error)
        self._dispatch(time.perf_counter() + _GATHER_SECONDS)


def _slot_task(compute: Callable[[], object], cells: list[Move], priority: Priority, **fields: Any) -> Task:
    reads = list({source // PAGE_SIZE for source, _, _ in cells})
    writes = list({target // PAGE_SIZE for _, target, _ in cells})
    return Task(compute, quick=True, priority=LEVELS[priority], reads=reads, writes=writes, **fields)


def _end(work: Work) -> None:
    for callback in work.on_end:
        callback()
    work.on_end.clear()
