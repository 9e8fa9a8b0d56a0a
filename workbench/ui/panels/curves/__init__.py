"""The Curves panel plots entropy, surprise and running perplexity along the selected token's context."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtGui import QKeyEvent

from workbench.figures.data import Axis, Chart, Figure, Series
from workbench.state.analysis.curves import NAMES, Curves, thinned
from workbench.state.spelling import counted, figure, label
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.widgets.basic import ElidedLabel, IconButton, column, single_shot, strip

if TYPE_CHECKING:
    from workbench.ui.panels.curves.canvas import Canvas

_LIVE_MS = 300
_MOST_EXPORTED = 4000  # A longer curve keeps only the extremes of each stretch.


class CurvesPanel(Panel):
    title = "Curves"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.curves, self.readout = Curves(), ElidedLabel()
        self._known = range(0)  # from the first position that has a value
        self._count = 0
        self._zoom: range | None = None
        self._drawn: object = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self.tools.append(
            IconButton(
                hub.theme,
                "arrow-expand-horizontal",
                "Show all (F). The wheel or W and S zoom",
                self._show_all,
            )
        )
        self._content = column(strip(self.readout))
        self.set_content(self._content)

    @cached_property
    def canvas(self) -> "Canvas":
        from workbench.ui.panels.curves.canvas import Canvas

        self._content.insertWidget(0, canvas := Canvas())
        canvas.picked.connect(self._pick)
        canvas.zoomed.connect(self._zoom_by)
        self.setFocusProxy(canvas)
        return canvas

    def figure(self) -> Figure | None:
        window, curves, charts = self._zoom or self._known, self.curves, []
        for name, values in zip(NAMES, (curves.entropy, curves.surprise, curves.perplexity), strict=True):
            xs, ys = thinned(values, window.start, window.stop, _MOST_EXPORTED)
            # The first few values of the perplexity can dwarf the rest.
            steep = values is curves.perplexity and np.fmax.reduce(ys) > 30 * np.fmin.reduce(ys)
            y = Axis(name, log=True) if steep else Axis(name, 0)
            charts.append(Chart([Series(xs, ys)], Axis("Position of the token"), y))
        return charts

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
        canvas = self.canvas  # It must exist before the content shows, in case it has to take the focus.
        self.show_content(
            f"#{run.number} · context {tip.branch.number} · {counted(self._count, 'token')} with a probability"
        )
        if token and self._zoom and token.position not in self._zoom:
            self._zoom = self._window(token.position - len(self._zoom) // 2, len(self._zoom))
        if self._drawn != (drawn := (self._zoom, self.hub.theme.colours)):
            self._drawn = drawn
            canvas.restyle(self.hub.theme.colours)
            canvas.draw(curves, self._zoom or self._known, self.hub.theme.run_colour(run.number))
        shown = token if token and token in curves.trail else tip
        for cursor in canvas.cursors:
            cursor.setVisible(shown is token)
            cursor.setPos(shown.position)
        facts = [
            template.format(value)
            for template, curve in (
                ("entropy {} bits", curves.entropy),
                ("surprise {} bits", curves.surprise),
                ("perplexity {}", curves.perplexity),
            )
            if (value := figure(curve[shown.position]))
        ]
        self.readout.setText(" · ".join([f"{label(shown.piece)}   token {shown.position:,}", *facts]))

    def keyPressEvent(self, event: QKeyEvent) -> None:
        key, known, token = Qt.Key(event.key()), self._known, self.hub.selection.token
        page = max(len(self._zoom or known) // 10, 1)
        steps = {
            Qt.Key.Key_Left: -1,
            Qt.Key.Key_Right: 1,
            Qt.Key.Key_PageUp: -page,
            Qt.Key.Key_PageDown: page,
            Qt.Key.Key_Home: -known.stop,
            Qt.Key.Key_End: known.stop,
        }
        if not (known and self.currentIndex()):
            super().keyPressEvent(event)
        elif step := steps.get(key):
            here = token.position if token else known.start - 1 if step > 0 else known.stop
            self._pick(min(max(here + step, known.start), known[-1]))
        elif key in (Qt.Key.Key_W, Qt.Key.Key_S):
            self._zoom_by(token.position if token else known[-1], 0.7 if key == Qt.Key.Key_W else 1 / 0.7)
        elif key == Qt.Key.Key_F:
            self._show_all()
        else:
            super().keyPressEvent(event)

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
