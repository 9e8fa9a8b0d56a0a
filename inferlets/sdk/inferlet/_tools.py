"""The user's own functions, which run outside the sandbox."""

import asyncio
import copy
import json
from collections.abc import Mapping
from typing import Any

from wit_world.imports import experiments

from inferlet import _checks, _host, _loop, _sites

given: list[dict[str, Any]] = []  # each with its name, description and parameters


class ToolError(RuntimeError):
    """A tool does not exist, raised an exception or took too long."""

    __module__ = "inferlet"


def tools() -> list[dict[str, Any]]:
    """The definitions of the tools that this run was given, as `Context(tools=...)` takes them."""
    return [{"type": "function", "function": copy.deepcopy(tool)} for tool in given]


def call(name: str, /, **arguments: Any) -> asyncio.Future[Any]:
    """Call a tool at once. Its arguments and its result are JSON values."""
    name, text, caller = _checks.text("name", name), _checks.as_json("arguments", arguments), _sites.caller()

    def start() -> int:
        try:
            return _host.call(experiments.call_tool, name, text, caller)
        except ValueError as error:
            raise ToolError(str(error)) from None

    def value(outcome: Any) -> Any:
        result, error = outcome
        if error is not None:
            raise ToolError(f"{name}: {error}")
        return json.loads(result)

    return _loop.promise(start, value)


def checked_tools(tools: Any) -> list[dict[str, Any]]:
    """Each definition in OpenAI's wrapper, which it may have already."""
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list of definitions, not {type(tools).__name__}")
    checked = []
    for at, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError(f"tools[{at}] must be an object with a name, a description and parameters")
        if not isinstance(function.get("strict"), bool | None):
            raise ValueError(f"strict in tools[{at}] must be true or false")
        checked.append({"type": "function", "function": function})
    return checked


def checked_calls(calls: Any) -> list[dict[str, Any]]:
    """Each with only its name and arguments. They may be wrapped in a `function`, as transformers has them."""
    checked = []
    for each in _checks.items("tool_calls", calls):
        each = each.get("function", each) if isinstance(each, Mapping) else None
        if not (isinstance(each, Mapping) and isinstance(each.get("arguments"), Mapping)):
            raise TypeError("a tool call must be a dict with a name, and a dict of arguments")
        checked.append(
            {"name": _checks.text("a call's name", each.get("name")), "arguments": each["arguments"]}
        )
    _checks.as_json("tool_calls", checked)
    return checked
