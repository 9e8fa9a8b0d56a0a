"""Holds a chat's settings, and turns them into the arguments that a chat program gets."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from workbench.client.chat import Message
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


class Setup(Struct, frozen=True, omit_defaults=True):
    system: str = ""
    tools: str = ""  # This is a tools file, as it was typed.
    must_call: bool = False  # The answer to a user's message has to call a tool.
    program: str = ""  # This is the file of the user's own chat program.
    first: Responder = Responder()
    second: Responder | None = None  # If it is set, each question gets two answers.

    @property
    def responders(self) -> list[Responder]:
        return [self.first, self.second] if self.second else [self.first]

    def tool_choice(self, messages: Sequence[Message]) -> dict[str, Any]:
        """Returns the keyword arguments of `generate` that make the answer to `messages` call a tool, if it must."""
        asked = self.must_call and self.tools.strip() and messages and messages[-1].role == "user"
        return {"tool_choice": "required"} if asked else {}
