"""The client's side of the chat contract: a request goes to a chat program, and one answer streams back.

Launch the program with `Request.input()`, and with `Answer.take` among the watchers.
"""

import asyncio
import json
from collections.abc import Callable, Iterable
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from engine.protocol import events
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE, Tool
from workbench.client.environment import RunEnvironment
from workbench.client.run_handle import Input

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any] = {}


class Message(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    ids: list[int] | None = None  # The model that is asked has generated these tokens for the turn.
    open: bool = False  # The model goes on with this message, which is the last.


class Request(Struct, frozen=True, omit_defaults=True):
    messages: list[Message] = []
    tools: list[dict[str, Any]] = []
    settings: dict[str, Any] = {}
    template: dict[str, Any] = {}
    model: str | None = None
    prompt: str | list[int] | None = None  # In place of `messages`, the model continues this, with no template.
    logprobs: int | None = None  # The answer's tokens are reported, each with this many of the likeliest.
    echo: bool = False  # The tokens of `prompt` are reported too.

    def input(self) -> Input:
        """Returns all the input of the run. Raises EngineError if the request cannot be sent."""
        text = msgspec.json.encode(self).decode()
        if len(text) > MAX_MESSAGE:
            raise EngineError(f"The chat has {len(text):,} characters, and the limit is {MAX_MESSAGE:,}.")
        return Input([text], [])


class Logprob(Struct, frozen=True):
    """A token, and the model's own log-probability for it. A prompt's first token has none."""

    id: int
    piece: bytes
    logprob: float | None
    top: list["Logprob"] = []


class Part(Struct, frozen=True, forbid_unknown_fields=True):
    """One message of a chat program."""

    reasoning: str = ""
    content: str = ""
    tool_call: ToolCall | None = None
    logprobs: list[Logprob] = []
    echo: list[Logprob] = []  # These are the prompt's tokens. They come before the rest.


class Refusal(NamedTuple):
    """The request is at fault, and not the program. `field` is the contract's name, such as `temperature`."""

    message: str
    field: str | None = None
    too_long: bool = False


class _Result(Struct):
    finish_reason: FinishReason = "stop"
    ids: list[int] = []


class Answer:
    """Collects one run's answer. `take` and `on_part` run on the client's reader thread.

    Once the run has ended, the answer has a `finish_reason` or a `problem`, unless the run was stopped.
    """

    def __init__(self, on_part: Callable[[Part], None] = lambda _: None) -> None:
        self.parts: list[Part] = []
        self.notices: list[str] = []  # These are the engine's warnings.
        self.finish_reason: FinishReason | None = None
        self.ids: list[int] = []
        self.stop_string: str | None = None  # This one ended the answer.
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self.problem = ""
        self.refusal: Refusal | None = None  # If this is set, so is `problem`.
        self._on_part = on_part
        self._run: int | None = None

    @property
    def reasoning(self) -> str:
        return "".join([part.reasoning for part in self.parts])

    @property
    def content(self) -> str:
        return "".join([part.content for part in self.parts])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part.tool_call for part in self.parts if part.tool_call]

    def take(self, event: events.Event) -> None:
        self._run = self._run or event.run
        match event:
            case _ if event.run != self._run:  # The runs that the program launches do not speak for it.
                pass
            case events.MessageSent():
                self._take_part(event.text)
            case events.Notice():
                self.notices.append(event.text)
            case events.RunEnded(failure=failure) if failure:
                self.problem = failure.message
            case events.RunEnded(status="finished") if not self.problem:
                self._take_result(event.value or "null")

    def _take_part(self, text: str) -> None:
        try:
            part = msgspec.json.decode(text, type=Part)
        except (ValueError, RecursionError) as error:
            self.problem = self.problem or _breach("sent", text, error)
        else:
            self.parts.append(part)
            self._on_part(part)

    def _take_result(self, text: str) -> None:
        try:
            result = msgspec.json.decode(text, type=_Result)
        except (ValueError, RecursionError) as error:
            self.problem = _breach("returned", text, error)
        else:
            self.finish_reason, self.ids = result.finish_reason, result.ids


def _breach(verb: str, text: str, error: Exception) -> str:
    reason = f": {error}" * isinstance(error, msgspec.ValidationError)
    return (
        f"The program {verb} {text[:80]!r}, which a chat program may not{reason}. It must send its text with "
        'request.send("content", text), and return request.finish(ctx).'
    )


def default_program() -> Path:
    return Path(str(resources.files("inferlets"))) / "assistant.py"


def definitions(tools: Iterable[Tool]) -> list[dict[str, Any]]:
    """Returns the tools in the form that chat templates take."""
    return [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in tools]


class ToolResult(NamedTuple):
    text: str  # The model reads this.
    failed: bool = False


async def call_tool(environment: RunEnvironment, call: ToolCall) -> ToolResult:
    """Carries out a call of the model's. A failure is a result too, so that the model can try again."""
    names = [tool.name for tool in environment.tools.definitions]
    if call.name not in names:
        known = f"The tools are {', '.join(names)}." if names else "There are no tools."
        return ToolResult(f"Error: there is no tool {call.name}. {known}", True)
    answer = await asyncio.wrap_future(environment.call(call.name, json.dumps(call.arguments)))
    if answer.error is not None:
        return ToolResult(f"Error: {answer.error}", True)
    return ToolResult(json.loads(answer.value) if answer.value.startswith('"') else answer.value)
