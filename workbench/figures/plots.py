"""Draws charts, bars, maps and stretches of time on axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Edge
from matplotlib.collections import PolyCollection
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from workbench.figures.colours import FAINT, INK, SERIES, draw_bar, scale
from workbench.figures.data import Axis, Bars, Chart, HeatMap, Plot, Stretches
from workbench.figures.lettering import LINE, Lettering
from workbench.figures.ranges import range_of

_MARKERS, _DASHES = "os^Dv*PX", ("-", "--", "-.", ":")  # Series can be told apart in grey too.
_MOST_MARKED = 60  # A longer line has no markers.
_MOST_SHAPES = 20_000  # More points or cells than this are embedded as an image, which viewers draw sooner.
_LEAST_SCALE = 0.65  # Crowded labels shrink this far. Beyond that, some are left out.


def names(plot: Plot) -> list[str]:
    """Returns the entries of the plot's legend."""
    match plot:
        case Chart():
            return [series.name for series in plot.series] * any(series.name for series in plot.series)
        case Bars():
            return [name for name, _ in plot.values] * (len(plot.values) > 1)
        case Stretches():
            return [kind.name for kind in plot.kinds]
    return []


def height_of(plot: Plot, letters: Lettering, width: float) -> float:
    """Returns the height that suits the plot, with its axes' labels."""
    size = letters.size
    match plot:
        case Chart():
            return min(0.62 * width, 24 * size) + 2 * size
        case Bars():
            return size * (4 + max(len(plot.labels) * (0.5 + 0.95 * len(plot.values)), 6))
        case Stretches():
            return size * (4 + 1.6 * min(len(plot.labels), 100))
    rows, columns = np.shape(plot.values)
    longest = max((letters.width(letters.label(each)) for each in plot.x_labels), default=0)
    cell = (
        1.4 * size
        if plot.texts
        else max(min((width - 10 * size) / columns, 2 * size, 32 * size / rows), 1.15 * size)
    )
    upright = longest * columns > width - 10 * size
    tallest = 100 * cell if plot.y_labels else 30 * size
    return float(max(min(rows * cell, tallest), 8 * size) + 4 * size + longest * upright)


