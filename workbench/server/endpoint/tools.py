"""Translates what the chat APIs share about tools: definitions, calls with their ids, and results."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from workbench.client.chat import Message, ToolCall
from workbench.server.endpoint.bodies import parse, wrong


def new_id(prefix: str) -> str:
    """Returns an id for a response, an item or a call. The prefix includes its separator, as in "call_"."""
    return prefix + secrets.token_hex(12)


def definition(
    name: str, description: str = "", parameters: dict[str, Any] | None = None, strict: bool = False
) -> dict[str, Any]:
    """Returns a tool in the form that chat templates take. Many of them fail without one of these keys."""
    parameters = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def tool_choice(
    tools: Sequence[dict[str, Any]], mode: str = "auto", name: str | None = None
) -> dict[str, Any]:
    """Returns the settings for "auto", "none" or "required", or for a call of the tool with this `name`."""
    if name is not None:
        if name not in (tool["function"]["name"] for tool in tools):
            raise wrong("tool_choice", f"names {name[:80]!r}, which is not among the tools")
        return {"tool_choice": {"type": "function", "function": {"name": name}}}
    if mode == "required" and not tools:
        raise wrong("tool_choice", "demands a call, but the request has no tools")
    return {"tool_choice": mode} if tools and mode != "auto" else {}


def read_call(name: str, arguments: str | dict[str, Any], field: str) -> ToolCall:
    """OpenAI's APIs have the arguments as JSON text, which stands at `field`."""
    given = (
        (parse(arguments, field) if arguments.strip() else {}) if isinstance(arguments, str) else arguments
    )
    if not isinstance(given, dict):
        raise wrong(field, "must be a JSON object")
    return ToolCall(name, given)


def arguments_text(call: ToolCall) -> str:
    return msgspec.json.encode(call.arguments).decode()


@dataclass
class _Call:
    id: str
    result: str | None = None
    field: str = ""  # The result's id stands here.


class Conversation:
    """Collects messages. The APIs match a result to its call by id, and the chat contract by its place."""

    def __init__(self) -> None:
        self._turns: list[tuple[Message, list[_Call]]] = []
        self._waiting: dict[str, list[_Call]] = {}  # The last call of each list is next to be answered.
        self._latest: list[_Call] = []

    def add(self, message: Message, call_ids: Sequence[str] = ()) -> None:
        """There is an id for each of the message's calls. It is empty if the client gave none."""
        calls = [_Call(id) for id in call_ids]
        self._turns.append((message, calls))
        self._latest = calls[::-1] or self._latest
        for call in reversed(calls):
            self._waiting.setdefault(call.id, []).append(call)

    def add_result(self, call_id: str, content: str, field: str) -> None:
        """`field` is where the id stands. A result without one answers the next call of the latest message."""
        waiting = self._waiting.get(call_id, []) if call_id else self._latest
        while waiting and waiting[-1].result is not None:
            waiting.pop()
        if not waiting:
            raise wrong(field, f"is {call_id[:80]!r}, but no earlier call with that id awaits a result")
        waiting[-1].result, waiting[-1].field = content, field

    def messages(self) -> list[Message]:
        """Returns the messages, in which the results follow their calls directly and in order."""
        messages = []
        for message, calls in self._turns:
            messages.append(message)
            skipped = None
            for call in calls:
                if call.result is None:
                    skipped = skipped or call
                elif skipped:
                    raise wrong(call.field, f"answers a later call, but {skipped.id[:80]!r} has no result")
                else:
                    messages.append(Message("tool", call.result))
        return messages
