"""Entropy, surprise and running perplexity along the selected token's context."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from workbench.state.curves import Curves, thinned
from workbench.state.spelling import counted, figure, label
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.pictures import plain_plot, style_axes
from workbench.ui.theme import GAP, Colours, tint
from workbench.ui.widgets import ElidedLabel, IconButton, column, single_shot, strip

_NAMES = ("Entropy, bits", "Surprise, bits", "Running perplexity")
_MOST_POINTS, _MOST_DOTS = 1000, 150
_LIVE_MS = 300


class _Canvas(pg.GraphicsLayoutWidget):  # type: ignore[misc]
    picked = Signal(int)  # a position
    zoomed = Signal(float, float)  # round a position, by a factor

    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Curves")
        self.ci.setContentsMargins(0, GAP, 2 * GAP, 0)
        self.ci.setSpacing(GAP)
        self.plots = [plain_plot(self.addPlot(row=index, col=0)) for index in range(len(_NAMES))]
        self.lines = [pg.PlotCurveItem() for _ in _NAMES]
        self.dots = [pg.ScatterPlotItem(size=4, pen=None, useCache=False, antialias=True) for _ in _NAMES]
        self.cursors = [pg.InfiniteLine() for _ in _NAMES]
        self._titles = [pg.TextItem(name) for name in _NAMES]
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

    def x_of(self, event: QMouseEvent | QWheelEvent) -> float:
        return float(
            self.plots[0].getViewBox().mapSceneToView(self.mapToScene(event.position().toPoint())).x()
        )

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self.picked.emit(round(self.x_of(event)))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if event.buttons() & Qt.MouseButton.LeftButton:
            self.mousePressEvent(event)

    def mouseReleaseEvent(self, _: QMouseEvent) -> None:
        """pyqtgraph has not seen the press."""

    def wheelEvent(self, event: QWheelEvent) -> None:
        self.zoomed.emit(self.x_of(event), 0.998 ** event.angleDelta().y())


class CurvesPanel(Panel):
    title = "Curves"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.curves, self.canvas, self.readout = Curves(), _Canvas(), ElidedLabel()
        self._known = range(0)  # from the first position that has a value
        self._count = 0
        self._zoom: range | None = None
        self._drawn: object = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self.tools.append(
            IconButton(hub.theme, "arrow-expand-horizontal", "Show all (the wheel zooms)", self._show_all)
        )
        self.add_picture_tool()
        self.set_content(column(self.canvas, strip(self.readout)))
        self.canvas.picked.connect(self._pick)
        self.canvas.zoomed.connect(self._zoom_by)

    def pictured(self) -> QWidget:
        return self.canvas

    def refresh(self) -> None:
        (run, token), curves, old = self.hub.selection, self.curves, self.curves.trail.tip
        same_run = bool(old and old.branch.run is run)
        if run and run.live and not token and same_run and self._rest.isActive():
            return
        if curves.follow(self.hub.tip):
            self._rest.start()
            known = (~np.isnan(curves.entropy)).nonzero()[0]
            self._known = range(known[0], len(curves.entropy)) if len(known) else range(0)
            self._count, self._drawn = int((~np.isnan(curves.surprise)).sum()), None
            self._zoom = self._zoom if same_run else None
        if not (run and self._known and (tip := curves.trail.tip)):
            self.show_empty(
                "Entropy, surprise and perplexity are drawn here, for the tokens that a run predicts."
            )
            return
        self.show_content(
            f"#{run.number} · context {tip.branch.number} · {counted(self._count, 'token')} with a probability"
        )
        if token and self._zoom and token.position not in self._zoom:
            self._zoom = self._window(token.position - len(self._zoom) // 2, len(self._zoom))
        if self._drawn != (drawn := (self._zoom, self.hub.theme.colours)):
            self._drawn = drawn
            self._draw(self._zoom or self._known, self.hub.theme.run_colour(run.number))
        shown = token if token and token in curves.trail else tip
        for cursor in self.canvas.cursors:
            cursor.setVisible(shown is token)
            cursor.setPos(shown.position)
        values = [
            figure(each[shown.position]) for each in (curves.entropy, curves.surprise, curves.perplexity)
        ]
        facts = [
            f"{name} {value}{unit}"
            for name, value, unit in zip(
                ("entropy", "surprise", "perplexity"), values, (" bits", " bits", ""), strict=True
            )
            if value
        ]
        self.readout.setText(" · ".join([f"{label(shown.piece)}   token {shown.position:,}", *facts]))

    def _draw(self, window: range, colour: str) -> None:
        canvas, curves = self.canvas, self.curves
        canvas.restyle(self.hub.theme.colours)
        series = curves.entropy, curves.surprise, curves.perplexity
        for plot, line, dots, values in zip(canvas.plots, canvas.lines, canvas.dots, series, strict=True):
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

    def _window(self, start: int, length: int) -> range | None:
        start = min(max(start, self._known.start), self._known.stop - length)
        return range(start, start + length) if length < len(self._known) else None

    def _zoom_by(self, x: float, factor: float) -> None:
        window = self._zoom or self._known
        length = max(round(len(window) * factor), 8)
        self._zoom = self._window(round(x - (x - window.start) * length / max(len(window), 1)), length)
        token = self.hub.selection.token
        if self._zoom and token and token.position not in self._zoom:
            self._pick(min(max(token.position, self._zoom[0]), self._zoom[-1]))
        self._rest.stop()
        self.refresh()

    def _show_all(self) -> None:
        self._zoom = None
        self.refresh()

    def _pick(self, position: int) -> None:
        if tokens := self.curves.trail.tokens:
            self.hub.select_token(tokens[min(max(position, 0), len(tokens) - 1)])
