"""Exports that a run made while it repeated another. They go under other names, and end with it."""

from typing import Any

from engine.debug import calls
from engine.resources.pool import MAX_NAME
from engine.runtime.run import Run
from engine.sandbox.native.fiber import Import


class OwnExports:
    def __init__(self, run: Run) -> None:
        self.aliases: dict[str, str] = {}
        self._run = run

    def call(self, import_: Import, values: list[Any], repeating: bool) -> Any:
        """For any call that names or lists exports."""
        verb = calls.short(import_.label)
        if verb in calls.LISTINGS:
            names = {alias: name for name, alias in self.aliases.items()}
            return list({names.get(name, name): count for name, count in import_.function(*values)}.items())
        index = max(index for index, value in enumerate(values) if isinstance(value, str))
        name = values[index]
        if verb in calls.EXPORTS and repeating:
            self.aliases.setdefault(
                name,
                f"{name[: MAX_NAME - 64]} (run {self._run.id} only, {next(self._run.commons.ids.aliases)})",
            )
        elif verb in calls.EXPORTS:
            self._withdraw(name)
        elif verb in calls.RELEASES and (repeating or name in self.aliases):
            return self._withdraw(name)
        return import_.function(*values[:index], self.aliases.get(name, name), *values[index + 1 :])

    def close(self) -> None:
        for name in list(self.aliases):
            self._withdraw(name)

    def _withdraw(self, name: str) -> None:
        alias = self.aliases.pop(name, None)
        for model in self._run.used_models:
            for kind, pool in model.pools.items():
                if alias in pool.exports:
                    self._run.holdings_of(model, kind).withdraw(alias)
