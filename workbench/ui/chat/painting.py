"""Draws a card, and finds the token or the character at a point of it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRect, QRectF, Qt
from PySide6.QtGui import QPainter, QPen

from workbench.ui.chat.card import ROW, SMALL, Card, Item
from workbench.ui.chat.line import font_of
from workbench.ui.editor.highlighting import qt_length
from workbench.ui.style.theme import GAP, Theme, ink

RAREST = 1000  # The colours end at a chance of one in so many. A sampler seldom draws a rarer token.
_ICON = 16


class Caret(NamedTuple):
    """A place in a card's text. Carets sort in the order of reading."""

    part: int
    line: int
    position: int


class Marks(NamedTuple):
    """What the user is doing with a card."""

    coloured: bool = False
    token: int | None = None  # This token is selected.
    text: tuple[Caret, Caret] | None = None  # This text is selected.
    pointer: QPointF | None = None
    copied: Item | None = None  # This button has just copied something.
    focus: QRectF | None = None  # The keyboard's cursor is on this button, or on the whole turn.


def token_boxes(card: Card, top: float, bottom: float) -> Iterator[tuple[QRectF, int]]:
    """Yields the boxes of the tokens in the lines between two heights."""
    for part in card.parts:
        if owners := card.owners(part):
            for _, placed in part.prose.visible(top - part.corner.y(), bottom - part.corner.y()):
                corner = part.corner + placed.corner
                for box, token in placed.line.token_boxes(owners, card.unfinished_before):
                    yield box.translated(corner), token


def token_at(card: Card, point: QPointF) -> int | None:
    boxes = token_boxes(card, point.y(), point.y())
    return next((token for box, token in boxes if box.adjusted(0, -2, 0, 2).contains(point)), None)


def item_at(card: Card, point: QPointF) -> Item | None:
    return next((item for item in card.items if item.rect.contains(point)), None)


def caret_at(card: Card, point: QPointF) -> Caret | None:
    """Returns the caret that is nearest to a point."""
    found = None
    for number, (_, prose, corner) in enumerate(card.parts):
        inside = point - corner
        for index, placed in enumerate(prose.lines):
            later_cell = index and prose.lines[index - 1].y == placed.y
            if not found or (placed.y <= inside.y() and not (later_cell and inside.x() < placed.x)):
                found = number, index, placed.line, inside - placed.corner
    return Caret(found[0], found[1], found[2].position_at(found[3])) if found else None


def find(card: Card, words: str) -> tuple[Caret, Caret] | None:
    """Returns the ends of the first place where one of the card's lines has these words, in any case."""
    wanted = re.compile(re.escape(words), re.IGNORECASE)
    for number, part in enumerate(card.parts):
        for index, placed in enumerate(part.prose.lines):
            if match := wanted.search(text := placed.line.text):
                start, end = (Caret(number, index, qt_length(text[:each])) for each in match.span())
                return start, end
    return None


def _selected(ends: tuple[Caret, Caret] | None, part: int, line: int, length: int) -> tuple[int, int] | None:
    if not (ends and ends[0][:2] <= (part, line) <= ends[1][:2]):
        return None
    start, end = ends
    return start.position * (start[:2] == (part, line)), end.position if end[:2] == (part, line) else length


def text_between(card: Card, ends: tuple[Caret, Caret]) -> str:
    pieces = []
    for number, part in enumerate(card.parts):
        for index, placed in enumerate(part.prose.lines):
            if chosen := _selected(ends, number, index, placed.line.length):
                pieces += [placed.joint, placed.line.between(*chosen)]
    return "".join(pieces[1:])


def tokens_between(card: Card, ends: tuple[Caret, Caret]) -> range:
    """Returns the tokens from the first to the last that spell some of this text."""
    found: set[int] = set()
    for number, part in enumerate(card.parts):
        owners = card.owners(part)
        for index, placed in enumerate(part.prose.lines):
            if owners and (chosen := _selected(ends, number, index, placed.line.length)):
                found |= placed.line.tokens_between(owners, *chosen)
    return range(min(found, default=0), max(found, default=-1) + 1)


