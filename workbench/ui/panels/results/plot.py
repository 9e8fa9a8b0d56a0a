"""Plots one column of the results against another, with a series for each value of a third."""

import math
from collections import defaultdict

import pyqtgraph as pg
from PySide6.QtWidgets import QComboBox, QWidget

from workbench.state.analysis.result_cells import brief, number_of, order_of
from workbench.state.analysis.results_table import Sheet
from workbench.state.spelling import one_line
from workbench.ui.style.theme import GAP, Theme
from workbench.ui.widgets.basic import ElidedLabel, choices, column, configure, plain_label, row, strip
from workbench.ui.widgets.charts import plain_plot, style_axes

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
        controls = strip(spacing=1)
        for word, combo in (("", self.up), ("by", self.across), ("for each", self.split)):
            combo.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            if word:
                controls.addWidget(plain_label(word, "muted"))
            controls.addWidget(combo, 1)
        self.canvas = pg.PlotWidget(enableMenu=False)
        plain_plot(self.canvas.getPlotItem()).layout.setContentsMargins(GAP, GAP, 3 * GAP, 0)
        self.canvas.showGrid(y=True, alpha=0.15)
        self.series = [self.canvas.plot() for _ in _SYMBOLS]
        # pyqtgraph's own legend and titles would read names as HTML.
        self.keys, self.caption = [plain_label() for _ in _SYMBOLS], ElidedLabel("muted")
        legend = row(self.caption, *self.keys)
        legend.setStretch(0, 1)
        legend.setContentsMargins(2 * GAP, 0, 2 * GAP, GAP)
        self.figure = configure(QWidget(), objectName="sheet", accessibleName="Plot of the results")
        self.figure.setLayout(column(self.canvas, legend))
        self.figure.setMinimumWidth(40 * GAP)
        self.setLayout(column(controls, self.figure))

    def draw(self) -> None:
        sheet, colours = self._sheet, self._theme.colours
        keys = sheet.groups or list(sheet.swept)
        numeric: list[str | None] = [name for name in sheet.columns if name not in sheet.wordy]
        _offer(self.across, [*sheet.columns], next(iter(keys), None))
        _offer(self.up, numeric, sheet.outcome)
        _offer(self.split, [None, *sheet.columns], keys[1] if len(keys) > 1 else None)
        across, up, split = (combo.currentData() for combo in (self.across, self.up, self.split))
        for combo in (self.across, self.up, self.split):
            combo.view().setMinimumWidth(combo.view().sizeHintForColumn(0) + 6 * GAP)
        if self._drawn == (look := (sheet.edition, across, up, split, colours)):
            return
        self._drawn = look
        step = math.ceil(len(sheet.lines) / _MOST_POINTS) or 1
        rows = [line.values for line in sheet.lines[::step] if number_of(line.values.get(up)) is not None]
        places = self._lay_out(across, [each.get(across) for each in rows])
        points = defaultdict(list)
        for each, x in zip(rows, places, strict=True):
            if x is not None:
                points[brief(each.get(split))].append((x, number_of(each[up])))
        names = sorted(points, key=order_of)
        for index, (item, key, symbol) in enumerate(zip(self.series, self.keys, _SYMBOLS, strict=True)):
            key.setVisible(split is not None and index < len(names))
            if index >= len(names):
                item.setData([], [])
                continue
            colour = self._theme.run_colour(index + 1)
            xs, ys = zip(*sorted(points[names[index]]), strict=True)
            pen = pg.mkPen(colour, width=1.5) if len(set(xs)) == len(xs) < 300 else None
            markers = {"symbol": symbol, "symbolSize": 7, "symbolPen": None, "symbolBrush": colour}
            item.setData(xs, ys, pen=pen, antialias=True, **markers)
            key.setText(f"{_SYMBOLS[symbol]} {one_line(names[index])[:16]}")
            key.setStyleSheet(f"color: {colour}")
        caption = f"{up} by {across}" + f", for each {split}" * (split is not None)
        left_out = f"One row in {step}: " * (step > 1)
        left_out += f"{len(_SYMBOLS)} of {len(names)} series: " * (len(names) > len(_SYMBOLS))
        self.caption.setText(one_line(left_out + caption) if numeric else "No column holds numbers.")
        self.canvas.setBackground(colours.base)
        style_axes(self.canvas.getPlotItem(), colours)

    def _lay_out(self, name: str, values: list[object]) -> list[float | None]:
        """Texts stand side by side. A few numbers each get a tick."""
        places: list[float | None] = [number_of(value) for value in values]
        if wordy := name in self._sheet.wordy:
            order = {text: index for index, text in enumerate(dict.fromkeys(map(brief, values)))}
            places = [order[brief(value)] for value in values]
        ticks = [
            (place, one_line(brief(value))[:14])
            for place, value in dict(zip(places, values, strict=True)).items()
            if place is not None
        ]
        step = math.ceil(len(ticks) / _MOST_TICKS) or 1
        self.canvas.getAxis("bottom").setTicks([ticks[::step]] if wordy or step == 1 else None)
        return places
