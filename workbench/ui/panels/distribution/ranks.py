"""Plots the probabilities of the whole vocabulary by rank, on logarithmic axes."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QToolTip

from workbench.figures.data import Axis, Chart, Series
from workbench.state.spelling import label, percent
from workbench.state.tokens.branches import Token
from workbench.state.tokens.rivals import Ranking, Sifting
from workbench.ui.style.theme import GAP, Colours
from workbench.ui.widgets.basic import plain_tooltip
from workbench.ui.widgets.charts import plain_plot, style_axes

_POINTS = 600  # the curve only falls, so ranks spread evenly along the axis show all of it
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _points(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From logarithms to base 10 by rank. A probability of 0 has no place."""
    count = max(int(np.isfinite(logs).sum()), 1)
    ranks = np.unique(np.geomspace(1, count, _POINTS).round().astype(int))
    return np.log10(ranks), logs[ranks - 1]


class RankPlot(pg.PlotWidget):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(enableMenu=False)
        self.setAccessibleName("Probability by rank")
        self._ranking: Ranking | None = None
        plot = plain_plot(self.getPlotItem())
        plot.showGrid(True, True, 0.15)
        plot.layout.setContentsMargins(0, GAP, 3 * GAP, 0)
        self.model_line, self.sampler_line = pg.PlotCurveItem(), pg.PlotCurveItem()
        self.marker = pg.ScatterPlotItem(size=9)
        self._legend = pg.LegendItem(offset=(-GAP, GAP), verSpacing=-2 * GAP)
        self._legend.setParentItem(plot.getViewBox())
        for item in (self.model_line, self.sampler_line, self.marker):
            self.addItem(item)

    def draw(self, ranking: Ranking, token: Token, sifting: Sifting | None, colours: Colours) -> None:
        self._ranking, logs = ranking, ranking.logprobs / np.log(10)
        self.setBackground(colours.base)
        style_axes(self.getPlotItem(), colours)
        x, y = _points(logs)
        self.model_line.setData(x, y, pen=pg.mkPen(colours.likely, width=2), antialias=True)
        with np.errstate(divide="ignore"):
            drawn = _points(np.log10(sifting.chances)) if sifting and sifting.count > 1 else (x[:0], y[:0])
        dashed = pg.mkPen(colours.unlikely, width=2, style=Qt.PenStyle.DashLine)
        self.sampler_line.setData(*drawn, pen=dashed, antialias=True, connect="finite")
        place = ranking.places.item(token.id)
        spot = [[np.log10(place + 1)], [logs[place]]] if np.isfinite(logs[place]) else [[], []]
        self.marker.setData(*spot, pen=pg.mkPen(colours.text, width=2), brush=colours.base)
        self._legend.clear()
        self._legend.setLabelTextColor(colours.muted)
        self._legend.addItem(self.model_line, "model")
        if len(drawn[0]):
            self._legend.addItem(self.sampler_line, "sampler")
        self._legend.addItem(self.marker, "this token")
        lowest = int(np.floor(y.min()))
        powers = range(0, lowest - 1, min(lowest // 6, -1))
        left = [(power, f"10{str(power).translate(_RAISED)}" if power else "1") for power in powers]
        bottom = [(power, f"{10**power:,}" if power else "rank 1") for power in range(7)]
        self.getAxis("left").setTicks([left])
        self.getAxis("bottom").setTicks([bottom])
        self.setRange(xRange=(-0.2, np.log10(len(logs))), yRange=(lowest, 0), padding=0.04)

    def chart(self) -> Chart:
        items = {"Model": self.model_line, "Sampler": self.sampler_line, "This token": self.marker}
        series = []
        for name, item in items.items():
            xs, ys = (10.0 ** np.array(logs, float) for logs in item.getData())
            series += [Series(xs, ys, name, "points" if item is self.marker else "line")] * bool(len(xs))
        return Chart(series, Axis("Rank", log=True), Axis("Probability", log=True))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if ranking := self._ranking:
            x = self.getViewBox().mapSceneToView(self.mapToScene(event.position().toPoint())).x()
            rival = ranking.rival(ranking.ids.item(min(max(round(10 ** min(x, 9)), 1), len(ranking.ids)) - 1))
            text = f"{label(rival.piece)}   {percent(rival.probability)}, rank {rival.rank:,}"
            QToolTip.showText(event.globalPosition().toPoint(), plain_tooltip(text), self)
