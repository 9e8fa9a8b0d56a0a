"""Filters, groups and sorts the rows of some runs as one table. An update handles only the new rows."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.state.analysis.result_cells import Test, number_of, order_of, parse_filter, text_of
from workbench.state.session.results import Row
from workbench.state.session.run_state import RunState
from workbench.tables import with_setting

_MOST_INSERTED = 500  # For more new lines than this, sorting is quicker than inserting each.


class View(NamedTuple):
    filter: str = ""
    groups: tuple[str, ...] = ()
    sort: str | None = None
    descending: bool = False


@dataclass(eq=False, slots=True)
class Line:
    """A line shows a row with its run's swept values, or a group. For a group, `row` is the first row."""

    values: dict[str, Any]
    row: Row


@dataclass
class _Group:
    first: Line
    size: int = 0
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, int | float | str) else text_of(value)


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(name + "_", taken) if name in taken else name


class Sheet:
    def __init__(self) -> None:
        self.view = View()
        self.lines: list[Line] = []  # The lines and columns are in the order in which they are shown.
        self.columns: list[str] = []
        self.edition = 0
        self._clear()

    def _clear(self) -> None:
        self.names: dict[str, None] = {}  # These are the column names of all rows.
        self.swept: dict[str, None] = {}
        self.wordy: set[str] = set()  # These columns hold some value that is not a number.
        self._amounts: set[str] = set()  # These columns hold some number other than true and false.
        self.matched = 0
        self._all: list[Line] = []
        self._taken: dict[RunState, tuple[int, dict[str, Any]]] = {}
        self._tests: list[Test] | None = None
        self._groups: dict[Hashable, _Group] = {}

    @property
    def total(self) -> int:
        return len(self._all)

    @property
    def groups(self) -> list[str]:
        return [name for name in self.view.groups if name in self.names]

    @property
    def outcome(self) -> str | None:
        """The column that is likeliest to be worth a plot."""
        numeric = [name for name in self.columns if name not in (*self.wordy, *self.groups, *self.swept)]
        return numeric[1] if self.groups and numeric[1:] else numeric[-1] if numeric else None

    def update(self, runs: Sequence[RunState], view: View) -> None:
        present = set(runs)
        if any(run not in present or run.setting != setting for run, (_, setting) in self._taken.items()):
            self._clear()
        known = len(self.names)
        new = [line for run in runs for line in self._take(run)]
        self._all += new
        if self._tests is None or view != self.view or len(self.names) != known:
            self.view, self._tests = view, parse_filter(view.filter, self.names)
            new, self.lines, self._groups, self.matched = self._all, [], {}, 0
        elif not new:
            return
        for test in self._tests:
            new = [line for line in new if test(line.values)]
        self.matched += len(new)
        self.edition += 1
        if groups := self.groups:
            self._group(new, groups)
        else:
            self.columns = list(self.swept | self.names)
            self._place(new)

    def _take(self, run: RunState) -> list[Line]:
        setting = run.setting
        if not (rows := run.results.shown[self._taken.get(run, (0, None))[0] :]):
            return []
        self._taken[run] = len(run.results.shown), setting
        self.swept.update(dict.fromkeys(setting))
        lines = [Line(with_setting(setting, row.values) if setting else row.values, row) for row in rows]
        for line in lines:
            for name, value in line.values.items():
                self.names[name] = None
                if name not in self.wordy and value not in (None, "") and not isinstance(value, bool):
                    (self.wordy if number_of(value) is None else self._amounts).add(name)
        return lines

    def _key(self, line: Line) -> tuple[int, float | str]:
        """Returns a sort key that puts empty cells last in both directions."""
        rank, value = order_of(line.values.get(self.view.sort or ""))
        return -1 if rank == 2 and self.view.descending else rank, value

    def _place(self, new: list[Line]) -> None:
        if self.view.sort not in self.columns:
            self.lines += new
        elif len(new) > _MOST_INSERTED or not self.lines:
            self.lines = sorted(self.lines + new, key=self._key, reverse=self.view.descending)
        else:
            step = -1 if self.view.descending else 1
            rising = self.lines[::step]
            for line in new:
                insort(rising, line, key=self._key)
            self.lines = rising[::step]

    def _group(self, new: list[Line], by: list[str]) -> None:
        """Adds lines to their groups. Means skip empty cells. Rates, such as an accuracy, come first."""
        averaged = [name for name in self.names if name not in (*by, *self.swept, *self.wordy)]
        averaged.sort(key=lambda name: name in self._amounts)
        for line in new:
            key = tuple(_identity(line.values.get(name)) for name in by)
            group = self._groups.get(key) or self._groups.setdefault(key, _Group(line))
            group.size += 1
            for name in averaged:
                if (number := number_of(line.values.get(name))) is not None:
                    group.sums[name] += number
                    group.counts[name] += 1
        size, means = _unused("rows", by), {name: _unused(f"mean {name}", by) for name in averaged}
        self.columns, self.lines = [*by, size, *means.values()], []
        lines = [
            Line(
                {name: group.first.values.get(name) for name in by}
                | {size: group.size}
                | {means[name]: group.sums[name] / n for name, n in group.counts.items() if name in means},
                group.first.row,
            )
            for group in self._groups.values()
        ]
        self._place(sorted(lines, key=lambda line: [order_of(line.values[name]) for name in by]))
