"""Helps with text in either direction of writing, and finds where Qt has drawn a range of its characters."""

from collections.abc import Iterator

import regex
from PySide6.QtCore import QRectF
from PySide6.QtGui import QTextLine

_FROM_RIGHT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")


def has_right_to_left(text: str) -> bool:
    return not text.isascii() and bool(_FROM_RIGHT.search(text))


def fenced(text: str) -> str:
    """Keeps a right-to-left text in a label from reversing the numbers that follow it."""
    return f"\u200e{text}\u200e" if has_right_to_left(text) else text


def cover(row: QTextLine, start: int, end: int, mixed: bool) -> Iterator[QRectF]:
    """Yields the boxes of a range's part in one row. In a `mixed` paragraph, that part may lie in pieces."""
    start, end = max(start, row.textStart()), min(end, row.textStart() + row.textLength())
    if start >= end:
        return
    if mixed:  # A cursor at a change of direction has two places, so it cannot tell where a character is.
        runs = [run.boundingRect() for run in row.glyphRuns(start, end - start)]
        edges = sorted((box.left(), box.right()) for box in runs)
    else:
        edges = [(row.cursorToX(start)[0], row.cursorToX(end)[0])]  # type: ignore[index]
    text, joined = row.naturalTextRect(), edges[:1]
    for left, right in edges[1:]:
        if left < joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(right, joined[-1][1])
        else:
            joined.append((left, right))
    for left, right in joined:
        left, right = max(left, text.left()), min(right, text.right())  # The space at a wrap is left out.
        if right > left:
            yield QRectF(left, row.y(), right - left, row.height())


def shares(box: QRectF, count: int, text: str) -> list[QRectF]:
    """Divides the box of a text equally among the tokens that share its bytes, in the order of reading."""
    width = box.width() / count
    boxes = [QRectF(box.left() + index * width, box.top(), width, box.height()) for index in range(count)]
    return boxes[::-1] if has_right_to_left(text) else boxes
