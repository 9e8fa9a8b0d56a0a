"""Wraps tokens into rows. Tokens only ever join the end of a branch, so each is placed once for a width."""

from bisect import bisect_right
from collections.abc import Callable, Iterator

from workbench.state.branches import Branch, Token

Measure = Callable[[bytes], int]


class _Block:
    """A branch's rows. Row 0 is its heading."""

    def __init__(self, branch: Branch) -> None:
        self.branch = branch
        self.starts: list[int] = []  # the first token of each row after the heading
        self.placed = 0
        self._used = 0

    def extend(self, width: int, measure: Measure) -> None:
        tokens = self.branch.tokens
        for index in range(self.placed, len(tokens)):
            size = measure(tokens[index].piece)
            if not index or self._used + size > width or b"\n" in tokens[index - 1].piece:
                self.starts.append(index)
                self._used = 0
            self._used += size
        self.placed = len(tokens)

    def row(self, number: int) -> list[Token]:
        end = self.starts[number] if number < len(self.starts) else self.placed
        return self.branch.tokens[self.starts[number - 1] : end] if number else []


class Flow:
    def __init__(self, branches: list[Branch], width: int, measure: Measure) -> None:
        self.branches = branches
        self.width = width
        self.rows = 0
        self._measure = measure
        self._blocks: list[_Block] = []
        self._first_rows: list[int] = []

    def update(self) -> None:
        self._blocks += map(_Block, self.branches[len(self._blocks) :])
        self._first_rows, self.rows = [], 0
        for block in self._blocks:
            if block.placed < len(block.branch.tokens):
                block.extend(self.width, self._measure)
            self._first_rows.append(self.rows)
            self.rows += len(block.starts) + bool(block.starts)  # a branch without tokens is left out

    def row(self, number: int) -> tuple[Branch, list[Token]]:
        """A row's branch and its tokens; none for a heading."""
        index = bisect_right(self._first_rows, number) - 1
        block = self._blocks[index]
        return block.branch, block.row(number - self._first_rows[index])

    def row_of(self, token: Token) -> int:
        index = token.branch.number - 1
        return self._first_rows[index] + bisect_right(self._blocks[index].starts, token.index)

    def spans(self, tokens: list[Token]) -> Iterator[tuple[Token, int, int]]:
        """Each token of a row, with its left edge and width."""
        left = 0
        for token in tokens:
            yield token, left, (size := self._measure(token.piece))
            left += size
