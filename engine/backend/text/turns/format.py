"""The form of one model's turns: the one entry point for parsing, forcing and writing them."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from engine.backend.text.tokenizer import MID_TEXT, Tokenizer
from engine.backend.text.turns import families, grammar, recognition, scanner
from engine.backend.text.turns.calls import ToolCall
from engine.backend.text.turns.families import Family
from engine.backend.text.turns.parser import Part, TurnParser
from engine.backend.text.turns.schemas import Tools, functions_of, schemas_of, strict_names
from engine.backend.text.turns.triggers import Trigger, triggers


class Turn(NamedTuple):
    reasoning: str
    content: str
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Turn":
        def values(wanted: str) -> list[Any]:
            return [value for kind, value in parts if kind == wanted]

        return cls("".join(values("reasoning")), "".join(values("content")), values("tool_call"))


class TurnFormat:
    """The form of one model's turns. It keeps no state, so it is safe to use from any thread.

    A `prefix` is the text that opened the answer. It may be the whole prompt, and it may end with the first
    words of the answer. The texts below are None for a model that does not think.

    Attributes:
        family: The name of the form, such as `Gemma 4`.
        is_plain: The template shows no known form of calls, so the model gets the plain one.
        open_thinking: The model begins its reasoning with this.
        end_thinking: The model ends its reasoning with this marker.
        close_thinking: This ends the reasoning and opens the content. It contains `end_thinking`.
        close_thinking_for_calls: This ends the reasoning before the text of `call_grammar`.
        open_content: This opens the content of a turn without reasoning. Most families need nothing.
        markers: The form's markers that are single tokens. A user's or a tool's text must never become one.
    """

    def __init__(self, family: Family, source: str = "", tokenizer: Tokenizer | None = None) -> None:
        self._family, self._tokenizer = family, tokenizer
        self.family, self.is_plain = family.name, family.name == families.PLAIN.name
        self._headers = recognition.headers_of(source, family.thinking)
        self.open_thinking: str | None = None
        self.end_thinking: str | None = None
        self.close_thinking: str | None = None
        self.close_thinking_for_calls: str | None = None
        self.open_content = "<|channel|>final<|message|>" if family.name == families.HARMONY.name else ""
        spellings = family.markers
        if thinking := family.thinking:
            start, end = thinking.start, thinking.end
            spellings += (start, end)
            text = recognition.unescaped(source)
            self.open_thinking = start + "\n" * (f"{start}\n" in text)
            closings = (f"\n{end}\n\n", f"\n{end}\n", f"\n{end}", f"{end}\n")
            closing = next((each for each in closings if each in text), end)
            self.end_thinking = end
            self.close_thinking_for_calls = f"{end}<|start|>assistant" if self.open_content else closing
            self.close_thinking = self.close_thinking_for_calls + self.open_content
        spelled = {each: tokenizer.spell(each, MID_TEXT) for each in spellings} if tokenizer else {}
        self._ids = {each: tokens[0] for each, tokens in spelled.items() if len(tokens) == 1}
        self.markers = tuple(self._ids)
        if thinking or not self.is_plain:
            scanner.preload()

    def parser(self, prefix: str, tools: Tools = None) -> TurnParser:
        """Returns a parser for the text after `prefix`."""
        if tools:
            scanner.preload()
        return TurnParser(self._family, schemas_of(tools), self._begun(prefix))

    def parse(self, prefix: str, text: str, tools: Tools = None) -> Turn:
        parser = self.parser(prefix, tools)
        return Turn.of(parser.feed(text) + parser.finish())

    def may_think(self, prefix: str) -> bool:
        """Returns whether the reasoning is open after `prefix`, or the model can still open it."""
        if self.open_thinking is None:
            return False
        return self.open_thinking.startswith(self._begun(prefix).lstrip()) or self.parser(prefix).thinking

    def call_grammar(self, tools: Tools, names: Sequence[str] | None = None, several: bool = True) -> str:
        """Returns a Lark grammar for calls of the named tools, or of any if `names` is None.

        It allows more than one call if `several` is set and the form has room for them. It leaves out the stop
        token. Raises ValueError for an unknown name, or for a schema that it cannot enforce.
        """
        schemas = schemas_of(tools)
        if unknown := [name for name in names or () if name not in schemas]:
            raise ValueError(f"there is no tool {unknown[0]!r}; the tools are {list(schemas)}")
        if not (chosen := schemas if names is None else {name: schemas[name] for name in names}):
            raise ValueError("there is no tool to call")
        scanner.preload()
        return grammar.call_grammar(self._family.spelling, chosen, several, self._tokenizer)

    def lenient_grammar(self, tools: Tools, several: bool = True) -> str:
        """Like `call_grammar`, but a tool that is not strict may have any arguments if its schema is too hard."""
        with suppress(ValueError):
            return self.call_grammar(tools, None, several)
        enforceable = set()
        for name, schema in schemas_of(tools).items():
            with suppress(ValueError):
                self.call_grammar([{"name": name, "parameters": schema}])
                enforceable.add(name)
        with suppress(ValueError):  # Together, they may still be too large.
            return self.strict_grammar(tools, several, enforceable)
        return self.strict_grammar(tools, several)

    def strict_grammar(self, tools: Tools, several: bool = True, also: Iterable[str] = ()) -> str:
        """Like `call_grammar`, but a tool that is neither strict nor in `also` may have any arguments."""
        strict, anything = strict_names(tools).union(also), {"additionalProperties": True}
        loosened = [
            {"name": name, "parameters": schema if name in strict else anything}
            for name, schema in schemas_of(tools).items()
        ]
        return self.call_grammar(loosened, None, several)

    def triggers(self, tools: Tools) -> list[Trigger]:
        """Returns the texts with which the model can begin a call."""
        return list(triggers(self._family, schemas_of(tools)))

    def text_grammar(self, is_first: bool) -> str:
        """Returns a Lark grammar for text without a call. `is_first` says that a call could begin the answer here."""
        return grammar.text_grammar(self._family.spelling, self._family.starts, is_first, self._tokenizer)

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        """Returns the calls as the model writes them, for a template that does not."""
        return self._family.spelling.write(calls)

    def describe_tools(self, tools: Tools) -> str:
        """Returns a paragraph that offers the tools to a model whose template does not."""
        scanner.preload()
        listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions_of(tools))
        example = self.write_calls([{"name": "tool_name", "arguments": {"argument_name": "value"}}])
        # Without the last sentence, a small model repeats this paragraph in place of an answer.
        return (
            f"You can call these tools:\n{listing}\n\nTo call one, answer in this form:\n{example}\n\n"
            "Once you have its result, answer the user in plain words."
        )

    def _begun(self, prefix: str) -> str:
        """Returns the part of `prefix` that belongs to the turn."""
        ends = [start + len(header) for header in self._headers if (start := prefix.rfind(header)) >= 0]
        return prefix[max(ends, default=0) :]


def format_of(template_source: str | None, tokenizer: Tokenizer | None) -> TurnFormat:
    """Returns the form that a chat template teaches. It may compile the template, so call it off the event loop."""
    source = template_source or ""
    return TurnFormat(recognition.family_of(source), source, tokenizer)
