"""Charts the engine's token rate, batch size and pages in use over the last two minutes."""

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt

from workbench.figures.data import Axis, Chart, Figure, Series
from workbench.state.traffic.history import Second
from workbench.ui.style.theme import GAP, Colours
from workbench.ui.widgets.charts import plain_plot, style_axes

_SECONDS = 120
_TITLES = ("Tokens a second", "Passes a batch", "Pages in use")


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


class Charts(pg.GraphicsLayoutWidget):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.setAccessibleName("Charts of the whole engine")
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # It has nothing to operate.
        self.setMinimumHeight(20 * GAP)
        self.setMaximumHeight(36 * GAP)
        self._colours: Colours | None = None
        self._values = np.zeros((len(_TITLES), _SECONDS))
        self._plots = [plain_plot(self.addPlot(row=0, col=index)) for index in range(len(_TITLES))]
        self.lines = [pg.PlotCurveItem([0, 1], [0], stepMode="center") for _ in _TITLES]
        for plot, line in zip(self._plots, self.lines, strict=True):
            plot.addItem(line)
            plot.showGrid(y=True, alpha=0.15)
            plot.getAxis("left").setWidth(10 * GAP)
            plot.getAxis("bottom").setTicks([[(-90, "90 s ago"), (-60, "60"), (-30, "30")]])

    def draw(self, seconds: list[Second], end: int, colours: Colours) -> None:
        if self._colours != colours:
            self._restyle(colours)
        self._values = series = _series(seconds[-_SECONDS - 2 :], end)
        for plot, line, values in zip(self._plots, self.lines, series, strict=True):
            line.setData(np.arange(-_SECONDS, 1), values, stepMode="center")
            plot.setRange(xRange=(-_SECONDS, 0), yRange=(0, 1.1 * max(values.max(), 1)), padding=0.01)

    def figure(self) -> Figure:
        """The idle seconds at the start are left out."""
        shown = self._values[:, self._values.any(0).argmax() :]
        edges, time = np.arange(shown.shape[1] + 1), Axis("Time, seconds", 0, shown.shape[1])
        return [
            Chart([Series(edges, np.append(values, values[-1]), style="steps")], time, Axis(title, 0))
            for title, values in zip(_TITLES, shown, strict=True)
        ]

    def _restyle(self, colours: Colours) -> None:
        self._colours = colours
        self.setBackground(colours.base)
        for plot, line, title in zip(self._plots, self.lines, _TITLES, strict=True):
            style_axes(plot, colours)
            plot.setTitle(title, color=colours.text, size=f"{self.font().pointSize()}pt")
            line.setPen(pg.mkPen(colours.accent))
