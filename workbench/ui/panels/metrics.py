"""Rates, latencies and the use of the pool, overall and for each run."""

from statistics import median
from typing import NamedTuple

import numpy as np
import pyqtgraph as pg
from PySide6.QtWidgets import QWidget

from workbench.state.runs import RunState
from workbench.state.spelling import duration, figure
from workbench.traffic.activity import Tally
from workbench.traffic.history import Second
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, run_column
from workbench.ui.panels.panel import Panel
from workbench.ui.pictures import plain_plot, style_axes
from workbench.ui.table import Column, Table
from workbench.ui.theme import GAP
from workbench.ui.widgets import column

_SECONDS = 120  # that the charts show
_TITLES = ("Tokens a second", "Passes a batch", "Pages in use")


class Figures(NamedTuple):
    run: RunState | None
    tally: Tally
    pages: int
    most_pages: int

    @property
    def first(self) -> float | None:
        return median(self.tally.firsts) if self.tally.firsts else None

    @property
    def batch(self) -> float | None:
        return self.tally.batch_mates / self.tally.passes if self.tally.passes else None


def _series(seconds: list[Second], end: int) -> np.ndarray:
    """A row for each chart, and a column for each of the last seconds."""
    values = np.zeros((len(_TITLES), _SECONDS))
    for second in seconds:
        index = second.time - end + _SECONDS - 1
        if index < _SECONDS:
            values[2, max(index, 0) :] = second.pages_after
        if 0 <= index < _SECONDS:
            values[:, index] = second.picked, second.passes / max(second.batches, 1), second.pages
    return values


class MetricsPanel(Panel):
    title = "Metrics"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._drawn: object = None
        self._styled: object = None
        self.table: Table[Figures] = Table(
            hub.theme,
            self.title,
            [
                run_column(hub.theme, lambda each: each.run, "All runs", grows=True),
                count_column("Tokens", "Generated", lambda each: each.tally.picked),
                Column(
                    "Tokens/s",
                    "From its first token to its last",
                    lambda each: figure(each.tally.rate, 1),
                    6,
                    lambda each: each.tally.rate,
                ),
                Column(
                    "First token",
                    "After its first pass was submitted; for all runs, the median",
                    lambda each: duration(each.first),
                    8,
                    lambda each: each.first,
                ),
                Column(
                    "Between",
                    "The median time between a context's tokens",
                    lambda each: duration(each.tally.gap(0.5)),
                    8,
                    lambda each: each.tally.gap(0.5),
                ),
                Column(
                    "99%",
                    "And its 99th percentile",
                    lambda each: duration(each.tally.gap(0.99)),
                    8,
                    lambda each: each.tally.gap(0.99),
                    spare=1,
                ),
                Column(
                    "Batch",
                    "The mean number of passes in the batches that it ran in",
                    lambda each: figure(each.batch, 1),
                    5,
                    lambda each: each.batch,
                ),
                Column(
                    "Pages",
                    "Now, and at most",
                    lambda each: f"{each.pages:,} / {each.most_pages:,}",
                    9,
                    lambda each: each.most_pages,
                ),
                count_column(
                    "Computed",
                    "Tokens that went through the model",
                    lambda each: each.tally.computed,
                    spare=2,
                ),
                count_column(
                    "Saved",
                    "Tokens that forks and imports did not have to compute again",
                    lambda each: each.tally.saved,
                ),
            ],
        )
        self.table.is_marked = lambda each: each.run is not None and each.run is hub.selection.run
        self.table.picked_row.connect(lambda each: hub.select(each.run) if each.run else None)
        self.charts = pg.GraphicsLayoutWidget()
        self.charts.setAccessibleName("Charts of the whole engine")
        self.charts.setFixedHeight(36 * GAP)
        self._plots = [plain_plot(self.charts.addPlot(row=0, col=index)) for index in range(len(_TITLES))]
        self.lines = [pg.PlotCurveItem([0, 1], [0], stepMode="center") for _ in _TITLES]
        for plot, line in zip(self._plots, self.lines, strict=True):
            plot.addItem(line)
            plot.showGrid(y=True, alpha=0.15)
            plot.getAxis("left").setWidth(10 * GAP)
            plot.getAxis("bottom").setTicks([[(-90, "90 s ago"), (-60, "60"), (-30, "30")]])
        self.add_picture_tool()
        self.set_content(column(self.charts, self.table))

    def pictured(self) -> QWidget:
        charts: QWidget = self.charts
        return charts

    def refresh(self) -> None:
        session, colours = self.hub.shown, self.hub.theme.colours
        traffic = session.traffic
        if not session.runs:
            self.show_empty(
                "Tokens a second, latencies, batch sizes and the use of the pool appear here once something runs."
            )
            return
        seconds, used = list(traffic.history.seconds), sum(pool.used for pool in traffic.pools.values())
        overall = Figures(None, traffic.tally, used, traffic.history.most_pages)
        self.table.show_rows(
            [
                overall,
                *(
                    Figures(run, run.activity.tally, run.activity.pages, run.activity.most_pages)
                    for run in reversed(session.runs)
                ),
            ]
        )
        end = int(self.hub.now) - bool(session.live)  # the present second is not yet whole
        if self._drawn != (drawn := (session, end, colours, bool(session.live) or traffic.edition)):
            self._drawn = drawn
            self._restyle()
            for plot, line, values in zip(
                self._plots, self.lines, _series(seconds[-_SECONDS - 2 :], end), strict=True
            ):
                line.setData(np.arange(-_SECONDS, 1), values, stepMode="center")
                plot.setRange(xRange=(-_SECONDS, 0), yRange=(0, 1.1 * max(values.max(), 1)), padding=0.01)
        capacity = sum(pool.info.pages for pool in traffic.pools.values())
        missed = f" · {session.missed:,} events were missed" * bool(session.missed)
        self.show_content(f"{used:,} of {capacity:,} pages in use{missed}")

    def _restyle(self) -> None:
        if self._styled != (colours := self.hub.theme.colours):
            self._styled = colours
            self.charts.setBackground(colours.base)
            for plot, line, title in zip(self._plots, self.lines, _TITLES, strict=True):
                style_axes(plot, colours)
                plot.setTitle(title, color=colours.text, size=f"{self.font().pointSize()}pt")
                line.setPen(pg.mkPen(colours.accent))
