"""Defines a queue of commands for one model. Its commands take effect in order."""

import random
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from engine.protocol.values import Priority, ResourceKind
from engine.resources.pool import Exhausted
from engine.runtime.pending_result import Result
from engine.runtime.reporting.tracer import Tracer
from engine.runtime.runs.allocations_and_exports import Holdings
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import LEVELS, PAGE_SIZE, Task, Work

MAX_PENDING = 16_384


class Queue:
    def __init__(self, run: Run, model: ServedModel) -> None:
        self.run = run
        self.model = model
        self.id = next(run.engine.ids.contexts)  # A context is a queue too, so they share their ids.
        self.priority: Priority = "normal"
        self._number = next(run.queue_numbers)
        self._last: Work | None = None
        self._pages: list[int] = []  # These are the pages of its last pass.
        run.resources.queues[self.id] = self

    @cached_property
    def random(self) -> random.Random:
        """The queue's own random stream, so that the order in which results arrive changes no draw."""
        return random.Random(f"queue {self._number} of {self.run.seed}")

    @cached_property
    def pages(self) -> Holdings:
        return self.holdings("pages")

    @cached_property
    def tracer(self) -> Tracer:
        return self.run.resources.tracer(self.model)

    def holdings(self, kind: ResourceKind) -> Holdings:
        return self.run.resources.holdings(self.model, kind)

    def check_room(self, count: int = 1) -> None:
        if self.run.resources.pending + count > MAX_PENDING:
            raise Exhausted(f"a run can have {MAX_PENDING:,} commands pending")

    def submit(self, work: Work, pages: list[int]) -> None:
        """Submits the work. `pages` are those that it touches, and they stay pinned until it ends."""
        self.model.pool.pin(pages)
        self.run.resources.pending += 1
        self._last = work
        work.on_end.append(partial(self._ended, work, pages))
        self.model.submit(work)

    def _ended(self, work: Work, pages: list[int]) -> None:
        self.run.resources.pending -= 1
        if self._last is work:
            self._last = None
        if freed := self.model.pool.unpin(pages):
            self.model.note_freed(freed)

    def change_pages(self, pages: list[int]) -> tuple[int, list[int]] | None:
        """Returns how many pages of the last pass stay and which follow them, or None for no change."""
        old, self._pages = self._pages, pages
        if pages == old:
            return None
        differing = (index for index, pair in enumerate(zip(old, pages, strict=False)) if pair[0] != pair[1])
        keep = next(differing, min(len(old), len(pages)))
        return keep, pages[keep:]

    def task(self, compute: Callable[[], Any], **fields: Any) -> Task:
        return Task(compute, owner=self.run.id, queue=self.id, priority=LEVELS[self.priority], **fields)

    def synchronize(self) -> Result[bool]:
        result: Result[bool] = Result()
        if self._last:
            self._last.on_end.append(lambda: result.resolve(True))
        else:
            result.resolve(True)
        return result

    def copy_slots(
        self, source: int, target: int, source_offset: int, target_offset: int, count: int
    ) -> None:
        """Copies slots between two pages. `source` and `target` are the guest's pointers."""
        pages = self.pages.pointers.resolve([source, target])
        if (offset := max(source_offset, target_offset)) + count > PAGE_SIZE:
            raise ValueError(f"{count} slots from offset {offset} pass the end of a page of {PAGE_SIZE}")
        self.check_room()
        if count:
            cells = pages[0] * PAGE_SIZE + source_offset, pages[1] * PAGE_SIZE + target_offset, count
            self.model.before_bare_write(pages[1:])
            self.model.pool.note_copy(*cells)
            self.submit(self.model.copying(cells, self.run.id, self.id, self.priority), pages)
