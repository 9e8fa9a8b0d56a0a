"""What the window knows of a run beyond its events. It is kept with the run's recording, as JSON."""

import json
from typing import Any

import msgspec
from msgspec import Struct


class Provenance(Struct, frozen=True, omit_defaults=True):
    path: str | None = None  # of the program's file
    folder: str = ""  # in which the relative paths among its arguments begin
    tools: str | None = None  # the path of the tools file
    summary: bool = False  # its tokens, passes and pages are not kept
    series: str = ""  # what the runs of a sweep, or copies, have in common
    sweeps: list[tuple[str, str]] = []  # each parameter, and its values as they were typed
    setting: dict[str, Any] = {}  # its own swept values
    place: tuple[int, int] | None = None  # which setting of how many, from 0
    notes: str = ""

    def encode(self) -> str:
        """msgspec would turn a swept infinity into null."""
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def decode(cls, text: str) -> "Provenance":
        """A recording whose annotation is damaged still opens."""
        try:
            return msgspec.convert(json.loads(text), cls)
        except (ValueError, msgspec.ValidationError, RecursionError):
            return cls()
