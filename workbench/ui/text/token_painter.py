"""Measures and draws one token."""

import functools
import string
from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRect, QRectF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetrics, QPainter, QPainterPath, QPen

from workbench.reading_order import visual_order
from workbench.state.colours import level_opacity
from workbench.state.tokens.branches import Kind, Token
from workbench.state.tokens.descriptions import Stretches, stretches
from workbench.state.tokens.reuse import finds_empty_cache
from workbench.ui.style.theme import GAP, Theme, code_font, ink, tint
from workbench.ui.text.joining import Parts, ShapedWord, Slice, spell_row

_HIDDEN_OPACITY = 0.35
_PADDING = 1  # inside a token, on each side, and between tokens
_FIRST_UPRIGHT = "\u0530"  # slanted fonts often lack the scripts from here on
_MIRRORED = str.maketrans("()[]{}<>", ")(][}{><")


class Shade(NamedTuple):
    """The bar's length repeats what the colour says."""

    colour: QColor
    opacity: float
    bar: float


class Look(NamedTuple):
    kind: Kind
    shade: Shade | None = None
    special: bool = False
    struck: bool = False
    pale: bool = False
    flagged: bool = False  # a corner is marked
    yours: bool = False  # the user forced it
    steered: bool = False  # a vector was added to some layer
    patched: bool = False  # some of its activations were replaced
    ahead: bool = False  # it is yet to come, at the moment of the past that is shown
    reused: bool = False  # its KV came from the prefix cache
    departs: bool = False  # the prefix cache failed here


class Chip(NamedTuple):
    """A token of a row, with its parts from left to right. Its width includes the gap after it."""

    offset: int  # This is the token's index in the row.
    parts: Parts
    width: int


def shade_of(theme: Theme, level: float | None, steep: bool = False) -> Shade | None:
    if level is None:
        return None
    return Shade(theme.probability_colour(level), level_opacity(level, steep), level)


def shares_nothing(token: Token) -> bool:
    """Returns whether the prefix cache missed here only because it holds unrelated prompts."""
    before = token.previous
    return token.miss == "token" and (not before or (before.special and not before.position))


def marks_miss(token: Token) -> bool:
    return bool(token.miss) and not (finds_empty_cache(token) or shares_nothing(token))


def look_of(token: Token, shade: Shade | None) -> Look:
    return Look(
        *(token.kind, shade, token.special, token.rewound, token.hidden),
        yours=token.yours,
        steered=bool(token.steering),
        patched=bool(token.patches),
        reused=token.reused,
        departs=marks_miss(token),
    )


