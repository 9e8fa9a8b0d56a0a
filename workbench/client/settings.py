"""Expands sweeps into settings, and spells the command that repeats a run."""

import difflib
import itertools
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.protocol.errors import EngineError
from engine.protocol.values import Parameter, Signature
from workbench.client.arguments import as_arguments, find_parameter, read_word, typed, without
from workbench.client.sweep_tables import Table, listed, read_table

MAX_SETTINGS = 20_000

_VALUE = re.compile(r"""\s*(?:"((?:[^"]|"")*)"|'((?:[^']|'')*)'|([^,"'\s][^,]*?|))\s*(,|\Z)""")


class Axis(NamedTuple):
    """A parameter's name, and its values as they were typed: `A,B,...`. Without a name, a table's path."""

    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.name}={self.text}" if self.name else self.text

    def words(self) -> list[tuple[str, bool]]:
        """Returns each value, and whether it was quoted. A quote within quotes is written twice."""
        words, place = [], 0
        while match := _VALUE.match(self.text, place):
            double, single, bare, comma = match.groups()
            if bare == "":
                raise EngineError(f'The sweep of {self.name} lacks a value; an empty text is written "".')
            text = double.replace('""', '"') if double is not None else (single or "").replace("''", "'")
            words.append((bare or text, bare is None))
            if not comma:
                return words
            place = match.end()
        raise EngineError(f"In the sweep of {self.name}, a quote must close just before a comma or the end.")


class Setting(NamedTuple):
    """One run of a sweep: the swept values by their names, and all of its arguments."""

    values: dict[str, Any]
    arguments: list[str]
    columns: tuple[str, ...] = ()  # These values come from a table. They need not be parameters.
    rows: tuple[tuple[Table, int], ...] = ()  # This has the setting's row of each table, counted from 1.

    @property
    def listed(self) -> dict[str, Any]:
        """The values that do not come from a table."""
        return {name: value for name, value in self.values.items() if name not in self.columns}

    @property
    def label(self) -> str:
        values = (f"{name}={value!r}" for name, value in self.listed.items())
        return ", ".join([*values, *(f"row {number} of {table.name}" for table, number in self.rows)])


class Values(NamedTuple):
    """The values that a sweep lists for one parameter."""

    name: str
    values: Sequence[Any]


def parse_sweep(text: str) -> Axis:
    name, equals, values = text.partition("=")
    sweep = Axis(name.strip().removeprefix("--").replace("-", "_"), values)
    if equals and sweep.name.isidentifier():
        sweep.words()
        return sweep
    if not Path(text).suffix[1:2].isalpha():
        raise EngineError(f"A sweep is written NAME=A,B,... or as a table's file, not {text!r}.")
    return Axis("", text)


def read_axes(
    signature: Signature | None, sweeps: Iterable[Axis], folder: Path | None = None
) -> list[Values | Table]:
    """Parses the values that the user has typed, and reads the tables, relative to `folder`."""

    def values(sweep: Axis) -> Values:
        parameter = find_parameter(signature, sweep.name)
        return Values(sweep.name, [read_word(parameter, *word) for word in sweep.words()])

    return [values(each) if each.name else read_table(each.text, folder) for each in sweeps]


