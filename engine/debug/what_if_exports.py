"""Keeps the exports that a what-if makes while it repeats a run. They get aliases, and end with it."""

from typing import Any

from engine.resources.pool import MAX_NAME
from engine.runtime.runs.run import Run
from engine.sandbox.native.fiber import Import
from engine.sandbox.replay import Replay


class WhatIfExports:
    def __init__(self, run: Run) -> None:
        self.aliases: dict[str, str] = {}
        self._run = run

    def call(self, import_: Import, values: list[Any], repeating: bool) -> Any:
        """Makes a call that names or lists exports, and translates between names and aliases."""
        replay = import_.replay
        if replay is Replay.LIST_EXPORTS:
            names = {alias: name for name, alias in self.aliases.items()}
            return list({names.get(name, name): count for name, count in import_.function(*values)}.items())
        index = max(index for index, value in enumerate(values) if isinstance(value, str))
        name = values[index]
        if replay is Replay.EXPORT and repeating:
            suffix = f"(run {self._run.id} only, {next(self._run.engine.ids.aliases)})"
            self.aliases.setdefault(name, f"{name[: MAX_NAME - 64]} {suffix}")
        elif replay is Replay.EXPORT:
            self._withdraw(name)
        elif replay is Replay.RELEASE and (repeating or name in self.aliases):
            return self._withdraw(name)
        return import_.function(*values[:index], self.aliases.get(name, name), *values[index + 1 :])

    def close(self) -> None:
        for name in list(self.aliases):
            self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        if (alias := self.aliases.pop(name, None)) is None:
            return
        for model in self._run.resources.models:
            for kind in model.pools:
                if (holdings := self._run.resources.holdings(model, kind)).has_export(alias):
                    holdings.withdraw(alias)
