"""What the model thought could come at the selected token."""

import math
from typing import NamedTuple

import pyqtgraph as pg
from PySide6.QtGui import QColor, QFontMetrics, QWheelEvent
from PySide6.QtWidgets import QScrollBar

from engine.protocol.values import RECORDED, Sampler
from workbench.state.branches import Token
from workbench.state.spelling import label, percent
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.theme import GAP, code_font, tint
from workbench.ui.widgets import ElidedLabel, column, configure, plain_label, row, single_shot

_LONGEST_LABEL = 16
_LIVE_MS = 300  # between redraws while following a run: faster is unreadable, and takes a core from the model


class Rival(NamedTuple):
    id: int
    probability: float
    sampler_probability: float | None
    masked: bool = False


def rivals(token: Token) -> list[Rival]:
    """The recorded candidates, likeliest first, and then the token itself if it is not among them."""
    if not (distribution := token.distribution):
        return []
    choice = token.choice
    chances = choice.sampler_probs if choice and choice.sampler else [None] * len(distribution.ids)
    masked = [bool(choice and token_id in choice.masked) for token_id in distribution.ids]
    found = [
        Rival(*entry) for entry in zip(distribution.ids, distribution.probs, chances, masked, strict=True)
    ]
    if choice and token.id not in distribution.ids:
        found.append(Rival(token.id, math.exp(choice.logprob), choice.sampler_prob))
    return found


def _describe(sampler: Sampler) -> str:
    off = Sampler()

    def changed(*names: str) -> list[str]:
        values = [
            (name, getattr(sampler, name)) for name in names if getattr(sampler, name) != getattr(off, name)
        ]
        return [f"{name.removesuffix('_penalty').replace('_', '-')} {value:g}" for name, value in values]

    parts = ["bias"] * bool(sampler.biased) + changed(
        "repetition_penalty", "frequency_penalty", "presence_penalty"
    )
    parts += [sampler.constraint.replace("_", " ")] if sampler.constraint else []
    if not sampler.temperature:
        return ", ".join([*parts, "greedy"])
    return ", ".join([*parts, f"T {sampler.temperature:g}", *changed("top_k", "top_p", "min_p", "typical_p")])


class _Chart(pg.PlotWidget):  # type: ignore[misc]
    def __init__(self, scroller: QScrollBar) -> None:
        super().__init__(enableMenu=False)
        self._scroller = scroller
        self.setAccessibleName("Chart of the distribution")
        self.setMouseEnabled(False, False)
        self.hideButtons()
        self.invertY()
        self.hideAxis("bottom")
        self.showAxis("right")
        for side in ("left", "right"):
            self.getAxis(side).setStyle(
                tickFont=code_font(),
                tickLength=0,
                tickAlpha=0,
                hideOverlappingLabels=False,
                textFillLimits=[(0, 9)],
            )
            self.getAxis(side).setPen(None)

    def wheelEvent(self, event: QWheelEvent) -> None:
        self._scroller.wheelEvent(event)


