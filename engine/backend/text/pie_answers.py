"""Writes the part of a component's template that renders an answer, with its reasoning and its calls.

Sample answers with marks in place of their texts show what the model's template puts between those texts.
"""

import os
import re
from contextlib import suppress
from typing import Any

from engine.backend.text.dialect import Dialect, Message
from engine.backend.text.edits import common_length
from engine.backend.text.template import ChatError
from engine.backend.text.turns import ToolCall, TurnFormat

# These noncharacters stand for texts. The keys are in alphabetical order, since Gemma's template sorts them.
_QUESTION, _REASONING, _CONTENT, _NAME, _KEY, _KEY_2, _TEXT, _RESULT = map(chr, range(0xFDD0, 0xFDD8))
_NUMBER = 73737373
_MARK = re.compile(f"([\ufdd0-\ufdd7]|{_NUMBER})")
_CALL_ID = "call00000"  # A component renders a call and its result apart, so they can share only a constant.
_NESTED = re.compile(
    r"\{(?P<key>.*?)Kq7(?P=key)(?P<colon>: ?)\[(?P<quote>.+?)Vq7(?P=quote)(?P<comma>, ?)(?P<true>\w+), ?(?P<none>\w+)\]\}"
)
_JSON_STYLE = {"key": '"', "colon": ": ", "quote": '"', "comma": ", ", "true": "true", "none": "null"}


def literal(text: str) -> str:
    """Returns the source that prints the text."""
    return re.sub(r"[{\r]", lambda found: "{{ brace }}" if found[0] == "{" else "{{ cr }}", text)


def either(condition: str, then: str, otherwise: str = "") -> str:
    return then if then == otherwise else f"{{% if {condition} %}}{then}{{% else %}}{otherwise}{{% endif %}}"


def _answer(*arguments: dict[str, Any], content: str = "", reasoning: str = "") -> Message:
    calls = tuple(ToolCall(name=_NAME, arguments=each) for each in arguments)
    return Message("assistant", content, reasoning, calls, call_ids=(_CALL_ID,) * len(calls))


def _value_macro(style: dict[str, str]) -> str:
    """MiniJinja has no `tojson` by default. Gemma's own quotes need no escapes."""
    is_json = style["quote"] == '"'
    key, colon, quote, comma, true, none = (literal(style[name]) for name in _JSON_STYLE)
    false = "False" if true == "True" else "false"
    more = either("loop.last", "", comma)
    return (
        f"{{% macro value(v) %}}{{% if v is string %}}{quote}{{{{ {'escaped(v)' if is_json else 'v'} }}}}{quote}"
        f"{{% elif v is none %}}{none}{{% elif v is boolean %}}{either('v', true, false)}"
        "{% elif v is number %}{{ v }}{% elif v is mapping %}{{ brace }}{% for key in v %}"
        f"{key}{{{{ escaped(key) }}}}{key}{colon}{{{{ value(v[key]) }}}}{more}{{% endfor %}}}}"
        f"{{% else %}}[{{% for item in v %}}{{{{ value(item) }}}}{more}{{% endfor %}}]{{% endif %}}{{% endmacro %}}"
    )


