"""Tracks the models that one run has used, and what it holds of their pools."""

import weakref
from typing import Protocol

from engine.backend.adapters.adapter import Adapter, FileAdapter
from engine.protocol.spaces import OWNER
from engine.protocol.values import Priority, ResourceKind
from engine.resources.pool import Pool, Shortfall
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.runtime.reporting.tracer import Tracer
from engine.runtime.runs.allocations_and_exports import Holdings
from engine.runtime.serving.served_model import ServedModel
from engine.runtime.shared.engine_state import EngineState
from engine.scheduler.work import Ints


class AnyQueue(Protocol):
    model: ServedModel
    priority: Priority


class OpenContext(AnyQueue, Protocol):
    @property
    def pages(self) -> Ints: ...
    def held_in(self, pool: Pool) -> list[int]: ...
    def settle(self, adapter: Adapter, caller: Caller) -> None: ...
    def close(self) -> None: ...


class RunResources:
    def __init__(self, engine: EngineState, events: RunEvents, reuse_pointers: bool) -> None:
        self.space = OWNER
        self.models: set[ServedModel] = set()
        self.contexts: dict[int, OpenContext] = {}  # The key is the id that events use.
        self.queues: weakref.WeakValueDictionary[int, AnyQueue] = weakref.WeakValueDictionary()
        self.pending = 0  # This counts the commands in its queues.
        self.holder_since: dict[Pool, int] = {}
        self.shortfall: Shortfall | None = None  # This is what its last refused call lacked.
        self._engine = engine
        self._events = events
        self._reuse_pointers = reuse_pointers
        self._holdings: dict[Pool, Holdings] = {}
        self._tracers: dict[ServedModel, Tracer] = {}
        self._loras: set[FileAdapter] = set()

    def model(self, name: str | None) -> ServedModel:
        if not (models := self._engine.models):
            raise ValueError("no model is loaded")
        model = next(iter(models.values())) if name is None else models.get(name)
        if model is None:
            raise ValueError(f"no model is called {name!r}; loaded: {', '.join(models)}")
        if model not in self.models:
            self.models.add(model)
            self._events.witness("model", model.name, model.info.digest)
        return model

    def lora(self, model: ServedModel, name: str) -> FileAdapter:
        if not (lora := model.backend.loras.get(name)):
            loaded = ", ".join(model.backend.loras) or "none; --lora loads one"
            raise ValueError(f"{model.name} has no LoRA called {name[:200]!r}; it has {loaded}")
        if lora not in self._loras:
            self._loras.add(lora)
            self._events.witness("LoRA", name, f"{lora.revision:x}")
        return lora

    def holdings(self, model: ServedModel, kind: ResourceKind) -> Holdings:
        if (pool := model.pools[kind]) not in self._holdings:
            holdings = Holdings(
                self._events, self.space, model, pool, self._reuse_pointers, self.note_holding
            )
            self._holdings[pool] = holdings
        return self._holdings[pool]

    def tracer(self, model: ServedModel) -> Tracer:
        if model not in self._tracers:
            self._tracers[model] = Tracer(self._events, model, self._engine.ids)
        return self._tracers[model]

    def note_holding(self, pool: Pool) -> None:
        if pool not in self.holder_since:
            self.holder_since[pool] = next(self._engine.ids.holders)

    def held_in(self, pool: Pool) -> set[int]:
        if pool not in self.holder_since:
            return set()
        held = set(self._holdings[pool].pointers.numbers.values()) if pool in self._holdings else set()
        held.update(*(context.held_in(pool) for context in self.contexts.values()))
        held.update(
            *(each.numbers for each in pool.exports.entries.values() if each.lasts_for == self._events.run)
        )
        return held

    def pages_in(self, model: ServedModel) -> set[int]:
        """Returns all its pages of a model, with those that the engine could take back."""
        own = (each.pages.tolist() for each in self.contexts.values() if each.model is model)
        return self.held_in(model.pool).union(*own)

    def close(self) -> None:
        for context in list(self.contexts.values()):
            context.close()
        for holdings in self._holdings.values():
            holdings.close()
        for model in self.models:
            model.abandon(self._events.run)
        for table in (self.models, self._holdings, self._tracers, self._loras):
            table.clear()
