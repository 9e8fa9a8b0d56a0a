"""Stores intervals of time, so that a view can ask for those in a range."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

KEPT = 50_000

_Item = TypeVar("_Item")


class Intervals(Generic[_Item]):
    """Intervals must be added in the order of their ends. At KEPT of them, the older half is dropped."""

    def __init__(self) -> None:
        self.items: list[_Item] = []
        self.forgotten = 0
        self._starts, self._ends, self._queues = array("d"), array("d"), array("q")
        self._longest = 0.0

    def __iter__(self) -> Iterator[tuple[float, float, _Item]]:
        return zip(self._starts[:], self._ends[:], self.items[:], strict=False)

    def add(self, start: float, end: float, item: _Item, queue: int = 0) -> None:
        if len(self.items) >= KEPT:
            for column in (self.items, self._starts, self._ends, self._queues):
                del column[: KEPT // 2]
            self.forgotten += KEPT // 2
        self._starts.append(start)
        self._ends.append(max(end, self._ends[-1]) if self.items else end)
        self._queues.append(queue)
        self.items.append(item)
        self._longest = max(self._longest, end - start)

    def until(self, time: float, count: int) -> list[_Item]:
        """Returns the last `count` items that had ended by `time`."""
        end = bisect_right(self._ends, time)
        return self.items[max(end - count, 0) : end]

    def within(self, low: float, high: float, queue: int = 0) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Returns the indices of intervals in the range, and rows of starts and ends. Queue 0 means all."""
        part = slice(bisect_left(self._ends, low), bisect_right(self._ends, high + self._longest))
        times = np.array([self._starts[part], self._ends[part]], np.float64)
        wanted = times[0] <= high
        if queue:
            wanted &= np.array(self._queues[part]) == queue
        return wanted.nonzero()[0] + part.start, times[:, wanted]
