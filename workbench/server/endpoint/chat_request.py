"""Translates the body of OpenAI's /v1/chat/completions to the chat contract."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from workbench.client.chat import Message, Request
from workbench.server.endpoint import tools
from workbench.server.endpoint.bodies import wrong
from workbench.server.endpoint.choices import Choosing, Limit, Rivals
from workbench.server.endpoint.settings import reasoning_effort

_ONLY_TEXT = "This server reads and writes only text"
_LEGACY = "belongs to the older form of calls, which is not supported. Use `tools` and `tool_calls`"


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(Struct):
    function: _Called
    id: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] = ""
    name: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""
    function_call: Any = None
    audio: Any = None


class _Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(_Tool):
    allowed_tools: _Allowed | None = None


class Body(Choosing, Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Rivals = 0
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = True
    modalities: list[str] = []
    audio: Any = None
    web_search_options: Any = None
    functions: list[Any] = []
    function_call: Any = None

    @property
    def limit_field(self) -> str:
        return "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"


def translate(body: Body) -> Request:
    _check(body)
    definitions, choice = _tools(body)
    thinking, template = reasoning_effort(body.reasoning_effort)
    settings = body.generation(getattr(body, body.limit_field)) | thinking | choice
    if definitions and not body.parallel_tool_calls:
        settings["parallel_tool_calls"] = False
    logprobs = body.top_logprobs if body.logprobs else None
    messages, template = _messages(body), template | body.chat_template_kwargs
    return Request(messages, definitions, settings, template, logprobs=logprobs, only_new=messages[-1].open)


def _check(body: Body) -> None:
    if body.top_logprobs and not body.logprobs:
        raise wrong("top_logprobs", "needs `logprobs` to be true")
    if getattr(body, body.limit_field) == 0:
        raise wrong(body.limit_field, "must be at least 1")
    if set(body.modalities) - {"text"} or body.audio is not None:
        raise wrong("modalities" if body.audio is None else "audio", f"is not supported. {_ONLY_TEXT}")
    if body.web_search_options is not None:
        raise wrong("web_search_options", "is not supported, since this server cannot search the web")
    if body.functions or body.function_call not in (None, "none", "auto"):
        raise wrong("functions" if body.functions else "function_call", _LEGACY)


def _tools(body: Body) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the definitions, and the settings for the choice among them."""
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)]
    choice, name = body.tool_choice, None
    if isinstance(choice, str):
        mode: str = choice
    elif allowed := choice.allowed_tools:
        names = {_function(tool, "tool_choice.allowed_tools.tools").name for tool in allowed.tools}
        mode, functions = allowed.mode, [each for each in functions if each.name in names]
    else:
        mode, name = "required", _function(choice, "tool_choice").name
    definitions = [
        tools.definition(each.name, each.description, each.parameters, each.strict) for each in functions
    ]
    return definitions, tools.tool_choice(definitions, mode, name)


def _function(tool: _Tool, field: str) -> _Function:
    if tool.type != "function":
        raise wrong(f"{field}.type", f"is {tool.type[:80]!r}, but only functions are supported")
    if not tool.function:
        raise wrong(f"{field}.function", "is required")
    return tool.function


def _messages(body: Body) -> list[Message]:
    conversation = tools.Conversation()
    for index, given in enumerate(body.messages):
        field = f"messages[{index}]"
        if given.role == "function" or given.function_call is not None:
            raise wrong(field, _LEGACY)
        if given.audio is not None:
            raise wrong(f"{field}.audio", f"is not supported. {_ONLY_TEXT}")
        if given.tool_calls and given.role != "assistant":
            raise wrong(f"{field}.tool_calls", "can stand only in a message of the assistant")
        text = _text(given.content, f"{field}.content")
        if given.role == "tool":
            conversation.add_result(given.tool_call_id, text, f"{field}.tool_call_id")
        elif given.role == "assistant":
            conversation.add(_answer(given, text, field), [call.id for call in given.tool_calls])
        else:
            conversation.add(Message("user" if given.role == "user" else "system", text, name=given.name))
    *earlier, last = conversation.messages()
    goes_on = body.continue_final_message and last.role == "assistant" and not last.tool_calls
    return [*earlier, replace(last, open=goes_on)]


def _answer(given: _Message, text: str, field: str) -> Message:
    calls = [
        tools.read_call(
            call.function.name, call.function.arguments, f"{field}.tool_calls[{at}].function.arguments"
        )
        for at, call in enumerate(given.tool_calls)
    ]
    reasoning = given.reasoning_content or given.reasoning
    return Message("assistant", text or given.refusal, reasoning, calls, name=given.name)


def _text(content: str | list[_Part], field: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if part.type not in ("text", "refusal"):
            raise wrong(f"{field}[{index}]", f"has the type {part.type[:80]!r}. {_ONLY_TEXT}")
        if (text := getattr(part, part.type)) is None:
            raise wrong(f"{field}[{index}].{part.type}", "is required")
        texts.append(text)
    return "\n".join(texts)
