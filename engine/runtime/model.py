"""A model in service: its pool, its scheduler and the thread that runs its batches."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

from engine.journal import Journal
from engine.protocol.events import BatchRan
from engine.protocol.values import ModelInfo
from engine.resources.logits import LogitCache
from engine.resources.pages import PagePool
from engine.runtime.ids import Ids
from engine.runtime.loading import Loaded
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.work import PAGE_SIZE, Batch, Copy, Pass, Readout

_GATHER_SECONDS = 0.05  # the longest that a batch waits for woken guests to submit again


class Owners(Protocol):
    """The runs whose work a model carries out."""

    def settle(self) -> bool:
        """Let woken guests run, and say whether all have."""

    def after_batch(self, owner: int, error: Exception | None) -> None: ...


class ServedModel:
    def __init__(
        self, name: str, source: str, loaded: Loaded, journal: Journal, ids: Ids, owners: Owners
    ) -> None:
        self.name = name
        self.backend = backend = loaded.backend
        self.close = loaded.close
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
        )
        self.pool = PagePool(backend.pages)
        self.logits = LogitCache(len(backend.tokenizer.pieces))
        self.busy = False  # a batch is in flight or about to form
        self._journal = journal
        self._ids = ids
        self._owners = owners
        self._scheduler = Scheduler(backend.pages + 1)
        self._loop = asyncio.get_running_loop()
        self._thread = loaded.thread

    def submit(self, work: Pass | Copy | Readout) -> None:
        self._scheduler.submit(work)
        if not self.busy:
            self.busy = True
            self._loop.call_soon(self._dispatch, time.perf_counter() + _GATHER_SECONDS)

    def drop(self, owner: int) -> None:
        self._scheduler.drop(owner)

    def _dispatch(self, deadline: float) -> None:
        # Forming a batch while guests are still waking would split the load into two half batches.
        if not self._owners.settle() and time.perf_counter() < deadline:
            self._loop.call_soon(self._dispatch, deadline)
        elif self._scheduler.idle:
            self.busy = False
        else:
            self._thread.post(partial(self._run, self._scheduler.next_batch()))

    def _run(self, batch: Batch) -> None:
        """The only method that runs on the model's thread."""
        try:
            results, seconds = self.backend.run(batch)
        except Exception as error:
            self._loop.call_soon_threadsafe(self._conclude, dict.fromkeys(batch.owners, error))
        else:
            self._loop.call_soon_threadsafe(self._finished, batch, results, seconds)

    def _finished(self, batch: Batch, results: list[Any], seconds: float) -> None:
        if batch.passes:
            parts = [
                (work.id, len(chunk.tokens)) for work, chunk in zip(batch.passes, batch.chunks, strict=True)
            ]
            self._journal.emit(BatchRan(next(self._ids.batches), self.name, parts, seconds))
        errors: dict[int, Exception | None] = {readout.owner: None for readout in batch.readouts}
        for readout, result in zip(batch.readouts, results, strict=True):
            if isinstance(result, Exception):
                errors[readout.owner] = result
            else:
                readout.deliver(result)
        self._conclude(errors)

    def _conclude(self, errors: Mapping[int, Exception | None]) -> None:
        for owner, error in errors.items():
            self._owners.after_batch(owner, error)
        self._dispatch(time.perf_counter() + _GATHER_SECONDS)
