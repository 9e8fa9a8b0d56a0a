"""The rows that a run has logged, each with the tokens that produced it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.protocol import events
from workbench.state.branches import Branch, Token
from workbench.tables import row_of_value

if TYPE_CHECKING:
    from workbench.state.runs import RunState


@dataclass(eq=False, slots=True)
class Row:
    run: "RunState"
    values: dict[str, Any]
    stretches: tuple[tuple[int, Token], ...] = ()  # each one's first position, and its last token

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
    def __init__(self, run: "RunState") -> None:
        self.rows: list[Row] = []
        self.contexts: dict[int, Branch] = {}  # by the guest's handles
        self._run = run
        self._returned: list[Row] = []

    @property
    def shown(self) -> list[Row]:
        """In a sweep, a run that has logged nothing has a row for what it returned."""
        return self.rows or (self._returned if self._run.provenance.place else [])

    def end(self, event: events.RunEnded) -> None:
        if event.value is None or self.rows:
            return
        value = event.value
        with suppress(ValueError, RecursionError):
            value = json.loads(value) if event.is_json else value
        last = self._run.latest
        self._returned = [Row(self._run, row_of_value(value), ((last.position, last),) if last else ())]

    def add(self, event: events.Logged) -> None:
        """Its tokens are found at once, as a context may be rewound later."""
        stretches = []
        for handle, start, end in event.spans:
            branch = self.contexts.get(handle)
            if branch and start < (end := min(end, branch.length)) and (last := branch.at(end - 1)):
                stretches.append((start, last))
        self.rows.append(Row(self._run, event.row, tuple(stretches)))
