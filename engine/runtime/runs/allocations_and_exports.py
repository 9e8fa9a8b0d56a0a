"""Tracks the items of one pool that a run holds by pointer, and the exports that it makes and uses."""

from collections.abc import Callable
from typing import Any

import numpy as np
from blake3 import blake3

from engine.protocol.events import Action, ResourcesChanged
from engine.protocol.spaces import OWNER, Name
from engine.resources.pages import PagePool
from engine.resources.pointers import Pointers
from engine.resources.pool import Export, Pool
from engine.runtime.reporting.run_events import RunEvents
from engine.runtime.serving.served_model import ServedModel
from engine.scheduler.work import PAGE_SIZE


class Holdings:
    """A call that raises has changed nothing."""

    def __init__(
        self,
        run: RunEvents,
        space: str,
        model: ServedModel,
        pool: Pool,
        reuse: bool,
        on_hold: Callable[[Pool], None],
    ) -> None:
        self.pool = pool
        self.pointers = Pointers(pool, reuse=reuse)
        self._events = run
        self._space = space
        self._on_hold = on_hold
        self._model = model

    def items(self, pointers: list[int]) -> list[Any]:
        return [self.pool.items[number] for number in self.pointers.resolve(pointers)]

    def allocate(self, count: int, chosen: list[int] | None = None) -> list[int]:
        """Returns the pointers: `chosen`, or else the smallest free ones. Raises Shortfall."""
        if count <= self.pool.capacity:  # For a larger count, the pool's own refusal says more.
            self._check_room(count, chosen)
        return self._bind(self.take(count), chosen, None)

    def take(self, count: int) -> list[int]:
        """Allocates items without pointers. The caller must release them."""
        numbers = self.pool.allocate(count)
        if numbers:
            self._on_hold(self.pool)
        return numbers

    def deallocate(self, pointers: list[int]) -> None:
        self.note("deallocated", self.pointers.unbind(pointers))

    def export(self, pointers: list[int], name: str) -> None:
        """Makes the export the owner of the items. The run's pointers stay usable."""
        numbers = self.pointers.resolve(pointers)
        if self.has_export(name):
            raise ValueError(f"an export of {self.pool.kind} is already called {name!r}")
        if foreign := set(pointers) - self.pointers.owned:
            first = min(foreign)
            raise ValueError(f"pointer {first} is imported or already exported, so it is not the run's own")
        self.put(name, Export(numbers))
        self.pointers.owned.difference_update(pointers)

    def share(self, pointers: list[int], name: str, persistent: bool) -> None:
        """Exports the items without a change of owner. It replaces any export of that name."""
        numbers = self.pointers.resolve(pointers)
        self.put(name, Export(numbers, None if persistent else self._events.run))

    def put(self, name: str, export: Export) -> None:
        self.pool.export(self._space, name, export)
        self.note("exported", export.numbers, name)

    def has_export(self, name: str) -> bool:
        return self.pool.exports.get(self._space, name) is not None

    def exported(self, name: str) -> Export:
        return self.pool.exported(self._space, name)

    def import_(self, name: str, chosen: list[int] | None = None) -> list[int]:
        numbers, kind = self.exported(name).numbers, self.pool.kind
        if chosen is not None and len(chosen) > len(numbers):
            raise ValueError(f"there are {len(chosen)} ids for the {len(numbers)} {kind} of {name!r}")
        numbers = numbers if chosen is None else numbers[: len(chosen)]
        self._check_room(len(numbers), chosen)
        self._events.witness("export", name, fingerprint(self.pool, numbers))
        self.pool.retain(numbers)
        self._on_hold(self.pool)
        return self._bind(numbers, chosen, name)

    def listing(self) -> list[tuple[str, int]]:
        return [
            (name, len(export.numbers)) for name, export in self.pool.exports.open_to(self._space).items()
        ]

    def withdraw(self, name: str) -> None:
        self.note("released", self.pool.withdraw(self._space, name), name)

    def close(self) -> None:
        for name, export in list(self.pool.exports.entries.items()):
            if export.lasts_for == self._events.run:
                self.withdraw(name.text)
        self.deallocate(list(self.pointers.numbers))

    def note(self, action: Action, numbers: list[int], name: str | None = None) -> None:
        if numbers or name is not None:
            pool, space = self.pool, OWNER if name is None else Name.used_in(self._space, name).space
            event = ResourcesChanged(self._model.name, pool.kind, action, numbers, name, pool.used, space)
            self._events.emit(event)

    def _check_room(self, count: int, chosen: list[int] | None) -> None:
        self.pointers.check_room(count)
        self.pointers.check_unbound(chosen or [])

    def _bind(self, numbers: list[int], chosen: list[int] | None, name: str | None) -> list[int]:
        pointers = self.pointers.issue(len(numbers)) if chosen is None else chosen
        self.pointers.bind(pointers, numbers, owned=name is None)
        for number in numbers if self.pool.kind == "adapters" else ():
            self._model.revisions.admit(self.pool.items[number], self._space)
        self.note("allocated" if name is None else "imported", numbers, name)
        return pointers


def fingerprint(pool: Pool, numbers: list[int]) -> str:
    """Returns a hash of the items' contents. Equal pages hash alike, wherever they were computed."""
    if isinstance(pool, PagePool):
        slots = pool.slots(np.array(numbers, np.int32), len(numbers) * PAGE_SIZE)
        written = slots[slots["pass_id"] > 0]
        return blake3(written["token"].tobytes() + written["position"].tobytes()).hexdigest(8)
    items, is_adapter = [pool.items[number] for number in numbers], pool.kind == "adapters"
    states = [item.revision if is_adapter else item.vector and item.vector.name for item in items]
    return blake3(repr(states).encode()).hexdigest(8)
