"""What the user has entered in the launch form, and the settings that it stands for."""

import shlex
from dataclasses import dataclass, field

from engine.protocol.values import Parameter, Signature
from workbench.client.settings import Axis, Setting, settings

# A component declares no parameters, so its form is one command line.
COMMAND_LINE = [Parameter("arguments", "str", default_code="as in a shell: --name 'two words'")]


def quoted(word: str) -> str:
    """As one value of a sweep."""
    plain = word and word == word.strip() and not set(word) & set(",\"'\n")
    return word if plain else '"' + word.replace('"', '""') + '"'


@dataclass(eq=False)
class LaunchForm:
    """It is never stored, so no start of the window runs a tools file that was chosen in another."""

    values: dict[str, str] = field(default_factory=dict)  # of the fields that the user has changed
    swept: dict[str, str] = field(default_factory=dict)
    tools: str = ""
    summary: bool = False

    def sweeps(self, parameters: list[Parameter]) -> list[Axis]:
        return [Axis(each.name, self.swept[each.name]) for each in parameters if each.name in self.swept]

    def settings(self, parameters: list[Parameter]) -> list[Setting]:
        """Raises ValueError and EngineError."""
        return settings(
            Signature(parameters=parameters), self.sweeps(parameters), self._arguments(parameters)
        )

    def _arguments(self, parameters: list[Parameter]) -> list[str]:
        """Flags for the fields that the user changed. The others follow the defaults in the source."""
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
