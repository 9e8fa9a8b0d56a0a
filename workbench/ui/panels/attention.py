"""The Attention panel shows which tokens the selected token attended to, by layer and head."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QKeyEvent

from workbench.figures.data import ColourBar, ColouredText, Figure, HeatMap, Passage
from workbench.state.analysis.token_figures import spans_of
from workbench.state.spelling import counted, label, percent
from workbench.state.tokens.branches import Token
from workbench.ui.hub import Hub
from workbench.ui.panels.panel import Panel
from workbench.ui.services.inspector import AttentionMap, Inspector
from workbench.ui.services.pending_query import Inquiry
from workbench.ui.style.theme import GAP, Theme, tint
from workbench.ui.text.legend import ScaleLegend
from workbench.ui.text.token_painter import Look, Shade
from workbench.ui.text.view import TokenView
from workbench.ui.text.wrapping import Text
from workbench.ui.widgets.basic import (
    ElidedLabel,
    choices,
    column,
    plain_label,
    row,
    spinner,
    strip,
)
from workbench.ui.widgets.cell_map import ALL, CellMap, Place

_QUERIES = ("While predicting it", "From this token")
_POINTING_STEPS = {",": -1, ".": 1}


def _heat(theme: Theme, share: float) -> QColor:
    """By the square root, since most weights are small."""
    return tint(theme.colours.unlikely, 0.03 + 0.82 * math.sqrt(min(share, 1)))


def _highest(attention: AttentionMap) -> NDArray[np.float32]:
    """Returns each head's highest weight. The first token is left out, because idle heads rest on it."""
    return np.asarray(attention.weights[..., 1:].max(2, initial=0))


