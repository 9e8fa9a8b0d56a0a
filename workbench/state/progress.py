"""How far a run or its sweep has come, and how long the rest should take."""

from typing import TYPE_CHECKING, NamedTuple

from engine.protocol import events

if TYPE_CHECKING:
    from workbench.state.runs import RunState

_SETTLING_SECONDS = 1.0  # before which a rate means little


class Progress:
    def __init__(self, started: float) -> None:
        self.done = 0
        self.total: int | None = None
        self.share: float | None = None
        self.due: float | None = None  # when it should reach the total
        self._origin = started, 0

    def note(self, event: events.RunProgress) -> None:
        if event.done == 0 or event.done < self.done:  # another count has begun
            self._origin = event.time, event.done
        self.done, self.total = event.done, event.total
        self.share = min(event.done / event.total, 1) if event.total else None
        seconds, gained = event.time - self._origin[0], event.done - self._origin[1]
        self.due = None
        if event.total and gained > 0 and seconds >= _SETTLING_SECONDS:
            self.due = event.time + seconds * max(event.total - event.done, 0) / gained


class Outlook(NamedTuple):
    text: str
    share: float | None


def _roughly(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def outlook(run: "RunState", now: float) -> Outlook | None:
    """For a live run. In a sweep, the settings to come count as long as those so far."""
    progress, facts = run.progress, run.provenance
    parts, share = [], progress.share
    left = None if progress.due is None else max(progress.due - now, 0)
    if facts.place:
        index, count = facts.place
        parts.append(f"setting {index + 1:,} of {count:,}")
        share, spent = (index + (share or 0)) / max(count, 1), now - run.started
        past = [each.ended - each.started for each in run.series if each.ended and each.status == "finished"]
        if left is not None:
            past.append(spent + left)
        if past:
            usual = sum(past) / len(past)
            left = (max(usual - spent, 0) if left is None else left) + usual * (count - index - 1)
    if progress.total is not None:
        parts.append(f"{progress.done:,} of {progress.total:,}")
    elif progress.done:
        parts.append(f"{progress.done:,} done")
    if left is not None and run.status != "paused":
        parts.append(f"about {_roughly(left)} left")
    return Outlook(" · ".join(parts), share) if parts else None
