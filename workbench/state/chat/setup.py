"""Holds a chat's settings, and turns them into the arguments that a chat program gets."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct

from workbench.state.workspace.samplers import Chosen, arguments_of

MAX_TOKENS = 4096  # This is the default length of an answer. It leaves room for thinking.

Thinking = Literal["default", "on", "off"]


class Responder(Struct, frozen=True, omit_defaults=True):
    """What writes an answer: a model, with its samplers."""

    model: str | None = None  # None means the engine's default model.
    source: str = ""  # The model is loaded from here if the engine lacks it.
    samplers: Chosen = {}
    thinking: Thinking = "default"
    thinking_budget: int = 0  # With 0, there is no limit.

    def settings(self, recommended: Mapping[str, float]) -> dict[str, Any]:
        """Returns the keyword arguments of `generate`."""
        settings = arguments_of(self.samplers, {**recommended, "max_tokens": MAX_TOKENS})
        if self.thinking == "off":  # Some templates have no switch, and only an empty budget stops them.
            return settings | {"thinking_budget": 0}
        return settings | ({"thinking_budget": self.thinking_budget} if self.thinking_budget else {})

    def template(self) -> dict[str, Any]:
        """Returns the arguments of the chat template. The families have two names for the switch."""
        names = () if self.thinking == "default" else ("enable_thinking", "thinking")
        return dict.fromkeys(names, self.thinking == "on")


class Setup(Struct, frozen=True, omit_defaults=True):
    system: str = ""
    tools: str = ""  # This is a tools file, as it was typed.
    program: str = ""  # This is the file of the user's own chat program.
    first: Responder = Responder()
    second: Responder | None = None  # If it is set, each question gets two answers.

    @property
    def responders(self) -> list[Responder]:
        return [self.first, self.second] if self.second else [self.first]
