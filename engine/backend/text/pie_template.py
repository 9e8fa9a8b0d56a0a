"""Writes a chat template for Pie's guests, which render one message at a time and append the text.

Stock templates see the whole conversation and use much of Python. So we render a few sample chats with the
model's template, find what it puts round each role, and write that as plain Jinja, which MiniJinja accepts.

The result has no string literal. Jinja reads those with a codec that it imports lazily, so the codec is missing
from a build of Pie's Python SDK. That SDK would then silently use a prompt format of its own.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from engine.backend.text.template import ChatError, ChatTemplate

_MARK = "\ufdd0"  # This noncharacter replaces a message's text in the sample chats.
_CONSTANTS = {
    "quote": '"',
    "backslash": "\\",
    "lf": "\n",
    "cr": "\r",
    "tab": "\t",
    "character": "%c",
    **{f"escaped_{name}": f"\\{letter}" for name, letter in (("lf", "n"), ("cr", "r"), ("tab", "t"))},
    "brace": "{ ",
}
# Jinja turns a carriage return in a template into a line feed. MiniJinja keeps it, but has no `%` for strings.
_REPAIRS = "{% set cr = character % 13 if cr == lf else cr %}{% set brace = brace | trim %}"
# MiniJinja has no `tojson` by default.
_JSON = (
    "{% macro json(v) %}"
    '{% if v is string %}"{{ v | replace(backslash, backslash ~ backslash) | replace(quote, backslash ~ quote) '
    '| replace(lf, escaped_lf) | replace(cr, escaped_cr) | replace(tab, escaped_tab) }}"{% elif v is none %}null'
    "{% elif v is boolean or v is number %}{{ v | string | lower }}"
    "{% elif v is mapping %}{{ brace }}{% for key in v %}{{ json(key) }}: {{ json(v[key]) }}"
    "{% if not loop.last %}, {% endif %}{% endfor %}}"
    "{% else %}[{% for item in v %}{{ json(item) }}{% if not loop.last %}, {% endif %}{% endfor %}]"
    "{% endif %}{% endmacro %}"
)
_TOOL_CALLS = (
    "{% for call in message.tool_calls or [] %}{% if message.content or not loop.first %}\n{% endif %}"
    '<tool_call>\n{"name": {{ json(call.name) }}, "arguments": '
    "{{ call.arguments if call.arguments is string else json(call.arguments) }}}\n</tool_call>{% endfor %}"
)


class _Frame(NamedTuple):
    opening: str  # This precedes a message at the start of a context.
    before: str  # This precedes a message anywhere else.
    after: str


def _literal(text: str) -> str:
    """Returns the source that prints the text."""
    return re.sub(r"[{\r]", lambda found: "{{ brace }}" if found[0] == "{" else "{{ cr }}", text)


class _Prober:
    def __init__(self, template: ChatTemplate, bos: str) -> None:
        self._template = template
        self._bos = bos

    def gaps(self, *roles: str, prompt: bool = False) -> list[str]:
        """Returns the template's own text before, between and after messages with these roles."""
        text = self._template.render([{"role": role, "content": _MARK} for role in roles], prompt, {})
        gaps = (text if text.startswith(self._bos) else self._bos + text).split(_MARK)
        if len(gaps) != len(roles) + 1:
            raise ChatError("the model's chat template does not show each message once")
        return gaps

    def trims(self) -> bool:
        padded = f" {_MARK} "
        return padded not in self._template.render([{"role": "user", "content": padded}], False, {})

    def frames(self) -> tuple[dict[str, _Frame], str]:
        """Returns each role's frame, and the text that opens an answer."""
        opening, to_answer, to_user, user_after = self.gaps("user", "assistant", "user")
        answer_after = os.path.commonprefix([self.gaps("user", "assistant")[-1], to_user])  # noqa: RUF071
        user = _Frame(opening, to_user[len(answer_after) :], user_after)
        preamble = opening.removesuffix(user.before) if opening.endswith(user.before) else self._bos
        answer_before = to_answer.removeprefix(user_after)
        # A role that the template refuses, or folds into another message, gets the user's frame.
        frames = dict.fromkeys(("user", "system", "tool"), user)
        frames["assistant"] = _Frame(preamble + answer_before, answer_before, answer_after)
        with suppress(ChatError):
            first, to_user, _ = self.gaps("system", "user")
            if to_user.endswith(user.before):
                after = to_user.removesuffix(user.before)
                frames["system"] = _Frame(first, first.removeprefix(self._bos), after)
                frames["system"] = _Frame(first, self._later("system", answer_after)[0], after)
        with suppress(ChatError):
            before, after = self._later("tool", answer_after)
            frames["tool"] = _Frame(preamble + before, before, after)
        return frames, self.gaps("user", prompt=True)[-1].removeprefix(user_after)

    def _later(self, role: str, answer_after: str) -> tuple[str, str]:
        *_, before, after = self.gaps("user", "assistant", role)
        return before.removeprefix(answer_after), after


def appending_template(template: ChatTemplate, bos: str) -> str:
    """Returns the template's source, or raises ChatError. Every context must start with the text `bos`."""
    prober = _Prober(template, bos)
    frames, prompt = prober.frames()
    return _source(frames, prompt, " | trim" * prober.trims())


def plain_template(bos: str) -> str:
    """Returns a template's source for a model that has no template of its own."""
    roles = ("user", "system", "tool", "assistant")
    frames = {role: _Frame(f"{bos}{role.title()}: ", f"{role.title()}: ", "\n") for role in roles}
    return _source(frames, "Assistant:", "")


def _source(frames: dict[str, _Frame], prompt: str, content_filter: str) -> str:
    constants = {**_CONSTANTS, **{f"{role}_role": role for role in frames}}
    definitions = "".join(f"{{% set {name} %}}{text}{{% endset %}}" for name, text in constants.items())

    def framed(frame: _Frame) -> str:
        opening, before, after = map(_literal, frame)
        start = f"{{% if begin_of_sequence and loop.first %}}{opening}{{% else %}}{before}{{% endif %}}"
        return f"{start}{{{{ body }}}}{after}"

    others = [role for role in frames if role != "user"]
    cases = "{% el".join(f"if message.role == {role}_role %}}{framed(frames[role])}" for role in others)
    return (
        f"{definitions}{_REPAIRS}{_JSON}{{% for message in messages %}}{{% set body %}}"
        f"{{% if message.content %}}{{{{ message.content{content_filter} }}}}{{% endif %}}{_TOOL_CALLS}"
        f"{{% endset %}}{{% {cases}{{% else %}}{framed(frames['user'])}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{_literal(prompt)}{{% endif %}}"
    )
