"""Plots one column of the results against another, with a series for each value of a third."""

import math
from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QComboBox, QWidget

from workbench.figures.data import Chart, Series
from workbench.figures.ranges import range_of
from workbench.state.analysis.results_chart import chart_of
from workbench.state.analysis.results_table import Line, Sheet
from workbench.state.spelling import one_line
from workbench.ui.style.theme import GAP, Theme
from workbench.ui.widgets.basic import ElidedLabel, choices, column, configure, plain_label, row
from workbench.ui.widgets.charts import plain_plot, style_axes
from workbench.ui.widgets.wrapping_row import WrappingRow

_MOST_POINTS, _MOST_TICKS = 2000, 12
_SYMBOLS = {"o": "●", "s": "■", "t1": "▲", "d": "◆", "t": "▼", "star": "★"}  # colour is never the only signal


def _offer(combo: QComboBox, names: list[str | None], default: str | None) -> None:
    """The user's choice stays for as long as the columns do."""
    if names != [combo.itemData(index) for index in range(combo.count())]:
        combo.clear()
        for name in names:
            combo.addItem("(none)" if name is None else one_line(name), name)
        combo.setCurrentIndex(names.index(default) if default in names else 0)


class SheetPlot(QWidget):
    def __init__(self, sheet: Sheet, theme: Theme) -> None:
        super().__init__()
        self._sheet, self._theme = sheet, theme
        self._drawn: object = None
        self.across, self.up, self.split = (
            choices(name, (), self.draw) for name in ("Across", "Up", "A series for each value of")
        )
        pickers = list[QWidget]()
        for word, combo in (("", self.up), ("by", self.across), ("for each", self.split)):
            pickers.append(picker := QWidget())
            picker.setLayout(row(plain_label(word, "muted"), combo, spacing=1) if word else row(combo))
        controls = WrappingRow(*pickers)
        self.canvas = pg.PlotWidget(enableMenu=False)
        self.canvas.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # It has nothing to operate.
        plain_plot(self.canvas.getPlotItem()).layout.setContentsMargins(GAP, GAP, 3 * GAP, 0)
        self.canvas.showGrid(y=True, alpha=0.15)
        self.series = [self.canvas.plot() for _ in _SYMBOLS]
        self.bars = [pg.ErrorBarItem() for _ in _SYMBOLS]
        for bars in self.bars:
            self.canvas.addItem(bars, ignoreBounds=True)
        # pyqtgraph's own legend and titles would read names as HTML.
        self.keys, self.caption = [plain_label() for _ in _SYMBOLS], ElidedLabel("muted")
        legend = row(self.caption, *self.keys)
        legend.setStretch(0, 1)
        legend.setContentsMargins(2 * GAP, 0, 2 * GAP, GAP)
        sheet_of_plot = configure(QWidget(), objectName="sheet", accessibleName="Plot of the results")
        sheet_of_plot.setLayout(column(self.canvas, legend))
        sheet_of_plot.setMinimumWidth(40 * GAP)
        self.setLayout(column(controls, sheet_of_plot))

    def chart(self, lines: Sequence[Line]) -> Chart | None:
        """Returns the chart of the chosen columns, or None if no column holds numbers."""
        across, up, split = (combo.currentData() for combo in (self.across, self.up, self.split))
        return None if up is None else chart_of(self._sheet, lines, across, up, split)

    def draw(self) -> None:
        sheet, colours = self._sheet, self._theme.colours
        keys = sheet.groups or list(sheet.varied) or list(sheet.swept)[:1]
        numeric: list[str | None] = [name for name in sheet.columns if name not in sheet.wordy]
        _offer(self.across, [*sheet.columns], next(iter(keys), None))
        _offer(self.up, numeric, sheet.outcome)
        _offer(self.split, [None, *sheet.columns], keys[1] if len(keys) > 1 else None)
        across, up, split = (combo.currentData() for combo in (self.across, self.up, self.split))
        for combo in (self.across, self.up, self.split):
            needed = combo.fontMetrics().horizontalAdvance(combo.currentText()) + 8 * GAP
            combo.setFixedWidth(min(needed, 40 * GAP))
            combo.view().setMinimumWidth(combo.view().sizeHintForColumn(0) + 6 * GAP)
        if self._drawn == (look := (sheet.edition, across, up, split, colours)):
            return
        self._drawn = look
        step = math.ceil(len(sheet.lines) / _MOST_POINTS) or 1
        chart = self.chart(sheet.lines[::step])
        series = chart.series[: len(_SYMBOLS)] if chart else []
        xs = [x for each in series for x in np.ravel(each.xs)]
        # Intervals at one place would cover each other, so each series stands a little aside.
        unit = (np.ptp(xs) if xs else 0) / 60 or 0.02
        for index, key in enumerate(self.keys):
            key.setVisible(split is not None and index < len(series))
            self._draw_series(index, series[index] if index < len(series) else None, unit, len(series))
        self.canvas.setBackground(colours.base)
        style_axes(self.canvas.getPlotItem(), colours)
        if not chart:
            self.caption.setText("No column holds numbers.")
            return
        self._set_axes(chart)
        caption = f"{chart.y.title} by {across}" + f", for each {split}" * (split is not None)
        left_out = f"One row in {step}: " * (step > 1)
        left_out += f"{len(series)} of {len(chart.series)} series: " * (len(chart.series) > len(series))
        self.caption.setText(one_line(left_out + caption))

    def _draw_series(self, index: int, series: Series | None, unit: float, count: int) -> None:
        item, bars, symbol = self.series[index], self.bars[index], list(_SYMBOLS)[index]
        bars.hide()
        if not series:
            item.setData([], [])
            return
        colour, xs, ys = self._theme.run_colour(index + 1), np.array(series.xs, float), np.array(series.ys)
        pen = pg.mkPen(colour, width=1.5)
        if series.lows is not None:
            xs += (index - (count - 1) / 2) * unit
            below, above = ys - np.array(series.lows), np.array(series.highs) - ys
            known = np.isfinite(below)
            bars.setData(x=xs[known], y=ys[known], bottom=below[known], top=above[known], beam=unit, pen=pen)
            bars.setVisible(bool(known.any()))
        markers = {"symbol": symbol, "symbolSize": 7, "symbolPen": None, "symbolBrush": colour}
        item.setData(xs, ys, pen=pen if series.style == "line" else None, antialias=True, **markers)
        self.keys[index].setText(f"{_SYMBOLS[symbol]} {series.name[:16]}")
        self.keys[index].setStyleSheet(f"color: {colour}")

    def _set_axes(self, chart: Chart) -> None:
        ticks = [(place, text[:14]) for place, text in chart.x.ticks]
        self.canvas.getAxis("bottom").setTicks(
            [ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]] if ticks else None
        )
        if not (shown := chart.series[: len(_SYMBOLS)]):
            return
        low, high = range_of(chart.y, [each.extent for each in shown])
        self.canvas.setYRange(low, high, padding=0.08)  # A label at a bound needs this room.
