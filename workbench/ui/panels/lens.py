"""The Lens panel shows the logit lens: what each layer would have predicted at the selected token."""

from functools import partial
from typing import NamedTuple

from PySide6.QtGui import QColor

from engine.protocol.values import Choice
from workbench.figures.data import ColourBar, Figure, HeatMap
from workbench.state.spelling import bits, figure, label, percent
from workbench.state.tokens.branches import Token, probability_of
from workbench.ui.hub import Hub
from workbench.ui.panels.columns import count_column, number_column
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import Inspector
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.style.theme import tint
from workbench.ui.widgets.basic import column
from workbench.ui.widgets.table import Column, Table

_PLACES = ("1st", "2nd", "3rd", "4th", "5th")


class LensRow(NamedTuple):
    number: int
    choice: Choice
    token: Token


def _entropy(row: LensRow) -> float:
    return bits(row.choice.distribution.entropy)


class LensPanel(Panel):
    title = "Lens"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector = inspector
        self.inquiry: Inquiry[list[Choice]] = Inquiry(hub)
        self._shown: object = None
        columns: list[Column[LensRow]] = [
            number_column(
                "Layer", "Its output goes through the final norm and head", lambda row: row.number, str, 3
            ),
            Column(
                "This token",
                "The layer's probability for the selected token",
                lambda row: percent(probability_of(row.choice.logprob)),
                9,
                lambda row: row.choice.logprob,
                lambda row: (probability_of(row.choice.logprob), tint(hub.theme.colours.likely, 0.6)),
            ),
            count_column("Rank", "Of the selected token", lambda row: row.choice.rank),
            number_column("Entropy", "In bits", _entropy, figure, 5, spare=2),
        ]
        tip = "The layer's likeliest tokens"
        for place, title in enumerate(_PLACES):
            text, bar = partial(self._prediction, place), partial(self._bar, place)
            spare = max(2 * place - 1, 0)
            columns.append(Column(title, tip, text, 16, bar=bar, grows=True, words=True, spare=spare))
        self.table = Table(hub.theme, "Logit lens", columns)
        self.set_content(column(self.table))

    def figure(self) -> Figure | None:
        if not (rows := sorted(self.table.rows, key=lambda row: row.number)):
            return None
        token, count = rows[0].token, len(_PLACES)
        values, texts = [], []
        for _, choice, _ in rows:
            top = choice.distribution
            values.append([probability_of(choice.logprob), *top.probs[:count]])
            names = [label(token.branch.pieces[each]) for each in top.ids[:count]]
            texts.append([f"rank {choice.rank:,}", *names])
        name, colours = f"“{label(token.piece)}”", ColourBar("Probability", low=0, high=1)
        across = "The selected token, and the layer's likeliest tokens"
        labels = [name, *_PLACES], [str(row.number) for row in rows]
        return [HeatMap(values, across, "Layer", colours, *labels, f"Logit lens at {name}", True, texts)]

    def refresh(self) -> None:
        if not (token := self.hub.selection.token):
            self.inquiry.cancel()
            self.show_empty(
                "Select a token to see what each layer of the model would have said in its place."
            )
            return
        self.inquiry.ask(token, partial(self._inspector.lens, token))
        if (layers := self.inquiry.answer) is None:
            self.show_wait(self.inquiry)
            return
        if layers is not self._shown:
            self._shown = layers
            rows = [LensRow(number, choice, token) for number, choice in enumerate(layers)]
            self.table.show_rows(rows[::-1])
        first = 1 + max((number for number, choice in enumerate(layers) if choice.rank > 1), default=-1)
        lead = f"leads from layer {first} on" if first < len(layers) else f"ends at rank {layers[-1].rank:,}"
        self.show_content(f"{label(token.piece)} {lead} · computed again")

    @staticmethod
    def _prediction(place: int, row: LensRow) -> str:
        top = row.choice.distribution
        name = label(row.token.branch.pieces[top.ids[place]])
        return f"{percent(top.probs[place]):>6} {name}{' ✓' * (top.ids[place] == row.token.id)}"

    def _bar(self, place: int, row: LensRow) -> tuple[float, QColor]:
        top, colours = row.choice.distribution, self.hub.theme.colours
        colour = tint(colours.likely, 0.45) if top.ids[place] == row.token.id else tint(colours.muted, 0.25)
        return top.probs[place], colour
