"""Writes a chat template for Pie's guests, which render one message at a time and append the text.

Stock templates see the whole conversation and use much of Python. So we render a few sample chats with the
model's template, find what it puts round each role, and write that as plain Jinja, which MiniJinja accepts.

The result has no string literal. Jinja reads those with a codec that it imports lazily, so the codec is missing
from a build of Pie's Python SDK. That SDK would then silently use a prompt format of its own.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from engine.backend.text.dialect import Dialect
from engine.backend.text.edits import common_length
from engine.backend.text.pie_answers import Answers, either, literal
from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.turns import format_of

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
_ESCAPED = (
    "{% macro escaped(v) %}{{ v | replace(backslash, backslash ~ backslash) | replace(quote, backslash ~ quote) "
    "| replace(lf, escaped_lf) | replace(cr, escaped_cr) | replace(tab, escaped_tab) }}{% endmacro %}"
)
_FIRST = "begin_of_sequence and loop.first"
_BARE = "{% for m in messages %}{{ before_token ~ m.content ~ after_token if m.role == 'assistant' else m.content }}{% endfor %}"
_PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | title }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class _Frame(NamedTuple):
    opening: str  # This precedes a message at the start of a context.
    before: str  # This precedes a message anywhere else.
    after: str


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
        common = common_length(self.gaps("user", "assistant")[-1], to_user)
        # gpt-oss ends its last answer with another token, which begins as the usual one does.
        ends = (tag.end() for tag in re.finditer("<[^<>]*>", to_user) if tag.start() < common < tag.end())
        answer_after = to_user[: next(ends, common)]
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
    content = either("message.content", f"{{{{ message.content{' | trim' * prober.trims()} }}}}")
    turns, (opening, before, after) = format_of(template.source, None), frames.pop("assistant")
    preamble = opening.removesuffix(before)
    answers = Answers(Dialect(template, turns, {}), turns, frames["user"].after, before, after)
    with suppress(ChatError):
        result_before, result_after = answers.result_frame()
        frames["tool"] = _Frame(preamble + result_before, result_before, result_after)
    try:
        answer = answers.source(content)
    except ChatError:  # The template's calls cannot be taken apart, so they get the parser's spelling.
        bare = ChatTemplate(_BARE, before_token=before, after_token=after)
        answer = Answers(Dialect(bare, turns, {}), turns, "", before, after).source(content)

    cases = either(_FIRST, literal(preamble)) + answer
    for role, frame in frames.items():
        framed = (
            either(_FIRST, literal(frame.opening), literal(frame.before)) + content + literal(frame.after)
        )
        # A role that is not known counts as the user's.
        cases = either(
            "message.role != assistant_role" if role == "user" else f"message.role == {role}_role",
            framed,
            cases,
        )
    constants = {**_CONSTANTS, **{f"{role}_role": role for role in ("assistant", *frames)}}
    definitions = "".join(f"{{% set {name} %}}{text}{{% endset %}}" for name, text in constants.items())
    return f"{definitions}{_REPAIRS}{_ESCAPED}{{% for message in messages %}}{cases}{{% endfor %}}" + either(
        "add_generation_prompt", literal(prompt)
    )


def plain_template(bos: str) -> str:
    """Returns a template's source for a model that has no template of its own."""
    return appending_template(ChatTemplate(_PLAIN, bos), bos)
