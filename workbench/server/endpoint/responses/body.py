"""Translates the body of a Responses request to the chat contract."""

from typing import Any, Literal

from msgspec import Struct, field, to_builtins

from workbench.client.chat import Request
from workbench.server.endpoint.bodies import wrong
from workbench.server.endpoint.choices import Rivals
from workbench.server.endpoint.responses.items import read_items
from workbench.server.endpoint.responses.toolbox import Choice, Toolbox
from workbench.server.endpoint.settings import Count, Sampling, answer_format, reasoning_effort

_STATEFUL = {
    "previous_response_id": "send the whole conversation as `input`",
    "conversation": "send the whole conversation as `input`",
    "prompt": "send the text as `instructions`",
    "background": "wait for the response, or stream it",
}


class _Reasoning(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format = field(default_factory=lambda: _Format("text"))


class Body(Sampling, Struct, kw_only=True):
    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    text: _Text = field(default_factory=_Text)
    include: list[str] = []
    top_logprobs: Rivals = 0
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False

    def request(self, toolbox: Toolbox) -> Request:
        for name, advice in _STATEFUL.items():
            if getattr(self, name):
                raise wrong(name, f"is not supported, since this server stores nothing: {advice}")
        messages = read_items(self.instructions or "", self.input, toolbox)
        tools, calls = toolbox.offer(self.tool_choice)
        if tools and not self.parallel_tool_calls:
            calls["parallel_tool_calls"] = False
        form = answer_format(self.text.format.type, self.text.format.schema, "text.format.schema")
        if form and messages[-1].open and messages[-1].content:
            raise wrong("text.format", "cannot apply to an answer that the request has begun")
        settings, template = reasoning_effort(self.reasoning.effort)
        settings |= self.settings(self.max_output_tokens, self.stop) | calls | form
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Request(
            messages, tools, settings, template, logprobs=self.top_logprobs if has_logprobs else None
        )

    def repeated(self) -> dict[str, Any]:
        """Returns the fields that a response repeats as they came."""
        return {name: to_builtins(getattr(self, name)) for name in _REPEATED}


_REPEATED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "reasoning",
    "safety_identifier",
    "text",
    "tool_choice",
    "top_logprobs",
)
