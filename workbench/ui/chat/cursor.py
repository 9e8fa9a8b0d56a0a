"""The keyboard's place in a chat: a turn, or one of that turn's buttons."""

from workbench.ui.chat.card import Card, Item
from workbench.ui.chat.scroller import MARGIN, Scroller, Shown


def _buttons(card: Card) -> list[Item]:
    return [item for item in card.items if item.deed]


class Cursor:
    def __init__(self, scroller: Scroller) -> None:
        self.turn: str | None = None
        self._index = -1  # This is the index of a button. With -1, the cursor is on the turn itself.
        self._scroller = scroller

    @property
    def shown(self) -> Shown | None:
        """The card of the cursor's turn, if it is in view."""
        return self._scroller.card_of(self.turn) if self.turn else None

    @property
    def button(self) -> Item | None:
        buttons = _buttons(shown.card) if (shown := self.shown) and self._index >= 0 else []
        return buttons[min(self._index, len(buttons) - 1)] if buttons else None

    def put(self, turn: str | None) -> None:
        self.turn, self._index = turn, -1

    def enter(self) -> bool:
        """Moves to the last turn in view, unless its own turn is in view. Returns whether it has moved."""
        if self.shown or not self._scroller.shown:
            return False
        self.put(self._scroller.shown[-1].card.turn.id)
        return True

    def step_turn(self, step: int) -> None:
        if not self.enter() and self.turn:
            turns = [turn for row in self._scroller.chat.rows() for column in row for turn in column]
            self.put(turns[min(max(turns.index(self.turn) + step, 0), len(turns) - 1)])
        self._reveal()

    def step_button(self, step: int) -> None:
        self.enter()
        if shown := self.shown:
            self._index = (self._index + 1 + step) % (len(_buttons(shown.card)) + 1) - 1
            self._reveal()

    def follow(self, button: Item, before: list[str]) -> None:
        """Stays on a button whose press has replaced its turn by another. `before` had been in view."""
        new = [each.card for each in self._scroller.shown if each.card.turn.id not in before]
        if new and not self.shown:
            deeds = [item.deed for item in _buttons(new[0])]
            self.turn, self._index = new[0].turn.id, deeds.index(button.deed) if button.deed in deeds else -1

    def _reveal(self) -> None:
        if self.turn:
            self._scroller.reveal(self.turn)
        if shown := self.shown:
            box = button.rect.translated(shown.rect.topLeft()) if (button := self.button) else shown.rect
            bar, room = self._scroller.verticalScrollBar(), self._scroller.viewport().height()
            bar.setValue(bar.value() + round(min(max(box.bottom() - room, 0), box.top() - MARGIN)))
