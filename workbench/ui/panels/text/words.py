"""Lists the most surprising words of a passage."""

import math

from PySide6.QtGui import QColor
from PySide6.QtWidgets import QMenu

from workbench.state.analysis.colour_scales import surprise_level
from workbench.state.plain_text.spans import rarest
from workbench.state.plain_text.words import Word
from workbench.state.spelling import bits, figure, percent
from workbench.state.tokens.descriptions import description
from workbench.ui.hub import Hub
from workbench.ui.text.menu import add_token_entries, offer_row_menu
from workbench.ui.widgets.table import Column, Table


def _bits(word: Word) -> float:
    return bits(-word.logprob)


def _chance(word: Word) -> str:
    return percent(math.exp(word.logprob))


class WordTable(Table[Word]):
    def __init__(self, hub: Hub) -> None:
        columns = [
            Column[Word]("Word", "", lambda word: word.text, 8, bar=self._bar, grows=True, words=True),
            Column[Word](
                "Bits", "The surprise of all its tokens", lambda word: figure(_bits(word), 1), 4, _bits
            ),
            Column[Word]("Chance", "The model's probability of the word at its place", _chance, 7, _bits),
        ]
        super().__init__(hub.theme, "Most surprising words", columns)
        self._hub = hub
        self.is_marked = lambda word: hub.selection.token in word.tokens
        self.describe = lambda word: description(rarest(word.tokens))
        self.picked_row.connect(self._select)
        self.moved_to_row.connect(self._select)
        offer_row_menu(self, self._fill_menu)

    def _fill_menu(self, menu: QMenu, word: Word) -> None:
        self._select(word)
        add_token_entries(self._hub, menu)

    def _bar(self, word: Word) -> tuple[float, QColor]:
        level = surprise_level(word.logprob)
        return 1 - level, self._hub.theme.surprise_shade(level)

    def _select(self, word: Word) -> None:
        self._hub.select_tokens([rarest(word.tokens), *word.tokens])
