"""Holds what the user has entered in the launch form, and turns it into launch settings."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from engine.protocol.values import Parameter, Signature
from workbench.client.settings import Axis, Setting, settings

MOST_COPIES = 128
SEED_PATTERN = "^[0-9]{0,18}$"
# A component declares no parameters, so its form is one command line.
COMMAND_LINE = [Parameter("arguments", "str", default_code="as in a shell: --name 'two words'")]


def quoted(word: str) -> str:
    """Quotes a word, if needed, so that a sweep reads it as one value."""
    plain = word and word == word.strip() and not set(word) & set(",\"'\n")
    return word if plain else '"' + word.replace('"', '""') + '"'


class LaunchForm(Struct, eq=False, omit_defaults=True, dict=True):
    """Everything in the form belongs to one program, and is kept in the settings."""

    values: dict[str, str] = {}  # Only fields that the user changed are here.
    swept: dict[str, str] = {}
    table: str = ""  # This is the path of a table whose rows are swept.
    seed: Annotated[str, Meta(pattern=SEED_PATTERN)] = ""
    copies: Annotated[int, Meta(ge=1, le=MOST_COPIES)] = 1
    tools: str = ""
    summary: bool = False
    changed: float = 0  # This is the time of the user's last change, in seconds since 1970.

    # This is not a field, so it is never stored. A new window must ask before it runs a stored tools file.
    tools_approved = False

    def sweeps(self, parameters: list[Parameter]) -> list[Axis]:
        """The table comes last, so that each choice of the other values runs over all its rows in turn."""
        axes = [Axis(each.name, self.swept[each.name]) for each in parameters if each.name in self.swept]
        return (
            [*axes, Axis("", path)]
            if (path := self.table.strip()) and parameters is not COMMAND_LINE
            else axes
        )

    def settings(
        self,
        parameters: list[Parameter],
        folder: Path | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> list[Setting]:
        """Returns one setting for each run to launch. It reads the table. Raises ValueError and EngineError."""
        signature = Signature(parameters=parameters)
        return settings(signature, self.sweeps(parameters), self._arguments(parameters), folder, warn)

    def _arguments(self, parameters: list[Parameter]) -> list[str]:
        """Returns flags for the fields that the user changed. The others follow the source's defaults."""
        if parameters is COMMAND_LINE:
            try:
                return shlex.split(self.values.get("arguments", ""))
            except ValueError as error:
                raise ValueError(f"Cannot split the arguments: {str(error).lower()}.") from None
        arguments = []
        for parameter in parameters:
            text, flag = self.values.get(parameter.name), parameter.flag
            if text is None:
                continue
            if parameter.nullable and not text:
                arguments.append("--no-" + flag[2:])
            elif parameter.many:
                arguments += [f"{flag}={line}" for line in text.split("\n") if line] or [flag]
            else:
                arguments.append(f"{flag}={text}")
        return arguments
