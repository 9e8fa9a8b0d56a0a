"""Draws coloured text, wrapped to the page, and diagrams that are made of such text."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import regex
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from workbench.figures.blocks import Block, add_axes, add_sheet, caption, gap
from workbench.figures.colours import INK, MUTED, draw_bar, scale
from workbench.figures.data import ColourBar, ColouredText, Diagram, Label, Span
from workbench.figures.lettering import Lettering, cut
from workbench.figures.page import FigureError
from workbench.reading_order import visual_order

_ROW = 1.55  # A row is this many font sizes high.
_SMALLEST = 2.0  # A diagram is not drawn with smaller letters than this many points.
_STYLES: dict[str, dict[str, Any]] = {
    "prompt": {"color": "#444444", "style": "oblique"},
    "template": {"color": "#4f1d8f"},
    "hidden": {"color": "#a0a0a0"},
    "removed": {"color": MUTED},
    "note": {"color": MUTED},
}
_EXPLAINED = "prompt", "template", "hidden", "removed", "selected"
_MARKS = regex.compile(r"\p{M}*")
_LAM, _ALEF = regex.compile(r"\u0644\p{M}*\Z"), regex.compile(r"\p{M}*[\u0622\u0623\u0625\u0627]?\p{M}*")
_JOINED = regex.compile(r"\p{Joining_Type=D}\p{M}*\0[\p{Joining_Type=D}\p{Joining_Type=R}]")
_WORDS = regex.compile(r"[^\S\n]*[^\s]+|[^\S\n]*\n|[^\S\n]+")
_FIRST_UPRIGHT = "\u0530"  # Slanted fonts often lack the scripts from here on.
_SPACED_FROM_RIGHT = regex.compile(r" +(?=[\p{Bidi_Class=R}\p{Bidi_Class=AL}])")
_JOINER, _FROM_RIGHT = "\u200d", "\u200f"


@dataclass
class _Piece:
    """Text in one box. The box has a stripe for each value, where several spans make up one character."""

    text: str
    values: list[float | None]
    style: str
    span: int = -1
    left: float = 0
    width: float = 0
    row: float = 0


def _pieces(spans: Iterable[Span]) -> list[_Piece]:
    """Keeps accents with their letters, and Arabic letters joined, where a span ends between them."""
    pieces, waiting = list[_Piece](), list[float | None]()
    for number, (text, value, style) in enumerate(spans):
        waiting.append(value)
        if not text:
            continue
        if pieces and not (last := pieces[-1]).text.endswith("\n"):
            # Lam and alef are written as one sign, so the alef goes with the lam.
            marks = (_ALEF if _LAM.search(last.text) else _MARKS).match(text)[0]
            last.text, text = last.text + marks, text[len(marks) :]
            if not text:
                last.values, waiting = last.values + waiting, []
                continue
            if _JOINED.search(f"{last.text[-4:]}\0{text[0]}"):
                last.text, text = last.text + _JOINER, _JOINER + text
        pieces.append(_Piece(text, waiting, style, number))
        waiting = []
    return pieces


def _words(pieces: list[_Piece], letters: Lettering, room: float) -> Iterator[list[_Piece]]:
    """Yields the groups of pieces that a row should not divide."""
    word, measure = list[_Piece](), partial(letters.width, mono=True)
    for piece in pieces:
        for part in _WORDS.findall(piece.text.replace("\n", "↵\n")):
            for text in cut(part, room, measure) if part != "\n" else [part]:
                if word and (text[0].isspace() or word[-1].text[-1].isspace()):
                    yield word
                    word = []
                width = 0 if text == "\n" else measure(text)
                word.append(_Piece(text, piece.values, piece.style, piece.span, width=width))
    if word:
        yield word


def _parted(piece: _Piece, letters: Lettering) -> list[_Piece]:
    """Sets the space before a right-to-left word apart, since its side depends on the word before it."""
    if not (found := _SPACED_FROM_RIGHT.match(piece.text)):
        return [piece]
    width = letters.width(found[0], mono=True)
    word = replace(piece, text=piece.text[found.end() :], width=piece.width - width)
    return [replace(piece, text=found[0], width=width), word]


def _wrap(spans: Iterable[Span], letters: Lettering, room: float) -> list[_Piece]:
    rows, used = [list[_Piece]()], 0.0
    for word in _words(_pieces(spans), letters, room):
        whole = sum(piece.width for piece in word)
        for piece in word:
            needed = whole if piece is word[0] and whole <= room / 2 else piece.width
            if piece.text == "\n" or (used and used + needed > room):
                rows.append([])
                used = 0
            if piece.text == "\n":
                continue
            if rows[-1] and (last := rows[-1][-1]).span == piece.span:
                last.text, last.width = last.text + piece.text, last.width + piece.width
            else:
                rows[-1].append(piece)
            used += piece.width
    for number, row in enumerate(rows):
        row[:], left = [part for piece in row for part in _parted(piece, letters)], 0.0
        for index, from_right in visual_order([((piece.text, False),) for piece in row]):
            piece = row[index]
            piece.text, piece.left, piece.row = _FROM_RIGHT * from_right + piece.text, left, number
            left += piece.width
    return [piece for row in rows for piece in row]


def _paint(sheet: Axes, pieces: list[_Piece], letters: Lettering, colours: ScalarMappable | None) -> None:
    size, boxes, values, lines = letters.size, [], [], []
    for piece in pieces:
        top, bottom = (piece.row * _ROW + 0.1) * size, ((piece.row + 1) * _ROW - 0.1) * size
        left, right = piece.left + size / 30, piece.left + piece.width - size / 30
        stripe = (right - left) / len(piece.values)
        for index, value in enumerate(piece.values):
            if value is not None and not math.isnan(value):
                start, end = left + index * stripe, left + (index + 1) * stripe
                boxes.append([(start, top), (end, top), (end, bottom), (start, bottom)])
                values.append(value)
        if piece.style == "selected":
            lines.append([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
        elif piece.style == "removed":
            lines.append([(left, (top + bottom) / 2), (right, (top + bottom) / 2)])
    if colours and boxes:
        fills = colours.cmap(colours.norm(np.array(values)))
        sheet.add_collection(PolyCollection(boxes, facecolors=fills, linewidths=0), autolim=False)
    sheet.add_collection(
        LineCollection(lines, colors=INK, linewidths=size / 12, clip_on=False), autolim=False
    )
    for piece in _runs(pieces):
        if not (text := piece.text.lstrip(" ")):  # Some viewers of SVG would drop those spaces.
            continue
        style: dict[str, Any] = {"color": INK} | _STYLES.get(piece.style, {})
        style |= {"style": "normal"} if max(text.replace("↵", " ")) >= _FIRST_UPRIGHT else {}
        left = piece.left + letters.width(piece.text[: -len(text)], mono=True)
        sheet.text(
            left,
            (piece.row * _ROW + 1.12) * size,
            text,
            family=letters.fonts.families(True),
            size=size,
            **style,
        )


def _runs(pieces: list[_Piece]) -> list[_Piece]:
    """Joins neighbours whose letters have one width. They are drawn sooner, and can be searched in the file."""
    runs = list[_Piece]()
    for piece in sorted(pieces, key=lambda each: (each.row, each.left)):
        last = runs[-1] if runs else None
        if (
            last
            and (last.row, last.style) == (piece.row, piece.style)
            and math.isclose(last.left + last.width, piece.left)
            and (last.text + piece.text).isascii()
        ):
            last.text, last.width = last.text + piece.text, last.width + piece.width
        else:
            runs.append(_Piece(piece.text, [], piece.style, -1, piece.left, piece.width, piece.row))
    return runs


def _rows(pieces: list[_Piece], letters: Lettering, colours: ScalarMappable | None) -> Block:
    height = max((piece.row + 1 for piece in pieces), default=0) * _ROW * letters.size
    return Block(height, lambda page, box: _paint(add_sheet(page, box), pieces, letters, colours))


def _legend(
    spans: Sequence[Span], bar: ColourBar | None, letters: Lettering, width: float
) -> tuple[ScalarMappable | None, list[Block]]:
    """Returns the spans' colours, and the blocks that explain those colours and the styles."""
    size, styles = letters.size, {span.style for span in spans}
    values = [span.value for span in spans if span.value is not None]
    colours, blocks = scale(bar, values) if bar and values else None, [gap(0.6 * size)]
    samples = [each for name in _EXPLAINED if name in styles for each in (Span(name, None, name), Span("  "))]
    key = _wrap(samples[:-1], letters, width)
    length = min(16 * size, width - 5 * size)
    beside = (
        bool(colours) and max((each.left + each.width for each in key), default=0) < width - length - 7 * size
    )

    def draw(bar: ColourBar, colours: ScalarMappable, page: Figure, box: Bbox) -> None:
        place = Bbox.from_bounds(box.x0 + 2.5 * size, box.y1 - 0.8 * size, length, 0.7 * size)
        draw_bar(add_axes(page, place), bar, colours, upright=False)
        if beside and key:
            used = max(each.left + each.width for each in key)
            _rows(key, letters, None).draw(
                page, Bbox.from_bounds(box.x1 - used, box.y1 - 2 * size, used, 2 * size)
            )

    if bar and colours:
        blocks += [caption(bar.title, letters, width), Block(2.6 * size, partial(draw, bar, colours))]
    return colours, blocks + ([_rows(key, letters, None)] if key and not beside else [])


