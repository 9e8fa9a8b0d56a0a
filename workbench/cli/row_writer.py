"""Writes the rows of `run` to the output file as they come, and sums them up for a sweep's summary."""

import itertools
import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.protocol.arrays import ArrayData
from engine.protocol.home import names_beside
from workbench.cli.array_file import ArrayFile, arrays_beside
from workbench.cli.summary import Tally, summary
from workbench.client.resume_file import ResumeFile, file_digest
from workbench.client.settings import Setting
from workbench.client.terminal import warn
from workbench.state.spelling import counted
from workbench.tables import Row, TableWriter, row_of_value, with_setting


class RowWriter:
    """Keeps only each setting's sums in memory, and no rows."""

    def __init__(self) -> None:
        self.table: TableWriter | None = None
        self._target, self._arrays = Path(), ArrayFile(Path())
        self.tallies: list[Tally] = []
        # It tells for each column whether all its values are numbers or bools.
        self._numeric: dict[str, bool] = {}
        self._lock = threading.Lock()

    def open(self, target: Path, resumed: ResumeFile | None) -> str:
        """Returns the file that gets the rows. While `target` holds an older table, that is one beside it.

        A resumed sweep writes again the file that it wrote before. If that file may have been edited since, it
        is first moved aside. Raises OSError.
        """
        self._target = target
        if resumed and resumed.header.table:
            earlier = Path(resumed.header.table)
            if earlier.exists() and file_digest(earlier) != resumed.table_digest:
                aside = earlier.rename(next(filter(_is_free, names_beside(target, "interrupted"))))
                with suppress(FileNotFoundError):
                    arrays_beside(_as_named(earlier, target)).rename(arrays_beside(aside))
                warn(f"{earlier.name} may have changed since the sweep wrote it, so it is kept as {aside}")
            self.table = TableWriter(_as_named(earlier, target), True)
            arrays_beside(self.table.path).unlink(missing_ok=True)  # The resume file has its kept arrays.
        else:
            names = itertools.chain([target], names_beside(target, "unfinished"))
            self.table = TableWriter(next(filter(_is_free, names)))
        self._arrays = ArrayFile(arrays_beside(self.table.path))
        return str(self.table.path.resolve())

    def begin(self, setting: Setting) -> None:
        self.tallies.append(Tally(setting))

    def add(self, row: Row, arrays: Sequence[ArrayData] = ()) -> None:
        tally = self.tallies[-1]
        with self._lock:
            if self.table and arrays:
                row = self._arrays.save(f"row{self.table.count}", row, arrays)
            row = with_setting(tally.setting.values, row)
            if self.table:
                self.table.write(row)
            tally.rows += 1
            for name, value in row.items():
                if value is not None and name not in tally.setting.values:
                    self._numeric[name] = self._numeric.get(name, True) and isinstance(value, int | float)
                    if self._numeric[name]:
                        tally.sums[name] = tally.sums.get(name, 0) + value
                        tally.counts[name] += 1

    def end(self, status: str, value: Any, arrays: Sequence[ArrayData] = ()) -> None:
        """A finished run gets a row for its value, if it has logged nothing or the value has arrays."""
        self.tallies[-1].status = status
        with self._lock:
            if saved := bool(self.table and arrays):
                assert self.table
                value = self._arrays.save(f"row{self.table.count}", value, arrays)
        if status == "finished" and (saved or not self.tallies[-1].rows):
            self.add(row_of_value(value))

    def close(self, complete: bool) -> str | None:
        """Puts a complete job's table in its place, and says where the rows are. Raises OSError."""
        with self._lock:
            if not (table := self.table):
                return None
            self.table, target, rows = None, self._target, counted(table.count, "row")
            table.close()
            (arrays := self._arrays).close()

        def wrote(path: Path) -> str:
            beside = f", and {counted(len(arrays.names), 'array')} to {arrays_beside(path)}"
            return f"Wrote {rows} to {path}" + beside * bool(arrays.names)

        if not table.count:  # An empty file would be in the way of the next try.
            table.path.unlink(missing_ok=True)
            fate = f"{target} is unchanged" if target.exists() else f"there is no {target}"
            return f"There are no rows, and so {fate}"
        if table.path == target:
            return wrote(target) + ". The job is unfinished." * (not complete)
        if not complete:
            return f"The job is unfinished, so {target} is unchanged. {wrote(table.path)}"
        with suppress(FileNotFoundError):
            shutil.copymode(target, table.path)
        with table.path.open("rb+") as file:
            os.fsync(file.fileno())
        if arrays.names:
            shutil.copymode(table.path, arrays.path)
            with arrays.path.open("rb+") as file:
                os.fsync(file.fileno())
            arrays.path.replace(arrays_beside(target))
        shutil.move(table.path, target.resolve())
        if not arrays.names:
            arrays_beside(target).unlink(missing_ok=True)  # It belonged to the older table.
        return wrote(target)

    def summary(self) -> str:
        return summary(self.tallies, [name for name, numeric in list(self._numeric.items()) if numeric])


def _is_free(table: Path) -> bool:
    return not (table.exists() or arrays_beside(table).exists())


def _as_named(table: Path, target: Path) -> Path:
    """A resume file has the table's resolved path, but the arrays lie beside the name that the user gave."""
    return target if table == target.resolve() else table
