"""Renders a model's chat template as transformers does, in Jinja's sandbox."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import generate_lorem_ipsum

from engine.backend.text.resuming.rendering import FILTERS, Traces, unrepeatable
from engine.backend.text.resuming.rewriting import resumable

Message = Mapping[str, Any]


class ChatError(Exception):
    """The model cannot hold this conversation. The text says why."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML. Templates that were written for llama.cpp may pass a generator."""
    return json.dumps(
        list(value) if isinstance(value, Iterator) else value, ensure_ascii=ensure_ascii, **options
    )


class ChatTemplate:
    """A chat template. A missing or broken one fails only in `render`, so raw completion still works.

    `tool_use` is the model's second template, for conversations with tools. `tokens` are the spellings of its
    other named tokens, such as `pad_token`.
    """

    def __init__(
        self,
        source: str | None,
        bos_token: str = "",
        eos_token: str = "",
        tool_use: str | None = None,
        **tokens: str,
    ) -> None:
        self._environment = environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters.update(
            FILTERS, tojson=_to_json, random=unrepeatable(environment.filters["random"])
        )
        environment.globals.update(
            tokens,
            bos_token=bos_token,
            eos_token=eos_token,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=unrepeatable(lambda pattern: datetime.now().strftime(pattern)),
            lipsum=unrepeatable(generate_lorem_ipsum),
        )
        self.source = tool_use or source  # This one shows how the model calls tools.
        self.takes_tools = "tools" in (self.source or "")
        self._default_source = source
        self._templates = {each: self._compiled(each) for each in {source, self.source}}
        self._resumable = cache(
            partial(resumable, environment)
        )  # Only long conversations pay for compiling it.

    def _compiled(self, source: str | None) -> jinja2.Template | str:
        """Returns the template, or why there is none."""
        try:
            return self._environment.from_string(source) if source else "this model has no chat template"
        except jinja2.TemplateSyntaxError as error:
            return f"this model's chat template is broken (line {error.lineno}: {error.message})"

    def render(self, messages: Sequence[Message], prompt: bool, arguments: Mapping[str, Any]) -> str:
        """Returns the conversation's text. `prompt` adds the opening of the assistant's turn."""
        template = self._templates[self._source_for(arguments)]
        assert isinstance(template, jinja2.Template)
        with _refusing():
            return template.render(_variables(list(messages), prompt, arguments))

    def resume(
        self, messages: list[Any], prompt: bool, arguments: Mapping[str, Any], earlier: Traces, kept: int = 0
    ) -> tuple[str, Traces]:
        """Returns the text of `render`, and traces that make the rendering of a similar conversation quick.

        The messages and the arguments must not be changed afterwards. If the caller knows that the first `kept`
        messages are those of the `earlier` rendering, they need not be compared.
        """
        source = self._source_for(arguments)
        with _refusing():
            return self._resumable(source).render(_variables(messages, prompt, arguments), earlier, kept)

    def _source_for(self, arguments: Mapping[str, Any]) -> str:
        source = self._default_source if arguments.get("tools") is None else self.source
        if isinstance(reason := self._templates[source], str):
            raise ChatError(f"{reason}; use fill() for raw text")
        return source or ""


def _variables(messages: list[Message], prompt: bool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {**arguments, "messages": messages, "add_generation_prompt": prompt}


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ChatError(f"the model's chat template refused this conversation: {error}") from None
