"""Turns what a script gives as `sweep=` into the axes of a sweep."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, Protocol

from engine.protocol.errors import EngineError
from engine.protocol.values import Signature
from workbench.client.arguments import find_parameter
from workbench.client.plain_values import is_frame, plain
from workbench.client.settings import Values
from workbench.client.sweep_tables import Table, column_key, is_missing, read_table
from workbench.scripting.attachments import Attachments

_FORMS = (
    'sweep must give a list for each name, as in {"temperature": [0, 0.7]}, '
    "or be a table: a path, a list of dicts or a data frame."
)


class Frame(Protocol):
    @property
    def columns(self) -> Any: ...


Swept = Mapping[str, Iterable[Any]] | str | os.PathLike[str] | Frame | Iterable[Any]


def axes_of(signature: Signature | None, sweep: Any, attachments: Attachments) -> list[Values | Table]:
    """A sequence of dicts is a table. Any other sequence has several sweeps, whose product is wanted."""
    if _is_sequence(sweep) and not all(map(_is_row, sweep := list(sweep))):
        return [axis for part in sweep for axis in _axes(signature, part, attachments)]
    return _axes(signature, sweep, attachments)


def _axes(signature: Signature | None, sweep: Any, attachments: Attachments) -> list[Values | Table]:
    if isinstance(sweep, str | os.PathLike):
        return [read_table(os.fspath(sweep))]
    if isinstance(sweep, Mapping):
        if not all(
            isinstance(each, Iterable) and not isinstance(each, str | bytes) for each in sweep.values()
        ):
            raise EngineError(_FORMS)
        return [
            Values(name, [attachments.attach(find_parameter(signature, name), each) for each in values])
            for name, values in sweep.items()
        ]
    if is_frame(sweep):
        try:
            rows = plain(sweep)
        except ValueError as error:
            raise EngineError(f"The data frame cannot be swept: {error}.") from None
    elif not (_is_sequence(sweep) and all(map(_is_row, rows := list(sweep)))):
        raise EngineError(_FORMS)
    return [Table("the table", list(map(_cells, rows)), attach=attachments.attach)]


def known_values(sweep: Any) -> dict[str, Iterable[Any]]:
    """Returns each name's swept values, as far as that reads no file and uses up no iterator."""
    if isinstance(sweep, Mapping):
        return {name: each for name, each in sweep.items() if isinstance(each, Collection)}
    if is_frame(sweep):
        with suppress(ValueError):  # `axes_of` reports it.
            return known_values(plain(sweep))
    if not (_is_sequence(sweep) and isinstance(sweep, Collection)):
        return {}
    if not all(map(_is_row, sweep)):
        return {name: values for part in sweep for name, values in known_values(part).items()}
    columns: dict[str, list[Any]] = {}
    for row in sweep:
        for name, cell in _cells(row).items():
            if not is_missing(cell):
                columns.setdefault(name, []).append(cell)
    return {**{column_key(name): cells for name, cells in columns.items()}, **columns}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not (isinstance(value, str | bytes | Mapping) or is_frame(value))


def _is_row(value: Any) -> bool:
    return isinstance(value, Mapping) or is_dataclass(value)


def _cells(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping):
        return {str(name): cell for name, cell in row.items()}
    return {each.name: getattr(row, each.name) for each in fields(row)}
