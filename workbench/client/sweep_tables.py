"""Reads a table whose rows are a sweep's settings, and gives its cells the types of `main`'s parameters."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_FILES, Parameter, Signature
from workbench.client.arguments import DATA_KINDS, as_arguments, read_word, typed
from workbench.client.plain_values import plain

_LISTED = 8
_PARSERS: tuple[Callable[[str], Any], ...] = json.loads, ast.literal_eval
# The SDK's reader advises calls of `File`, which a sweep cannot make.
_ADVICE = {
    r"Rename it, or read it with text\(\)": "Rename it, or save it as one of those",
    r"Use json\.loads\(file\.text\(\)\).* instead": "Save only the list of rows",
    r"call rows\(header_line=\d+\)": "name the columns after main's parameters, or save the table as JSON Lines",
}


def listed(names: Iterable[object]) -> str:
    words = [f"{name!s:.40}" for name in names]
    return ", ".join(words[:_LISTED]) + f" and {len(words) - _LISTED:,} more" * (len(words) > _LISTED)


@dataclass
class Table:
    name: str  # Messages call the table this.
    rows: list[dict[str, Any]]
    folder: Path = Path()  # A relative path in a cell begins here.
    is_text: bool = False  # An empty text stands for a missing value, as in CSV.
    attach: Callable[[Parameter, Any], Any] = lambda _, value: value  # It turns a script's data into files.

    @cached_property
    def columns(self) -> list[str]:
        """A column without a name is the index that pandas has written, and is left out."""
        return list({name: None for row in self.rows for name in row if name})

    def match(self, signature: Signature | None) -> dict[str, Parameter]:
        """Returns the parameter that each column sets, for the columns that set one. Raises EngineError."""
        if signature is None:
            raise EngineError("A component has no named parameters, so a table cannot set them.")
        if not self.rows:
            raise EngineError(
                f"{self.name} has no rows. A table needs a header, and then a row for each run."
            )
        found = {each.name: each for each in signature.parameters if each.name in self.columns}
        for parameter in [each for each in signature.parameters if each.name not in found]:
            alike = [
                name
                for name in self.columns
                if name not in found and column_key(name) == column_key(parameter.name)
            ]
            if alike[1:]:
                raise EngineError(
                    f"In {self.name}, {listed(alike)} each could be {parameter.name}. Rename one."
                )
            found |= dict.fromkeys(alike, parameter)
        if not found:
            taken = listed(each.name for each in signature.parameters) or "none"
            raise EngineError(
                f"No column of {self.name} is named after a parameter of main. "
                f"Its columns are {listed(self.columns) or 'unnamed'}, and main takes {taken}."
            )
        return {name: found[name] for name in self.columns if name in found}

    def settings(self, matched: dict[str, Parameter]) -> list[tuple[dict[str, Any], list[str]]]:
        """Returns each row's values and arguments. Raises EngineError, which names the rows that are unfit."""
        settings, problems = [], {}
        for number, row in enumerate(self.rows, 1):
            try:
                settings.append(self._setting(row, matched))
            except EngineError as error:
                problems[number] = str(error)
        if problems:
            first, *others = problems
            more = f" Also correct row{'s' * (len(others) > 1)} {listed(others)}." * bool(others)
            raise EngineError(f"{self.place(first)}: {problems[first]}{more}")
        return settings

    def place(self, number: int) -> str:
        """Quotes the row's first cell too, because a spreadsheet numbers its rows differently."""
        cell = self.rows[number - 1].get(self.columns[0])
        quote = (
            f" ({self.columns[0]:.40} {_brief(cell)})" if isinstance(cell, str | int) and cell != "" else ""
        )
        return f"{self.name}, row {number}{quote}"

    def _setting(
        self, row: dict[str, Any], matched: dict[str, Parameter]
    ) -> tuple[dict[str, Any], list[str]]:
        values, arguments = dict[str, Any](), list[str]()
        for column in self.columns:
            parameter, cell = matched.get(column), row.get(column)
            if parameter is None:
                values[column] = _plain(column, cell)
                continue
            if parameter.kind in DATA_KINDS and not is_missing(cell):
                cell = self.attach(parameter, self._located(parameter, _parsed(parameter, cell)))
            if not self._is_empty(parameter, cell := _plain(column, cell)):
                value = typed(parameter, _converted(parameter, _parsed(parameter, cell)))
            elif parameter.nullable:
                value = None
            elif not parameter.required:
                values[parameter.name] = parameter.default
                continue
            elif parameter.many:
                value = []
            else:
                raise EngineError(f"{column} is empty. Fill it in, or give the parameter a default.")
            values[parameter.name] = value
            arguments += as_arguments(parameter, value)
        return values, arguments

    def _is_empty(self, parameter: Parameter, cell: Any) -> bool:
        if isinstance(cell, str) and not cell.strip():
            return self.is_text or parameter.kind != "str" or parameter.many
        return cell is None

    def _located(self, parameter: Parameter, cell: Any) -> Any:
        if parameter.many and isinstance(cell, list):
            return [self._path(each) for each in cell]
        return self._path(cell)

    def _path(self, cell: Any) -> Any:
        if not isinstance(cell, str) or not (word := cell.strip()):
            return cell
        return word if word.startswith("~") or self.folder == Path() else str(self.folder / word)


