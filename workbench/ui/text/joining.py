"""Finds the Arabic words in a row of tokens. Each is shaped as a whole, and each token draws its slice of it."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex
from PySide6.QtCore import QPointF, QRect, Qt
from PySide6.QtGui import QFont, QPainter, QTextLayout, QTextOption

from workbench.state.spelling import completed, spell
from workbench.state.tokens.branches import Token
from workbench.state.tokens.descriptions import stretches

# These are the first bytes of the letters of Arabic and Syriac. A row without one needs no further work.
_LEADS = re.compile(rb"[\xd8-\xdd]")
_ACROSS = re.compile(rb"[\xd8-\xdd](.[\xd8-\xdd]|[\x80-\xbf])\Z", re.DOTALL)
# Arabic's comma, semicolon and question mark count as letters, so that their bytes do not interrupt the text.
_WORD = regex.compile(r"(?V1)(?:[[\p{L}\u060c\u061b\u061f]&&[\u0600-\u077f]]\p{Mn}*)+")
_OVERHANG = 3  # A glyph may reach so many pixels beyond its box.


class Slice(NamedTuple):
    """The bytes of a word that belong to one token. They may begin or end inside a letter."""

    word: str
    start: int
    end: int

    @property
    def begins_word(self) -> bool:
        return not self.start

    @property
    def ends_word(self) -> bool:
        return self.end == len(self.word.encode())


Parts = tuple[tuple[str, bool] | Slice, ...]


def continues_word(token: Token) -> bool:
    """Returns whether Arabic text runs on into this token, so that a row should not begin with it."""
    if (first := token.piece[:1]) < b"\x80" or not (before := token.previous):
        return False
    earlier = (before.previous.piece if before.previous else b"") + before.piece
    return bool(_ACROSS.search(earlier[-2:] + first))


def spell_row(tokens: Sequence[Token]) -> list[Parts]:
    """Returns what each token shows, in the order of reading."""
    spelled: list[Parts] = list(map(stretches, tokens))
    if not _LEADS.search(b"".join([token.piece for token in tokens])):
        return spelled
    # A token that replaces a rewound one stands next to it, but does not follow it in any text.
    breaks = [at for at in range(1, len(tokens)) if tokens[at].previous is not tokens[at - 1]]
    for low, high in itertools.pairwise([0, *breaks, len(tokens)]):
        for index, parts in _slice(tokens[low:high]):
            spelled[low + index] = parts
    return spelled


def _slice(tokens: Sequence[Token]) -> Iterator[tuple[int, Parts]]:
    """Yields the index and the parts of each token that has some bytes of a word."""
    data = b"".join(token.piece for token in tokens)
    words, end = list(_words(data)), 0
    for index, token in enumerate(tokens):
        start, end = end, end + len(token.piece)
        parts: list[tuple[str, bool] | Slice] = []
        done = start
        for word, low, high in words:
            if (first := max(low, start)) < (last := min(high, end)):
                parts += _spell(data, done, first)
                parts.append(Slice(word, first - low, last - low))
                done = last
        if parts:
            yield index, (*parts, *_spell(data, done, end))


def _words(data: bytes) -> Iterator[tuple[str, int, int]]:
    """Yields each word with its range of bytes."""
    text, seen, end = data.decode(errors="surrogateescape"), 0, 0
    for match in _WORD.finditer(text):
        start = end + len(text[seen : match.start()].encode(errors="surrogateescape"))
        seen, end = match.end(), start + len(match[0].encode())
        yield match[0], start, end


def _spell(data: bytes, start: int, end: int) -> Parts:
    """Spells bytes outside the words. If they end a character, that follows them, as in any other token."""
    if start == end:
        return ()
    first, *rest = spell(data[start:end])
    whole = completed(data[:start], data[start:end]) if 0x80 <= data[start] < 0xC0 else ""
    return (first, *(spell(whole.encode()) if whole else ()), *rest)


class ShapedWord:
    """A word whose letters have their joined forms. The bytes of a letter and its marks share its width equally."""

    def __init__(self, font: QFont, word: str) -> None:
        self._layout = layout = QTextLayout(word, font)
        option = QTextOption()
        option.setWrapMode(QTextOption.WrapMode.NoWrap)
        option.setTextDirection(Qt.LayoutDirection.RightToLeft)
        layout.setTextOption(option)
        layout.setCacheEnabled(True)
        layout.beginLayout()
        line = layout.createLine()
        line.setLineWidth(0)
        layout.endLayout()
        self._ascent = line.ascent()

        def x_of(position: int) -> float:
            return float(line.cursorToX(position)[0])  # type: ignore[index]

        self._edges, position = [round(x_of(0))], 0  # Each byte lies left of its edge.
        for letter in regex.findall(r"\X", word):
            right, size = x_of(position), len(letter.encode())
            position += len(letter.encode("utf-16-le")) // 2
            step = (right - x_of(position)) / size
            self._edges += [round(right - step * count) for count in range(1, size + 1)]

    def width(self, part: Slice) -> int:
        return self._edges[part.start] - self._edges[part.end]

    def draw(self, painter: QPainter, part: Slice, left: int, baseline: int, box: QRect) -> None:
        """Draws a slice with its left edge at `left`, in the painter's colour."""
        clip = QRect(left, box.top(), self.width(part), box.height())
        clip.adjust(-_OVERHANG * part.ends_word, -_OVERHANG, _OVERHANG * part.begins_word, _OVERHANG)
        painter.setClipRect(clip)
        self._layout.draw(painter, QPointF(left - self._edges[part.end], baseline - self._ascent))
        painter.setClipping(False)
