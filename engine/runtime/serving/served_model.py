"""Serves a loaded model: it owns the model's pools and caches, and takes the work that runs submit."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

from msgspec.structs import replace

from engine.backend.adapters.adapter import Adapter
from engine.backend.sampling.questions import Top
from engine.backend.text.pie_template import appending_template, plain_template
from engine.backend.text.template import ChatError
from engine.journal import Journal
from engine.protocol.events import PrefixesForgotten, ResourcesChanged
from engine.protocol.features import Feature, refusal
from engine.protocol.values import ModelInfo, ModelOptions, Priority, ResourceKind
from engine.resources.logits import LogitCache
from engine.resources.pages import PagePool
from engine.resources.pool import Pool
from engine.runtime.ids import Ids
from engine.runtime.pending_result import Result
from engine.runtime.serving.adapter_revisions import Revisions
from engine.runtime.serving.dispatcher import Dispatcher, Owners
from engine.runtime.serving.eviction import Evictor
from engine.runtime.serving.loading import Loaded
from engine.runtime.serving.recomputer import Recomputer
from engine.scheduler.work import LEVELS, PAGE_SIZE, Pass, Task, Vector

EMBEDDINGS, ADAPTERS, EMBEDS = 4096, 48, 50_000

Move = tuple[int, int, int]  # This is a source cell, a target cell and a number of slots.


@dataclass(eq=False, slots=True)
class Embedding:
    vector: Vector | None = None  # It belongs to the last submitted pass that writes this embedding.


@dataclass(eq=False, slots=True)
class Embed:
    """Pie 0.1.1's embedding. It holds an input for a pass, or the distribution that a pass gave."""

    input: tuple[int, int] | None = None  # This is a token and its position.
    output: Result[Top] | None = None


class Holders(Owners, Protocol):
    """The runs that hold a model's pages."""

    def fail_holders(self, model: "ServedModel", pages: list[int], error: Exception) -> None: ...


class ServedModel:
    def __init__(
        self,
        name: str,
        source: str,
        options: ModelOptions,
        loaded: Loaded,
        journal: Journal,
        ids: Ids,
        owners: Holders,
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
        self._dispatcher = dispatcher = Dispatcher(name, loaded, self.pool, journal, ids, owners, self._undo)
        self.submit, self.wake = dispatcher.submit, dispatcher.wake
        self.note_active, self.release_memory = dispatcher.note_active, dispatcher.release_memory
        self.evictor = Evictor(self.pool, lambda: dispatcher.active_queues)
        self.logits = LogitCache(len(backend.tokenizer.pieces))
        self.revisions = Revisions(lora.weights for lora in backend.loras.values())
        self.recomputer = Recomputer(loaded, self.revisions, backend.pages * PAGE_SIZE)
        self._journal, self._owners, self._loaded = journal, owners, loaded
        self._scheduler = dispatcher.scheduler
        self._thread = loaded.thread
        self.call = loaded.thread.call  # It runs a job on the model's thread, between two batches.

    @property
    def busy(self) -> bool:
        return self._dispatcher.busy

    @property
    def owners(self) -> set[int]:
        """The runs that have work here."""
        return self._dispatcher.owners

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

    def before_bare_write(self, pages: list[int]) -> None:
        """A guest's own write must not reach contexts that got an exported page from the prefix cache."""
        if exposed := self.pool.of_exported_contexts.intersection(pages):
            self.evictor.evict_holders(exposed)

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
            work.end()

    def close(self) -> None:
        for work in self._scheduler.clear():
            work.end()
        self.recomputer.close()
        self._loaded.close()

    async def touch_workers(self) -> None:
        if self.backend.options.workers:
            await self._thread.call(self.backend.touch_devices)

    async def wait_closed(self) -> None:
        await self._thread.wait_ended()

    def _undo(self, work: Pass, error: Exception) -> None:
        """Other runs may already have taken the failed pass's pages from the prefix cache."""
        written = work.inputs.pages[work.inputs.start // PAGE_SIZE :].tolist()
        cached = [page for page in written if page in self.pool.prefixes.entries]
        self.pool.undo_write(work.inputs.pages, work.inputs.start, work.id)
        if cached:
            self._owners.fail_holders(self, cached, error)
            self.forget([*cached, *self.pool.prefixes.entries])


def _slot_task(compute: Callable[[], object], cells: list[Move], priority: Priority, **fields: Any) -> Task:
    reads = list({source // PAGE_SIZE for source, _, _ in cells})
    writes = list({target // PAGE_SIZE for _, target, _ in cells})
    return Task(compute, quick=True, priority=LEVELS[priority], reads=reads, writes=writes, **fields)