class Chips:
    def __init__(self, theme: Theme, font: QFont | None = None) -> None:
        self._theme = theme
        self._font = font or code_font()
        self._slanted, self._small = QFont(self._font), QFont(self._font)
        self._slanted.setItalic(True)
        self._small.setPointSizeF(0.72 * self._font.pointSizeF())
        metrics = [QFontMetrics(self._font), QFontMetrics(self._small)]
        self.height = metrics[0].height() + GAP + 1
        self._baseline = GAP // 2 + metrics[0].ascent()
        self._advance = functools.lru_cache(16384)(
            lambda text, mark: metrics[_is_code(text, mark)].horizontalAdvance(text)
        )
        self._word = functools.lru_cache(4096)(functools.partial(ShapedWord, self._font))
        self.width = functools.lru_cache(16384)(self._width)

    def arrange(self, tokens: Sequence[Token]) -> list[Chip]:
        """Returns a row's tokens from left to right."""
        spelled, chips = spell_row(tokens), []
        for offset, turned in visual_order(list(map(_as_text, spelled))):
            parts = _turned(spelled[offset]) if turned else spelled[offset]
            chips.append(Chip(offset, parts, self.width(parts)))
        return chips

    def measure(self, tokens: Sequence[Token]) -> int:
        """Returns the width of tokens that stand side by side, with the gap after them."""
        if len(tokens) == 1 and tokens[0].piece.isascii():
            return self.width(stretches(tokens[0]))
        return sum(self.width(parts[::-1]) for parts in spell_row(tokens))

    def _width(self, parts: Parts) -> int:
        """A token has no padding on a side where its word goes on."""
        widths = (
            self._word(part.word).width(part) if isinstance(part, Slice) else self._advance(*part)
            for part in parts
        )
        joined = isinstance(parts[-1], Slice) and not parts[-1].begins_word
        return sum(widths) + _left_padding(parts) + 2 * _PADDING * (not joined)

    def paint(self, painter: QPainter, parts: Parts, box: QRect, look: Look) -> None:
        colours, box = self._theme.colours, box.adjusted(0, 0, -_PADDING, 0)
        painter.setOpacity(_HIDDEN_OPACITY if look.pale or look.ahead else 1)
        if look.ahead:
            painter.fillRect(QRect(box.left(), box.bottom(), box.width(), 1), QColor(colours.past))
        elif shade := look.shade:
            painter.fillRect(box, tint(shade.colour, 0.1 if look.struck else shade.opacity))
            if shade.bar >= 0:
                bar = QRectF(box.left(), box.bottom() - 1, max(box.width() * shade.bar, 1), 2)
                painter.fillRect(bar, shade.colour)
        elif look.kind != "template":
            painter.fillRect(box, ink(colours.muted, 0.1))
        letters = colours.keyword if look.special or look.kind == "template" else colours.text
        left, baseline = box.left() + _left_padding(parts), box.top() + self._baseline
        for part in parts:
            if isinstance(part, Slice):
                painter.setPen(ink(letters, 0.6 if look.struck else 1))
                (word := self._word(part.word)).draw(painter, part, left, baseline, box)
                left += word.width(part)
                continue
            text, mark = part
            slanted = look.kind == "prompt" and not mark and max(text) < _FIRST_UPRIGHT
            painter.setFont(self._small if _is_code(text, mark) else self._slanted if slanted else self._font)
            painter.setPen(ink(colours.muted, 0.85) if mark else ink(letters, 0.6 if look.struck else 1))
            painter.drawText(left, baseline, text)
            left += self._advance(text, mark)
        if look.struck:
            painter.fillRect(QRect(box.left(), box.center().y(), box.width(), 1), QColor(colours.muted))
        if look.flagged:
            painter.fillRect(QRect(box.left(), box.top(), box.width(), 2), QColor(colours.text))
        if look.reused:
            painter.fillRect(
                QRect(box.left(), box.top(), box.width() + _PADDING, 2), ink(colours.success, 0.7)
            )
        if look.departs:
            painter.fillRect(box, ink(colours.warning, 0.2))
            painter.fillRect(QRect(box.left() - 1, box.top() - 1, 2, box.height() + 2), ink(colours.warning))
        if look.steered:
            painter.setPen(QPen(QColor(colours.keyword), 1, Qt.PenStyle.DashLine))
            painter.drawLine(box.topLeft(), box.topRight())
        if look.patched:
            corner = QPointF(box.topLeft())
            painter.fillRect(QRect(box.left(), box.top(), box.width(), 2), QColor(colours.keyword))
            wedge = QPainterPath(corner)
            wedge.lineTo(corner + QPointF(2 * GAP, 0))
            wedge.lineTo(corner + QPointF(0, 2 * GAP))
            painter.fillPath(wedge, QColor(colours.keyword))
        if look.yours:
            corner = QPointF(box.right() + 1, box.top())
            painter.setPen(QPen(QColor(colours.keyword), 1.4))
            painter.drawRect(QRectF(box).adjusted(0.7, 0.7, -0.7, -0.7))
            wedge = QPainterPath(corner)
            wedge.lineTo(corner + QPointF(-2 * GAP, 0))
            wedge.lineTo(corner + QPointF(0, 2 * GAP))
            painter.fillPath(wedge, QColor(colours.keyword))
        elif look.kind == "forced" or look.special:
            dashed = QPen(QColor(colours.text), 1, Qt.PenStyle.DotLine)
            painter.setPen(dashed if look.kind == "forced" else QPen(tint(colours.keyword, 0.45)))
            painter.drawRect(QRectF(box).adjusted(0.5, 0.5, -0.5, -0.5))
        painter.setOpacity(1)

    def outline(self, painter: QPainter, box: QRect) -> None:
        """Of the selected token."""
        painter.setPen(QPen(QColor(self._theme.colours.text), 1.6))
        painter.drawRoundedRect(QRectF(box).adjusted(0, -0.5, -_PADDING, 0.5), 2, 2)


@functools.lru_cache(16384)
def _turned(parts: Parts) -> Parts:
    """Qt reverses right-to-left letters itself, but it cannot know that a token's punctuation is among them."""
    return tuple(
        part
        if isinstance(part, Slice) or not _is_punctuation(part[0])
        else (part[0][::-1].translate(_MIRRORED), part[1])
        for part in reversed(parts)
    )


def _is_punctuation(text: str) -> bool:
    return not text.strip(string.punctuation)


def _left_padding(parts: Parts) -> int:
    return 0 if isinstance(parts[0], Slice) and not parts[0].ends_word else _PADDING


@functools.lru_cache(16384)
def _as_text(parts: Parts) -> Stretches:
    """A slice has the direction of its word, even if it is only a byte or a vowel mark."""
    return tuple((part.word, False) if isinstance(part, Slice) else part for part in parts)


def _is_code(text: str, mark: bool) -> bool:
    """Bytes and code points are set small, so that the text around them stays readable."""
    return mark and text[0] == "‹"