def text_blocks(text: ColouredText, letters: Lettering, width: float) -> list[Block]:
    spans = [span for passage in text.passages for span in passage.spans]
    colours, legend = _legend(spans, text.colours, letters, width)
    blocks = list[Block]()
    for passage in text.passages:
        if pieces := _wrap(passage.spans, letters, width):
            blocks += [gap(0.6 * letters.size)] * bool(blocks)
            blocks += [caption(passage.heading, letters, width, MUTED), _rows(pieces, letters, colours)]
    return blocks + legend


def _widened(diagram: Diagram, letters: Lettering) -> Diagram:
    """Moves everything to the right of a label that needs more room than it has, such as one in Chinese."""
    edges, shifts, unit = [-math.inf], [0.0], letters.width("0", mono=True)

    def moved(x: float) -> float:
        return x + shifts[bisect_right(edges, x + 1e-6) - 1]

    for x, _, room, span in sorted(diagram.labels, key=lambda label: label.column + label.width):
        if (lack := letters.width(span.text, True) / unit - moved(x + room) + moved(x)) > 0.01:
            edges.append(x + room)
            shifts.append(shifts[-1] + lack)
    labels = [Label(moved(x), y, moved(x + room) - moved(x), span) for x, y, room, span in diagram.labels]
    links = [link._replace(points=[(moved(x), y) for x, y in link.points]) for link in diagram.links]
    return diagram._replace(labels=labels, links=links)


