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
from engine.protocol.values import Refusal as Refusal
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
    name: str = ""  # Some templates show who has spoken.


class Request(Struct, frozen=True, omit_defaults=True):
    messages: list[Message] = []
    tools: list[dict[str, Any]] = []
    settings: dict[str, Any] = {}
    template: dict[str, Any] = {}
    model: str | None = None
    prompt: str | list[int] | None = (
        None  # In place of `messages`, the model continues this, with no template.
    )
    logprobs: int | None = None  # The answer's tokens are reported, each with this many of the likeliest.
    echo: bool = False  # The tokens of `prompt` are reported too.
    only_new: bool = False  # The parts and ids leave out what an open message already had.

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
    prompt_tokens: int | None = None  # This comes alone and first. `Answer` does not count it as a part.


class _Result(Struct):
    finish_reason: FinishReason = "stop"
    ids: list[int] = []
    stop_string: str | None = None
    completion_tokens: int | None = None
    reasoning_tokens: int = 0


class Answer:
    """Collects one run's answer. `take` and `on_part` run on the client's reader thread.

    Once the run has ended, the answer has a `finish_reason` or a `problem`, unless the run was stopped.
    With the `request`, it is refused if the program has left out something that was asked for.
    """

    def __init__(
        self, on_part: Callable[[Part], None] = lambda _: None, request: Request | None = None
    ) -> None:
        self.parts: list[Part] = []
        self.notices: list[str] = []  # These are the engine's warnings.
        self.finish_reason: FinishReason | None = None
        self.ids: list[int] = []
        self.stop_string: str | None = None  # This one ended the answer.
        self.accepted = False  # The request has passed its checks, and `prompt_tokens` is known.
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self.problem = ""
        self.refusal: Refusal | None = None  # If this is set, so is `problem`.
        self._on_part, self._request = on_part, request
        self._run: int | None = None
        self._latest_context: int | None = None
        self._unread_prompt: int | None = None  # This context has the prompt, and has had no pass yet.

    @property
    def reasoning(self) -> str:
        return "".join([part.reasoning for part in self.parts])

    @property
    def content(self) -> str:
        return "".join([part.content for part in self.parts])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part.tool_call for part in self.parts if part.tool_call]

    @property
    def logprobs(self) -> list[Logprob]:
        return [each for part in self.parts for each in part.logprobs]

    @property
    def echo(self) -> list[Logprob]:
        return [each for part in self.parts for each in part.echo]

    def take(self, event: events.Event) -> None:
        self._run = self._run or event.run
        match event:
            case _ if event.run != self._run:  # The runs that the program launches do not speak for it.
                pass
            case events.MessageSent():
                self._take_part(event.text)
            case events.ContextOpened():
                self._latest_context = event.context
            case events.PassSubmitted() if event.queue == self._unread_prompt:
                self._unread_prompt = None
                self.cached_tokens = min(len(event.tokens), self.prompt_tokens) * event.reused
            case events.Notice():
                self.notices.append(event.text)
            case events.RunEnded(failure=failure) if failure:
                self.problem, self.refusal = failure.message, failure.refusal
            case events.RunEnded(status="finished") if not self.problem:
                self._take_result(event.value or "null")

    def _take_part(self, text: str) -> None:
        try:
            part = msgspec.json.decode(text, type=Part)
        except (ValueError, RecursionError) as error:
            self.problem = self.problem or _breach("sent", text, error)
            return
        if part.prompt_tokens is None:
            self.parts.append(part)
            self._on_part(part)
        else:
            self.accepted, self.prompt_tokens = True, part.prompt_tokens
            self._unread_prompt = self._latest_context

    def _take_result(self, text: str) -> None:
        try:
            result = msgspec.json.decode(text, type=_Result)
        except (ValueError, RecursionError) as error:
            self.problem = _breach("returned", text, error)
            return
        self.ids, self.stop_string = result.ids, result.stop_string
        self.completion_tokens = (
            len(self.ids) if result.completion_tokens is None else result.completion_tokens
        )
        self.reasoning_tokens = result.reasoning_tokens
        if field := self._left_out():
            self.problem = f"This model's program does not report {field}."
            self.refusal = Refusal(self.problem, field)
        else:
            self.finish_reason = result.finish_reason

    def _left_out(self) -> str | None:
        if not (request := self._request):
            return None
        if request.echo and not self.echo:
            return "echo"
        due = self.completion_tokens if self.ids else bool(self.content)
        return "logprobs" if request.logprobs is not None and len(self.logprobs) < due else None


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
