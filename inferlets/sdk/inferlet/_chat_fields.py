"""Checks the fields of a chat request. Whatever this raises is marked as the request's fault."""

import inspect
import json
from typing import Any

from inferlet import _checks, _tools
from inferlet._context import Context
from inferlet._model import Model, model
from inferlet._options import CONSTRAINTS, checked_options, checked_top
from inferlet._refusals import blaming, marked, refusal

DEFAULTS = {
    name: each.default
    for name, each in inspect.signature(Context.generate).parameters.items()
    if name != "self"
}

_ROLES = ("system", "user", "assistant", "tool")
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_SETTINGS: dict[str, type] = {name: object for name in DEFAULTS if name not in ("drafter", "top_logprobs")}
_FIELDS: dict[str, type] = {
    "messages": list,
    "prompt": object,
    "tools": list,
    "settings": dict,
    "template": dict,
    "model": str,
    "logprobs": object,
    "echo": bool,
    "only_new": bool,
}


def checked_request(text: str) -> dict[str, Any]:
    """Returns the fields. Only those that are true or false can be absent."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(f"a chat request must be JSON, such as {_EXAMPLE}: {error}", None) from None
    given = _fields("the request", given, _FIELDS, names_field=True)
    request: dict[str, Any] = {"messages": [], "prompt": None, "template": {}, "logprobs": None} | given
    with blaming("model"):
        request["model"] = model(given.get("model"))
    if "prompt" in given:
        _check_prompt(given)
    elif given.get("echo"):
        raise refusal("echo needs a prompt, and not messages", "echo")
    else:
        with blaming("messages"):
            request["messages"] = _checked_messages(given.get("messages"), request["model"])
    with blaming("tools"):
        request["tools"] = _checked_tools(given.get("tools", ()))
    request["settings"] = _checked_settings(given.get("settings", {}), request["model"], request["tools"])
    if "logprobs" in given:
        with blaming("logprobs"):
            request["settings"]["top_logprobs"] = checked_top("logprobs", given["logprobs"])
    return request


def constraint_of(settings: dict[str, Any]) -> str | None:
    """Returns the name of the setting that constrains the text after the thinking."""
    if kind := next((kind for kind in CONSTRAINTS if settings.get(kind) is not None), None):
        return kind
    return None if settings.get("tool_choice") in (None, "auto") else "tool_choice"


def _fields(name: str, value: Any, types: dict[str, type], names_field: bool = False) -> dict[str, Any]:
    """The fields of an object, without those that are null. With `names_field`, a refusal names the bad one."""
    if not isinstance(value, dict):
        error = ValueError(f"{name} must be a JSON object")
        raise marked(error, None) if names_field else error
    given = {key: each for key, each in value.items() if each is not None}
    for key, each in given.items():
        if key not in types:
            error = ValueError(f"{name} has no field {key!r}; its fields are {', '.join(types)}")
        elif not isinstance(each, types[key]):
            error = ValueError(f"{key} in {name} must be {_JSON_NAMES[types[key]]}")
        else:
            continue
        raise marked(error, key) if names_field else error
    return given


def _check_prompt(given: dict[str, Any]) -> None:
    if not isinstance(given["prompt"], str | list):
        raise refusal("prompt must be a string or a list of token ids", "prompt")
    if not given["prompt"]:
        raise refusal("prompt must not be empty", "prompt")
    for name in ("messages", "tools", "template"):
        if given.get(name):
            raise refusal(f"a request with a prompt cannot have {name}", name)


def _checked_messages(messages: list[Any] | None, model: Model) -> list[dict[str, Any]]:
    if not messages:
        raise ValueError(f"a chat request needs at least one message, as in {_EXAMPLE}")
    common: dict[str, type] = {"role": str, "content": str, "name": str}
    of_answers = common | {"reasoning": str, "tool_calls": list, "ids": list, "open": bool}
    checked = []
    for index, each in enumerate(messages):
        name = f"messages[{index}]"
        message = {"content": ""} | _fields(name, each, of_answers)
        role = _checks.one_of(f"role in {name}", message.get("role"), _ROLES)
        if role != "assistant" and (extra := [key for key in message if key not in common and message[key]]):
            raise ValueError(f"{name} is from the {role}, so it cannot have {extra[0]}")
        if not message.get("ids"):
            message.pop("ids", None)
        if message.get("open") and message.get("tool_calls") and "ids" not in message:
            raise ValueError(f"{name} is open, so it can have tool_calls only together with its ids")
        if message.get("open") and index < len(messages) - 1:
            raise ValueError(f"{name} is open, but only the last message can be")
        try:
            _checks.tokens("ids", message.get("ids", ()), model.vocab_size)
            _tools.checked_calls(message.get("tool_calls", ()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {name}, {error}") from None
        checked.append(message)
    return checked


def _checked_tools(given: Any) -> list[dict[str, Any]]:
    tools = _tools.checked_tools(given)
    for index, tool in enumerate(tools):
        for key, kind in (("description", str), ("parameters", dict)):
            if not isinstance(tool["function"].get(key), kind | None):
                raise ValueError(f"{key} in tools[{index}] must be {_JSON_NAMES[kind]}")
    _checks.as_json("tools", tools)
    return tools


def _checked_settings(given: dict[str, Any], model: Model, tools: list[dict[str, Any]]) -> dict[str, Any]:
    settings = {"max_tokens": None} | _fields("settings", given, _SETTINGS, names_field=True)
    if isinstance(bias := settings.get("logit_bias"), dict):  # The keys of a JSON object are strings.
        with blaming("logit_bias"):
            settings["logit_bias"] = {
                int(key) if key.isdecimal() else key: each for key, each in bias.items()
            }
    choice = settings.get("tool_choice")
    if choice not in (None, "auto", "none"):
        settings.pop("json_schema", None)  # It describes the content, and the answer will be a call.
    elif tools and choice is None and constraint_of(settings):
        settings["tool_choice"] = "auto"
    try:
        checked_options(model, DEFAULTS | settings)
    except (ValueError, TypeError, RecursionError):
        tried = dict(DEFAULTS)
        for name, value in settings.items():  # The first setting with which the check fails is at fault.
            with blaming(name):
                checked_options(model, tried := tried | {name: value})
        raise
    return settings
