"""Converts between the indices of a Python text and the positions in a Qt document."""

import re
from bisect import bisect_left

_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


class Offsets:
    """Qt counts some characters twice."""

    def __init__(self, text: str) -> None:
        self._indices = [found.start() for found in _ASTRAL.finditer(text)]
        self._positions = [index + count for count, index in enumerate(self._indices)]

    def position(self, index: int) -> int:
        return index + bisect_left(self._indices, index)

    def index(self, position: int) -> int:
        return position - bisect_left(self._positions, position)
