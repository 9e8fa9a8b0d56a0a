"""Lays a text out as lines and shapes. When the text grows, only its last passages are laid out again."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from PySide6.QtCore import QPointF, QRectF

from workbench.state.chat.markdown import Block, Passage, Span
from workbench.ui.chat.line import Line, Look
from workbench.ui.editor.highlighting import Span as Colouring
from workbench.ui.editor.highlighting import lex
from workbench.ui.style.theme import GAP, Colours

CODE_HEADING = 6 * GAP  # A code block has a strip of this height for its language and its button.
_PARAGRAPH_GAP, _INDENT, _QUOTE, _PADDING = 2 * GAP, 7 * GAP, 4 * GAP, 2 * GAP
_HEADINGS = {1: 1.35, 2: 1.2, 3: 1.08}
_LONGEST_LEXED = 20_000  # Longer code has no colours, since it is lexed again whenever it grows.

Parser = Callable[[str, int], list[Passage]]


class Placed(NamedTuple):
    line: Line
    x: float
    y: float
    joint: str = "\n"  # A copy has this before the line.

    @property
    def corner(self) -> QPointF:
        return QPointF(self.x, self.y)


class Shape(NamedTuple):
    """What lies behind the text."""

    kind: Literal["code", "box", "bubble", "rule", "bar"]
    rect: QRectF
    language: str = ""
    code: str = ""


class _Start(NamedTuple):
    """Where a passage begins: in the text, in the lists of lines and shapes, and from the top."""

    offset: int
    lines: int
    shapes: int
    height: float


@functools.lru_cache(maxsize=256)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language) if language else None
    except ClassNotFound:
        return None


class Prose:
    def __init__(self, parse: Parser, look: Look, width: float, colours: Colours) -> None:
        self.look, self.room = look, width
        self.text = ""
        self.lines: list[Placed] = []
        self.shapes: list[Shape] = []
        self.height = 0.0
        self._parse, self._colours = parse, colours
        self._starts: list[_Start] = []
        self._made: dict[object, Line] = {}  # These lines are from the last change, and may serve the next.
        self._spare: dict[object, Line] = {}

    @property
    def width(self) -> float:
        return max((each.x + each.line.width for each in self.lines), default=0)

    def show(self, text: str) -> None:
        if text == self.text:
            return
        # New text can also change the passage before the last, as when a table's second line appears.
        kept = max(len(self._starts) - 2, 0) if text.startswith(self.text) else 0
        start = self._starts[kept] if kept else _Start(0, 0, 0, 0)
        del self._starts[kept:], self.lines[start.lines :], self.shapes[start.shapes :]
        self.text, self.height, self._spare, self._made = text, start.height, self._made, {}
        for passage in self._parse(text, start.offset):
            self._starts.append(_Start(passage.start, len(self.lines), len(self.shapes), self.height))
            for index, block in enumerate(passage.blocks):
                self._add(block, first=not index)

    def visible(self, top: float, bottom: float) -> Iterator[tuple[int, Placed]]:
        first = bisect_left(self.lines, top, key=lambda each: each.y)
        if first:  # The row above may reach down into view, and it may have several cells.
            first = bisect_left(self.lines, self.lines[first - 1].y, key=lambda each: each.y)
        for index in range(first, len(self.lines)):
            if self.lines[index].y > bottom:
                return
            yield index, self.lines[index]

    def _line(
        self, spans: Sequence[Span], look: Look, width: float, colouring: Sequence[Colouring] = ()
    ) -> Line:
        key = tuple(spans), look, tuple(colouring), width
        self._made[key] = line = self._spare.get(key) or Line(spans, look, colouring, width, self._colours)
        return line

    def _add(self, block: Block, first: bool) -> None:
        above, joint = self.height, "\n\n" if first and block.kind != "line" else "\n"
        if self.height and block.kind != "line":
            tight = block.marker and not first
            self.height += _PARAGRAPH_GAP * (0.5 if tight else 1.75 if block.kind == "heading" else 1)
        top = above if not first else self.height
        left = min(block.depth * _INDENT + block.quoted * _QUOTE, self.room / 2)
        look = self.look._replace(colour="muted") if block.quoted else self.look
        if block.marker:
            marker = self._line([Span(block.marker)], look, self.room)
            self.lines.append(Placed(marker, left - marker.width - 1.5 * GAP, self.height, joint))
            joint = " "
        if block.kind == "code":
            self._add_code(block, left, joint)
        elif block.kind == "table":
            self._add_table(block, left, look, joint)
        elif block.kind == "rule":
            self.shapes.append(Shape("rule", QRectF(left, self.height + GAP, self.room - left, 1)))
            self.height += 2 * GAP
        else:
            look = look._replace(bold=True, scale=_HEADINGS.get(block.level, 1)) if block.level else look
            self._put(self._line(block.spans, look, self.room - left), left, joint)
        if block.quoted:
            self.shapes.append(
                Shape("bar", QRectF(left - 3 * GAP - _INDENT * bool(block.depth), top, 3, self.height - top))
            )

    def _put(self, line: Line, left: float, joint: str) -> None:
        self.lines.append(Placed(line, left, self.height, joint))
        self.height += line.height

    def _add_code(self, block: Block, left: float, joint: str) -> None:
        top, code = self.height, "\n".join(span.text for span in block.spans)
        language = "".join(block.language.split()[:1])
        lexer = _lexer(language.lower()) if len(code) <= _LONGEST_LEXED else None
        colourings = iter(lex(code, lexer) if lexer else ())
        self.height += CODE_HEADING + GAP
        for span in block.spans:
            line = self._line([span], Look(code=True), self.room - left - 6 * GAP, next(colourings, ()))
            self._put(line, left + 3 * GAP, joint)
            joint = "\n"
        self.height += _PADDING
        self.shapes.append(
            Shape("code", QRectF(left, top, self.room - left, self.height - top), language, code)
        )

    def _add_table(self, block: Block, left: float, look: Look, joint: str) -> None:
        looks, room = [look._replace(bold=True), *[look] * (len(block.cells) - 1)], self.room - left
        rows = list(zip(block.cells, looks, strict=True))
        natural = [
            [self._line(cell, each, room).width + 2 * _PADDING + 1 for cell in row] for row, each in rows
        ]
        widths = _shared([max(column) for column in zip(*natural, strict=False)], room)
        for row, each in rows:
            x, tallest = left, 0.0
            for cell, width in zip(row, widths, strict=False):
                line = self._line(cell, each, width - 2 * _PADDING)
                self.lines.append(Placed(line, x + _PADDING, self.height + GAP, joint))
                x, tallest, joint = x + width, max(tallest, line.height), "\t"
            if each.bold:
                self.shapes.append(Shape("box", QRectF(left, self.height, sum(widths), tallest + 2 * GAP)))
            self.height, joint = self.height + tallest + 2 * GAP, "\n"
            self.shapes.append(Shape("rule", QRectF(left, self.height - 1, sum(widths), 1)))


def _shared(wanted: list[float], room: float) -> list[float]:
    """Narrow columns get what they want, and the others share the rest equally."""
    widths = wanted[:]
    for done, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[index] = min(wanted[index], room / (len(wanted) - done))
        room -= widths[index]
    return widths
