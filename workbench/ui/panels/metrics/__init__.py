"""The Metrics panel shows token rates, latencies and the use of the KV pool, overall and for each run."""

from functools import cached_property, partial
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from workbench.figures.data import Figure
from workbench.state.session.run_state import RunState
from workbench.state.spelling import duration, figure
from workbench.state.traffic.activity import Tally
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, number_column, run_column
from workbench.ui.panels.panel import Panel
from workbench.ui.widgets.basic import column
from workbench.ui.widgets.table import Column, Table

if TYPE_CHECKING:
    from workbench.ui.panels.metrics.charts import Charts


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


_tenths = partial(figure, places=1)
_COLUMNS: list[Column[Figures]] = [
    count_column("Tokens", "Generated", lambda each: each.tally.picked),
    number_column("Tokens/s", "From its first token to its last", lambda each: each.tally.rate, _tenths, 6),
    number_column(
        "First token",
        "After its first pass was submitted; for all runs, the median",
        lambda each: each.first,
        duration,
        8,
    ),
    number_column(
        "Between", "The median time between a context's tokens", lambda each: each.tally.gap(0.5), duration, 8
    ),
    number_column("99%", "And its 99th percentile", lambda each: each.tally.gap(0.99), duration, 8, spare=1),
    number_column(
        "Batch",
        "The mean number of passes in the batches that it ran in",
        lambda each: each.batch,
        _tenths,
        5,
    ),
    Column(
        "Pages",
        "Now, and at most",
        lambda each: f"{each.pages:,} / {each.most_pages:,}",
        9,
        lambda each: each.most_pages,
    ),
    count_column("Computed", "Tokens that went through the model", lambda each: each.tally.computed, spare=2),
    count_column(
        "Again", "Tokens that were computed again after an eviction", lambda each: each.tally.again, spare=3
    ),
    count_column(
        "Replayed",
        "Earlier tokens that its batches ran again, to rebuild recurrent states",
        lambda each: each.tally.replayed,
    ),
    count_column(
        "Saved", "Tokens that came from forks, imports and the prefix cache", lambda each: each.tally.saved
    ),
]


class MetricsPanel(Panel):
    title = "Metrics"
    shows_all_runs = True

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._drawn: object = None
        runs: Column[Figures] = run_column(hub.theme, lambda each: each.run, "All runs", grows=True)
        self.table = Table(hub.theme, self.title, [runs, *_COLUMNS])
        self.table.is_marked = lambda each: each.run is not None and each.run is hub.selection.run
        self.table.picked_row.connect(lambda each: hub.select(each.run) if each.run else None)
        self._content = column(self.table)
        self.set_content(self._content)

    @cached_property
    def charts(self) -> "Charts":
        from workbench.ui.panels.metrics.charts import Charts

        self._content.insertWidget(0, charts := Charts(), 1)
        self._content.setStretch(1, 1)
        return charts

    def figure(self) -> Figure | None:
        return self.charts.figure()

    def refresh(self) -> None:
        session, colours = self.hub.shown, self.hub.theme.colours
        traffic = session.traffic
        if not session.runs:
            self.show_empty(
                "Tokens a second, latencies, batch sizes and the use of the pool appear here once something runs."
            )
            return
        seconds, used = list(traffic.history.seconds), sum(pool.used for pool in traffic.pools.values())
        rows = [Figures(None, traffic.tally, used, traffic.history.most_pages)]
        for run in reversed(session.runs):
            rows.append(Figures(run, run.activity.tally, run.activity.pages, run.activity.most_pages))
        self.table.leave_out(
            *["Again"] * (not traffic.tally.again), *["Replayed"] * (not traffic.tally.replayed)
        )
        self.table.show_rows(rows)
        end = int(self.hub.now) - bool(session.live)  # the present second is not yet whole
        if self._drawn != (drawn := (session, end, colours, bool(session.live) or traffic.edition)):
            self._drawn = drawn
            self.charts.draw(seconds, end, colours)
        capacity = sum(pool.info.pages for pool in traffic.pools.values())
        missed = f" · {session.missed:,} events were missed" * bool(session.missed)
        self.show_content(f"{used:,} of {capacity:,} pages in use{missed}")
