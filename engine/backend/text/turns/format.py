"""Recognises the form of a model's turns from its chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from engine.backend.text.tokenizer import MID_TEXT, Tokenizer
from engine.backend.text.turns import families
from engine.backend.text.turns.calls import ToolCall
from engine.backend.text.turns.families import HEADERS, Family
from engine.backend.text.turns.parser import Part, TurnParser, response_template
from engine.backend.text.turns.schemas import Tools, schemas_of

# The first row whose signs are all in the template gives the family.
_SIGNS: tuple[tuple[tuple[str, ...], Family], ...] = (
    (("<|channel|>", "<|message|>", "<|start|>assistant"), families.HARMONY),
    (("<|tool_call>",), families.GEMMA),
    (("<tool_call>", "<arg_key>"), families.GLM),
    (("<tool_call>", "<function=", "<parameter="), families.QWEN_XML),
    (("<tool_call>", "arguments"), families.HERMES),
    (("[TOOL_CALLS]",), families.MISTRAL),
    (("｜DSML｜",), families.DEEPSEEK),
    (("<｜tool▁call▁begin｜>",), families.DEEPSEEK),
    (("<|tool_call_start|>",), families.LFM),
    (("List of tools: ", "<|im_start|>"), families.LFM),
    (("<|tool_call|>", "<|start_of_role|>"), families.GRANITE_3),
    (("<|start_header_id|>", "ipython"), families.LLAMA),
    (("<|header_start|>", "ipython"), families.LLAMA),
)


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
        open_thinking: The model begins its reasoning with this.
        end_thinking: The model ends its reasoning with this marker.
        close_thinking: This ends the reasoning and opens the content. It contains `end_thinking`.
        close_thinking_for_calls: This ends the reasoning before the text of `call_grammar`.
        open_content: This opens the content of a turn without reasoning. Most families need nothing.
        markers: The form's markers that are single tokens. A user's or a tool's text must never become one.
    """

    def __init__(self, family: Family, source: str = "", tokenizer: Tokenizer | None = None) -> None:
        self._family = family
        self._has_header = any(header.strip() in source for header in (*HEADERS, "<|im_start|>", "<|turn>"))
        self.open_thinking: str | None = None
        self.end_thinking: str | None = None
        self.close_thinking: str | None = None
        self.close_thinking_for_calls: str | None = None
        self.open_content = "<|channel|>final<|message|>" if family is families.HARMONY else ""
        spellings = family.markers
        if thinking := family.thinking:
            start, end = thinking.start, thinking.end
            spellings += (start, end)
            text = source.replace("\\n", "\n")
            self.open_thinking = start + "\n" * (f"{start}\n" in text)
            closings = (f"\n{end}\n\n", f"\n{end}\n", f"\n{end}", f"{end}\n")
            closing = next((each for each in closings if each in text), end)
            self.end_thinking = end
            self.close_thinking_for_calls = f"{end}<|start|>assistant" if self.open_content else closing
            self.close_thinking = self.close_thinking_for_calls + self.open_content
        spelled = {each: tokenizer.spell(each, MID_TEXT) for each in spellings} if tokenizer else {}
        self._ids = {each: tokens[0] for each, tokens in spelled.items() if len(tokens) == 1}
        self.markers = tuple(self._ids)
        if family.calls or thinking:  # The slow import happens here, on the thread that loads the model.
            response_template(family, True)

    def parser(self, prefix: str, tools: Tools = None) -> TurnParser:
        """Returns a parser for the text after `prefix`."""
        return TurnParser(self._family, schemas_of(tools), self._begun(prefix))

    def parse(self, prefix: str, text: str, tools: Tools = None) -> Turn:
        parser = self.parser(prefix, tools)
        return Turn.of(parser.feed(text) + parser.finish())

    def may_think(self, prefix: str) -> bool:
        """Returns whether the reasoning is open after `prefix`, or the model can still open it."""
        if self.open_thinking is None:
            return False
        return self.open_thinking.startswith(self._begun(prefix).lstrip()) or self.parser(prefix).thinking

    def call_grammar(self, tools: Tools, names: Sequence[str] | None = None) -> str:
        """Returns a Lark grammar for one or more calls of the named tools, or of any if `names` is None."""
        raise ValueError("this model's chat template has no known form of tool calls")

    def _begun(self, prefix: str) -> str:
        """Returns the part of `prefix` that belongs to the turn."""
        ends = [start + len(header) for header in HEADERS if (start := prefix.rfind(header)) >= 0]
        begun, thinking = prefix[max(ends, default=0) :], self._family.thinking
        if not thinking:
            return begun
        if thinking.only_first and not (ends and self._has_header):  # The header's own text is still there.
            starts = [
                start for marker in (thinking.start, thinking.end) if (start := begun.rfind(marker)) >= 0
            ]
            begun = begun[max(starts) :] if starts else begun * self._has_header
        # DeepSeek and GLM turn thinking off with its end alone.
        return thinking.start + begun if begun.lstrip().startswith(thinking.end) else begun


def format_of(template_source: str | None, tokenizer: Tokenizer | None) -> TurnFormat:
    """Returns the form that a chat template teaches. In an unknown form, all text is content.

    This can take a second, so call it off the event loop.
    """
    source = template_source or ""
    family = next((each for signs, each in _SIGNS if all(sign in source for sign in signs)), Family())
    if not family.thinking:
        known = (families.MISTRAL_THINK, families.THINK)
        family = replace(family, thinking=next((each for each in known if each.end in source), None))
    return TurnFormat(family, source, tokenizer)
