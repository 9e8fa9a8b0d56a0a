"""Collects the results of one question from the rows that its run logs."""

import math

import numpy as np

from workbench.state.session.run_state import RunState
from workbench.state.spelling import figure, one_line
from workbench.state.why.question import Cell, Map, Plan
from workbench.state.why.subject import name_of, shortened, text_of

_NAMED = 40  # A span's name has at most this many characters.


def signed(value: float, places: int = 2) -> str:
    return "+" * (value > 0) + figure(value, places)


class Study:
    def __init__(self, plan: Plan, run: RunState) -> None:
        self.plan, self.run = plan, run
        self.baseline: float | None = None
        self.second: float | None = None  # This is the same measure after the second prompt.
        self.layers = [0]
        # Each change is a cell's value minus the baseline. It is NaN until the cell has been computed.
        self.changes = np.full((1, len(plan.spans)), np.nan)
        self.picked: Cell | None = None
        self.outcome: RunState | None = None  # This run generates with the change of the picked cell.
        self._read = 0

    @property
    def map(self) -> Map | None:
        return parts if isinstance(parts := self.plan.question.parts, Map) else None

    @property
    def limit(self) -> float:
        """The end of the colour scale, which is the size of the largest change.

        The prompt's last word counts only if it is alone. Without it the sentence breaks, whatever its meaning.
        """
        sizes, plan = np.nan_to_num(np.abs(self.changes), posinf=0), self.plan
        breaks = plan.question.parts == "word" and plan.spans[-1][1] == len(plan.subject.prompt)
        return float((breaks and sizes[0, :-1].max(initial=0)) or sizes.max(initial=0))

    @property
    def counts(self) -> tuple[int, int]:
        """The number of cells that have been computed, and that of all cells."""
        return max(self._read - 1, 0), self.changes.size

    def update(self) -> None:
        rows = self.run.results.rows
        for values in (row.values for row in rows[self._read :]):
            if "change" in values:
                place = self.layers.index(values.get("layer", 0)), values.get("head", values.get("column"))
                self.changes[place] = float(values["change"])
                continue
            self.baseline = float(values["value"])
            self.second = float(values["second"]) if "second" in values else None
            if "layers" in values:
                self.layers = values["layers"]
                self.changes = np.full((len(self.layers), values["columns"]), np.nan)
        self._read = len(rows)

    def change(self, cell: Cell) -> float:
        return float(self.changes[self.layers.index(cell[0]), cell[1]])

    def largest(self, count: int) -> list[Cell]:
        sizes = np.nan_to_num(np.abs(self.changes))
        order = np.argsort(-sizes, axis=None, kind="stable")[:count].tolist()
        places = (divmod(index, sizes.shape[1]) for index in order)
        return [(self.layers[row], column) for row, column in places if sizes[row, column]]

    def column_labels(self) -> list[str]:
        if self.map and self.map.of_heads:
            return [str(head) for head in range(self.changes.shape[1])]
        return [name_of(self.plan.subject.prompt[low:high], 14) for low, high in self.plan.spans]

    def name(self, cell: Cell) -> str:
        layer, column = cell
        if self.map and self.map.of_heads:
            return f"head {layer}.{column}"
        low, high = self.plan.spans[column]
        text = f"“{shortened(one_line(text_of(self.plan.subject.prompt[low:high]).strip(' ')), _NAMED)}”"
        return f"layer {layer} at {text} ({low})" if self.map else text

    def deed(self, cell: Cell) -> str:
        """Says what the cell changes, as in "Without “John”"."""
        if not self.map:
            return f"Without {self.name(cell)}"
        return f"With {self.name(cell)} {'patched' if self.plan.second else 'at zero'}"

    def describe(self, cell: Cell) -> str:
        if self.baseline is None or math.isnan(change := self.change(cell)):
            return f"{self.deed(cell)}: not computed"
        ends = f"from {figure(self.baseline, 3)} to {figure(self.baseline + change, 3)}"
        return f"{self.deed(cell)}: {signed(change, 3)} nats, {ends}"

    def answers(self) -> tuple[str, str]:
        """Returns the texts that the outcome has generated so far: as it is, and with the change."""
        if not (run := self.outcome):
            return "", ""
        if rows := run.results.rows:
            return rows[0].values["before"], rows[0].values["after"]
        drawn = (
            [token for token in branch.tokens if token.origin == "generated" and not token.special]
            for branch in run.tree.branches
        )
        before, after, *_ = *map(text_of, drawn), "", ""
        return before, after
