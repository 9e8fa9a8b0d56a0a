"""Filters, groups and sorts the rows of some runs as one table. An update handles only the new rows."""

from bisect import insort
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.state.analysis.means import Interval, Kind, Mean, kind_of
from workbench.state.analysis.result_cells import Test, number_of, order_of, parse_filter, text_of
from workbench.state.session.results import Row
from workbench.state.session.run_state import RunState
from workbench.tables import with_setting

_MOST_INSERTED = 500  # For more new lines than this, sorting is quicker than inserting each.
_NO_INTERVALS: Mapping[str, Interval] = {}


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
    intervals: Mapping[str, Interval]  # The key is the column of a mean.


@dataclass
class _Group:
    first: Line
    size: int = 0
    means: defaultdict[str, Mean] = field(default_factory=lambda: defaultdict(Mean))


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
        self.varied: dict[str, None] = {}  # These swept columns do not come from a table.
        self.wordy: set[str] = set()  # These columns hold some value that is not a number.
        self._amounts: set[str] = set()  # These columns hold some number other than true and false.
        self._kinds: set[tuple[str, Kind]] = set()  # Each of these columns holds some number of that kind.
        self.means: dict[
            str, str
        ] = {}  # The key is a column of means, and the value the column that it averages.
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
        return [name for name in self.view.groups if name in self.names or name in self.by_setting]

    @property
    def by_setting(self) -> list[str]:
        """The groups that pool a table's rows. If nothing else is swept, a made-up column puts all in one."""
        return [_unused("setting", list(self.names))] if self.swept and not self.varied else list(self.varied)

    @property
    def outcome(self) -> str | None:
        """The column that is likeliest to be worth a plot."""
        numeric = [name for name in self.columns if name not in (*self.wordy, *self.groups, *self.swept)]
        return numeric[1] if self.groups and numeric[1:] else numeric[-1] if numeric else None

    def kind_of(self, column: str) -> Kind:
        """Returns the widest kind among the numbers that a column holds, or averages. No filter changes it."""
        name = self.means.get(column, column)
        if (name, "amount") in self._kinds or name not in self.names:
            return "amount"
        return "share" if (name, "share") in self._kinds else "rate"

    def exported(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Returns the rows and the columns for a file. The ends of the means' intervals come last."""
        ends = {
            mean: [_unused(f"{mean} {end}", self.columns) for end in Interval._fields] for mean in self.means
        }
        rows = [
            line.values
            | {
                name: end
                for mean, found in line.intervals.items()
                for name, end in zip(ends[mean], found, strict=True)
            }
            for line in self.lines
        ]
        return rows, [*self.columns, *(name for pair in ends.values() for name in pair)]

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
            self.columns, self.means = list(self.swept | self.names), {}
            self._place(new)

    def _take(self, run: RunState) -> list[Line]:
        setting = run.setting
        if not (rows := run.results.shown[self._taken.get(run, (0, None))[0] :]):
            return []
        self._taken[run] = len(run.results.shown), setting
        self.swept.update(dict.fromkeys(setting))
        self.varied.update((name, None) for name in setting if name not in run.top.provenance.columns)
        lines = [
            Line(with_setting(setting, row.values) if setting else row.values, row, _NO_INTERVALS)
            for row in rows
        ]
        for line in lines:
            for name, value in line.values.items():
                self.names[name] = None
                if name not in self.wordy and value not in (None, "") and not isinstance(value, bool):
                    if (number := number_of(value)) is None:
                        self.wordy.add(name)
                    else:
                        self._amounts.add(name)
                        self._kinds.add((name, kind_of(number)))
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
        self.wordy.update(name for name in by if name not in self.names)
        for line in new:
            key = tuple(_identity(line.values.get(name)) for name in by)
            group = self._groups.get(key) or self._groups.setdefault(key, _Group(line))
            group.size += 1
            for name in averaged:
                if (number := number_of(line.values.get(name))) is not None:
                    group.means[name].add(number)
        size, means = _unused("rows", by), {name: _unused(f"mean {name}", by) for name in averaged}
        self.columns, self.lines = [*by, size, *means.values()], []
        self.means = {column: name for name, column in means.items()}
        kinds, lines = {column: self.kind_of(column) for column in self.means}, []
        for group in self._groups.values():
            found = {means[name]: mean for name, mean in group.means.items() if name in means}
            values = {
                name: group.first.values.get(name) if name in self.names else "all rows" for name in by
            } | {size: group.size}
            values |= {column: mean.value for column, mean in found.items()}
            intervals = {
                column: ends for column, mean in found.items() if (ends := mean.interval(kinds[column]))
            }
            lines.append(Line(values, group.first.row, intervals))
        self._place(sorted(lines, key=lambda line: [order_of(line.values[name]) for name in by]))
