"""The common style of charts.

Panels import their charts only when they first draw one. Importing pyqtgraph at once would make the window
take a third longer to start.
"""

import pyqtgraph as pg

from workbench.ui.style.theme import Colours, tint


def style_axes(plot: pg.PlotItem, colours: Colours) -> None:
    for side in ("left", "bottom"):
        plot.getAxis(side).setPen(tint(colours.muted, 0.6))
        plot.getAxis(side).setTextPen(colours.muted)


def plain_plot(plot: pg.PlotItem) -> pg.PlotItem:
    plot.setMenuEnabled(False)
    plot.setMouseEnabled(False, False)
    plot.hideButtons()
    for side in ("left", "bottom"):
        plot.getAxis(side).setStyle(maxTickLevel=0, tickLength=3)
        plot.getAxis(side).enableAutoSIPrefix(False)
    return plot
