"""Draws the timeline's tracks. Each layer is one image a pixel high, so more intervals cost little more."""

import math
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QLineF, QPointF, QRect, Qt
from PySide6.QtGui import QColor, QImage, QPainter, QPen

from workbench.state.session.session import Session
from workbench.state.spelling import one_line
from workbench.state.traffic.activity import waiting_for
from workbench.ui.panels.timeline.styles import ROW, STYLES
from workbench.ui.panels.timeline.tracks import Track
from workbench.ui.style.theme import GAP, Theme, ink

LEFT, TOP = 42 * GAP, 5 * GAP  # the widths of the titles, and the height of the axis
_MOST_NAMED = 40


class TimeAxis(NamedTuple):
    start: float
    span: float
    width: int

    def x(self, time: float) -> float:
        return min(max(LEFT + (time - self.start) / self.span * self.width, -1e4), 1e5)

    def time(self, x: float) -> float:
        return self.start + (x - LEFT) * self.span / self.width


def coverage(times: np.ndarray, axis: TimeAxis) -> np.ndarray:
    """Which pixels some interval touches. Wide ones end a pixel early, so that neighbours stay apart."""
    pixels = np.floor((times - axis.start) * (axis.width / axis.span))
    lows, highs = pixels.clip(-9, axis.width + 9).astype(int)
    highs = np.maximum(highs - (highs - lows > 3), lows + 1)
    counts = [np.bincount(each.clip(0, axis.width), minlength=axis.width + 1) for each in (lows, highs)]
    covered: np.ndarray = (counts[0] - counts[1]).cumsum()[: axis.width] > 0
    return covered


def paint_axis(painter: QPainter, axis: TimeAxis, origin: float, height: int, theme: Theme) -> None:
    rough = axis.span * 24 * GAP / axis.width
    unit = 10 ** math.floor(math.log10(rough))
    step = unit * next(factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    painter.setPen(ink(theme.colours.muted))
    decimals = max(-math.floor(math.log10(step)), 0)
    first = math.ceil((axis.start - origin) / step)
    last = math.floor((axis.start + axis.span - origin) / step)
    for index in range(first, last + 1):
        x = round(axis.x(origin + index * step))
        painter.fillRect(x, GAP, 1, height, ink(theme.colours.border, 0.7))
        painter.drawText(x + GAP, TOP - GAP - 1, f"{index * step:,.{decimals}f} s")


def paint_track(
    painter: QPainter, track: Track, top: int, axis: TimeAxis, session: Session, now: float, theme: Theme
) -> None:
    colours, unfinished = theme.colours, list(track.unfinished(session))
    own = theme.run_colour(track.run.number) if track.run else colours.muted
    names: list[tuple[str, float, float, QColor]] = []
    queue_id = track.queue.id if track.queue else 0
    for kind, layer in track.layers.items():
        indices, times = layer.within(axis.start, axis.start + axis.span, queue_id)
        if going := [(since, now) for each, since, _ in unfinished if each == kind]:
            times = np.concatenate([times, np.transpose(going)], 1)
        if not times.size:
            continue
        if kind == "evicted":  # An instant needs some width to be seen.
            times = times + np.array([[-1.5], [1.5]]) * axis.span / axis.width
        style = STYLES[kind]
        colour = ink(getattr(colours, style.colour) if style.colour else own, style.opacity)
        pixels = coverage(times, axis) * np.uint32(colour.rgba())
        image = QImage(pixels.data, axis.width, 1, QImage.Format.Format_ARGB32)
        painter.drawImage(QRect(LEFT, top + style.top, axis.width, style.height), image)
        if kind in ("span", "paused", "no pages") and times.shape[1] <= _MOST_NAMED:
            items = [layer.items[index] for index in indices]
            items += [item for each, _, item in unfinished if each == kind]
            for item, (start, end) in zip(items, times.T.tolist(), strict=True):
                if kind == "no pages" and track.layers["running"].within(start, end)[0].size > 1:
                    continue  # The run's other tasks went on, and the name would hide them.
                text = item.name if kind == "span" else waiting_for(item)
                names.append((text, max(axis.x(start), LEFT), axis.x(end), colour))
    for text, left, right, colour in names:
        _name(painter, text, left, right, top, colour, theme)


def _name(
    painter: QPainter, text: str, left: float, right: float, top: int, colour: QColor, theme: Theme
) -> None:
    text = one_line(text)[:40]
    if (width := painter.fontMetrics().horizontalAdvance(text) + GAP) < right - left - 2 * GAP:
        box = QRect(round(left) + GAP, top + 3, width, ROW - 6)
        painter.fillRect(box, ink(theme.colours.base, 0.9))
        painter.setPen(colour)
        painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)


def paint_arrow(painter: QPainter, start: QPointF, end: QPointF, colour: QColor, dashed: bool) -> None:
    painter.setPen(QPen(colour, 1, Qt.PenStyle.DashLine if dashed else Qt.PenStyle.SolidLine))
    painter.drawLine(start, end)
    painter.setPen(QPen(colour, 1.4))
    back = QLineF(end, start).angle()
    for turn in (-28, 28):
        painter.drawLine(QLineF.fromPolar(6, back + turn).translated(end))
