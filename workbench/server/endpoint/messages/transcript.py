"""Reads the blocks of a Messages request: the conversation, and the tools that are on offer at its end."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from workbench.client.chat import Message, Role, ToolCall
from workbench.server.endpoint.bodies import convert, wrong
from workbench.server.endpoint.tools import definition
from workbench.server.endpoint.turns import Turns, unpack

Content = str | list[dict[str, Any]]

# Claude Code opens its system text with this line, whose changing values would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content
    clear_at: Literal["never", "next_user_message"] = "never"


class Tool(Struct):
    name: str = ""
    type: str = "custom"
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False
    defer_loading: bool = False


class _Text(Struct):
    text: str


class _Thinking(Struct):
    thinking: str
    signature: str = ""


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _ToolReference(Struct):
    tool_name: str


class _ChangedTool(Struct):
    type: Literal["tool_reference"]
    name: str


class _ToolChange(Struct):
    type: str
    tool: _ChangedTool


_TEXT = {"text": _Text}
_BLOCKS: dict[str, Mapping[str, type[Struct]]] = {
    "system": _TEXT | {"tool_addition": _ToolChange, "tool_removal": _ToolChange},
    "user": _TEXT | {"tool_result": _ToolResult},
    "assistant": _TEXT | {"thinking": _Thinking, "tool_use": _ToolUse},
    "tool": _TEXT | {"tool_reference": _ToolReference},
}


class Transcript:
    def __init__(self, system: Content, turns: list[Turn], tools: list[Tool]) -> None:
        if not turns:
            raise wrong("messages", "must hold at least one message")
        self._turns, self._tools = Turns(), tools
        # Anthropic's own search cannot run here, so the tools that it would find are on offer from the start.
        is_searched = any(tool.type.startswith("tool_search") for tool in tools)
        self._hidden = {tool.name for tool in tools if tool.defer_loading and not is_searched}
        for _, block in _blocks(system, _TEXT, "system"):
            if text := block.text.partition("\n")[2] if block.text.startswith(_BILLING) else block.text:
                self._turns.say("system", text)
        last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            if turn.clear_at == "never" or index >= last_user:
                for field, block in _blocks(turn.content, _BLOCKS[turn.role], f"messages[{index}].content"):
                    self._add(turn.role, block, field)

    def messages(self) -> list[Message]:
        return self._turns.messages("messages")

    def tools(self) -> list[dict[str, Any]]:
        """Agents list Anthropic's own tools beside theirs. A request with no others depends on them."""
        own = [tool for tool in self._tools if tool.type == "custom"]
        if self._tools and not own:
            kind = self._tools[0].type[:80]
            raise wrong("tools[0].type", f"is {kind!r}, but only tools with an `input_schema` are supported")
        for index, tool in enumerate(self._tools):
            if tool.type == "custom" and not tool.name:
                raise wrong(f"tools[{index}].name", "is required")
        offered = [tool for tool in own if tool.name not in self._hidden]
        return [definition(tool.name, tool.description, tool.input_schema, tool.strict) for tool in offered]

    def _add(self, role: Role, block: Struct, field: str) -> None:
        match block:
            case _Text():
                self._turns.say(role, block.text, "" if role == "assistant" else "\n\n")
            case _Thinking():
                self._turns.think(block.thinking or unpack(block.signature, f"{field}.signature"))
            case _ToolUse():
                self._turns.call(block.id, ToolCall(block.name, block.input))
            case _ToolResult():
                self._turns.result(block.tool_use_id, self._result(block, field), f"{field}.tool_use_id")
            case _ToolChange(type="tool_addition"):
                self._hidden.discard(block.tool.name)
            case _ToolChange():
                self._hidden.add(block.tool.name)

    def _result(self, result: _ToolResult, field: str) -> str:
        lines = []
        for _, block in _blocks(result.content, _BLOCKS["tool"], f"{field}.content"):
            if isinstance(block, _ToolReference):
                self._hidden.discard(block.tool_name)
                lines.append(f"The tool {block.tool_name} is now available.")
            else:
                lines.append(block.text)
        text = "\n".join(lines)
        has_failed = result.is_error or result.status == "failed"  # Templates have no mark for this.
        return f"Error: {text}" if has_failed and not text.startswith("Error") else text


def _blocks(content: Content, kinds: Mapping[str, type[Struct]], field: str) -> Iterator[tuple[str, Any]]:
    """Yields each block with its place in the body."""
    if isinstance(content, str) or not content:
        yield field, _Text(content if isinstance(content, str) else "")
        return
    for index, block in enumerate(content):
        place, kind = f"{field}[{index}]", block.get("type")
        if not isinstance(kind, str) or kind not in kinds:
            raise wrong(
                f"{place}.type", f"is {repr(kind)[:80]}, but only {' or '.join(kinds)} is supported here"
            )
        yield place, convert(block, kinds[kind], place)
