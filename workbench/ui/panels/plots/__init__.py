"""The Plots panel draws the selected run's curves. Each has its own chart, since their scales differ."""

import weakref
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent, QResizeEvent
from PySide6.QtWidgets import QGridLayout, QScrollArea, QWidget

from workbench.figures.data import Axis, Figure, Series
from workbench.figures.data import Chart as FigureChart
from workbench.state.session.plots import MOST_CURVES
from workbench.state.session.run_state import RunState
from workbench.state.spelling import counted
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.style.theme import GAP
from workbench.ui.widgets.basic import column, configure, single_shot

if TYPE_CHECKING:
    from workbench.ui.panels.plots.chart import Chart

_NARROWEST = 70 * GAP  # of a chart beside another
_LIVE_MS = 200  # between redraws while a run goes on
_STEP_KEYS = Qt.Key.Key_Left, Qt.Key.Key_Right, Qt.Key.Key_Home, Qt.Key.Key_End


class _Scroller(QScrollArea):
    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in _STEP_KEYS:
            event.ignore()  # The panel moves along the curves with these.
        else:
            super().keyPressEvent(event)


class PlotsPanel(Panel):
    title = "Plots"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.charts: list[Chart] = []  # reused from run to run; the spare ones are hidden
        self._announced: weakref.WeakSet[RunState] = weakref.WeakSet()
        self._shape = 0, 0  # how many charts are showing, and in how many columns
        self._drawn: tuple[object, ...] = ()
        self._pointer: float | None = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        sheet = configure(QWidget(), objectName="sheet")
        self._grid = QGridLayout(sheet)
        self._grid.setContentsMargins(*[GAP] * 4)
        self._grid.setSpacing(GAP)
        scroller = configure(_Scroller(widgetResizable=True), accessibleName="Charts")
        scroller.setWidget(sheet)
        self._sheet = sheet
        self.set_content(column(scroller))
        hub.changed.connect(self._announce)

    def figure(self) -> Figure | None:
        run, charts = self.hub.selection.run, []
        for curve in run.plots.curves.values() if run else ():
            if points := curve.points():
                xs, ys = zip(*points, strict=True)
                charts.append(FigureChart([Series(xs, ys)], Axis("Step"), Axis(curve.name)))
        return charts

    def refresh(self) -> None:
        run, theme = self.hub.selection.run, self.hub.theme
        if not (run and run.plots.curves):
            self.show_empty("A run that calls inferlet.plot(name, value) draws its curves here.")
            return
        curves = list(run.plots.curves.values())
        self._arrange(len(curves))
        look = run.number, len(curves), theme.colours, sum(curve.count + curve.skipped for curve in curves)
        if self._drawn != look:
            if run.live and self._rest.isActive() and self._drawn[:3] == look[:3]:
                return
            self._drawn = look
            self._rest.start()
            for number, (chart, curve) in enumerate(zip(self.charts, curves, strict=False), run.number):
                chart.draw(curve, theme.run_colour(number), theme.colours)
        what = f"the first {MOST_CURVES} curves" if run.plots.overflowed else counted(len(curves), "curve")
        self.show_content(f"#{run.number} · {what}")

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._arrange(self._shape[0])

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Reads every curve at the previous or next step, as pointing does. Shift moves ten steps."""
        key, pointer = event.key(), self._pointer
        steps = sorted({step for chart in self.charts[: self._shape[0]] for step in chart.steps})
        if key == Qt.Key.Key_Escape and pointer is not None:
            self._point_at(None)
        elif key in _STEP_KEYS and steps:
            count = 10 if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else 1
            here = steps[-1] if pointer is None else pointer
            before, after = bisect_left(steps, here) - count, bisect_right(steps, here) + count - 1
            index = (before, after, 0, len(steps))[_STEP_KEYS.index(key)]
            self._point_at(steps[min(max(index, 0), len(steps) - 1)])
        else:
            super().keyPressEvent(event)

    def _announce(self) -> None:
        """Once for each run, so that a user who closes the panel is not overruled."""
        run = self.hub.selection.run
        if run and run.plots.curves and run not in self._announced:
            self._announced.add(run)
            self.wanted.emit()

    def _arrange(self, count: int) -> None:
        columns = max(min(self.width() // _NARROWEST, count), 1)
        if self._shape == (count, columns):
            return
        self._shape = count, columns
        while len(self.charts) < count:
            from workbench.ui.panels.plots.chart import Chart

            self.charts.append(chart := Chart())
            chart.canvas.pointed.connect(self._point_at)
        for index, chart in enumerate(self.charts):
            self._grid.removeWidget(chart)
            if index < count:
                self._grid.addWidget(chart, *divmod(index, columns))
            chart.setVisible(index < count)
        for index in range(self._grid.columnCount()):
            self._grid.setColumnStretch(index, index < columns)

    def _point_at(self, x: float | None) -> None:
        self._pointer = x
        for chart in self.charts:
            chart.point_at(x)
