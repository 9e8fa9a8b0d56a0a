"""Holds the facts about a launch that events lack. They are stored as JSON in the run's recording."""

import json
from typing import Any

import msgspec
from msgspec import Struct


class Provenance(Struct, frozen=True, omit_defaults=True):
    path: str | None = None  # This is the program's file.
    folder: str = ""  # Relative paths among the run's arguments start from this folder.
    tools: str | None = None  # This is the path of the tools file.
    summary: bool = False  # If set, the run's tokens, passes and pages are not kept.
    series: str = ""  # The runs of one sweep, or copies of one run, share this id.
    sweeps: list[tuple[str, str]] = []  # Each is a parameter and its typed values, or "" and a table's path.
    setting: dict[str, Any] = {}  # These are this run's values of the swept parameters.
    columns: tuple[str, ...] = ()  # These entries of `setting` come from a table's row.
    place: tuple[int, int] | None = None  # This is the setting's index, from 0, and the number of settings.
    kept: bool = False  # The run had finished before its sweep was resumed. Only its results are here.
    notes: str = ""

    def encode(self) -> str:
        """Encodes with `json`, because msgspec would turn a swept infinity into null."""
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def decode(cls, text: str) -> "Provenance":
        """Returns the defaults if the text is damaged, so that the recording still opens."""
        try:
            return msgspec.convert(json.loads(text), cls)
        except (ValueError, msgspec.ValidationError, RecursionError):
            return cls()