def diagram_blocks(diagram: Diagram, letters: Lettering, width: float) -> list[Block]:
    """A diagram cannot be wrapped, so its letters shrink until it fits the width."""
    diagram = _widened(diagram, letters)
    spans = [label.span for label in diagram.labels]
    colours, legend = _legend(spans, diagram.colours, letters, width)
    ends = [label.column + label.width for label in diagram.labels]
    columns = max(itertools.chain(ends, (x for link in diagram.links for x, _ in link.points)), default=1)
    needed = columns * letters.width("0", mono=True)
    small = Lettering(letters.fonts, letters.size * min(width / needed, 1))
    if small.size < _SMALLEST:
        raise FigureError("The diagram is too wide for this page. Choose a wider page, or show less of it.")
    unit, row = small.width("0", mono=True), _ROW * small.size
    pieces = [
        _Piece(
            span.text.replace("\n", "↵"),
            [span.value],
            span.style,
            -1,
            x * unit,
            room * unit,
            y,
        )
        for x, y, room, span in diagram.labels
    ]
    rows = _rows(pieces, small, colours)

    def draw(page: Figure, box: Bbox) -> None:
        _paint(sheet := add_sheet(page, box), pieces, small, colours)
        lines = [[(x * unit, (y + 0.5) * row) for x, y in link.points] for link in diagram.links]
        shades = [INK if link.arrow else "#a0a0a0" for link in diagram.links]
        sheet.add_collection(LineCollection(lines, colors=shades, linewidths=small.size / 12), autolim=False)
        for link, (*_, (start, _), (x, y)) in zip(diagram.links, lines, strict=True):
            if link.arrow:
                back = x + math.copysign(unit, start - x)
                sheet.fill([x, back, back], [y, y - unit / 2.5, y + unit / 2.5], color=INK, linewidth=0)

    lowest = max((y + 1 for link in diagram.links for _, y in link.points), default=0)
    return [Block(max(rows.height, lowest * row), draw), *legend]
