"""Estimates how far a run or its sweep has come, and how long the rest will take."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.protocol import events

Place = tuple[int, int]  # This is a setting's index in its sweep, and the number of settings.

_SETTLING_SECONDS = 1.0  # A rate means little before this time has passed.


class Outlook(NamedTuple):
    text: str
    share: float | None


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class RunPace:
    """Estimates a run's end from its reports of progress."""

    def __init__(self, started: float) -> None:
        self.started = started
        self.share: float | None = None
        self._last = events.RunProgress(0, None)
        self._due: float | None = None
        self._origin = started, 0

    def note(self, event: events.RunProgress) -> None:
        if event.done == 0 or event.done < self._last.done:  # Another count has begun.
            self._origin = event.time, event.done
        self._last, self._due = event, None
        self.share = min(event.done / event.total, 1) if event.total else None
        seconds, gained = event.time - self._origin[0], event.done - self._origin[1]
        if event.total and gained > 0 and seconds >= _SETTLING_SECONDS:
            self._due = event.time + seconds * max(event.total - event.done, 0) / gained

    def outlook(
        self, now: float, place: Place | None, earlier: Sequence[float], paused: bool = False
    ) -> Outlook | None:
        """`earlier` has the seconds that the sweep's finished settings took. It predicts the others."""
        parts, share, last = [], self.share, self._last
        left = None if self._due is None else max(self._due - now, 0)
        if place:
            index, count = place
            parts.append(f"setting {index + 1:,} of {count:,}")
            share, spent = (index + (share or 0)) / max(count, 1), now - self.started
            if past := (earlier if left is None else [*earlier, spent + left]):
                usual = sum(past) / len(past)
                left = (max(usual - spent, 0) if left is None else left) + usual * (count - index - 1)
        if last.total is not None:
            parts.append(f"{last.done:,} of {last.total:,}")
        elif last.done:
            parts.append(f"{last.done:,} done")
        if left is not None and not paused:
            parts.append(f"about {_roughly(left)} left")
        return Outlook(" · ".join(parts), share) if parts else None
