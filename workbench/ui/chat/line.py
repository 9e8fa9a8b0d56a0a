"""Wraps and draws one paragraph of styled text. Qt gets characters and formats, and never any markup."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex
from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QFont, QPainter, QTextCharFormat, QTextLayout, QTextLine, QTextOption
from PySide6.QtWidgets import QApplication

from workbench.state.chat.markdown import Span, Style
from workbench.ui.editor.highlighting import Span as Colouring
from workbench.ui.editor.highlighting import qt_length
from workbench.ui.style.theme import Colours, code_font, ink
from workbench.ui.text.extents import cover, has_right_to_left, shares

Owners = Sequence[int | None]  # For each character of the source, this has the token that spells it.

_LEADING = 1.2


class Look(NamedTuple):
    code: bool = False
    scale: float = 1
    bold: bool = False
    colour: str = "text"  # This names a colour of the theme.


@functools.cache
def font_of(look: Look) -> QFont:
    font = code_font() if look.code else QFont(QApplication.font())
    font.setPointSizeF(look.scale * (max(font.pointSizeF(), 10) + 0.5 * (not look.code)))
    font.setBold(look.bold)
    return font


@functools.cache
def _format(styles: frozenset[Style], colour: str, colours: Colours) -> QTextCharFormat:
    made = QTextCharFormat()
    if "strong" in styles:
        made.setFontWeight(QFont.Weight.Bold)
    if "code" in styles:
        made.setFontFamilies([code_font().family()])
        made.setFontStyleHint(QFont.StyleHint.Monospace)
        made.setBackground(ink(colours.muted, 0.15))
    made.setFontItalic("em" in styles)
    made.setFontStrikeOut("s" in styles)
    if colour := colour or ("accent" if "link" in styles else "muted" if "address" in styles else ""):
        made.setForeground(ink(getattr(colours, colour)))
    return made


def _range(start: int, length: int, look: QTextCharFormat) -> QTextLayout.FormatRange:
    made = QTextLayout.FormatRange()
    made.start, made.length, made.format = start, length, look
    return made


class Line:
    """Its positions count UTF-16 units, as Qt's do."""

    def __init__(
        self,
        spans: Sequence[Span],
        look: Look,
        colouring: Sequence[Colouring],
        width: float,
        colours: Colours,
    ) -> None:
        self.text = "".join(span.text for span in spans)
        self.length = qt_length(self.text)
        self._mixed = has_right_to_left(self.text)
        self._spans, self._colours, self._ink = spans, colours, ink(getattr(colours, look.colour))
        self._layout = layout = QTextLayout(self.text.replace("\n", "\u2028"), font_of(look))
        option, ranges, start = QTextOption(), [], 0
        option.setWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        option.setTabStopDistance(32)
        for span in spans:
            length = qt_length(span.text)
            ranges += [_range(start, length, _format(span.styles, "", colours))] if span.styles else []
            start += length
        ranges += [_range(at, length, _format(frozenset(), name, colours)) for at, length, name in colouring]
        layout.setTextOption(option)
        layout.setFormats(ranges)
        layout.setCacheEnabled(True)
        self.width = self.height = 0.0
        self._rows: list[QTextLine] = []
        layout.beginLayout()
        while (row := layout.createLine()).isValid():
            row.setLineWidth(max(width, 1))
            step = round(row.height() * (1.1 if look.code else _LEADING))
            row.setPosition(QPointF(0, self.height + (step - row.height()) // 2))
            self.width, self.height = max(self.width, row.naturalTextRect().right()), self.height + step
            self._rows.append(row)
        layout.endLayout()
        self._boxes: tuple[Owners, list[tuple[QRectF, int]]] = (), []

    def draw(self, painter: QPainter, corner: QPointF, selected: tuple[int, int] | None = None) -> None:
        if selected:
            for box in self._cover(*selected):
                painter.fillRect(box.translated(corner), ink(self._colours.selection))
        painter.setPen(self._ink)
        self._layout.draw(painter, corner)

    def position_at(self, point: QPointF) -> int:
        if not 0 <= point.y() < self.height:
            return 0 if point.y() < 0 else self.length
        row = next((row for row in self._rows if point.y() < row.rect().bottom()), self._rows[-1])
        return row.xToCursor(point.x())

    def top_of(self, position: int) -> float:
        return self._layout.lineForTextPosition(position).y()

    def word_at(self, position: int) -> tuple[int, int]:
        words = QTextLayout.CursorMode.SkipWords
        end = self._layout.nextCursorPosition(position, words)
        start = self._layout.previousCursorPosition(end, words)
        return start, start + qt_length(self.between(start, end).rstrip())

    def between(self, start: int, end: int) -> str:
        return self.text.encode("utf-16-le", "replace")[2 * start : 2 * end].decode("utf-16-le", "ignore")

    def token_boxes(self, owners: Owners, unfinished: Callable[[int], range]) -> list[tuple[QRectF, int]]:
        """Returns where each token is drawn. One that wraps has two boxes, and so may one that shares a letter.

        `unfinished` gives the tokens before a token that hold only the first bytes of its first character.
        """
        if self._boxes[0] is not owners:
            boxes: list[tuple[QRectF, int]] = []
            for tokens, start, end in self._stretches(owners, unfinished):
                for box in self._cover(start, end) if tokens else ():
                    parts = shares(box, len(tokens), self.between(start, end)) if tokens[1:] else [box]
                    boxes += zip(parts, tokens, strict=True)
            self._boxes = owners, boxes
        return self._boxes[1]

    def _stretches(
        self, owners: Owners, unfinished: Callable[[int], range]
    ) -> Iterator[tuple[list[int], int, int]]:
        """Yields the ranges that one token spells, and the letters that several share, with those tokens."""
        units, end = list(self._unit_owners(owners)), 0
        if self.text.isascii():
            for owner, group in itertools.groupby(units):
                start, end = end, end + len(list(group))
                yield [] if owner is None else [owner], start, end
            return
        letters, seen = [], set[int]()
        for letter in regex.findall(r"\X", self.text):
            start, end, tokens = end, end + qt_length(letter), list[int]()
            for owner in dict.fromkeys(units[start:end]):
                if owner is not None:
                    tokens += [owner] if owner in seen else [*unfinished(owner), owner]
                    seen.add(owner)
            letters.append((tokens, start, end))
        for tokens, alike in itertools.groupby(letters, key=lambda letter: letter[0]):
            found = list(alike)
            yield tokens, found[0][1], found[-1][2]

    def tokens_between(self, owners: Owners, start: int, end: int) -> set[int]:
        return {each for each in itertools.islice(self._unit_owners(owners), start, end) if each is not None}

    def _unit_owners(self, owners: Owners) -> Iterator[int | None]:
        for text, _, offset in self._spans:
            known = owners[offset : offset + len(text)] if offset is not None else ()
            for character, owner in itertools.zip_longest(text, known):
                yield from (owner, owner) if character > "\uffff" else (owner,)

    def _cover(self, start: int, end: int) -> Iterator[QRectF]:
        for row in itertools.islice(
            self._rows, max(self._layout.lineForTextPosition(start).lineNumber(), 0), None
        ):
            if row.textStart() >= end:
                return
            yield from cover(row, start, end, self._mixed)
