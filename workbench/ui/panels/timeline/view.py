"""Draws the timeline's canvas, and lets the user zoom, pan, measure and select."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from PySide6.QtCore import QEvent, QPoint, QPointF, QRect, QRectF, Qt, Signal
from PySide6.QtGui import (
    QFocusEvent,
    QHelpEvent,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QPen,
    QResizeEvent,
    QWheelEvent,
)
from PySide6.QtWidgets import QAbstractScrollArea, QFrame, QToolTip

from workbench.state.run_info import RunInfo
from workbench.state.traffic.activity import BatchRecord, Eviction, PassRecord, QueueState, Span
from workbench.state.traffic.calls import ToolCallRecord
from workbench.state.traffic.holdings import Shortage
from workbench.state.traffic.messages import Message
from workbench.ui.hub import Hub
from workbench.ui.panels.timeline.cursor import Caret, extended
from workbench.ui.panels.timeline.painting import LEFT, TOP, TimeAxis, paint_arrow, paint_axis, paint_track
from workbench.ui.panels.timeline.styles import ROW, STYLES, Kind
from workbench.ui.panels.timeline.tracks import Track, describe
from workbench.ui.style.theme import GAP, ink
from workbench.ui.widgets.basic import configure, plain_tooltip
from workbench.ui.widgets.focus import ENTER_KEYS

_SPANS = 1e-4, 1e6  # seconds across
_FOLLOWED_SECONDS = 10.0
_MOST_ARROWS = 60
_Key = Qt.Key


class TimelineView(QAbstractScrollArea):
    changed = Signal()

    def __init__(self, hub: Hub) -> None:
        super().__init__()
        configure(self, accessibleName="Timeline")
        self.tracks: list[Track] = []
        self.unfolded: set[int] = set()
        self.start, self.span, self.following = 0.0, _FOLLOWED_SECONDS, True
        self.measured: tuple[float, float] | None = None
        self.crowded = False
        self.caret = Caret(hub)
        self._hub = hub
        self._now = 0.0
        self._zoomed = False  # by the user, since following began
        self._rows: dict[RunInfo | QueueState | str, int] = {}
        self._selection: object = None
        self._grip: tuple[QPoint, float, int] | None = None
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)

    @property
    def axis(self) -> TimeAxis:
        return TimeAxis(self.start, self.span, max(self.viewport().width() - LEFT, 1))

    def show_tracks(self, tracks: list[Track]) -> None:
        hub, bar = self._hub, self.verticalScrollBar()
        self.tracks, self._now = tracks, hub.now
        self._rows = {track.owner: row for row, track in enumerate(tracks)}
        self.caret.follow(tracks)
        page = max((self.viewport().height() - TOP) // ROW, 1)
        bar.setRange(0, max(len(tracks) - page, 0))
        bar.setPageStep(page)
        if self.following:
            self._catch_up()
        if self._selection != (selection := (hub.selection, hub.focus)):
            self._selection = selection
            self._reveal()
        self.viewport().update()

    def follow(self, following: bool) -> None:
        self.following, self._zoomed = following, False
        self.changed.emit()

    def fit(self) -> None:
        if runs := self._hub.shown.runs:
            self._show(runs[0].started, self._now)
            self.following = False
            self.changed.emit()

    def zoom(self, factor: float, x: float) -> None:
        fixed, span = self.axis.time(x), min(max(self.span * factor, _SPANS[0]), _SPANS[1])
        self.start, self.span = fixed - (fixed - self.start) * span / self.span, span
        self.following, self._zoomed = self.following and bool(self._hub.shown.live), True
        self.changed.emit()

    def point_of(self, owner: RunInfo | QueueState | str, time: float) -> QPointF | None:
        """A folded queue is in its run's row."""
        row = self._rows.get(owner, self._rows.get(owner.run) if isinstance(owner, QueueState) else None)
        if row is None:
            return None
        return QPointF(self.axis.x(time), TOP + (row - self.verticalScrollBar().value() + 0.5) * ROW)

    def arrows(self) -> Iterator[tuple[QPointF | None, QPointF | None, bool]]:
        """Those of dependencies, the selected pass's first; then those of messages, which are flagged."""
        low, high, selected = self.start, self.start + self.span, self._hub.record
        records = [selected] if selected else []
        for track in self._visible():
            if track.run and not track.queue and track.run.activity.dependent.items:
                waiting = track.run.activity.dependent
                indices = waiting.within(low, high)[0][: _MOST_ARROWS + 1]
                records += (waiting.items[index] for index in indices)
        for record in records:
            for need in record.needs:
                if need.batch and record.waited is not None:
                    start = self.point_of(need.queue, need.batch.end)
                    yield start, self.point_of(record.queue, record.submitted + record.waited), False
        log = self._hub.shown.traffic.messages.log
        first, end = bisect_left(log, low, key=_time), bisect_right(log, high, key=_time)
        for message in (log[index] for index in reversed(range(first, end))):
            for run in message.receivers if message.reached else ():
                ends = (
                    self.point_of(each, message.time) if each else QPointF(self.axis.x(message.time), TOP)
                    for each in (message.sender, run)
                )
                yield next(ends), next(ends), True

    def paintEvent(self, _: QPaintEvent) -> None:
        hub, axis, view = self._hub, self.axis, self.viewport().rect()
        colours, session = hub.theme.colours, hub.shown
        with QPainter(self.viewport()) as painter:
            painter.fillRect(view, ink(colours.base))
            if not session.runs:
                return
            painter.setClipRect(view.adjusted(LEFT, 0, 0, 0))
            paint_axis(painter, axis, session.runs[0].started, view.height(), hub.theme)
            painter.setClipping(False)
            for index, track in enumerate(self._visible()):
                self._paint_title(painter, track, TOP + index * ROW)
                paint_track(painter, track, TOP + index * ROW, axis, session, self._now, hub.theme)
            painter.setClipRect(view.adjusted(LEFT, TOP, 0, 0))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            self._paint_marks(painter)
            if self.hasFocus() and self.tracks:
                painter.setClipRect(view.adjusted(0, TOP, 0, 0))
                painter.setPen(QPen(ink(colours.text), 1.6, Qt.PenStyle.DotLine))
                painter.setBrush(Qt.BrushStyle.NoBrush)
                painter.drawRoundedRect(self._cursor_box(), 2, 2)

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.show_tracks(self.tracks)

    def wheelEvent(self, event: QWheelEvent) -> None:
        if event.position().x() < LEFT:
            super().wheelEvent(event)
        elif event.angleDelta().y():
            self.zoom(0.998 ** event.angleDelta().y(), event.position().x())
        else:
            self._pan(-event.angleDelta().x() / 1200)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        point = event.position().toPoint()
        self._grip, self.measured = (point, self.start, self.verticalScrollBar().value()), None
        if track := self._track_at(point):
            self.caret.move_to_row(self._rows[track.owner])
        if event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.following, self.measured = False, (self.axis.time(point.x()),) * 2
        self.changed.emit()

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        point = event.position().toPoint()
        if self.measured:
            self.measured = self.measured[0], self.axis.time(point.x())
        elif self._grip and (point - self._grip[0]).manhattanLength() > GAP:
            grip, start, row = self._grip
            self.following, self.start = False, start - (point.x() - grip.x()) * self.span / self.axis.width
            self.verticalScrollBar().setValue(row - (point.y() - grip.y()) // ROW)
        self.changed.emit()

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        point, grip, self._grip = event.position().toPoint(), self._grip, None
        clicked = grip and (point - grip[0]).manhattanLength() <= GAP
        if self.measured or not clicked or not (track := self._track_at(point)):
            return
        kind, item, _ = self._item_at(point) or (None, None, None)
        if point.x() < LEFT:
            self._fold(track)
        self._select(track, kind, item, self.axis.time(point.x()))

    def _fold(self, track: Track) -> None:
        if track.run and not track.queue:
            self.unfolded ^= {track.run.number}
            self.changed.emit()

    def _select(self, track: Track, kind: Kind | None, item: Any, time: float) -> None:
        if isinstance(item, BatchRecord) and item.passes:
            item = item.passes[0][0]
        if isinstance(item, PassRecord):
            self._hub.select_evidence(item.queue.run, item)
        elif isinstance(item, Eviction):
            self._hub.select_evidence(track.run, Shortage(item.event.time))
        elif kind == "no pages":
            self._hub.select_evidence(track.run, Shortage(time))
        elif isinstance(item, Span) and item.site and track.run:
            self._hub.line_requested.emit(track.run, item.site)
        elif isinstance(item, ToolCallRecord) and item.event.site and track.run:
            self._hub.line_requested.emit(track.run, item.event.site)
        elif track.run:
            self._hub.select(track.run)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, stop = event.key(), self.caret.stop
        if key in (_Key.Key_W, _Key.Key_S):
            fixed = stop.start if stop and self._shows(stop.start) else self.start + self.span / 2
            self.zoom(0.7 if key == _Key.Key_W else 1 / 0.7, self.axis.x(fixed))
        elif key in (_Key.Key_A, _Key.Key_D):
            self._pan(-0.15 if key == _Key.Key_A else 0.15)
        elif key == _Key.Key_F:
            self.fit()
        elif key == _Key.Key_Escape and self.measured:
            self.measured = None
            self.changed.emit()
        elif not (self.tracks and self._press_at_caret(event)):
            super().keyPressEvent(event)

    def _press_at_caret(self, event: QKeyEvent) -> bool:
        """Moves the keyboard's cursor, or acts on what it is on. Returns whether the key does either."""
        key, caret, old = _Key(event.key()), self.caret, self.caret.stop
        track = self.tracks[caret.row]
        if key in (_Key.Key_Up, _Key.Key_Down):
            caret.move_to_row(caret.row + (1 if key == _Key.Key_Down else -1))
            self._scroll_to(caret.row)
        elif key in (_Key.Key_Left, _Key.Key_Right, _Key.Key_Home, _Key.Key_End):
            if stop := caret.move_along(key, self.start, self.start + self.span):
                measuring = event.modifiers() & Qt.KeyboardModifier.ShiftModifier
                self.measured = extended(self.measured, old or stop, stop) if measuring else None
                self.start = self.start if self._shows(stop.start) else stop.start - self.span / 2
                self.following = False
        elif key == _Key.Key_Space:
            self._fold(track)
        elif key in ENTER_KEYS and old:
            self._select(track, old.kind, old.item, (old.start + old.end) / 2)
        elif key in ENTER_KEYS:
            self._select(track, None, None, self.start)
        else:
            return False
        self.setAccessibleDescription(caret.description)
        self.changed.emit()
        return True

    def _shows(self, time: float) -> bool:
        return self.start <= time <= self.start + self.span

    def _cursor_box(self) -> QRectF:
        return self.caret.box(self.axis, self.verticalScrollBar().value())

    def inputMethodQuery(self, query: Qt.InputMethodQuery) -> object:
        if query == Qt.InputMethodQuery.ImCursorRectangle:
            return self._cursor_box().toRect()
        return super().inputMethodQuery(query)

    def focusInEvent(self, _: QFocusEvent) -> None:
        self.viewport().update()

    def focusOutEvent(self, _: QFocusEvent) -> None:
        self.viewport().update()

    def viewportEvent(self, event: QEvent) -> bool:
        if event.type() != QEvent.Type.ToolTip or not isinstance(event, QHelpEvent):
            return super().viewportEvent(event)
        found, track = self._item_at(event.pos()), self._track_at(event.pos())
        text = describe(*found) if found else track.title if track and event.pos().x() < LEFT else ""
        QToolTip.showText(event.globalPos(), plain_tooltip(text), self)
        return True

    def _visible(self) -> list[Track]:
        bar = self.verticalScrollBar()
        return self.tracks[bar.value() : bar.value() + bar.pageStep() + 1]

    def _show(self, low: float, high: float) -> None:
        margin = 0.02 * max(high - low, _SPANS[0])
        self.start, self.span = low - margin, max(high - low, _SPANS[0]) + 2 * margin

    def _catch_up(self) -> None:
        """Unless the user has zoomed, it shows the latest runs from their start, up to some seconds."""
        runs, began = self._hub.shown.runs, self._now
        end = self._now if self._hub.shown.live else max((run.ended or 0 for run in runs), default=0)
        for run in reversed(runs):
            began = min(began, run.started) if run is runs[-1] or (run.ended or end) >= began else began
        if self._zoomed:
            self.start = end - 0.98 * self.span
        else:
            self._show(max(began, end - _FOLLOWED_SECONDS), end)

    def _pan(self, share: float) -> None:
        self.following, self.start = False, self.start + share * self.span
        self.changed.emit()

    def _focused_time(self) -> object:
        """Returns the time of the selected message or shortage, or else the evidence, which may be a time."""
        focus = self._hub.focus
        return focus.time if isinstance(focus, Message | Shortage) else focus

    def _reveal(self) -> None:
        record, run = self._hub.record, self._hub.selection.run
        moment = record.batch.start if record and record.batch else self._focused_time()
        moment = record.submitted if record and record.reused else moment
        if isinstance(moment, float):
            self.following = False
            if not self._shows(moment):
                self.start = moment - self.span / 2
        elif run and not self.following:
            end = run.ended or self._now
            if not (run.started < self.start + self.span and self.start < end):
                self._show(run.started, end)
        queue = record.queue if record and record.queue in self._rows else None
        if run and (row := self._rows.get(queue or run)) is not None:
            self._scroll_to(row)

    def _scroll_to(self, row: int) -> None:
        bar = self.verticalScrollBar()
        bar.setValue(min(max(bar.value(), row - bar.pageStep() + 1), row))

    def _track_at(self, point: QPoint) -> Track | None:
        row = self.verticalScrollBar().value() + (point.y() - TOP) // ROW
        return self.tracks[row] if point.y() >= TOP and row < len(self.tracks) else None

    def _item_at(self, point: QPoint) -> tuple[Kind, Any, float] | None:
        """The topmost at that height, or else any."""
        if not (track := self._track_at(point)) or point.x() < LEFT:
            return None
        found: list[tuple[Kind, Any, float]] = []
        for slack, (kind, layer) in itertools.product((0, 2), reversed(track.layers.items())):
            low, high = (self.axis.time(point.x() + side * slack) for side in (-1, 1))
            indices, times = layer.within(low, high, track.queue.id if track.queue else 0)
            found += [
                (kind, layer.items[index], end - start)
                for index, (start, end) in zip(indices[:1], times.T.tolist(), strict=False)
            ]
        found += [
            (kind, item, self._now - since)
            for kind, since, item in track.unfinished(self._hub.shown)
            if since <= self.axis.time(point.x()) <= self._now
        ]
        y = (point.y() - TOP) % ROW
        return min(
            found, key=lambda each: not 0 <= y - STYLES[each[0]].top < STYLES[each[0]].height, default=None
        )

    def _paint_title(self, painter: QPainter, track: Track, top: int) -> None:
        theme, run = self._hub.theme, track.run
        if run and run is self._hub.selection.run:
            painter.fillRect(0, top, self.viewport().width(), ROW, ink(theme.colours.accent, 0.08))
        mark = "" if track.queue or not run else "▾ " if run.number in self.unfolded else "▸ "
        left = (7 if track.queue else 2) * GAP
        painter.setPen(ink(theme.run_colour(run.number) if run and not track.queue else theme.colours.muted))
        text = self.fontMetrics().elidedText(
            mark + track.title, Qt.TextElideMode.ElideRight, LEFT - left - GAP
        )
        painter.drawText(left, top + ROW - GAP - 1, text)

    def _paint_marks(self, painter: QPainter) -> None:
        colours, record, axis = self._hub.theme.colours, self._hub.record, self.axis
        arrows = list(itertools.islice(self.arrows(), _MOST_ARROWS + 1))
        if self.crowded != (crowded := len(arrows) > _MOST_ARROWS):
            self.crowded = crowded
            self._hub.touch()
        for start, end, is_message in arrows[:_MOST_ARROWS]:
            if start and end and start.y() != end.y():
                paint_arrow(painter, start, end, ink(colours.text, 0.45 if is_message else 0.8), is_message)
        painter.setPen(QPen(ink(colours.text), 1.6))
        if record and (batch := record.batch):
            for owner, since in ((record.queue, record.submitted), (batch.model, batch.start)):
                if left := self.point_of(owner, since):
                    width = axis.x(batch.end) - left.x() + 1
                    painter.drawRect(QRectF(left.x() - 1, left.y() - ROW / 2 + 1, width, ROW - 2))
        if isinstance(moment := self._focused_time(), float):
            painter.fillRect(QRect(round(axis.x(moment)), 0, 1, self.height()), ink(colours.accent))
        if self.measured:
            low, high = map(axis.x, sorted(self.measured))
            painter.fillRect(QRectF(low, 0, max(high - low, 1), self.height()), ink(colours.accent, 0.18))


def _time(message: Message) -> float:
    return message.time
