"""The Attention panel shows which tokens the selected token attended to, by layer and head."""

import math
from functools import partial

import numpy as np
from PySide6.QtCore import QEvent, QPointF, QRectF, Qt, Signal
from PySide6.QtGui import QColor, QHelpEvent, QMouseEvent, QPainter, QPaintEvent, QPen
from PySide6.QtWidgets import QToolTip, QWidget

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
    configure,
    plain_label,
    row,
    spinner,
    strip,
)

_QUERIES = ("From this token", "While predicting it")
_LEFT, _TOP = 6 * GAP, 4 * GAP  # of the map, for its labels


def _heat(theme: Theme, share: float) -> QColor:
    """By the square root, since most weights are small."""
    return tint(theme.colours.unlikely, 0.03 + 0.82 * math.sqrt(min(share, 1)))


class _HeadMap(QWidget):
    """A cell for each head of each layer that has attention. The labels along its edges pick a whole layer or head."""

    picked = Signal(int, int)  # These are a row and a head, counted from 1. 0 is all.

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        configure(self, accessibleName="Heads by layer")
        self.setFixedWidth(48 * GAP)
        self._theme = theme
        self.values = np.zeros((1, 1), np.float32)
        self.numbers = [1]  # Each row shows the layer with this number.
        self.chosen = self._pressed = 0, 0

    def cell(self, layer: int, head: int) -> QRectF:
        """The last layer is on top."""
        layers, heads = self.values.shape
        width, height = (self.width() - _LEFT - GAP) / heads, (self.height() - _TOP - 2) / layers
        left, top = _LEFT + max(head - 1, 0) * width, _TOP + (layers - layer if layer else 0) * height
        return QRectF(left, top, width if head else width * heads, height if layer else height * layers)

    def paintEvent(self, _: QPaintEvent) -> None:
        colours, (layers, heads) = self._theme.colours, self.values.shape
        with QPainter(self) as painter:
            for (layer, head), value in np.ndenumerate(self.values):
                box = self.cell(layer + 1, head + 1).toRect().adjusted(0, 0, -1, -1)
                painter.fillRect(box, _heat(self._theme, float(value)))
            font = self.font()
            font.setPointSizeF(0.8 * font.pointSizeF())
            painter.setFont(font)
            painter.setPen(QColor(colours.muted))
            one, centred = self.cell(1, 1), Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextDontClip
            for layer in range(layers, 0, -math.ceil(4 * GAP / max(one.height(), 1))):
                beside = QRectF(0, self.cell(layer, 1).top(), _LEFT, one.height())
                painter.drawText(beside, centred, str(self.numbers[layer - 1]))
            for head in range(1, heads + 1, math.ceil(4 * GAP / one.width())):
                painter.drawText(QRectF(self.cell(1, head).left(), 0, one.width(), _TOP), centred, str(head))
            if any(self.chosen):
                painter.setPen(QPen(QColor(colours.text), 1.5))
                painter.drawRect(self.cell(*self.chosen))

    def mousePressEvent(self, event: QMouseEvent) -> None:
        self._pressed = place = self._place(event.position())
        self.picked.emit(*((0, 0) if place == self.chosen else place))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if (place := self._place(event.position())) != self._pressed:
            self._pressed = place
            self.picked.emit(*place)

    def event(self, event: QEvent) -> bool:
        if isinstance(event, QHelpEvent) and all(place := self._place(QPointF(event.pos()))):
            value = percent(self.values.item(place[0] - 1, place[1] - 1))
            text = f"Layer {self.numbers[place[0] - 1]}, head {place[1]}: {value}"
            QToolTip.showText(event.globalPos(), text, self)
            return True
        return super().event(event)

    def _place(self, point: QPointF) -> tuple[int, int]:
        (layers, heads), one = self.values.shape, self.cell(1, 1)
        layer = layers - int((point.y() - _TOP) // one.height()) if point.y() >= _TOP else 0
        return min(max(layer, 0), layers), min(max(int((point.x() - _LEFT) // one.width()) + 1, 0), heads)


class AttentionPanel(Panel):
    title = "Attention"

    def __init__(self, hub: Hub, inspector: Inspector) -> None:
        super().__init__(hub)
        self._inspector = inspector
        self.inquiry: Inquiry[AttentionMap] = Inquiry(hub)
        self.weights = np.zeros(0, np.float32)  # of the chosen heads, for each token of the text
        self._shown_map: AttentionMap | None = None
        self._top = 1.0
        self.view = TokenView(hub, "Attention over the text", self._look)
        self.view.describe = lambda token: (
            f"{label(token.piece)}   {percent(self._weight(token))} of the attention"
        )
        self.map, self._caption = _HeadMap(hub.theme), ElidedLabel("muted")
        self.query = choices("Whose attention", _QUERIES, self.refresh)
        self.layer, self.head = choices("Layer", ["all"], self._weigh), spinner("Head", 0, 0, 0, zero="all")
        self._legend = ScaleLegend(partial(_heat, hub.theme))
        self._legend.setToolTip("The scale leaves out the first token, on which idle heads rest")
        layer_label, head_label = plain_label("Layer", "muted"), plain_label("Head", "muted")
        controls = strip(self.query, layer_label, self.layer, head_label, self.head, self._legend)
        controls.insertStretch(5)
        self._sheet = configure(QWidget(), objectName="sheet", accessibleName=self.title)
        self._sheet.setLayout(column(controls, row(self.map, self.view, spacing=0), strip(self._caption)))
        self.add_picture_tool()
        self.set_content(column(self._sheet))
        self.map.picked.connect(self._pick)
        self.view.hovered.connect(self._map_weights_on)
        self.head.valueChanged.connect(lambda _: self._weigh())

    def pictured(self) -> QWidget:
        return self._sheet

    def refresh(self) -> None:
        if not (token := self.hub.selection.token):
            self.inquiry.cancel()
            self.show_empty("Select a token to see which parts of the text the model looked at.")
            return
        predicting = self.query.currentIndex() == 1 and token.previous is not None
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
            self._offer_layers([layer + 1 for layer in attention_map.layers])
            self.head.setMaximum(attention_map.weights.shape[1])
            self._weigh()
            self._map_weights_on(None)

    def _offer_layers(self, numbers: list[int]) -> None:
        chosen, self.map.numbers = self.layer.currentText(), numbers
        self.layer.clear()
        self.layer.addItems(["all", *map(str, numbers)])
        self.layer.setCurrentText(chosen)

    def _pick(self, row: int, head: int) -> None:
        self.layer.setCurrentIndex(row)
        self.head.setValue(head)
        self._weigh()

    def _weigh(self) -> None:
        if attention_map := self._shown_map:
            self.map.chosen = chosen = self.layer.currentIndex(), int(self.head.value())
            layers, heads = (slice(each - 1, each) if each else slice(None) for each in chosen)
            self.weights = attention_map.weights[layers, heads].mean((0, 1))
            self._top = float(self.weights[1:].max(initial=0)) or 1.0
            self._legend.set_ends("0", percent(self._top))
            self.view.viewport().update()
            self.map.update()

    def _map_weights_on(self, token: Token | None) -> None:
        if attention_map := self._shown_map:
            place, weights = token and self.view.text.locate(token), attention_map.weights
            self.map.values = weights[..., place[1]] if place else weights[..., 1:].max(2, initial=0)
            what = f"weight on {label(token.piece)}" if token else "highest weight past the first token"
            model = attention_map.query.branch.pieces.model
            layers = "the attention layers" if model and model.states else "layers"
            self._caption.setText(f"The map has {layers} up and heads across, and shows each head's {what}")
            self.map.update()

    def _weight(self, token: Token) -> float:
        place = self.view.text.locate(token)
        return self.weights.item(place[1]) if place else 0.0

    def _look(self, token: Token) -> Look:
        share = min(self._weight(token) / self._top, 1)
        colour = _heat(self.hub.theme, share)
        shade = Shade(tint(colour, 1), 0.8 * colour.alphaF(), share if share > 0.05 else -1)
        return Look(token.kind, shade, token.special)
