"""Draws the legends that explain the colours and styles of tokens."""

from collections.abc import Callable

from PySide6.QtCore import QRect, QSize
from PySide6.QtGui import QColor, QLinearGradient, QPainter, QPaintEvent
from PySide6.QtWidgets import QSizePolicy, QWidget

from workbench.state.analysis.colour_scales import Scale, scale_of
from workbench.state.session.run_state import RunState
from workbench.state.tokens.branches import Token
from workbench.ui.hub import Hub
from workbench.ui.style.theme import GAP, Theme, code_font
from workbench.ui.text.token_painter import Chips, Look, Shade, shade_of
from workbench.ui.widgets.basic import configure, plain_label, row


class _Gradient(QWidget):
    def __init__(self, colour: Callable[[float], QColor]) -> None:
        super().__init__()
        self._colour = colour
        self.setFixedSize(16 * GAP, 2 * GAP)

    def paintEvent(self, _: QPaintEvent) -> None:
        gradient = QLinearGradient(0, 0, self.width(), 0)
        for stop in range(9):
            gradient.setColorAt(stop / 8, self._colour(stop / 8))
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), gradient)


class ScaleLegend(QWidget):
    def __init__(self, colour: Callable[[float], QColor]) -> None:
        super().__init__()
        configure(self, accessibleName="Colour scale")
        self.low, self.high = plain_label(role="muted"), plain_label(role="muted")
        self.setLayout(row(self.low, _Gradient(colour), self.high, spacing=1))

    def set_ends(self, low: str, high: str) -> None:
        self.low.setText(low)
        self.high.setText(high)


class Colouring(ScaleLegend):
    """Colours tokens by the measure that the user has chosen for the whole window, and is its legend."""

    def __init__(self, hub: Hub, named: bool = True) -> None:
        """With `named`, the legend begins with the measure's name."""
        super().__init__(hub.theme.probability_colour)
        self._hub, self._named = hub, named
        self._scale: Scale | None = None

    def follow(self, run: RunState) -> None:
        self._scale = scale = scale_of(self._hub.settings.colour_by, run)
        self.set_ends(f"{scale.name}: " * self._named + scale.low, scale.high)

    def shade(self, token: Token) -> Shade | None:
        scale = self._scale
        return shade_of(self._hub.theme, scale.level(token), scale.steep) if scale else None


class KindLegend(QWidget):
    """A sample of each kind of token, drawn as the text draws it."""

    def __init__(self, theme: Theme) -> None:
        super().__init__()
        tip = "Forced: given by the program, or the only token that its constraint allowed.\nHidden: out of sight of attention."
        configure(self, accessibleName="Kinds of token", toolTip=tip)
        font = code_font()
        font.setPointSizeF(0.85 * font.pointSizeF())
        self._theme, self._chips = theme, Chips(theme, font)
        self._extras: dict[str, Look] = {}
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)

    def show_extras(
        self, yours: bool, past: bool, steered: bool, patched: bool, reused: bool, departs: bool
    ) -> None:
        """The rare kinds come first, while there are any."""
        extras = {"yours": Look("generated", yours=True)} if yours else {}
        extras |= {"to come": Look("generated", ahead=True)} if past else {}
        extras |= {"steered": Look("generated", steered=True)} if steered else {}
        extras |= {"patched": Look("prompt", patched=True)} if patched else {}
        extras |= {"reused": Look("prompt", reused=True)} if reused else {}
        extras |= {"cache miss": Look("prompt", departs=True)} if departs else {}
        if extras != self._extras:
            self._extras = extras
            self.update()

    def sizeHint(self) -> QSize:
        return QSize(0, self._chips.height)

    def paintEvent(self, _: QPaintEvent) -> None:
        likely, left = shade_of(self._theme, 0.9), 0
        samples = {
            **self._extras,
            "prompt": Look("prompt"),
            "template": Look("template"),
            "generated": Look("generated", likely),
            "forced": Look("forced"),
            "hidden": Look("generated", pale=True),
            "removed": Look("generated", struck=True),
        }
        with QPainter(self) as painter:
            for name, look in samples.items():
                width = self._chips.width(parts := ((name, False),))
                if left + width > self.width():
                    break
                self._chips.paint(painter, parts, QRect(left, 0, width, self.height()), look)
                left += width + 2 * GAP