def paint(painter: QPainter, theme: Theme, card: Card, top: float, bottom: float, marks: Marks) -> None:
    """Draws what the card has between two heights."""
    colours = theme.colours
    painter.setPen(Qt.PenStyle.NoPen)
    for shape in card.shapes:
        if shape.kind in ("rule", "bar"):
            painter.fillRect(shape.rect, ink(colours.border))
        else:
            radius = 3 * GAP if shape.kind == "bubble" else 1.5 * GAP
            painter.setBrush(ink(colours.accent, 0.11) if shape.kind == "bubble" else ink(colours.window))
            painter.drawRoundedRect(shape.rect, radius, radius)
    if card.turn.role == "assistant" and (marks.coloured or marks.token is not None):
        _paint_tokens(painter, theme, card, top, bottom, marks)
    for number, (_, prose, corner) in enumerate(card.parts):
        for index, placed in prose.visible(top - corner.y(), bottom - corner.y()):
            chosen = _selected(marks.text, number, index, placed.line.length)
            placed.line.draw(painter, corner + placed.corner, chosen)
    painter.setFont(font_of(SMALL))
    for item in card.items:
        if (
            item.rect.bottom() >= top
            and item.rect.top() <= bottom
            and (marks.pointer is not None or marks.focus is not None or not item.shy)
        ):
            shown = item._replace(icon="check", colour="success") if item is marks.copied else item
            _paint_item(
                painter, theme, shown, marks.pointer is not None and item.rect.contains(marks.pointer)
            )
    if marks.focus is not None:
        painter.setPen(QPen(ink(colours.accent), 1.5))
        painter.setBrush(Qt.BrushStyle.NoBrush)
        painter.drawRoundedRect(marks.focus, GAP, GAP)


def _paint_tokens(
    painter: QPainter, theme: Theme, card: Card, top: float, bottom: float, marks: Marks
) -> None:
    picks, accent, selected = card.picks, ink(theme.colours.accent), []
    for box, token in token_boxes(card, top, bottom):
        pick = picks[token]
        if marks.coloured and pick.logprob is not None:
            shade = theme.surprise_shade(max(1 + pick.logprob / math.log(RAREST), 0))
            painter.fillRect(box.toRect().adjusted(0, 0, -1, 0), shade)
        if pick.yours:
            painter.fillRect(QRectF(box.left(), box.bottom() - 1, box.width() - 1, 2), accent)
        selected += [box] * (token == marks.token)
    painter.setPen(QPen(ink(theme.colours.text), 1.5))
    painter.setBrush(Qt.BrushStyle.NoBrush)
    for box in selected:
        painter.drawRoundedRect(box.adjusted(-0.5, -1, 0.5, 1), 3, 3)


def _paint_item(painter: QPainter, theme: Theme, item: Item, pointed: bool) -> None:
    colours, box = theme.colours, item.rect
    if item.framed or (pointed and item.deed):
        edge = ink(colours.accent if pointed else colours.border)
        painter.setPen(QPen(edge) if item.framed else QPen(Qt.PenStyle.NoPen))
        painter.setBrush(ink(colours.muted, 0.14 * (not item.framed)))
        painter.drawRoundedRect(QRectF(box.toRect()).adjusted(0.5, 1.5, -0.5, -1.5), GAP, GAP)
    colour = getattr(colours, "text" if pointed and item.deed else item.colour)
    if item.icon:
        place = QRect(
            round(box.left()) + (ROW - _ICON) // 2, round(box.center().y() - _ICON / 2), _ICON, _ICON
        )
        theme.icon(item.icon, colour).paint(painter, place)
    if item.text:
        room = box.adjusted(ROW if item.icon else (1 + item.framed) * GAP, 0, 0, 0)
        text = painter.fontMetrics().elidedText(item.text, Qt.TextElideMode.ElideRight, round(room.width()))
        painter.setPen(ink(colour))
        painter.drawText(room, Qt.AlignmentFlag.AlignVCenter | Qt.TextFlag.TextSingleLine, text)
