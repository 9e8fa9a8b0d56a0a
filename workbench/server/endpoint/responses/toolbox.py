"""Presents the tools of a Responses request to the model as plain functions, and maps its calls back."""

from typing import Any, Literal

from msgspec import Struct

from workbench.client.chat import ToolCall
from workbench.server.endpoint.bodies import convert, wrong
from workbench.server.endpoint.tools import arguments_text, definition, tool_choice

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: list[dict[str, Any]] = []


class _Named(Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str = ""


class Choice(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] | None = None
    tools: list[_Named] = []


def flat_name(namespace: str, name: str) -> str:
    """Some families write a call as Python or as `functions.name`, so a dot cannot join the two."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._definitions: dict[str, dict[str, Any]] = {}
        self._origins: dict[str, _Named] = {}
        self.listed = self.add(tools, "tools")  # The response names these.
        if (
            tools and not self.listed
        ):  # Codex lists web search beside its functions. This request depends on it.
            kind = tools[0]["type"][:80]
            raise wrong("tools[0].type", f"is {kind!r}, but only function and custom tools are supported")

    def add(self, tools: list[dict[str, Any]], field: str, namespace: str = "") -> list[dict[str, Any]]:
        """Returns those that the model gets. The others are OpenAI's own, such as web search."""
        taken = []
        for index, given in enumerate(tools):
            tool = convert(given, _Tool, place := f"{field}[{index}]")
            if tool.type not in ("function", "custom", "namespace"):
                continue
            if not tool.name:
                raise wrong(f"{place}.name", "is required")
            if tool.type == "namespace":
                taken.append(given | {"tools": self.add(tool.tools, f"{place}.tools", tool.name)})
                continue
            name, origin = flat_name(namespace, tool.name), _Named(tool.type, tool.name, namespace)
            if self._origins.setdefault(name, origin) != origin:
                raise wrong(f"{place}.name", f"gives a second tool the name {name[:80]!r}")
            self._definitions[name] = _definition(name, tool)
            absent = ("description", "parameters", "strict") if tool.type == "function" else ()
            taken.append(dict.fromkeys(absent) | given)
        return taken

    def offer(self, choice: str | Choice) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Returns the definitions for the template, and the settings."""
        tools = list(self._definitions.values())
        if isinstance(choice, str):
            return tools, tool_choice(tools, choice)
        if choice.type != "allowed_tools":
            return tools, tool_choice(tools, name=flat_name(choice.namespace, choice.name))
        allowed = {flat_name(each.namespace, each.name) for each in choice.tools if each.name}
        if unknown := allowed - self._definitions.keys():
            raise wrong("tool_choice.tools", f"names {min(unknown)[:80]!r}, which is not among the tools")
        tools = [tool for name, tool in self._definitions.items() if name in allowed]
        return tools, tool_choice(tools, choice.mode or "auto")

    def item(self, call: ToolCall) -> dict[str, Any]:
        """Returns the call as an item of the output, without its ids and status."""
        origin = self._origins.get(call.name) or _Named("function", call.name)
        names = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
        if origin.type == "function":
            return {"type": "function_call", **names, "arguments": arguments_text(call)}
        text = call.arguments.get("input")
        return {
            "type": "custom_tool_call",
            **names,
            "input": text if isinstance(text, str) else arguments_text(call),
        }


def _definition(name: str, tool: _Tool) -> dict[str, Any]:
    """A custom tool takes free text, but the models know only calls with arguments."""
    if tool.type == "function":
        return definition(name, tool.description, tool.parameters, bool(tool.strict))
    form = tool.format or _Format()
    rule = f"\n\n`input` must match this {form.syntax} grammar:\n{form.definition}" if form.definition else ""
    return definition(name, tool.description + rule, _FREE_TEXT)
