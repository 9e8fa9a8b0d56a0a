"""Writes a chat as Markdown, as JSON, or as an inferlet that asks for one of its answers again."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from workbench.client.chat import Message
from workbench.state.chat.captions import cut_mark, spelled_call
from workbench.state.chat.tree import ROOT, Chat

EXPORT_VERSION = 1


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&#!~|])", r"\\\1", " ".join(text.split()))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_markdown(chat: Chat) -> bytes:
    """Has the chosen path. All text is fenced, so that no viewer runs its HTML or fetches its images."""
    system = chat.head.setup.system
    parts = [f"# {_escaped(chat.head.title or 'Chat')}", *["## System", _fenced(system)] * bool(system)]
    for turn in chat.path():
        name = turn.origin.model if turn.origin else turn.tool
        parts.append(f"## {turn.role.capitalize()}" + f" ({_escaped(name)})" * bool(name))
        parts += ["*Thinking*", _fenced(turn.reasoning), "*Answer*"] * bool(turn.reasoning)
        parts += [_fenced(turn.content)] * bool(turn.content)
        parts += [each for call in turn.tool_calls for each in ("*Tool call*", _fenced(spelled_call(call)))]
        parts += [f"*{mark}*"] if (mark := cut_mark(turn)) else []
    return ("\n\n".join(parts) + "\n").encode()


def as_json(chat: Chat) -> bytes:
    """Has the chosen path as the messages of a chat request, and the whole tree."""
    path = chat.path()
    document = {
        "version": EXPORT_VERSION,
        "title": chat.head.title,
        "setup": chat.head.setup,
        "messages": chat.messages(path[-1].id if path else ROOT),
        "path": [turn.id for turn in path],
        "turns": [replace(turn, picks=b"") for turn in chat.turns.values()],
    }
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]


def _step(message: Message) -> str:
    extras = {"reasoning": message.reasoning, "tool_calls": msgspec.to_builtins(message.tool_calls)}
    given = _keywords({name: value for name, value in extras.items() if value})
    return f"ctx.{message.role}({', '.join([repr(message.content), *given])})"


def as_inferlet(
    messages: list[Message],
    settings: Mapping[str, Any],
    template: Mapping[str, Any],
    model: str | None,
    tools: bool | list[dict[str, Any]],
) -> str:
    """`tools` has their definitions, or says whether the program takes those of its tools file."""
    offered = "inferlet.tools()" if tools is True else repr(tools)
    opening = [f"inferlet.model({model!r})"] * bool(model) + [f"tools={offered}"] * bool(tools)
    lines = [f"ctx = inferlet.Context({', '.join(opening + _keywords(template))})", *map(_step, messages)]
    lines += ["ctx.assistant(open=True)"] * (messages[-1].role not in ("user", "tool"))
    lines.append(f"return await ctx.generate({', '.join(_keywords(settings))})")
    return "import inferlet\n\n\nasync def main() -> str:\n" + "".join(f"    {line}\n" for line in lines)