class Drawing:
    """A plot on its axes. `arrange` fits the labels to the size that the axes have at that time."""

    def __init__(self, plot: Plot, axes: Axes, letters: Lettering) -> None:
        self.plot, self.axes, self._letters = plot, axes, letters
        self.handles: list[Any] = []
        self._labels: dict[Edge, Sequence[tuple[float, str]]] = {}
        self._titles: dict[Edge, str] = {}
        match plot:
            case Chart():
                self._chart(plot)
            case Bars():
                self._bars(plot)
            case HeatMap():
                self._map(plot)
            case Stretches():
                self._stretches(plot)

    def arrange(self) -> None:
        axes, letters = self.axes, self._letters
        for edge, title in self._titles.items():
            room = axes.bbox.width if edge is axes.xaxis else axes.bbox.height + 2 * letters.size
            lines = letters.wrapped(title, room := max(room, 6 * letters.size))
            edge.set_label_text(
                "\n".join(lines[:2] + [letters.label(" ".join(lines[2:]), room)] * (len(lines) > 2))
            )
        for edge, ticks in self._labels.items():
            self._name_ticks(edge, ticks)

    def finish(self) -> None:
        """Writes a map's texts in its cells, whose size is now settled."""
        if isinstance(plot := self.plot, HeatMap) and plot.texts:
            (rows, columns), letters, box = np.shape(plot.values), self._letters, self.axes.bbox
            shrink = min(0.9, box.height / rows / (1.15 * letters.size))
            room = 0.94 * box.width / columns / shrink
            for row, texts in enumerate(plot.texts):
                for column, text in enumerate(texts):
                    style: Any = {"ha": "center", "va": "center_baseline", "size": letters.size * shrink}
                    self.axes.text(column, row, letters.label(text, room), **style)

    def _name_ticks(self, edge: Edge, ticks: Sequence[tuple[float, str]]) -> None:
        """Labels that do not fit are turned, then made smaller, and only then thinned out."""
        letters, across = self._letters, edge is self.axes.xaxis
        places = np.array([place for place, _ in ticks], float)
        drawn = np.sort(self.axes.transData.transform(np.stack([places, places], 1))[:, int(not across)])
        room = np.diff(drawn).min(initial=self.axes.bbox.width)
        counting = (
            all(name.isdigit() for _, name in ticks) and np.ptp(np.diff(places, prepend=places[0] - 1)) == 0
        )
        sample = [letters.label(name) for _, name in ticks[:: 1 + len(ticks) // 300]]
        widest = max(map(letters.width, sample)) + 0.5 * letters.size
        turned = across and widest > room and not counting
        needed = widest if across and not turned else LINE * letters.size * 0.85
        shrink = 1 if counting else min(max(room / needed, _LEAST_SCALE), 1)
        shown = ticks[:: math.ceil(needed * shrink / max(room, 1e-3) - 1e-6)]
        edge.set_ticks([place for place, _ in shown], [letters.label(name) for _, name in shown])
        edge.set_tick_params(labelrotation=90 * turned, labelsize=letters.size * shrink)

    def _axis(self, edge: Edge, axis: Axis, values: Sequence[Any]) -> None:
        letter = "x" if edge is self.axes.xaxis else "y"
        self._titles[edge] = axis.title
        numbers = np.concatenate([np.ravel(each) for each in values] or [np.empty(0)])
        if axis.log:
            self.axes.set(**{f"{letter}scale": "log"})
            edge.set_major_formatter(FuncFormatter(lambda value, _: _power(value)))
            edge.set_minor_formatter(NullFormatter())
        elif axis.ticks:
            self._labels[edge] = axis.ticks
        else:
            whole = axis.high is None and bool((numbers[np.isfinite(numbers)] % 1 == 0).all())
            edge.set_major_locator(
                MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=whole, min_n_ticks=1 + (not whole))
            )
            self.axes.ticklabel_format(axis=letter, useOffset=False, scilimits=(-4, 7))  # type: ignore[arg-type]
        if not axis.log:
            self.axes.set(**{f"{letter}lim": range_of(axis, values)})

    def _chart(self, chart: Chart) -> None:
        axes, size, count = self.axes, self._letters.size, len(chart.series)
        for index, series in enumerate(chart.series):
            xs, ys = np.asarray(series.xs, float), np.asarray(series.ys, float)
            # Intervals at one place would cover each other, so each series stands a little aside.
            aside = (index - (count - 1) / 2) * min(0.5, 2 / count) * size * (series.lows is not None)
            shifted = axes.transData + ScaledTranslation(aside / 72, 0, axes.figure.dpi_scale_trans)
            few, colour = int(np.isfinite(ys).sum()) <= _MOST_MARKED, SERIES[index % len(SERIES)]
            marked = series.style == "points" or (few and series.style == "line")
            self.handles += axes.plot(
                xs,
                ys,
                color=colour,
                linestyle="" if series.style == "points" else _DASHES[index % len(_DASHES)],
                linewidth=size / (7 if few else 11),
                drawstyle="steps-post" if series.style == "steps" else "default",
                marker=_MARKERS[index % len(_MARKERS)] * marked,
                markersize=size * (0.5 if few else 0.3),
                markeredgewidth=0,
                alpha=0.55 if marked and not few else 1,
                rasterized=marked and len(xs) > _MOST_SHAPES,
                clip_on=chart.y.log,  # A marker at a bound is drawn whole.
            )
            self.handles[-1].set(transform=shifted, in_layout=False)
            if series.lows is not None and series.highs is not None:
                ends = np.stack([series.lows, series.highs, np.full(len(xs), np.nan)], 1).ravel()
                style: Any = {"marker": "_", "markersize": size / 2, "markeredgewidth": size / 10}
                (bars,) = axes.plot(
                    xs.repeat(3), ends, color=colour, linewidth=size / 10, clip_on=False, **style
                )
                bars.set(transform=shifted, in_layout=False)
        axes.grid(axis="y", color=FAINT)
        self._axis(axes.xaxis, chart.x, [series.xs for series in chart.series])
        self._axis(axes.yaxis, chart.y, [series.extent for series in chart.series])

    def _rows(self, labels: Sequence[str], title: str) -> None:
        self.axes.set_ylim(len(labels) - 0.4, -0.6)
        self.axes.grid(axis="x", color=FAINT)
        self.axes.tick_params(axis="y", length=0)
        self._labels[self.axes.yaxis], self._titles[self.axes.yaxis] = list(enumerate(labels)), title

    def _bars(self, bars: Bars) -> None:
        thickness = 0.8 / len(bars.values)
        for index, ((_, values), colour) in enumerate(zip(bars.values, itertools.cycle(SERIES))):
            places = np.arange(len(values)) - 0.4 + (index + 0.5) * thickness
            self.handles.append(drawn := self.axes.barh(places, values, thickness, color=colour))
            numbers = [f"{value:.3g}" if math.isfinite(value) else "" for value in values]
            self.axes.bar_label(drawn, numbers, padding=2, size=0.8 * self._letters.size, color=INK)
        self._axis(self.axes.xaxis, bars.x, [values for _, values in bars.values])
        self._rows(bars.labels, bars.y_title)

    def _stretches(self, plot: Stretches) -> None:
        for _, bars, colour, top, bottom in plot.kinds:
            row, start, end = np.reshape(np.asarray(bars, float), (-1, 3)).T
            upper, lower = row - 0.5 + top, row - 0.5 + bottom
            corners = np.stack([start, upper, end, upper, end, lower, start, lower], 1)
            shapes = PolyCollection(corners.reshape(-1, 4, 2), color=SERIES[colour], linewidths=0.1)  # type: ignore[arg-type]
            shapes.set_rasterized(len(row) > _MOST_SHAPES)
            self.handles.append(self.axes.add_collection(shapes))
        self._axis(self.axes.xaxis, plot.x, [np.reshape(kind.bars, (-1, 3))[:, 1:] for kind in plot.kinds])
        self._rows(plot.labels, "")

    def _map(self, plot: HeatMap) -> None:
        axes, values = self.axes, np.asarray(plot.values, float)
        (rows, columns), colours = values.shape, scale(plot.colours, values)
        many, (low, high) = values.size > _MOST_SHAPES, colours.get_clim()
        axes.pcolormesh(
            np.arange(columns + 1) - 0.5,
            np.arange(rows + 1) - 0.5,
            values.clip(low, high),
            cmap=colours.cmap,
            vmin=low,
            vmax=high,
            rasterized=many,
            edgecolors="none" if many else "face",  # Viewers show seams between bare cells.
            linewidth=0.2,
        )
        axes.yaxis.set_inverted(not plot.rising)
        axes.spines[:].set_visible(True)
        for edge, title, labels, count in (
            (axes.xaxis, plot.x_title, plot.x_labels, columns),
            (axes.yaxis, plot.y_title, plot.y_labels, rows),
        ):
            self._titles[edge] = title
            if labels or count <= 32:
                self._labels[edge] = list(enumerate(labels or map(str, range(count))))
            else:
                edge.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        share = self._letters.size / axes.bbox.width
        draw_bar(bar := axes.inset_axes((1 + share, 0, 1.1 * share, 1)), plot.colours, colours, upright=True)
        self._titles[bar.yaxis] = plot.colours.title


def _power(value: float) -> str:
    if 1e-3 <= value < 1e6:
        return f"{value:,g}"
    return "10" + str(round(math.log10(value))).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
