"""Remembers how many pages of a pool each run held over time, to explain waits and evictions."""

from array import array
from bisect import bisect_right
from typing import NamedTuple

from workbench.state.traffic.activity import ActiveRun
from workbench.state.traffic.intervals import KEPT


class Shortage(NamedTuple):
    """A time at which a run lacked pages."""

    time: float


class Count:
    """A number that changes over time. At KEPT changes, the older half is dropped."""

    def __init__(self) -> None:
        self._times, self._values = array("d"), array("q")

    def set(self, time: float, value: int) -> None:
        if self._times and self._times[-1] >= time:
            self._values[-1] = value
            return
        if len(self._times) >= KEPT:
            del self._times[: KEPT // 2], self._values[: KEPT // 2]
        self._times.append(time)
        self._values.append(value)

    def add(self, time: float, step: int) -> None:
        self.set(time, step + (self._values[-1] if self._values else 0))

    def at(self, time: float) -> int:
        index = bisect_right(self._times, time)
        return self._values[index - 1] if index else 0


class Holdings:
    """A shared page counts once for each run that holds it."""

    def __init__(self) -> None:
        self.used = Count()
        self.held: dict[ActiveRun | None, Count] = {}  # None stands for all exports.

    def add(self, run: ActiveRun | None, time: float, step: int) -> None:
        if run not in self.held:
            self.held[run] = Count()
        self.held[run].add(time, step)

    def at(self, time: float) -> list[tuple[ActiveRun | None, int]]:
        """Returns the holders with their numbers of pages, the largest first."""
        found = [(run, pages) for run, count in self.held.items() if (pages := count.at(time))]
        return sorted(found, key=lambda each: -each[1])
