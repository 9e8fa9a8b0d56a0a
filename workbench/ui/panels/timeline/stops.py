"""Finds the intervals of a track in the order in which the arrow keys visit them."""

import math
from typing import Any, NamedTuple

from workbench.state.session.session import Session
from workbench.ui.panels.timeline.styles import Kind
from workbench.ui.panels.timeline.tracks import Track


class Stop(NamedTuple):
    start: float
    kind: Kind
    end: float
    item: Any


def next_stop(track: Track, session: Session, now: float, after: tuple[float, str], step: int) -> Stop | None:
    """Returns the interval that starts next after a time, or last before it if `step` is -1.

    Intervals that start together are visited in the order of their kinds, so `after` names a kind too.
    """
    found = [Stop(since, kind, now, item) for kind, since, item in track.unfinished(session)]
    time = after[0]
    for kind, layer in track.layers.items():
        low, high = (time, math.inf) if step > 0 else (-math.inf, time)
        indices, (starts, ends) = layer.within(low, high, track.queue.id if track.queue else 0)
        ties_count = kind > after[1] if step > 0 else kind < after[1]
        distances = step * (starts - time)
        distances[(distances < 0) | ((distances == 0) & (not ties_count))] = math.inf
        if len(distances) and distances[nearest := distances.argmin()] < math.inf:
            found.append(
                Stop(float(starts[nearest]), kind, float(ends[nearest]), layer.items[indices[nearest]])
            )
    if step > 0:
        return min((each for each in found if each[:2] > after), key=lambda each: each[:2], default=None)
    return max((each for each in found if each[:2] < after), key=lambda each: each[:2], default=None)
