"""Scrolls through a chat's cards. Only those in view are laid out, so a long chat costs no more than a short one."""

import itertools
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QAbstractScrollArea, QFrame

from workbench.state.chat.picks import Pick
from workbench.state.chat.tree import Chat, Row, Turn
from workbench.ui.chat.card import Card, Facts
from workbench.ui.style.theme import GAP, Theme

WIDEST, MARGIN = 190 * GAP, 5 * GAP  # A longer line of text is hard to read.
_BETWEEN_PAIR = 7 * GAP
_KEPT_CARDS = 600


class Shown(NamedTuple):
    card: Card
    rect: QRectF  # It is in the viewport.


class Scroller(QAbstractScrollArea):
    """A row that was never in view has an estimated height. The view holds still while estimates are replaced."""

    arranged = Signal()

    def __init__(
        self, theme: Theme, describe: Callable[[Turn, int], Facts], read_picks: Callable[[Turn], list[Pick]]
    ) -> None:
        super().__init__()
        self.chat = Chat()
        self.shown: list[Shown] = []
        self.following = True  # The view stays at the end as the chat grows.
        self._theme, self._describe, self._read_picks = theme, describe, read_picks
        self._cards: dict[str, Card] = {}
        self._rows: list[Row] = []
        self._heights: list[int] = []
        self._shape = -1
        self._anchor = 0, 0  # The view's top is so many pixels below the top of this row.
        self._value = 0
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.verticalScrollBar().setSingleStep(6 * GAP)
        self.verticalScrollBar().setStyleSheet("QScrollBar::handle:disabled { background: none; }")
        theme.changed.connect(self._forget_cards)

    def show_chat(self, chat: Chat) -> None:
        self.chat, self.following, self._shape, self._rows, self._heights = chat, True, -1, [], []
        self._forget_cards()

    def card_of(self, turn: str) -> Shown | None:
        """Returns the turn's card if it is in view."""
        return next((each for each in self.shown if each.card.turn.id == turn), None)

    def card_at(self, point: QPointF) -> Shown | None:
        return next(
            (each for each in self.shown if each.rect.adjusted(-GAP, 0, GAP, 0).contains(point)), None
        )

    def reveal(self, turn: str) -> None:
        """Scrolls to a turn, unless it is in view."""
        self.arrange()
        found = (index for index, row in enumerate(self._rows) if any(turn in column for column in row))
        if not self.card_of(turn) and (index := next(found, None)) is not None:
            self._anchor, self.following = (index, -MARGIN), False
            self.arrange()

    def go_to_end(self) -> None:
        self.following = True
        self.arrange()

    def arrange(self) -> None:
        """Brings the cards in view up to date."""
        if not self.isVisible():
            return
        if self._shape != self.chat.shape:
            known = dict(zip(self._rows, self._heights, strict=True))
            self._shape, self._rows = self.chat.shape, self.chat.rows()
            self._heights = [known.get(row) or self._estimate(row) for row in self._rows]
        room = self.viewport().height()
        if self.following or not self._fill(*self._anchor, room):
            self._fill(len(self._rows), MARGIN - room, room)
        index, offset = self._anchor
        bar, self._value = self.verticalScrollBar(), MARGIN + sum(self._heights[:index]) + offset
        with QSignalBlocker(bar):
            bar.setRange(0, max(sum(self._heights) + 2 * MARGIN - room, 0))
            bar.setPageStep(room)
            bar.setValue(self._value)
        bar.setEnabled(bar.maximum() > 0)
        self.viewport().update()
        self.arranged.emit()

    def _fill(self, index: int, offset: int, room: int) -> bool:
        """Lays rows out from an anchor. Returns false if they end above the view's bottom."""
        index = min(index, len(self._rows))
        while offset < 0 < index:
            index -= 1
            offset += self._measure(index)[0]
        offset = max(offset, -MARGIN)
        self._anchor, self.shown, top = (index, offset), [], -offset
        while index < len(self._rows) and top < room:
            height, cards = self._measure(index)
            if top + height > 0:
                self.shown += [Shown(card, rect.translated(0, top)) for card, rect in cards]
            else:
                self._anchor = index + 1, -top - height
            index, top = index + 1, top + height
        return top + MARGIN >= room

    def _measure(self, index: int) -> tuple[int, list[Shown]]:
        row, whole = self._rows[index], self.viewport().width()
        gaps = _BETWEEN_PAIR * (len(row) - 1)
        room = whole - 2 * MARGIN
        room = (
            min(room, WIDEST) if room < 1.15 * WIDEST else room
        )  # A pair is wider only if that is a real gain.
        width = max(min((room - gaps) // len(row), WIDEST), 20 * GAP)
        left, tallest, cards = (whole - width * len(row) - gaps) // 2, 0, []
        for column in row:
            top = 0
            for turn in column:
                known = self._cards.pop(turn, None)  # The cards stay in the order of their last use.
                card = self._cards[turn] = known or Card(self._theme.colours, self._read_picks)
                card.arrange(self._describe(self.chat.turns[turn], width))
                cards.append(Shown(card, QRectF(left, top, width, card.height)))
                top += card.height
            left, tallest = left + width + _BETWEEN_PAIR, max(tallest, top)
        while len(self._cards) > _KEPT_CARDS:
            del self._cards[next(iter(self._cards))]
        self._heights[index] = tallest
        return tallest, cards

    def _estimate(self, row: Row) -> int:
        texts = [self.chat.turns[turn].content for turn in row[0]]
        return sum(60 + 20 * (len(text) // 100 + text.count("\n")) for text in texts)

    def _forget_cards(self) -> None:
        self._cards, self.shown = {}, []
        self.arrange()

    def scrollContentsBy(self, _: int, __: int) -> None:
        bar = self.verticalScrollBar()
        value, (index, offset) = bar.value(), self._anchor
        self.following = value >= bar.maximum()
        if value and abs(value - self._value) <= bar.pageStep():
            self._anchor = index, offset + value - self._value
        else:
            tops = list(itertools.accumulate(self._heights, initial=MARGIN))
            index = max(bisect_right(tops, value) - 1, 0)
            self._anchor = index, value - tops[index]
        self.arrange()

    def resizeEvent(self, _: QResizeEvent) -> None:
        self.arrange()
