"""Charts one column of the results against another, for the window and for figures."""

import math
from collections import defaultdict
from collections.abc import Sequence

from workbench.figures.data import Axis, Chart, Series
from workbench.state.analysis.result_cells import brief, number_of, order_of
from workbench.state.analysis.results_table import Line, Sheet
from workbench.state.spelling import one_line

_MOST_TICKS = 12  # Up to so many numbers each get a tick.
_MOST_JOINED = 300


def chart_of(sheet: Sheet, lines: Sequence[Line], across: str, up: str, split: str | None) -> Chart:
    """Has a series for each value of `split`. Lines that lack a number for an axis are left out."""
    lines = [line for line in lines if number_of(line.values.get(up)) is not None]
    places, x = _lay_out(across, [line.values.get(across) for line in lines], across in sheet.wordy)
    points = defaultdict[str, list[tuple[float, ...]]](list)
    for line, place in zip(lines, places, strict=True):
        if place is not None:
            name = "" if split is None else brief(line.values.get(split)) or "(empty)"
            points[name].append((place, float(line.values[up]), *line.intervals.get(up, (math.nan,) * 2)))
    series, bounded = [], any(up in line.intervals for line in lines)
    for name in sorted(points, key=order_of):
        xs, ys, lows, highs = zip(*sorted(points[name]), strict=True)
        joined = len(set(xs)) == len(xs) < _MOST_JOINED and across not in sheet.wordy
        ends = (lows, highs) if bounded else (None, None)
        series.append(Series(xs, ys, one_line(name), "line" if joined else "points", *ends))
    title = one_line(up) + " (95% CI)" * bounded
    y = Axis(title, 0, 1) if sheet.kind_of(up) == "rate" else Axis(title)
    return Chart(series, x, y, one_line(split or ""))


def _lay_out(name: str, values: list[object], wordy: bool) -> tuple[list[float | None], Axis]:
    """Texts stand side by side. A few numbers each get a tick."""
    places: list[float | None] = [number_of(value) for value in values]
    if wordy:
        order = {text: index for index, text in enumerate(dict.fromkeys(map(brief, values)))}
        places = [order[brief(value)] for value in values]
    named = {place: value for place, value in zip(places, values, strict=True) if place is not None}
    if not (wordy or len(named) <= _MOST_TICKS):
        return places, Axis(one_line(name))
    ticks = [(place, one_line(brief(named[place]))) for place in sorted(named)]
    first, last = min(named, default=0), max(named, default=0)
    margin = 0.5 if wordy else (last - first) / 12 or abs(last) / 2 or 1
    return places, Axis(one_line(name), first - margin, last + margin, ticks)
