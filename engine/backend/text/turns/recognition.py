"""Finds out from a chat template how its model writes a turn."""

from dataclasses import replace
from typing import Any

import regex

from engine.backend.text.template import ChatError, ChatTemplate
from engine.backend.text.turns import families
from engine.backend.text.turns.families import Family, Thinking

# The first row whose signs are all in the template gives the family. None marks a form that only looks known.
_SIGNS: tuple[tuple[tuple[str, ...], Family | None], ...] = (
    (("<|channel|>", "<|message|>", "<|start|>assistant"), families.HARMONY),
    (("<|tool_call>",), families.GEMMA),
    (("<tool_call>", "</arg_key>\n<arg_value>"), families.GLM_4_5),
    (("<tool_call>", "<arg_key>"), families.GLM_4_7),
    (("<tool_call>", "<function=", "<parameter="), families.QWEN_XML),
    (("<tool_call>", "<tool_calls>"), None),
    (("<tool_call>", "<invoke "), None),
    (("<tool_call>", "arguments"), families.HERMES),
    (("[TOOL_CALLS]", "[ARGS]"), families.MISTRAL),
    (("[TOOL_CALLS]",), families.MISTRAL_NEMO),
    (("｜DSML｜", "function_calls"), families.DEEPSEEK_3_2),
    (("｜DSML｜", " calls>"), families.DEEPSEEK_4_1),
    (("｜DSML｜",), families.DEEPSEEK_4),
    (("<｜tool▁call▁begin｜>", "```json"), families.DEEPSEEK_3),
    (("<｜tool▁call▁begin｜>",), families.DEEPSEEK_3_1),
    (("<|tool_call_start|>",), families.LFM),
    (("List of tools: ", "<|im_start|>"), families.LFM),
    (("<|tool_call|>", "<|start_of_role|>"), families.GRANITE_3),
    (("<|start_header_id|>", "<function="), families.FUNCTIONARY),
    (("<|start_header_id|>", "ipython"), families.LLAMA_3),
    (("<|header_start|>", "ipython"), families.LLAMA_4),
)

# An answer begins after one of these.
_HEADERS = (
    "<|im_start|>assistant\n",
    "<|turn>model\n",
    "<|start|>assistant",
    "[/INST]",
    "<|end_header_id|>\n\n",
    "<|header_end|>\n\n",
    "<｜Assistant｜>",
    "<|assistant|>",
    "<|end_of_role|>",
)
# Gemma, Mistral and DeepSeek go on after a tool's result without a header.
_RESULT_ENDS = (
    "<tool_response|>",
    "[/TOOL_RESULTS]",
    "<｜tool▁outputs▁end｜>",
    "<｜tool▁output▁end｜>",
    "</function_results>",
)

_TAG = r"<[^<>\s]{1,64}>|\[/?[A-Z_]{1,64}\]"
_QUESTION = {"role": "user", "content": "\ufdd0"}  # No template has this noncharacter.
_CALL = {"id": "c00000000", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_WRITTEN_CALL = regex.compile(
    rf'(?P<opening>(?P<start>{_TAG})\s*+)(?P<list>\[)?\{{"name": ?"f", ?"arguments": ?\{{"a": ?1\}}(?:, ?"id": ?"\w+")?\}}'
    rf"\]?(?P<closing>\s*+(?=</)(?:{_TAG}))?"
)


def unescaped(source: str) -> str:
    return source.replace("\\n", "\n")


def family_of(source: str) -> Family:
    text = unescaped(source)
    known = next((family for signs, family in _SIGNS if all(sign in text for sign in signs)), None)
    family = known or _learned(source) or families.PLAIN
    return replace(family, thinking=family.thinking or _thinking(source))


def headers_of(source: str, thinking: Thinking | None) -> tuple[str, ...]:
    """Returns the texts after which the template lets an answer begin."""
    text = unescaped(source)
    ends = tuple(each for each in _RESULT_ENDS if each in text)
    if known := tuple(each for each in _HEADERS if each.strip() in text):
        return known + ends
    opening = _after_question(ChatTemplate(source), [], True)
    for marker in (thinking.start, thinking.end) if thinking else ():
        opening = opening.partition(marker)[0]
    last_tag = regex.search(f"(?r){_TAG}", opening)
    header = opening[last_tag.start() if last_tag else 0 :].strip()
    return (header, *ends) if header else ends


def _thinking(source: str) -> Thinking | None:
    if "[/THINK]" in source:
        return Thinking("[THINK]", "[/THINK]")
    # Later in an answer, a model that writes such a tag is only talking about it.
    tag = regex.search(r"<(think)>|</((?:\w{1,16}[:|])?think(?::\w{1,16})?)>", source)
    return Thinking(f"<{tag[1] or tag[2]}>", f"</{tag[1] or tag[2]}>", "first") if tag else None


def _learned(source: str) -> Family | None:
    """Renders a sample call. If that is a marker and a JSON object, returns a family that writes in this way."""
    if "tool_calls" not in source:
        return None
    template, answer = ChatTemplate(source), {"role": "assistant", "content": ""}
    found = _WRITTEN_CALL.search(_after_question(template, [{**answer, "tool_calls": [_CALL]}], False))
    if not found or found["start"] in _after_question(template, [answer], False):
        return None
    return families.json_between("marked JSON", found["opening"], found["closing"] or "", bool(found["list"]))


def _after_question(template: ChatTemplate, messages: list[dict[str, Any]], is_open: bool) -> str:
    try:
        text = template.render([_QUESTION, *messages], is_open, {})
    except ChatError:
        return ""
    return text.rpartition(_QUESTION["content"])[2]
