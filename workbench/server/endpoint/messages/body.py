"""Translates the body of a Messages request to the chat contract."""

from typing import Any, Literal

from msgspec import Struct, field

from workbench.client.chat import Request
from workbench.server.endpoint.bodies import wrong
from workbench.server.endpoint.messages.transcript import Content, Tool, Transcript, Turn
from workbench.server.endpoint.settings import Count, Sampling, reasoning_effort, thinking
from workbench.server.endpoint.tools import tool_choice


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Count | None = None
    display: str = ""


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct):
    effort: str = ""
    format: _Format | None = None


class Body(Sampling, Struct, kw_only=True):
    messages: list[Turn]
    system: Content = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] = []
    tools: list[Tool] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking = field(default_factory=_Thinking)
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None  # LiteLLM and older SDKs have the format here.
    mcp_servers: list[Any] = []
    container: Any = None

    def request(self) -> Request:
        for name in ("mcp_servers", "container"):
            if getattr(self, name):
                raise wrong(name, "is not supported: this server runs no tools itself")
        transcript = Transcript(self.system, self.messages, self.tools)
        messages, tools = transcript.messages(), transcript.tools()
        settings, template = self._thinking()
        settings |= self.settings(self.max_tokens, self.stop_sequences) | self._calls(tools)
        if form := self.output_config.format or self.output_format:
            if messages[-1].open and messages[-1].content:
                raise wrong("output_config.format", "cannot apply to an answer that the request has begun")
            settings["json_schema"] = form.schema
        return Request(messages, tools, settings, template)

    def _thinking(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Thinking is off unless it is asked for, because clients expect the first block to be the text."""
        if self.thinking.type == "disabled":
            return thinking(False)
        settings, template = thinking(True, self.thinking.budget_tokens)
        return settings, template | reasoning_effort(self.output_config.effort)[1]

    def _calls(self, tools: list[dict[str, Any]]) -> dict[str, Any]:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise wrong("tool_choice.name", "is required")
        mode = "required" if choice.type == "any" else choice.type
        settings = tool_choice(tools, mode, choice.name if mode == "tool" else None)
        return settings | (
            {"parallel_tool_calls": False} if tools and choice.disable_parallel_tool_use else {}
        )
