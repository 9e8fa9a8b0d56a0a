"""Writes the rows of `run` to the output file as they come, and sums them up for a sweep's summary."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from workbench.tables import Row, TableWriter, row_of_value, with_setting

_WIDEST = 40


@dataclass
class _Tally:
    swept: dict[str, Any]
    status: str = "stopped"
    rows: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)


class RowWriter:
    """Keeps only each setting's sums in memory, and no rows."""

    def __init__(self) -> None:
        self.table: TableWriter | None = None
        self.tallies: list[_Tally] = []
        # It tells for each column whether all its values are numbers or bools.
        self._numeric: dict[str, bool] = {}
        self._lock = threading.Lock()

    def begin(self, swept: dict[str, Any]) -> None:
        self.tallies.append(_Tally(swept))

    def add(self, row: Row) -> None:
        tally = self.tallies[-1]
        row = with_setting(tally.swept, row)
        with self._lock:
            if self.table:
                self.table.write(row)
            tally.rows += 1
            for name, value in row.items():
                if value is not None and name not in tally.swept:
                    self._numeric[name] = self._numeric.get(name, True) and isinstance(value, int | float)
                    if self._numeric[name]:
                        tally.sums[name] = tally.sums.get(name, 0) + value
                        tally.counts[name] += 1

    def end(self, status: str, value: Any) -> None:
        """A finished run that has logged nothing gets a row for its value."""
        self.tallies[-1].status = status
        if status == "finished" and not self.tallies[-1].rows:
            self.add(row_of_value(value))

    def close(self) -> None:
        """Deletes the file if it has no rows, so that it is not in the way of the next try."""
        with self._lock:
            if table := self.table:
                self.table = None
                table.close()
                if not table.count:
                    table.path.unlink(missing_ok=True)

    def summary(self) -> str:
        """Returns a table with a line for each setting."""
        names = [name for name, numeric in list(self._numeric.items()) if numeric]
        troubled = any(tally.status != "finished" for tally in self.tallies)
        lines = [[*self.tallies[0].swept, "rows", *(f"mean {name}" for name in names), "status" * troubled]]
        for tally in self.tallies:
            means = [f"{tally.sums[name] / n:.6g}" if (n := tally.counts[name]) else "" for name in names]
            lines.append([*map(str, tally.swept.values()), str(tally.rows), *means, tally.status * troubled])
        cells = [list(map(_short, line)) for line in lines]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in cells)


def _short(text: str) -> str:
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}…{text[1 - _WIDEST // 2 :]}"
