"""Defines a pool: a fixed number of reference-counted items, and the names they are exported under."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from engine.protocol.spaces import Name
from engine.protocol.values import ResourceKind
from engine.resources.named import Named

MAX_EXPORTS = 65_536
MAX_EXPORTED = 1 << 22  # entries in all the exports that one space makes of a pool
MAX_NAME = 1024


class Exhausted(Exception):
    """Something has run out."""


class Shortfall(Exhausted):
    """A pool has too few free items for now."""

    def __init__(self, pool: "Pool", count: int, claim: Callable[[], Any] | None = None) -> None:
        """A context gives a `claim`, which tells the evictor what it needs at the time of the call."""
        super().__init__(pool.explain(count))
        self.claim = claim
        self.pool = pool
        self.count = count


class Export(NamedTuple):
    numbers: list[int]
    lasts_for: int | None = None  # the run that it ends with
    state: object = None  # what else its importers need
    state_size: int = 0  # counts as this many entries

    @property
    def size(self) -> int:
        return len(self.numbers) + self.state_size


class Pool:
    """Items are numbered from 1. Each pointer, context and export that names one holds it once."""

    def __init__(self, kind: ResourceKind, capacity: int, new: Callable[[], Any] = object) -> None:
        self.kind = kind
        self.capacity = capacity
        self.items: dict[int, Any] = {}  # made anew at each allocation, so nothing old shows through
        self.exports = Named[Export](MAX_EXPORTS, MAX_EXPORTED)
        self.on_free: Callable[[], None] = lambda: None
        self._new = new
        self._free = list(range(capacity, 0, -1))
        self._holders = [0] * (capacity + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    @property
    def draining(self) -> bool:
        """Returns whether some items will become free without any run releasing them."""
        return False

    def explain(self, count: int) -> str:
        return (
            f"the pool of {self.kind} is exhausted: {count} more {'is' if count == 1 else 'are'} needed, "
            f"but only {self.free} of {self.capacity} are free"
        )

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            raise Shortfall(self, count)
        numbers = [self._free.pop() for _ in range(count)]
        self.retain(numbers)
        self._open(numbers)
        return numbers

    def retain(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        unheld = []
        for number in numbers:
            self._holders[number] -= 1
            if not self._holders[number]:
                unheld.append(number)
        self._close(unheld)

    def holders(self, number: int) -> int:
        return self._holders[number]

    def export(self, space: str, name: str, export: Export) -> None:
        """Replaces an export of that name."""
        if len(name) > MAX_NAME:
            raise ValueError(f"the name has {len(name):,} characters; the limit is {MAX_NAME:,}")
        old = self.exports.get(space, name)
        if not self.exports.put(space, name, export, export.size):
            raise Exhausted(
                f"a model can have {MAX_EXPORTS:,} exports of {self.kind}, with {MAX_EXPORTED:,} entries in all"
            )
        self.retain(export.numbers)
        if old:
            self.release(old.numbers)

    def exported(self, space: str, name: str) -> Export:
        if not (export := self.exports.get(space, name)):
            raise ValueError(f"no export of {self.kind} is called {name[:MAX_NAME]!r}")
        return export

    def withdraw(self, space: str, name: str) -> list[int]:
        numbers = self.exported(space, name).numbers
        self.exports.remove(Name.used_in(space, name))
        self.release(numbers)
        return numbers

    def _open(self, numbers: list[int]) -> None:
        self.items.update((number, self._new()) for number in numbers)

    def _close(self, numbers: list[int]) -> None:
        """Waiting commands keep the objects that they need, so the numbers are free at once."""
        for number in numbers:
            del self.items[number]
        self._give_back(numbers)

    def _give_back(self, numbers: list[int]) -> None:
        if numbers:
            self._free += numbers[::-1]
            self.on_free()