class Answers:
    """`user_after` ends a user's message. `before` and `after` stand round an answer that has only content."""

    def __init__(self, dialect: Dialect, turns: TurnFormat, user_after: str, before: str, after: str) -> None:
        self._dialect, self._turns = dialect, turns
        self._user_after, self._before, self._after = user_after, before, after

    def _text(self, *messages: Message) -> str:
        text = self._dialect.render([Message("user", _QUESTION), *messages])
        return text.partition(_QUESTION)[2].removeprefix(self._user_after)

    def _gaps(self, marks: str | list[str], *messages: Message) -> list[str]:
        """Returns the text before, between and after the marks, which must appear in this order."""
        parts = _MARK.split(self._text(*messages))
        if parts[1::2] != list(marks):
            raise ChatError("the model's chat template does not show each part of an answer once")
        return parts[::2]

    def result_frame(self) -> tuple[str, str]:
        """Returns the text before and after a call's result. The result cannot know the name of its tool."""
        ending = self._gaps(_NAME, _answer({}))[-1]
        text = self._text(_answer({}), Message("tool", _RESULT)).partition(_NAME)[2].replace(_NAME, "tool")
        if not text.startswith(ending) or text.count(_RESULT) != 1:
            raise ChatError("the model's chat template rewrites a call when its result comes")
        before, _, after = text[len(ending) :].partition(_RESULT)
        return before, after

    def source(self, content: str) -> str:
        """Returns the source for an assistant's `message`. `content` is the source that prints its content."""
        to_call = self._gaps(_NAME, _answer({}))[0]
        with suppress(ChatError):  # Qwen's template gives only the last answer an empty reasoning.
            to_call = self._text(_answer({}), Message("tool", _RESULT)).partition(_NAME)[0]
        to_content, between = self._before, self._without_header(to_call)
        with suppress(ChatError):
            _, between, _ = self._gaps([_CONTENT, _NAME], _answer({}, content=_CONTENT))
            to_content = self._text(_answer({}, content=_CONTENT), Message("tool", _RESULT)).split(_CONTENT)[
                0
            ]
        to_reasoning, then_content, then_call = self._reasoning_gaps(to_call)

        def lead(plain: str, with_calls: str, only_calls: str) -> str:
            calling = either("message.content", literal(with_calls), literal(only_calls))
            return either("message.tool_calls", calling, literal(plain))

        reasoning = f"{literal(to_reasoning)}{{{{ message.reasoning_content }}}}"
        start = either(
            "message.reasoning_content",
            reasoning + lead(then_content, then_content, then_call),
            lead(self._before, to_content, to_call),
        )
        calls = either("message.content", literal(between)) + self._calls()
        return start + content + either("message.tool_calls", calls, literal(self._after))

    def _header(self) -> str:
        """Returns the start of an answer, up to where its reasoning would be."""
        turns, header = self._turns, self._before
        for marker in filter(None, (turns.open_thinking, turns.end_thinking, turns.open_content)):
            header = header.partition(marker.strip())[0]
        return header

    def _without_header(self, to_call: str) -> str:
        rest = to_call[common_length(self._header(), to_call) :]
        return rest.rpartition(self._turns.end_thinking)[2].lstrip("\n") if self._turns.end_thinking else rest

    def _reasoning_gaps(self, to_call: str) -> tuple[str, str, str]:
        """Returns the text before the reasoning, and that between it and the content or the first call's name."""
        turns = self._turns
        before = self._header() + (turns.open_thinking or "<think>\n")
        then_content = turns.close_thinking or "\n</think>\n\n"
        then_call = (turns.close_thinking_for_calls or then_content) + self._without_header(to_call)
        with suppress(ChatError):
            sample = _answer(content=_CONTENT, reasoning=_REASONING)
            before, then_content, _ = self._gaps([_REASONING, _CONTENT], sample)
        with suppress(ChatError):
            before, then_call, _ = self._gaps([_REASONING, _NAME], _answer({}, reasoning=_REASONING))
        return before, then_content, then_call

    def _calls(self) -> str:
        """Returns the source for the calls, from the first one's name to the end of the message."""
        # Each list has the text after the name, after a key, after a value, after a key and after the last value.
        text, other = (
            self._gaps([_NAME, _KEY, str(each), _KEY_2, str(each)], _answer({_KEY: each, _KEY_2: each}))[1:]
            for each in (_TEXT, _NUMBER)
        )
        _, to_next, empty = self._gaps([_NAME, _NAME], _answer({}, {}))
        end = os.path.commonprefix([each[::-1] for each in (text[-1], other[-1], empty)])[::-1]  # noqa: RUF071
        empty = empty.removesuffix(end)
        if not to_next.startswith(empty):
            raise ChatError("the model's chat template ends a call in more than one way")

        def argument(gaps: list[str], value: str) -> str:
            after = either("loop.last", literal(gaps[-1].removesuffix(end)), literal(gaps[2]))
            return literal(gaps[1]) + value + after

        nested = _NESTED.search(self._text(_answer({_KEY: {"Kq7": ["Vq7", True, None]}})))
        is_escaped = f'{_TEXT}\\"' in self._text(_answer({_KEY: f'{_TEXT}"'}))
        value = "{{ value(v) }}"
        if "True" in self._text(_answer({_KEY: True})).partition(_KEY)[2]:
            value = either("v is boolean", either("v", "True", "False"), value)
        arguments = (
            f"{literal(text[0])}{{% for key in given %}}{{% set v = given[key] %}}"
            f"{{{{ {'escaped(key)' if is_escaped else 'key'} }}}}"
            + either(
                "v is string",
                argument(text, "{{ escaped(v) }}" if is_escaped else "{{ v }}"),
                argument(other, value),
            )
            + "{% endfor %}"
        )
        ending = either("loop.last", literal(end), literal(to_next[len(empty) :]))
        call = either("given", arguments, literal(empty)) + ending
        # Arguments that come as JSON text cannot be taken apart. In a form other than JSON, they are one argument.
        if is_escaped and "{}" in empty + end:
            last, other_call = (
                "{{ given }}".join(map(literal, each.split("{}", 1))) for each in (empty + end, to_next)
            )
            call = either("given and given is string", either("loop.last", last, other_call), call)
        else:
            call = "{% set given = dict(arguments=given) if given and given is string else given %}" + call
        return (
            _value_macro(nested.groupdict() if nested else _JSON_STYLE)
            + f"{{% for call in message.tool_calls %}}{{% set given = call.arguments %}}{{{{ call.name }}}}{call}"
            + "{% endfor %}"
        )