def settings(
    signature: Signature | None,
    sweeps: Iterable[Axis],
    arguments: Sequence[str],
    folder: Path | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> list[Setting]:
    """Returns the cross product of the user's sweeps. Without any, there is one setting."""
    return cross(signature, read_axes(signature, sweeps, folder), arguments, warn)


def cross(
    signature: Signature | None,
    axes: Sequence[Values | Table],
    arguments: Sequence[str],
    warn: Callable[[str], None] = lambda _: None,
) -> list[Setting]:
    """Returns all combinations, with the last axis changing fastest. Swept values override `arguments`."""
    matches = [
        axis.match(signature)
        if isinstance(axis, Table)
        else {axis.name: find_parameter(signature, axis.name)}
        for axis in axes
    ]
    names = list(map(_names, axes, matches))
    for name in (every := list(itertools.chain(*names))):
        if every.count(name) > 1:
            tables = [
                axis.name
                for axis, own in zip(axes, names, strict=True)
                if isinstance(axis, Table) and name in own
            ]
            advice = (
                f"it is a column of {' and '.join(tables)}" if tables else "list all its values in one sweep"
            )
            raise EngineError(f"{name} is swept twice; {advice}.")
    count = math.prod(len(axis.rows if isinstance(axis, Table) else axis.values) for axis in axes)
    if not 0 < count <= MAX_SETTINGS:
        raise EngineError(f"A sweep can have from 1 to {MAX_SETTINGS:,} settings, and this has {count:,}.")
    swept = [parameter for matched in matches for parameter in matched.values()]
    fixed = without(swept, arguments, signature) if signature else list(arguments)
    if signature and (tables_used := [axis for axis in axes if isinstance(axis, Table)]):
        _check_columns(signature, tables_used, swept, fixed, warn)
    columns = tuple(
        name for axis, own in zip(axes, names, strict=True) if isinstance(axis, Table) for name in own
    )
    return [
        Setting(
            {name: value for part in parts for name, value in part.values.items()},
            [*fixed, *(word for part in parts for word in part.arguments)],
            columns,
            tuple(row for part in parts for row in part.rows),
        )
        for parts in itertools.product(*map(_parts, axes, matches))
    ]


def _names(axis: Values | Table, matched: Mapping[str, Parameter]) -> list[str]:
    """Returns the names that an axis has in the results."""
    names = axis.columns if isinstance(axis, Table) else [axis.name]
    return [matched[name].name if name in matched else name for name in names]


def _parts(axis: Values | Table, matched: dict[str, Parameter]) -> list[Setting]:
    """Returns the settings of one axis alone."""
    if isinstance(axis, Table):
        return [Setting(*row, rows=((axis, number),)) for number, row in enumerate(axis.settings(matched), 1)]
    parameter = matched[axis.name]
    values = [typed(parameter, value) for value in axis.values]
    return [Setting({axis.name: value}, as_arguments(parameter, value)) for value in values]


def _check_columns(
    signature: Signature,
    tables: list[Table],
    swept: list[Parameter],
    fixed: list[str],
    warn: Callable[[str], None],
) -> None:
    """Refuses tables that lack a required parameter, and warns of columns that look meant to set something."""
    unset = [
        each
        for each in signature.parameters
        if each not in swept and without([each], fixed, signature) == fixed
    ]
    if missing := [each.name for each in unset if each.required]:
        has = "; ".join(f"{table.name} has the columns {listed(table.columns)}" for table in tables)
        raise EngineError(
            f"main needs {listed(missing)}, but {has}. Rename a column, or give one value for all rows."
        )
    for table in tables:
        matched = table.match(signature)
        for name in (name for name in table.columns if name not in matched):
            unused = f"The column {name} of {table.name} sets nothing"
            if close := difflib.get_close_matches(name.casefold(), [each.name for each in unset], 1, 0.75):
                warn(f"{unused}; did you mean {close[0]}?")
            elif name.casefold() == "seed":
                warn(f"{unused}. All rows run with the sweep's seed.")


def command_line(
    program: str,
    arguments: Sequence[str] = (),
    *,
    seed: int | None = None,
    models: Iterable[str] = (),
    tools: str | None = None,
    sweeps: Iterable[Axis] = (),
    options: Iterable[str] = (),
) -> str:
    """Spells a `run` command for this system's shell. Each model is `[ALIAS=]M`. `options` are appended."""
    words = ["pie-workbench", "run", f"./{program}" if program.startswith("-") else program]
    named = [*(("--model", each) for each in models), ("--seed", seed), ("--tools", tools)]
    for flag, value in (*named, *(("--sweep", each) for each in sweeps)):
        if value is not None:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    words += [*options, *(["--", *arguments] if arguments else [])]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
