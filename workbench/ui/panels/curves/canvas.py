"""Draws the entropy, surprise and perplexity curves over one axis of token positions."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent, QMouseEvent, QWheelEvent

from workbench.state.analysis.curves import NAMES, Curves, thinned
from workbench.ui.style.theme import GAP, Colours, tint
from workbench.ui.widgets.charts import plain_plot, style_axes

_MOST_POINTS, _MOST_DOTS = 1000, 150


class Canvas(pg.GraphicsLayoutWidget):  # type: ignore[misc]
    picked = Signal(int)  # a position
    zoomed = Signal(float, float)  # round a position, by a factor

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Curves")
        self.ci.setContentsMargins(0, GAP, 2 * GAP, 0)
        self.ci.setSpacing(GAP)
        self.plots = [plain_plot(self.addPlot(row=index, col=0)) for index in range(len(NAMES))]
        self.lines = [pg.PlotCurveItem() for _ in NAMES]
        self.dots = [pg.ScatterPlotItem(size=4, pen=None, useCache=False, antialias=True) for _ in NAMES]
        self.cursors = [pg.InfiniteLine() for _ in NAMES]
        self._titles = [pg.TextItem(name) for name in NAMES]
        for plot, title, *items in zip(
            self.plots, self._titles, self.lines, self.dots, self.cursors, strict=True
        ):
            plot.getAxis("left").setWidth(12 * GAP)
            plot.getAxis("left").setTickDensity(1.5)
            plot.showGrid(y=True, alpha=0.15)
            plot.getAxis("bottom").setStyle(showValues=plot is self.plots[-1])
            plot.disableAutoRange()
            title.setParentItem(plot.getViewBox())
            title.setPos(GAP, -GAP)
            for item in items:
                plot.addItem(item)

    def restyle(self, colours: Colours) -> None:
        self.setBackground(colours.base)
        for plot, title, cursor in zip(self.plots, self._titles, self.cursors, strict=True):
            style_axes(plot, colours)
            title.setColor(colours.text)
            cursor.setPen(pg.mkPen(tint(colours.text, 0.7)))

    def draw(self, curves: Curves, window: range, colour: str) -> None:
        series = curves.entropy, curves.surprise, curves.perplexity
        for plot, line, dots, values in zip(self.plots, self.lines, self.dots, series, strict=True):
            x, y = thinned(values, window.start, window.stop, _MOST_POINTS)
            few, known = len(window) <= _MOST_DOTS, ~np.isnan(y)
            line.setData(x, y, connect="finite", pen=pg.mkPen(colour, width=1.5 if few else 1), antialias=few)
            dots.setData(x[known & few], y[known & few], brush=colour)
            highest = y[known].max(initial=1)
            if values is curves.perplexity and known.sum() > 8:  # the first few values would dwarf the rest
                highest = min(highest, 3 * np.median(y[known]))
            plot.setRange(
                xRange=(window.start - 0.5, window.stop - 0.5), yRange=(0, 1.3 * highest), padding=0
            )

    def x_of(self, event: QMouseEvent | QWheelEvent) -> float:
        point = self.mapToScene(event.position().toPoint())
        return float(self.plots[0].getViewBox().mapSceneToView(point).x())

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.picked.emit(round(self.x_of(event)))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self.mousePressEvent(event)

    def mouseReleaseEvent(self, _: QMouseEvent) -> None:
        """pyqtgraph has not seen the press."""

    def keyPressEvent(self, event: QKeyEvent) -> None:
        event.ignore()  # The panel handles the keys, since it knows the selected token.

    def wheelEvent(self, event: QWheelEvent) -> None:
        self.zoomed.emit(self.x_of(event), 0.998 ** event.angleDelta().y())
