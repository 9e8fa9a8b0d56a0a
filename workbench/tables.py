"""Writes rows of results to `.csv` or `.jsonl` files."""

import csv
import io
import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from engine.protocol.errors import EngineError
from engine.protocol.home import replacing

SUFFIXES = (".csv", ".jsonl")

Row = Mapping[str, Any]

# A spreadsheet takes such a text for a formula. The last four characters are the wide forms of =+-@.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def with_setting(swept: Row, row: Row) -> dict[str, Any]:
    """Puts the swept values before the row's. A logged column with a swept name becomes `NAME_logged`."""
    merged = dict(swept)
    for name, value in row.items():
        column = name
        while column in swept or (column != name and (column in row or column in merged)):
            column += "_logged"
        merged[column] = value
    return merged


def row_of_value(value: Any) -> dict[str, Any]:
    """Returns the row of a run that has logged nothing: a dict's entries, or else the column `value`."""
    return dict(value) if isinstance(value, dict) and value else {"value": value}


def check_target(path: Path, overwrite: bool = False) -> None:
    """Raises EngineError unless a table can be written there."""
    if path.suffix.lower() not in SUFFIXES:
        problem = "its name must end in .csv or .jsonl"
    elif not os.access(path.absolute().parent, os.W_OK):
        problem = "its folder is missing or cannot be written"
    elif os.path.exists(path) and not (overwrite and path.is_file()):  # noqa: PTH110, which never raises
        problem = "it exists" if path.is_file() else "it is not a file"
    else:
        return
    raise EngineError(f"Cannot write {path}: {problem}.")


class TableWriter:
    """Each row is in the file when `write` returns. Raises EngineError for an unfit path, and OSError."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        check_target(path, overwrite)
        self.path = path
        self.count = 0
        self._columns: dict[str, None] = {}
        self._file = path.open("wb" if overwrite else "xb", buffering=0)

    def write(self, row: Row) -> None:
        if not _is_csv(self.path):
            self._append(json_line(row))
        elif row.keys() <= self._columns.keys():
            self._append(_csv_line(map(row.get, self._columns)))
        else:
            self._widen(row)
        self.count += 1

    def close(self) -> None:
        self._file.close()

    def _append(self, line: bytes) -> None:
        end = self._file.tell()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:  # A full disk must not leave half a row.
            self._file.truncate(self._file.seek(end))
            error.filename = str(self.path)
            raise

    def _widen(self, row: Row) -> None:
        columns = self._columns | dict.fromkeys(row)
        ending = b"," * (len(columns) - len(self._columns)) + b"\r\n"
        self._file.close()  # Windows cannot replace an open file.
        try:
            with (
                replacing(self.path.resolve()) as draft,
                draft.open("wb") as new,
                self.path.open("rb") as old,
            ):
                shutil.copymode(self.path, draft)
                new.write(_csv_line(columns))
                quoted, past_header = False, False
                for line in old:
                    quoted ^= line.count(b'"') % 2 == 1
                    if past_header:
                        new.write(line if quoted else line.removesuffix(b"\r\n") + ending)
                    past_header |= not quoted
                new.write(_csv_line(map(row.get, columns)))
            self._columns = columns
        finally:
            self._file = self.path.open("ab", buffering=0)


def export(path: Path, rows: Iterable[Row], overwrite: bool = False, columns: Iterable[str] = ()) -> None:
    """Writes the whole table, or else nothing. In CSV, the `columns` come first."""
    check_target(path, overwrite)
    with replacing(path.resolve()) as draft, draft.open("wb") as file:
        if not _is_csv(path):
            file.writelines(map(json_line, rows))
            return
        rows = list(rows)
        if header := dict.fromkeys(columns) | {name: None for row in rows for name in row}:
            file.write(_csv_line(header))
            file.writelines(_csv_line(map(row.get, header)) for row in rows)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _finite(value: Any) -> Any:
    """Turns infinity and NaN into text. A swept value can be one of them, but JSON has neither."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: Row) -> bytes:
    text = json.dumps({name: _finite(value) for name, value in row.items()}, ensure_ascii=False)
    return text.encode(errors="replace") + b"\n"


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    if isinstance(value, float):
        return str(value)
    return "" if value is None else json.dumps(_finite(value), ensure_ascii=False)


def _csv_line(values: Iterable[Any]) -> bytes:
    csv.writer(line := io.StringIO()).writerow(map(_cell, values))
    return line.getvalue().encode(errors="replace")
