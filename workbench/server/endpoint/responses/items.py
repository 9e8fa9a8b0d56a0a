"""Reads the input items of a Responses request as a conversation."""

from typing import Any, Literal

from msgspec import Struct

from workbench.client.chat import Message, ToolCall
from workbench.server.endpoint.bodies import convert, wrong
from workbench.server.endpoint.responses.toolbox import Toolbox, flat_name
from workbench.server.endpoint.tools import read_call
from workbench.server.endpoint.turns import Turns, unpack

_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class _Piece(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Piece]


class _Reasoning(Struct):
    content: list[_Piece] = []
    summary: list[_Piece] = []
    encrypted_content: str = ""


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str = ""


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str = ""


class _Output(Struct):
    call_id: str
    output: str | list[_Piece]


class _MoreTools(Struct):
    tools: list[dict[str, Any]]


_ITEMS: dict[str, type[Struct]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _Output,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Output,
    "additional_tools": _MoreTools,
}


def read_items(instructions: str, items: str | list[dict[str, Any]], toolbox: Toolbox) -> list[Message]:
    """An item can add to the toolbox."""
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    turns = Turns()
    if instructions:
        turns.say("system", instructions)
    for index, given in enumerate(items):
        field = f"input[{index}]"
        match item := _decoded(given, field):
            case _Message():
                text = _text(item.content, f"{field}.content", "" if item.role == "assistant" else "\n\n")
                turns.say("system" if item.role == "developer" else item.role, text)
            case _Reasoning():
                turns.think(
                    _text(item.content, f"{field}.content")
                    or unpack(item.encrypted_content, f"{field}.encrypted_content")
                    or _text(item.summary, f"{field}.summary")
                )
            case _FunctionCall():
                name = flat_name(item.namespace, item.name)
                turns.call(item.call_id, read_call(name, item.arguments, f"{field}.arguments"))
            case _CustomCall():
                turns.call(
                    item.call_id, ToolCall(flat_name(item.namespace, item.name), {"input": item.input})
                )
            case _Output():
                turns.result(item.call_id, _text(item.output, f"{field}.output"), f"{field}.call_id")
            case _MoreTools():
                toolbox.add(item.tools, f"{field}.tools")
    return turns.messages("input", go_on=bool(items) and items[-1].get("status") != "completed")


def _decoded(item: dict[str, Any], field: str) -> Struct:
    kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
    if kind == "item_reference":
        raise wrong(field, "refers to a stored item, but this server stores none: send the item itself")
    if not isinstance(kind, str) or kind not in _ITEMS:
        raise wrong(f"{field}.type", f"is {repr(kind)[:80]}, but only {', '.join(_ITEMS)} are supported")
    return convert(item, _ITEMS[kind], field)


def _text(content: str | list[_Piece], field: str, separator: str = "\n") -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, piece in enumerate(content):
        if piece.type not in _TEXTS:
            raise wrong(f"{field}[{index}].type", f"is {piece.type[:80]!r}, but only text is supported")
        if (text := piece.refusal if piece.type == "refusal" else piece.text) is None:
            raise wrong(f"{field}[{index}].text", "is required")
        texts.append(text)
    return separator.join(texts)