class AttentionPanel(Panel):
    title = "Attention"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector = inspector
        self.inquiry: Inquiry[AttentionMap] = Inquiry(hub)
        self.weights = np.zeros(0, np.float32)  # of the chosen heads, for each token of the text
        self._shown_map: AttentionMap | None = None
        self._pointed: Token | None = None
        self._top = 1.0
        self.view = TokenView(hub, "Attention over the text", self._look)
        self.view.describe = lambda token: (
            f"{label(token.piece)}   {percent(self._weight(token))} of the attention"
        )
        self.map = CellMap(hub.theme, "Heads by layer", partial(_heat, hub.theme), lines=True)
        self.map.setFixedWidth(52 * GAP)
        self.map.describe = self._describe_head
        self._caption = ElidedLabel("muted")
        self.query = choices("Whose attention", _QUERIES, self.refresh)
        self.layer, self.head = (
            choices("Layer", ["all"], self._weigh),
            spinner("Head", ALL, ALL, ALL, zero="all"),
        )
        self._legend = ScaleLegend(partial(_heat, hub.theme))
        self._legend.setToolTip("The scale leaves out the first token, on which idle heads rest")
        layer_label, head_label = plain_label("Layer", "muted"), plain_label("Head", "muted")
        controls = strip(self.query, layer_label, self.layer, head_label, self.head, self._legend)
        controls.insertStretch(5)
        self.set_content(column(controls, row(self.map, self.view, spacing=0), strip(self._caption)))
        self.setFocusProxy(self.map)
        self.map.moved.connect(self._pick)
        self.view.hovered.connect(self._map_weights_on)
        self.head.valueChanged.connect(lambda _: self._weigh())

    def figure(self) -> Figure | None:
        if not (shown := self._shown_map):
            return None
        (place, head), layers = self.map.chosen, list(map(str, shown.layers))
        layer = "all layers" if place == ALL else f"layer {layers[place]}"
        heads = f"{layer}, " + ("all heads" if head == ALL else f"head {head}")
        # The query saw all these tokens, even if its context has hidden or removed them since.
        spans = [
            span._replace(style="plain") if span.style in ("hidden", "removed") else span
            for span in spans_of(shown.tokens, self._weight)
        ]
        weight = ColourBar(
            ("Mean weight" if ALL in (place, head) else "Weight") + " of the token", high=self._top
        )
        highest = ColourBar("Highest weight past the first token", low=0, high=1)
        return [
            ColouredText([Passage(spans)], weight, f"Attention from “{label(shown.query.piece)}”: {heads}"),
            HeatMap(_highest(shown), "Head", "Layer", highest, y_labels=layers, rising=True),
        ]

    def refresh(self) -> None:
        if not (token := self.hub.selection.token):
            self.inquiry.cancel()
            self.show_empty("Select a token to see which parts of the text the model looked at.")
            return
        predicting = self.query.currentIndex() == 0 and token.previous is not None
        self.inquiry.ask((token, predicting), partial(self._inspector.attention_map, token, predicting))
        if (attention_map := self.inquiry.answer) is None:
            self.show_wait(self.inquiry)
            return
        tokens = counted(len(attention_map.tokens), "token")
        self.show_content(f"from “{label(attention_map.query.piece)}” over {tokens} · computed again")
        if attention_map is not self._shown_map:
            self._shown_map, self.weights = attention_map, attention_map.weights[0, 0]
            self.view.show_text(Text(attention_map.tokens))
            self.view.reveal(self.view.flow.rows - 1)
            self._offer_layers(attention_map.layers)
            self.head.setMaximum(attention_map.weights.shape[1] - 1)
            self._weigh()
            self._map_weights_on(None)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        """Comma and full stop point at the tokens in turn. The arrows would select another token to ask about."""
        tokens = self._shown_map.tokens if self._shown_map and self.currentIndex() else []
        place = self._pointed and self.view.text.locate(self._pointed)
        if tokens and (step := _POINTING_STEPS.get(event.text())):
            index = min(max((place[1] if place else len(tokens)) + step, 0), len(tokens) - 1)
            self._map_weights_on(tokens[index])
        elif place and event.key() == Qt.Key.Key_Escape:
            self._map_weights_on(None)
        else:
            super().keyPressEvent(event)

    def _offer_layers(self, numbers: list[int]) -> None:
        chosen = self.layer.currentText()
        self.layer.clear()
        self.layer.addItems(["all", *map(str, numbers)])
        self.layer.setCurrentText(chosen)

    def _describe_head(self, place: Place) -> str:
        return f"Head {self.map.rows[place[0]]}.{place[1]}: {percent(self.map.values.item(place))}"

    def _pick(self) -> None:
        row, head = self.map.chosen
        self.layer.setCurrentIndex(row + 1)
        self.head.setValue(head)
        self._weigh()

    def _weigh(self) -> None:
        if attention_map := self._shown_map:
            self.map.chosen = chosen = self.layer.currentIndex() - 1, int(self.head.value())
            layers, heads = (slice(None) if each == ALL else slice(each, each + 1) for each in chosen)
            self.weights = attention_map.weights[layers, heads].mean((0, 1))
            self._top = float(self.weights[1:].max(initial=0)) or 1.0
            self._legend.set_ends("0", percent(self._top))
            self.view.viewport().update()
            self.map.update()

    def _map_weights_on(self, token: Token | None) -> None:
        self._pointed = token
        if attention_map := self._shown_map:
            place, weights = token and self.view.text.locate(token), attention_map.weights
            values = weights[..., place[1]] if place else _highest(attention_map)
            heads = list(map(str, range(values.shape[1])))
            self.map.show_values(values, list(map(str, attention_map.layers)), heads, "Head")
            what = f"weight on {label(token.piece)}" if token else "highest weight past the first token"
            model = attention_map.query.branch.pieces.model
            layers = "has only the attention layers, and " * bool(model and model.states)
            self._caption.setText(f"The map {layers}shows each head's {what}")

    def _weight(self, token: Token) -> float:
        place = self.view.text.locate(token)
        return self.weights.item(place[1]) if place else 0.0

    def _look(self, token: Token) -> Look:
        share = min(self._weight(token) / self._top, 1)
        colour = _heat(self.hub.theme, share)
        shade = Shade(tint(colour, 1), 0.8 * colour.alphaF(), share if share > 0.05 else -1)
        return Look(token.kind, shade, token.special)
