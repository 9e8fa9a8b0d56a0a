"""The keyboard's cursor on the timeline, which moves from track to track and from interval to interval."""

import math
from typing import Any, NamedTuple

from PySide6.QtCore import QRectF, Qt

from workbench.state.session.session import Session
from workbench.ui.hub import Hub
from workbench.ui.panels.timeline.painting import LEFT, TOP, TimeAxis
from workbench.ui.panels.timeline.styles import ROW, STYLES, Kind
from workbench.ui.panels.timeline.tracks import Track, describe


class Stop(NamedTuple):
    start: float
    kind: Kind
    end: float
    item: Any


def _next_stop(
    track: Track, session: Session, now: float, after: tuple[float, str], step: int
) -> Stop | None:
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


def extended(measured: tuple[float, float] | None, old: Stop, new: Stop) -> tuple[float, float]:
    """Returns the measured range after the cursor has moved from one interval to another with Shift."""
    anchor = measured[0] if measured else old.start if new.start >= old.start else old.end
    return anchor, new.end if new.start >= anchor else new.start


class Caret:
    def __init__(self, hub: Hub) -> None:
        self.stop: Stop | None = None  # Without an interval, the cursor is on the track's title.
        self._hub = hub
        self._tracks: list[Track] = []
        self._owner: object = None  # New runs move the rows, so the cursor remembers its track by this.

    def follow(self, tracks: list[Track]) -> None:
        self._tracks = tracks
        if self._owner is not None and not any(track.owner == self._owner for track in tracks):
            self._owner = self.stop = None

    @property
    def row(self) -> int:
        """Until the user moves the cursor, it is on the selected run."""
        owner = self._owner or self._hub.selection.run
        return next((row for row, track in enumerate(self._tracks) if track.owner == owner), 0)

    @property
    def description(self) -> str:
        stop = self.stop
        return describe(stop.kind, stop.item, stop.end - stop.start) if stop else self._tracks[self.row].title

    def move_to_row(self, row: int) -> None:
        self._owner, self.stop = self._tracks[min(max(row, 0), len(self._tracks) - 1)].owner, None

    def move_along(self, key: Qt.Key, low: float, high: float) -> Stop | None:
        """Moves to another interval, if there is one. The arrows enter a track at the view's edges."""
        track, now = self._tracks[self.row], self._hub.now
        step = 1 if key in (Qt.Key.Key_Right, Qt.Key.Key_Home) else -1
        origin: tuple[float, str] = self.stop[:2] if self.stop else (low if step > 0 else high, "")
        if key in (Qt.Key.Key_Home, Qt.Key.Key_End):
            origin = 0.0 if step > 0 else now + 1, ""
        if stop := _next_stop(track, self._hub.shown, now, origin, step):
            self._owner, self.stop = track.owner, stop
        return stop

    def box(self, axis: TimeAxis, first_row: int) -> QRectF:
        top = TOP + (self.row - first_row) * ROW
        if not (stop := self.stop):
            return QRectF(1, top, LEFT - 3, ROW - 1)
        style, left = STYLES[stop.kind], max(axis.x(stop.start), LEFT)
        right = min(axis.x(stop.end), LEFT + axis.width)
        return QRectF(left - 2, top + style.top - 2, max(right - left, 0) + 4, style.height + 4)