def read_table(word: str, folder: Path | None = None) -> Table:
    """Reads the file as `File.rows` does. A relative path begins in `folder`. Raises EngineError."""
    from inferlet import _tables  # Only a job that has a table needs the SDK outside the sandbox.

    try:
        path = (folder or Path()) / Path(word).expanduser()
        if path.exists() and not path.is_file():  # Opening a pipe would block.
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILES + 1)) > MAX_FILES:
                raise ValueError(f"a table can have {MAX_FILES >> 20} MiB")
    except (OSError, ValueError, RuntimeError) as error:
        raise EngineError(f"Cannot read {word}: {getattr(error, 'strerror', None) or error}.") from None
    try:
        rows = _tables.rows(path.name, _tables.decode(path.name, data))
    except ValueError as error:
        text = str(error)
        for pattern, advice in _ADVICE.items():
            text = re.sub(pattern, advice, text)
        raise EngineError(f"{text}.") from None
    return Table(path.name, rows, Path(word).parent, path.suffix.lower() in (".csv", ".tsv"))


def column_key(name: str) -> str:
    """A column and a parameter match if their keys are equal."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _brief(text: str | int) -> str:
    return repr(text[:30] + "…" * (len(text) > 30) if isinstance(text, str) else text)


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell)


def _plain(column: str, cell: Any) -> Any:
    """NaN is how pandas writes a missing value."""
    try:
        cell = plain(cell)
        (cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)).encode()
    except UnicodeEncodeError:
        raise EngineError(
            f"{column} holds half of a character, which is known as a lone surrogate."
        ) from None
    except ValueError as error:
        raise EngineError(f"{column} cannot be passed: {error}.") from None
    return None if is_missing(cell) else cell


def _parsed(parameter: Parameter, cell: Any) -> Any:
    """Reads a list or a dict from a text. It can be JSON, or Python's spelling, which pandas writes."""
    if not (isinstance(cell, str) and (parameter.many or parameter.kind in ("json", "array"))):
        return cell
    if not (text := cell.strip()).startswith("[" if parameter.many else ("[", "{")):
        return [part.strip() for part in text.split(",")] if parameter.many and text else cell
    for parse in _PARSERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _plain(parameter.name, parse(text))
    raise EngineError(f"{parameter.name} is not JSON: {_brief(text)}.")


def _converted(parameter: Parameter, cell: Any) -> Any:
    if parameter.many:
        return (
            [_item(parameter, each) for each in cell] if isinstance(cell, list) else [_item(parameter, cell)]
        )
    return _item(parameter, cell)


def _item(parameter: Parameter, cell: Any) -> Any:
    """A number is read as its text, so that a table gives the same values in every format."""
    if parameter.kind in DATA_KINDS or cell in (parameter.choices or ()):
        return cell
    if isinstance(cell, float) and cell.is_integer() and parameter.kind != "float":
        cell = int(cell)  # pandas makes floats of a whole column if one cell is empty, or has a fraction.
    if isinstance(cell, int | float):
        cell = json.dumps(cell)
    if not isinstance(cell, str) or (parameter.kind == "str" and parameter.choices is None):
        return cell
    text = cell.strip()
    if parameter.kind in ("int", "bool") and re.fullmatch(r"[+-]?\d+\.0+", text):
        text = text.partition(".")[0]
    if parameter.kind == "float" and re.fullmatch(r"[+-]?\d*,\d+", text):
        raise EngineError(f"{parameter.name} must be a number with a decimal point, not {_brief(text)}.")
    return read_word(replace(parameter, many=False), text, False)
