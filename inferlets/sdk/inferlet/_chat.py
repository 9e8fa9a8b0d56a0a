"""The chat contract: a request comes in, and one answer streams out. `docs/conversations.md` defines it."""

import inspect
import json
from collections.abc import Coroutine
from typing import Any

from wit_world.imports import contexts

from inferlet import _checks, _host, _messages, _sites, _tools
from inferlet._context import Context
from inferlet._model import Model, model

_ROLES = ("system", "user", "assistant", "tool")
_KINDS = ("reasoning", "content", "tool_call")
_SLICE = 63  # So few tokens take the kernel that generated them, and so their pages can be reused.
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class ChatRequest:
    """A conversation that awaits an answer. Get one from `await inferlet.chat_request()`.

    `settings` are keyword arguments for `generate` or `stream`, and `template` are those for the chat template.
    """

    __module__ = "inferlet"

    model: Model
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    settings: dict[str, Any]
    template: dict[str, Any]
    _start: int | None = None  # This is the index of the answer's first token.
    _has_calls = False
    _has_ended = False  # The open message's ids end with a stop token.

    def context(self) -> Context:
        """A new context that holds the conversation, with the assistant's turn open."""
        ctx = Context(self.model, **self.template | ({"tools": self.tools} if self.tools else {}))
        last = self.messages[-1]
        closed = [
            each | {"tool_calls": _tools.checked_calls(each.get("tool_calls", ()))}
            for each in (self.messages[:-1] if last.get("open") else self.messages)
        ]
        if closed:  # One call adds them all, so the template need not render once for each.
            ctx._sequence.claim().add_messages(closed, _sites.caller())
        self._open_turn(ctx, last if last.get("open") else {"content": ""})
        return ctx

    def send(self, kind: str, value: Any) -> None:
        """Send a part of the answer, as `stream(...).parts()` yields it."""
        _messages.send(_checks.as_json("value", {_checks.one_of("kind", kind, _KINDS): value}))
        self._has_calls |= kind == "tool_call"

    def finish(self, ctx: Context, finish_reason: str = "stop") -> dict[str, Any]:
        """What `main` must return for the answer in `ctx`. The reason is "stop" or "length"."""
        reason = _checks.one_of("finish_reason", finish_reason, ("stop", "length"))
        if self._start is None:
            raise RuntimeError("finish() needs the context that context() gives, or a fork of it")
        if reason == "stop" or self._has_ended:
            reason = "tool_calls" if self._has_calls else "stop"
        return {"finish_reason": reason, "ids": ctx.tokens[self._start :]}

    def _open_turn(self, ctx: Context, begun: dict[str, Any]) -> None:
        """Opens the answer with what it already has. The first context sends that again."""
        if "ids" in begun:
            ctx.assistant(open=True)
            for start in range(0, len(begun["ids"]), _SLICE):
                ctx.extend(begun["ids"][start : start + _SLICE])
        else:
            ctx.assistant(begun["content"], open=True, reasoning=begun.get("reasoning", ""))
        is_first = self._start is None
        self._start, parts = json.loads(_host.call(contexts.recap_turn, ctx._sequence.handle))
        for kind, value in parts if is_first else ():
            self.send(kind, value)


def chat_request() -> Coroutine[Any, Any, ChatRequest]:
    """Wait for the request that a chat program gets as its first message."""

    async def received(site: int) -> ChatRequest:
        return _checked_request(await _messages._receive(False, site))

    return received(_sites.site())


def _checked_request(text: str) -> ChatRequest:
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a chat request must be JSON, such as {_EXAMPLE}: {error}") from None
    given = _fields(
        "the request",
        given,
        {"messages": list, "tools": list, "settings": dict, "template": dict, "model": str},
    )
    request = ChatRequest()
    request.model = model(given.get("model"))
    request.messages = _checked_messages(given.get("messages"), request.model)
    request.tools = _tools.checked_tools(given.get("tools", ()))
    request.settings = _checked_settings(given.get("settings", {}))
    request.template = given.get("template", {})
    last = request.messages[-1]
    if last.get("open") and last.get("ids") and last["ids"][-1] in request.model._stop_ids:
        last["ids"], request._has_ended = last["ids"][:-1], True
        request.settings["max_tokens"] = 0
    return request


def _fields(name: str, value: Any, types: dict[str, type]) -> dict[str, Any]:
    """The fields of an object, without those that are null."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object")
    given = {key: each for key, each in value.items() if each is not None}
    for key, each in given.items():
        if key not in types:
            raise ValueError(f"{name} has no field {key!r}; its fields are {', '.join(types)}")
        if not isinstance(each, types[key]):
            raise ValueError(f"{key} in {name} must be {_JSON_NAMES[types[key]]}")
    return given


def _checked_messages(messages: list[Any] | None, model: Model) -> list[dict[str, Any]]:
    if not messages:
        raise ValueError(f"a chat request needs at least one message, as in {_EXAMPLE}")
    common: dict[str, type] = {"role": str, "content": str}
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


def _checked_settings(given: dict[str, Any]) -> dict[str, Any]:
    names = [
        name for name in inspect.signature(Context.generate).parameters if name not in ("self", "drafter")
    ]
    settings = _fields("settings", given, dict.fromkeys(names, object))
    if isinstance(bias := settings.get("logit_bias"), dict):  # The keys of a JSON object are strings.
        settings["logit_bias"] = {int(key) if key.isdecimal() else key: each for key, each in bias.items()}
    return {"max_tokens": None} | settings
