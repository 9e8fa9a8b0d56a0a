"""Remembers the view under which each token of a context was computed, so that it can be computed again."""

from collections import deque
from typing import NamedTuple

from engine.runtime.contexts.visibility import Visibility

MAX_BYTES = 16 << 20  # A history forgets its oldest views when they take more than this.
_VIEW_BYTES, _RANGE_BYTES = 256, 64


class _Stretch(NamedTuple):
    end: int
    view: Visibility
    revision: int | None  # The view's adapter had this revision.

    @property
    def size(self) -> int:
        steering = self.view.steering
        vectors = sum(len(edit.values) for edit in steering.edits) if steering else 0
        return _VIEW_BYTES + _RANGE_BYTES * len(self.view.hidden) + vectors


class History:
    """It covers the tokens from `start` up to `end`."""

    def __init__(self, start: int = 0, why: str = "") -> None:
        self.start = self.end = start
        self.size = 0  # in bytes
        self._why = why  # This says why it does not cover the tokens before `start`.
        self._stretches: deque[_Stretch] = deque()

    def copy(self) -> "History":
        twin = History(self.start, self._why)
        twin.end, twin.size, twin._stretches = self.end, self.size, self._stretches.copy()
        return twin

    def add(self, end: int, view: Visibility) -> None:
        """Notes that the further tokens up to `end` have been computed under this view."""
        if end <= self.end:
            return
        self.end, stretches = end, self._stretches
        new = _Stretch(end, view, view.adapter[0].revision if view.adapter else None)
        if stretches and stretches[-1][1:] == new[1:]:
            stretches[-1] = new
            return
        stretches.append(new)
        self.size += new.size
        while self.size > MAX_BYTES and len(stretches) > 1:
            oldest = stretches.popleft()
            self.start, self.size = oldest.end, self.size - oldest.size
            self._why = f"a context remembers only its latest {MAX_BYTES >> 20} MiB of hiding and steering"

    def cut(self, length: int) -> None:
        if length >= self.end:
            return
        self.start, self.end, last = min(self.start, length), length, None
        while self._stretches and self._stretches[-1].end >= length:
            last = self._stretches.pop()
            self.size -= last.size
        if last and length > (self._stretches[-1].end if self._stretches else self.start):
            self._stretches.append(last._replace(end=length))
            self.size += last.size

    def views(self, first: int, end: int) -> list[tuple[int, Visibility]]:
        """Returns the views of these tokens, each with its end. Raises ValueError if one cannot be had again."""
        if first < self.start:
            raise ValueError(f"token {first} cannot be computed again: {self._why}")
        found = []
        for stop, view, revision in self._stretches:
            if first >= end:
                break
            if stop > first:
                if view.adapter and view.adapter[0].revision != revision:
                    raise ValueError(f"token {first} cannot be computed again: its adapter has changed since")
                found.append((first := min(stop, end), view))
        return found
