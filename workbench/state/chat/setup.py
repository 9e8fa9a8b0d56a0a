"""Holds a chat's settings, and turns them into the arguments that a chat program gets."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from workbench.client.chat import Message
from workbench.state.spelling import counted
from workbench.state.workspace.samplers import Chosen, arguments_of

MAX_TOKENS = 4096  # This is the default length of an answer. It leaves room for thinking.

Thinking = Literal["default", "on", "off"]


class Responder(Struct, frozen=True, omit_defaults=True):
    """What writes an answer: a model, with its samplers."""

    model: str | None = None  # None means the engine's default model.
    source: str = ""  # The model is loaded from here if the engine lacks it.
    samplers: Chosen = {}
    thinking: Thinking = "default"
    thinking_budget: int | None = None  # None means no limit, and 0 no thinking.

    def settings(self, recommended: Mapping[str, float]) -> dict[str, Any]:
        """Returns the keyword arguments of `generate`."""
        settings = arguments_of(self.samplers, {**recommended, "max_tokens": MAX_TOKENS})
        # Some templates have no switch, and only a budget of 0 stops them.
        budget = 0 if self.thinking == "off" else self.thinking_budget
        return settings if budget is None else settings | {"thinking_budget": budget}

    def template(self) -> dict[str, Any]:
        """Returns the arguments of the chat template. The families have two names for the switch."""
        names = () if self.thinking == "default" else ("enable_thinking", "thinking")
        return dict.fromkeys(names, self.thinking == "on")


class Imported(Struct, frozen=True, omit_defaults=True):
    """What a chat has kept of the request that it was opened from, and that its form has no field for."""

    tools: list[
        dict[str, Any]
    ] = []  # These are only definitions. The request's client carried out the calls.
    settings: dict[str, Any] = {}
    template: dict[str, Any] = {}

    @property
    def names(self) -> list[str]:
        return [*([counted(len(self.tools), "tool")] if self.tools else []), *self.settings, *self.template]


class Setup(Struct, frozen=True, omit_defaults=True):
    system: str = ""
    tools: str = ""  # This is a tools file, as it was typed.
    must_call: bool = False  # The answer to a user's message has to call a tool.
    program: str = ""  # This is the file of the user's own chat program.
    first: Responder = Responder()
    second: Responder | None = None  # If it is set, each question gets two answers.
    imported: Imported = Imported()

    @property
    def responders(self) -> list[Responder]:
        return [self.first, self.second] if self.second else [self.first]

    def tool_choice(self, messages: Sequence[Message]) -> dict[str, Any]:
        """Returns the keyword arguments of `generate` that make the answer to `messages` call a tool, if it must."""
        asked = self.must_call and self.tools.strip() and messages and messages[-1].role == "user"
        given = {name: value for name, value in self.imported.settings.items() if name == "tool_choice"}
        return {"tool_choice": "required"} if asked else given if self.imported_tools else {}

    @property
    def imported_tools(self) -> list[dict[str, Any]]:
        """A tools file takes the place of a request's tools."""
        return [] if self.tools.strip() else self.imported.tools

    def settings(self, responder: Responder, recommended: Mapping[str, float]) -> dict[str, Any]:
        """Returns the keyword arguments of `generate`, apart from `tool_choice`."""
        given = {name: value for name, value in self.imported.settings.items() if name != "tool_choice"}
        return given | responder.settings(recommended)

    def template(self, responder: Responder) -> dict[str, Any]:
        return self.imported.template | responder.template()