class DistributionPanel(Panel):
    title = "Distribution"

    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self.token: Token | None = None
        self.rivals: list[Rival] = []
        self._drawn: object = None
        self._rest = single_shot(self, _LIVE_MS, hub.touch)
        self._scroller = configure(QScrollBar(), accessibleName="Candidates")
        self.chart = _Chart(self._scroller)
        self.model_bars, self.sampler_bars, self._highlight = (
            pg.BarGraphItem(x0=0, y=[], width=[], height=1, pen=pg.mkPen(None)) for _ in range(3)
        )
        for item in (self._highlight, self.model_bars, self.sampler_bars):
            self.chart.addItem(item)
        self.summary, self._legend = ElidedLabel(), ElidedLabel("muted")
        self._columns = plain_label(role="muted")
        self._columns.setFont(code_font())
        self._columns.setContentsMargins(0, 0, 5 * GAP, 0)
        heading = row(self.summary, self._columns)
        heading.setStretch(0, 1)
        self.set_content(
            column(heading, row(self.chart, self._scroller, spacing=0), self._legend, margin=2, spacing=1)
        )
        self._scroller.valueChanged.connect(self._show_rows)
        self.chart.getViewBox().sigResized.connect(self._show_rows)

    def refresh(self) -> None:
        run, selected = self.hub.selection
        token = selected or (run.latest if run else None)
        if self._drawn == (drawn := (token, selected, self.hub.theme.colours)) and token:
            return
        if run and run.status == "running" and not selected:
            if self._rest.isActive():
                return
            self._rest.start()
        self._drawn, self.token, self.rivals = drawn, token, rivals(token) if token else []
        if token is None:
            self.show_empty("Select a generated token to see what else the model might have said.")
            return
        place = f"token {token.position}" + (f" · line {token.site.line}" if token.site else "")
        if token.distribution is None:
            self.show_empty(
                f"“{label(token.piece)}” was given to the model, not predicted by it. Select a coloured token.",
                place,
            )
            return
        self.show_content(
            f"{place} · entropy {token.distribution.entropy / math.log(2):.2f} bits"
            + " · latest" * (not selected)
        )
        self._draw(token)

    def _draw(self, token: Token) -> None:
        theme, choice = self.hub.theme, token.choice
        sampler = choice.sampler if choice else None
        ids, rows = [rival.id for rival in self.rivals], list(range(len(self.rivals)))
        chosen = ids.index(token.id) if token.id in ids else None
        if token.probability is None:
            self.summary.setText(f"{label(token.piece)} is not among the {RECORDED} likeliest tokens")
        else:
            rank = choice.rank if choice else (chosen or 0) + 1
            self.summary.setText(
                f"{label(token.piece)}   {percent(token.probability)}, rank {rank:,}, id {token.id}"
            )
        self._legend.setText(
            f"Thick bar: model · thin bar: sampler ({_describe(sampler)})"
            if sampler
            else "The model's probabilities"
        )

        self._columns.setText("model sampler" if sampler else "model")
        self.chart.setBackground(theme.colours.base)
        model = [rival.probability for rival in self.rivals]
        drawn = [rival.sampler_probability or 0 for rival in self.rivals]
        brushes = [tint(theme.colours.likely, 1 if index == chosen else 0.55) for index in rows]
        self.model_bars.setOpts(
            y=[index - 0.1 * bool(sampler) for index in rows], width=model, height=0.52, brushes=brushes
        )
        self.sampler_bars.setOpts(
            y=[index + 0.29 for index in rows], width=drawn, height=0.14, brush=QColor(theme.colours.muted)
        )
        marked = [] if chosen is None else [chosen]
        self._highlight.setOpts(y=marked, width=[1] * len(marked), brush=tint(theme.colours.accent, 0.1))
        self.chart.setXRange(0, 1, padding=0)

        names = [label(token.branch.pieces[token_id]) for token_id in ids]
        names = [name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…" for name in names]
        values = [self._values(rival) for rival in self.rivals]
        if chosen is not None:
            names[chosen] = "✓ " + names[chosen]
        metrics = QFontMetrics(code_font())
        for side, texts, least in (("left", names, 12), ("right", values, 0)):
            axis = self.chart.getAxis(side)
            axis.setTicks([list(enumerate(texts))])
            axis.setTextPen(theme.colours.text)
            axis.setWidth(max(map(metrics.horizontalAdvance, ["0" * least, *texts])) + 3 * GAP)
        self._show_rows()
        self._scroller.setValue((chosen or 0) - self._scroller.pageStep() + 1)  # no further than it takes

    @staticmethod
    def _values(rival: Rival) -> str:
        chance = rival.sampler_probability
        return f"{percent(rival.probability):>7}" + (
            ""
            if chance is None
            else f" {percent(chance) if chance else 'barred' if rival.masked else 'cut':>7}"
        )

    def _show_rows(self) -> None:
        fit = max(int(self.chart.getViewBox().height()) // (QFontMetrics(code_font()).height() + GAP), 1)
        self._scroller.setRange(0, max(len(self.rivals) - fit, 0))
        self._scroller.setPageStep(fit)
        first = self._scroller.value()
        self.chart.setYRange(first - 0.5, first + fit - 0.5, padding=0)
