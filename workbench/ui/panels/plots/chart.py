"""Draws one curve on its own axes, under a legend with its name and value."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import QEvent, Qt, Signal
from PySide6.QtGui import QColor, QMouseEvent, QWheelEvent
from PySide6.QtWidgets import QWidget

from workbench.state.session.plots import Curve
from workbench.ui.style.theme import GAP, Colours
from workbench.ui.widgets.basic import ElidedLabel, column, configure, plain_label, plain_tooltip, row
from workbench.ui.widgets.charts import plain_plot, style_axes

_MOST_DOTS = 40  # a longer curve is a bare line


def _number(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"


class _Canvas(pg.PlotWidget):  # type: ignore[misc]
    pointed = Signal(object)  # an x, or None

    def __init__(self) -> None:
        super().__init__(enableMenu=False)
        plain_plot(self.getPlotItem())
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.showGrid(y=True, alpha=0.15)
        # It widens for long numbers and never narrows, so a live chart holds still.
        self.getAxis("left").setStyle(autoReduceTextSpace=False, hideOverlappingLabels=False)
        self.getAxis("left").textWidth = 11 * GAP
        self.getAxis("left").setTickDensity(1.4)
        self.getPlotItem().layout.setContentsMargins(0, 2 * GAP, 2 * GAP, 0)

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        self.pointed.emit(self.getViewBox().mapSceneToView(self.mapToScene(event.position().toPoint())).x())

    def leaveEvent(self, _: QEvent) -> None:
        self.pointed.emit(None)

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()  # it scrolls the panel


class Chart(QWidget):
    """Its items are made once and given new data, so drawing for hours allocates nothing that stays."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: object = None
        self._styled: object = None
        self._points = np.empty((0, 2))
        self._pointer: float | None = None
        self.canvas = _Canvas()
        self.line = pg.PlotCurveItem()
        self._dots, self._marker = pg.ScatterPlotItem(size=5, pen=None), pg.ScatterPlotItem(size=9)
        self.canvas.addItem(self.line)
        self.canvas.addItem(self._dots, ignoreBounds=True)
        self.canvas.addItem(self._marker, ignoreBounds=True)
        # pyqtgraph's own legend would read the name as HTML.
        self._swatch, self.name, self.value = plain_label(), ElidedLabel(), plain_label()
        self._swatch.setFixedSize(3 * GAP, 3)
        legend = row(self._swatch, self.name, self.value)
        legend.setStretch(1, 1)
        legend.setContentsMargins(GAP, 0, 2 * GAP, 0)
        self.setLayout(column(legend, self.canvas))
        configure(self, minimumHeight=27 * GAP)

    def draw(self, curve: Curve, colour: str, colours: Colours) -> None:
        if self._styled != (style := (colour, colours)):
            self._styled = style
            self._restyle(colour, colours)
        if self._drawn == (look := (curve, curve.count, curve.skipped)):
            return
        self._drawn = look
        self._points = np.array(curve.points()).reshape(-1, 2)
        # Qt strokes wide lines slowly, and the model needs the cores.
        self.line.setPen(pg.mkPen(colour, width=1.5 if len(self._points) < 300 else 1))
        self.line.setData(*self._points.T, antialias=len(self._points) < 1000)
        self._dots.setData(*self._points[: len(self._points) if curve.count <= _MOST_DOTS else 0].T)
        skipped = f" ({curve.skipped:,} not drawn)" if curve.skipped else ""
        self.name.setText(" ".join(curve.name.split()) + skipped)
        self.name.setToolTip(plain_tooltip(curve.name + "\nNaN and infinity are not drawn." * bool(skipped)))
        self.canvas.setAccessibleName(f"Chart of {curve.name}")
        self.point_at(self._pointer)

    @property
    def steps(self) -> list[float]:
        return list(self._points[:, 0].tolist())

    def point_at(self, x: float | None) -> None:
        """Read out the point nearest to `x`, or else the latest."""
        self._pointer = x
        self._marker.setVisible(x is not None and len(self._points) > 0)
        if not len(self._points):
            self.value.clear()
            return
        step, value = self._points[-1 if x is None else np.abs(self._points[:, 0] - x).argmin()].tolist()
        self.value.setText(f"{_number(value)} at {_number(step)}")
        if x is not None:
            self._marker.setData([step], [value])

    def _restyle(self, colour: str, colours: Colours) -> None:
        self._drawn = None
        self._swatch.setStyleSheet(f"background: {colour}")
        self.canvas.setBackground(colours.base)
        self._dots.setBrush(QColor(colour))
        self._marker.setBrush(QColor(colours.base))
        self._marker.setPen(pg.mkPen(colour, width=2))
        style_axes(self.canvas.getPlotItem(), colours)
