"""Wraps tokens into rows. New tokens mostly join a section's end, so each is placed only once per width."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence

from workbench.state.tokens.branches import Token
from workbench.ui.text.joining import continues_word

Measure = Callable[[Sequence[Token]], int]
Place = tuple[int, int]  # a section, and a token in it

_LONGEST_WORD = 48  # An Arabic word of more tokens may be broken anywhere.


class Section:
    """Tokens that start on a new row, under a heading if it has one."""

    def __init__(self, tokens: list[Token], heading: Callable[[], str] | None = None) -> None:
        self.tokens = tokens
        self.heading = heading  # Its text can change: a fork shares fewer tokens after a patch or a rewind.
        self.least_rows = 0
        self.starts: list[int] = []  # the first token of each row
        self.placed = 0
        self._used = 0

    @property
    def rows(self) -> int:
        return max(len(self.starts) + bool(self.starts and self.heading), self.least_rows)

    def forget(self, kept: int) -> None:
        """Those from `kept` on have changed."""
        if kept < self.placed:
            row = max(bisect_left(self.starts, kept) - 1, 0)
            self.placed, self._used = self.starts[row], 1 << 30
            del self.starts[row:]

    def place(self, width: int, measure: Measure) -> None:
        """An Arabic word stays in one row if it fits, so that its letters can join."""
        tokens, count = self.tokens, len(self.tokens)
        if self.placed < count and continues_word(tokens[self.placed]):
            self.forget(max(self.placed - 1, 0))
        index = self.placed
        while index < count:
            end = index + 1
            while end < count and continues_word(tokens[end]) and end - index < _LONGEST_WORD:
                end += 1
            while (size := measure(tokens[index:end])) > width and end > index + 1:
                end = (index + end) // 2
            if not index or self._used + size > width or b"\n" in tokens[index - 1].piece:
                self.starts.append(index)
                self._used = 0
            self._used += size
            index = end
        self.placed = count

    def row(self, number: int) -> range:
        number -= bool(self.heading)
        if not 0 <= number < len(self.starts):
            return range(0)
        end = self.starts[number + 1] if number + 1 < len(self.starts) else self.placed
        return range(self.starts[number], end)


class Text:
    """What a view shows. This one never changes."""

    def __init__(self, *parts: list[Token]) -> None:
        self.sections = list(map(Section, parts))
        self._places = {
            token: (number, index) for number, part in enumerate(parts) for index, token in enumerate(part)
        }

    def update(self) -> None:
        """Catch up with its source."""

    def locate(self, token: Token) -> Place | None:
        return self._places.get(token)


class Flow:
    def __init__(self, text: Text, width: int, measure: Measure) -> None:
        self.text = text
        self.width = width
        self.rows = 0
        self._measure = measure
        self._first_rows: list[int] = []
        for section in text.sections:
            section.forget(0)

    def update(self) -> None:
        self.text.update()
        self._first_rows, self.rows = [], 0
        for section in self.text.sections:
            if section.placed < len(section.tokens):
                section.place(self.width, self._measure)
            self._first_rows.append(self.rows)
            self.rows += section.rows

    def row(self, number: int) -> tuple[int, range]:
        """A row's section, and the indices of its tokens; none for a heading."""
        section = bisect_right(self._first_rows, number) - 1
        return section, self.text.sections[section].row(number - self._first_rows[section])

    def first_row(self, section: int) -> int:
        return self._first_rows[section]

    def row_of(self, place: Place) -> int:
        section = self.text.sections[place[0]]
        return self._first_rows[place[0]] + bisect_right(section.starts, place[1]) - (not section.heading)

    def token(self, place: Place) -> Token:
        return self.text.sections[place[0]].tokens[place[1]]
