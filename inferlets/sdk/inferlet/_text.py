"""Generated tokens as text: whole characters only, and nothing of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence


class TextBuilder:
    def __init__(self, stops: Sequence[str], unfinished: bytes) -> None:
        """`unfinished` starts a character. It belongs to whichever call completes it."""
        self._stops = stops
        self._unfinished = unfinished
        self._held = ""  # may yet turn out to be the start of a stop string
        self._length = 0  # characters so far, held ones included
        self._borders = [(0, 0)]  # (characters, tokens) wherever a token ends on a whole character
        self._starts: list[int] = []  # Each token begins in this character.
        self.stop_at: int | None = None
        self.stop_string: str | None = None

    @property
    def is_mid_character(self) -> bool:
        return bool(self._unfinished)

    @property
    def may_stop(self) -> bool:
        """Whether the last tokens may belong to a stop string."""
        return bool(self._held) or (bool(self._stops) and self.is_mid_character)

    def add(self, piece: bytes) -> str:
        """Take a token's bytes, and return the text that is now certain."""
        data = self._unfinished + piece
        new, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        self._starts.append(self._length)
        self._length += len(new)
        if not self._stops:
            return new
        if not self._unfinished:
            self._borders.append((self._length, len(self._starts)))
        text = self._held + new
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            first, self.stop_string = min(found)
            self.stop_at = self._length - len(text) + first
            return text[:first]
        certain = next(
            index
            for index in range(len(text) + 1)
            if any(stop.startswith(text[index:]) for stop in self._stops)
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        return self._held

    def tokens_before_stop(self) -> int:
        """So many tokens begin before the stop string."""
        assert self.stop_at is not None
        return bisect_left(self._starts, self.stop_at)

    def before_stop(self) -> tuple[int, int]:
        """The characters and tokens up to the last token that ends before the stop string."""
        assert self.stop_at is not None
        return next(border for border in reversed(self._borders) if border[0] <= self.stop_at)
