"""Compares two models of one vocabulary on one text, by KL divergence and by each one's top token."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean

from PySide6.QtWidgets import QComboBox, QMenu, QWidget

from engine.protocol.examination import Divergence
from workbench.figures.data import ColourBar, ColouredText, Figure, Passage
from workbench.state.analysis.run_captions import model_title
from workbench.state.analysis.token_figures import spans_of
from workbench.state.analysis.token_path import Trail
from workbench.state.spelling import bits, counted, figure, label, percent
from workbench.state.tokens.branches import Token, probability_of
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import number_column, text_column
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry, Remedy
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.text.menu import add_token_entries, offer_row_menu
from workbench.ui.text.token_painter import Look, shade_of
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Text
from workbench.ui.widgets.basic import (
    ElidedLabel,
    IconButton,
    button,
    column,
    configure,
    plain_label,
    row,
    strip,
)
from workbench.ui.widgets.files import GGUF_FILES, choose_for_engine
from workbench.ui.widgets.table import Column, Table

Row = tuple[Token, Divergence]

_LEAST, _MOST = -4, 0  # the colours span these powers of ten, in bits


def _best(side: int, entry: Row) -> str:
    return label(entry[0].branch.pieces[entry[1].best[side]])


def _chance(side: int, entry: Row) -> float:
    return probability_of(entry[1].logprobs[side])


def _favourites(entry: Row) -> str:
    return "=" if len(set(entry[1].best)) == 1 else f"{_best(0, entry)} ≠ {_best(1, entry)}"


def _power(found: Divergence) -> float:
    return math.log10(min(max(bits(found.kl), 10**_LEAST), 10**_MOST))


def _kl(nats: float) -> str:
    return figure(bits(nats), 4)


_COLUMNS: list[Column[Row]] = [
    number_column("At", "The token's position", lambda each: each[0].position, str, 4, spare=3),
    text_column("Token", "Of the text", lambda each: label(each[0].piece), 9, grows=True),
    number_column("KL", "KL(run's model ‖ other), in bits", lambda each: each[1].kl, _kl, 7),
    number_column(
        "Ours", "The token's probability under the run's model", partial(_chance, 0), percent, 6, spare=1
    ),
    number_column("Other", "And under the other model", partial(_chance, 1), percent, 6, spare=1),
    text_column("Top-1", "= where both have the same favourite", _favourites, 10, grows=True),
]


class TwoModels(QWidget):
    def __init__(self, hub: Hub, link: EngineLink, inspector: Inspector) -> None:
        super().__init__()
        self._link, self._inspector = link, inspector
        configure(self, accessibleName="Two models")
        self._hub = hub
        self.inquiry: Inquiry[dict[Token, Divergence]] = Inquiry(hub)
        self.found: dict[Token, Divergence] = {}
        self._text, self._names, self._asked = Text(), "", (Text(), "")
        self._listed: list[str] = []
        self.source = configure(QComboBox(), editable=True, accessibleName="The other model")
        self.source.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        if field := self.source.lineEdit():
            field.setPlaceholderText("A GGUF file, a folder or owner/repo:QUANT")
            field.returnPressed.connect(self.start)
        self.browse = browse = IconButton(
            hub.theme, "folder-open-outline", "Choose a GGUF file", lambda: hub.spawn(self._browse())
        )
        self.start_button = button(
            "Compare", "Load it beside the run's model, and run the selected context under both", self.start
        )
        self.remedy = Remedy(self.inquiry)
        self.view = TokenView(hub, "The text, coloured by KL divergence", self._look)
        self.view.describe = self._describe
        self.table = Table(hub.theme, "Divergence by token", _COLUMNS)
        self.table.is_marked = lambda entry: entry[0] is hub.selection.token
        self.table.picked_row.connect(lambda entry: hub.select_token(entry[0]))
        self.table.moved_to_row.connect(lambda entry: hub.select_token(entry[0]))
        offer_row_menu(self.table, self._fill_menu)
        self.summary, legend = plain_label(wrap=True), ScaleLegend(hub.theme.probability_colour)
        legend.set_ends(f"KL {10**_MOST}+ bits", f"{10**_LEAST:g}")
        key = ElidedLabel("muted")
        key.setText("Line on top: top-1 differs")
        heading = strip(plain_label("Other model", "muted"), self.source, browse, self.start_button)
        halves = row(column(self.view, strip(legend, key)), self.table, spacing=0)
        footing = strip(self.summary, self.remedy)
        heading.setStretch(1, 1)
        footing.setStretch(0, 1)
        halves.setStretch(0, 1)
        halves.setStretch(1, 1)
        self.setLayout(layout := column(heading, halves, footing))
        layout.setStretch(1, 1)

    def start(self) -> None:
        """Or give up."""
        busy, tip, source = self.inquiry.busy, self._hub.tip, self.source.currentText().strip()
        self.inquiry.cancel()
        if tip and source and not busy:
            (trail := Trail()).follow(tip)
            model = tip.branch.pieces.model
            ours = model_title(model) if model else "unknown"
            names = f"#{tip.branch.run.number} · Ours: {ours} · Other: {Path(source).name}"
            self._asked = Text(trail.tokens), names
            self.inquiry.ask(tip, partial(self._inspector.contrast, trail.tokens, source))
        self._hub.touch()

    def figure(self) -> Figure | None:
        if not self.found:
            return None
        spans = spans_of(
            self._text.sections[0].tokens,
            lambda token: _power(self.found[token]) if token in self.found else None,
        )
        ticks = [(power, f"{10**power:g}" + "+" * (power == _MOST)) for power in range(_LEAST, _MOST + 1, 2)]
        colours = ColourBar("KL divergence, bits", "amount", _LEAST, _MOST, ticks)
        return [ColouredText([Passage(spans)], colours, f"{self._names} · {self._summary()}")]

    def refresh(self) -> str:
        inquiry, problem = self.inquiry, self.inquiry.problem
        self._list_sources()
        if inquiry.answer is not None and inquiry.answer is not self.found:
            self.found, (self._text, self._names) = inquiry.answer, self._asked
            self.table.show_rows(list(self.found.items()))
        self.view.show_text(self._text)
        self.table.viewport().update()
        self.start_button.setText("Cancel" if inquiry.busy else "Compare")
        self.remedy.refresh()
        refusal = self._link.refusal("load a second model")
        for control in (self.source, self.browse, self.start_button):
            control.setEnabled(not refusal)
        state = str(problem) if problem else "Comparing…" if inquiry.busy else self._summary()
        self.summary.setText(refusal or state)
        return self._names

    def _fill_menu(self, menu: QMenu, entry: Row) -> None:
        self._hub.select_token(entry[0])
        add_token_entries(self._hub, menu)

    def _summary(self) -> str:
        if not (found := self.found.values()):
            return "Name another model or quantization with the same vocabulary, and press Compare."
        agreed = sum(each.best[0] == each.best[1] for each in found)
        divergences = [bits(each.kl) for each in found]
        return (
            f"Top-1 agrees on {agreed:,} of {counted(len(found), 'token')} ({percent(agreed / len(found))}) · "
            f"mean KL {figure(fmean(divergences), 4)} bits · highest {figure(max(divergences), 4)}"
        )

    def _list_sources(self) -> None:
        models, typed = self._inspector.models, self.source.currentText()
        known = list(dict.fromkeys([*(model.source for model in models.stored), *models.recent]))
        if known != self._listed:
            self._listed = known
            self.source.clear()
            self.source.addItems(known)
            self.source.setEditText(typed)

    async def _browse(self) -> None:
        if name := await choose_for_engine(self._hub, self, "Choose the other model", GGUF_FILES):
            self.source.setEditText(name)

    def _look(self, token: Token) -> Look:
        if not (found := self.found.get(token)):
            return Look(token.kind, special=token.special)
        shade = shade_of(self._hub.theme, (_MOST - _power(found)) / (_MOST - _LEAST))
        return Look(token.kind, shade, token.special, flagged=found.best[0] != found.best[1])

    def _describe(self, token: Token) -> str:
        if not (found := self.found.get(token)):
            return label(token.piece)
        entry = token, found
        sides = [
            f"{name}: {percent(_chance(side, entry))}, favours {_best(side, entry)}"
            for side, name in enumerate(("Ours", "Other"))
        ]
        return "\n".join([f"{label(token.piece)}   KL {_kl(found.kl)} bits", *sides])
