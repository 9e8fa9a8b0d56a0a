"""Collects the rows that a top-level run and the runs under it log, with the tokens behind each row."""

from dataclasses import dataclass
from typing import Any

from engine.protocol import events
from workbench.client.planning import returned
from workbench.state.run_info import RunInfo
from workbench.state.tokens.branches import Token
from workbench.state.tokens.token_tree import TokenTree
from workbench.tables import row_of_value


@dataclass(eq=False, slots=True)
class Row:
    run: RunInfo
    values: dict[str, Any]
    stretches: tuple[tuple[int, Token], ...] = ()  # Each has its first position, and its last token.
    seq: int = 0

    def tokens(self) -> list[Token]:
        found: dict[Token, None] = {}
        for start, last in self.stretches:
            stretch: list[Token] = []
            token: Token | None = last
            while token and token.position >= start:
                stretch.append(token)
                token = token.previous
            found.update(dict.fromkeys(reversed(stretch)))
        return list(found)


class Results:
    def __init__(self, top: RunInfo) -> None:
        self.rows: list[Row] = []
        self.incomplete = False  # Another window has read some rows, and the server has dropped them.
        self.former: list[Row] = []  # The window got these from an earlier connection to the server.
        self._top = top
        self._returned: list[Row] = []

    @property
    def shown(self) -> list[Row]:
        """The rows to show. In a sweep, a run that logged nothing gets one row for its return value."""
        return self.rows or (self._returned if self._top.provenance.place else [])

    def add(self, event: events.Logged, tree: TokenTree) -> None:
        """The row's tokens are found at once, because a context may be rewound later."""
        stretches = []
        for handle, start, end in event.spans:
            branch = tree.moments.branch_of(handle)
            if branch and start < (end := min(end, branch.length)) and (last := branch.at(end - 1)):
                stretches.append((start, last))
        self.rows.append(Row(tree.run, event.row, tuple(stretches), event.seq))

    def note_gap(self, gap: events.Gap) -> None:
        missed = (row for row in self.former if gap.first <= row.seq <= gap.last)
        self.rows += [Row(self._top, row.values, (), row.seq) for row in missed]
        self.incomplete |= not self.former or self.former[-1].seq < gap.last

    def end(self, event: events.RunEnded, last: Token | None) -> None:
        if event.status == "finished" and not self.rows:
            stretches = ((last.position, last),) if last else ()
            self._returned = [Row(self._top, row_of_value(returned(event)), stretches)]
