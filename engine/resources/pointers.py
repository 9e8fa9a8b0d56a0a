"""Maps one run's own numbers, its pointers, to the items of one pool."""

import heapq
from collections.abc import Iterable

from engine.resources.pool import Exhausted, Pool

MAX_POINTERS = 1 << 20


class Pointers:
    def __init__(self, pool: Pool, reuse: bool = True) -> None:
        """Without `reuse`, a new pointer does not depend on which others have been given back."""
        self.pool = pool
        self._reuse = reuse
        self.numbers: dict[int, int] = {}  # by pointer
        self.owned: set[int] = set()  # the pointers to what the run allocated and has not exported
        self._issued = 0
        self._spare: list[int] = []

    def check_room(self, count: int) -> None:
        if len(self.numbers) + count > MAX_POINTERS:
            raise Exhausted(f"a run can have {MAX_POINTERS:,} pointers to a model's {self.pool.kind}")

    def issue(self, count: int) -> list[int]:
        """Returns the smallest free pointers, which the caller then binds."""
        reused = [heapq.heappop(self._spare) for _ in range(min(count, len(self._spare)))]
        first, self._issued = self._issued, self._issued + count - len(reused)
        return [*reused, *range(first, self._issued)]

    def check_unbound(self, pointers: list[int]) -> None:
        seen: set[int] = set()
        for pointer in pointers:
            if pointer in self.numbers or pointer in seen:
                raise ValueError(f"id {pointer} is already in use for one of the {self.pool.kind}")
            seen.add(pointer)

    def bind(self, pointers: list[int], numbers: list[int], owned: bool) -> None:
        """The pointers take over one hold each."""
        self.numbers.update(zip(pointers, numbers, strict=True))
        if owned:
            self.owned.update(pointers)

    def resolve(self, pointers: Iterable[int]) -> list[int]:
        try:
            return list(map(self.numbers.__getitem__, pointers))
        except KeyError as error:
            unknown = error.args[0]
            raise ValueError(f"{unknown} names none of the {self.pool.kind} that the run holds") from None

    def unbind(self, pointers: list[int]) -> list[int]:
        numbers = self.resolve(pointers)
        if len(set(pointers)) < len(pointers):
            raise ValueError("a pointer is listed twice")
        for pointer in pointers:
            del self.numbers[pointer]
            if self._reuse and pointer < self._issued:
                heapq.heappush(self._spare, pointer)
        self.owned.difference_update(pointers)
        self.pool.release(numbers)
        return numbers
