"""What each family of models generates, for `benchmarks.templates`. It uses none of the engine's code."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


def _tool(name: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [_tool("tide", port="string", days="integer"), _tool("note", text="string", urgent="boolean")]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str


Writer = Callable[[Sequence[Call]], str]
Entry = dict[str, Any]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _writer(
    call: str, between: str = "", whole: str = "$", text: str = "", other: str = "", comma: str = ""
) -> Writer:
    """`call` has NAME, ID, JSON and ARGS. ARGS are spelled as `text` or `other`, with KEY and VALUE."""

    def argument(key: str, value: Any) -> str:
        form, spelled = (text, value) if text and isinstance(value, str) else (other, _json(value))
        return form.replace("KEY", key).replace("VALUE", spelled)

    def one(each: Call) -> str:
        arguments = comma.join(argument(*pair) for pair in each.arguments.items())
        named = call.replace("NAME", each.name).replace("$ID", each.id)
        return named.replace("$JSON", _json(each.arguments)).replace("$ARGS", arguments)

    return lambda calls: whole.replace("$", between.join(map(one, calls))) if calls else ""


def _as_is(entry: Entry, _: str) -> Entry:
    return entry


def _calls_as_content(entry: Entry, written: str) -> Entry:
    """These templates never read `tool_calls`. Their makers' examples put the generated text in `content`."""
    return {"role": "assistant", "content": entry["content"] + written}


def _json_arguments(entry: Entry, _: str) -> Entry:
    """DeepSeek R1's template takes arguments as JSON text, beside a content of None."""
    for call in entry.get("tool_calls", ()):
        call["function"]["arguments"] = _json(call["function"]["arguments"])
    return entry | {"content": None} if "tool_calls" in entry else entry


def _blocks(entry: Entry, _: str) -> Entry:
    """Ministral's template takes the reasoning as a block of the content."""
    blocks = [
        {"type": "thinking", "thinking": entry.get("thinking")},
        {"type": "text", "text": entry["content"]},
    ]
    return entry | {"content": blocks} if "thinking" in entry else entry


class Family(NamedTuple):
    name: str
    files: str
    calls: Writer
    thinking: str = ""  # `$` stands for the reasoning.
    adapted: Callable[[Entry, str], Entry] = _as_is
    several: bool = True  # A turn can have several calls.
    words: bool = True  # A turn can have both content and a call.
    final: str = ""  # This opens the content.

    def generated(self, prompt: str, reasoning: str, content: str, calls: Sequence[Call]) -> str:
        start, _, end = self.thinking.partition("$")
        if self.thinking and prompt.rstrip().endswith(start.strip()):
            thought = reasoning + end
        elif self.thinking and reasoning and (self.final or not prompt.rstrip().endswith(end.strip())):
            thought = start + reasoning + end
        else:
            thought = ""
        return thought + self.final * bool(content) + content + self.calls(calls)


_THINK, _TIGHT = "<think>\n$\n</think>\n\n", "<think>$</think>"
_OBJECT = '{"name": "NAME", "arguments": $JSON}'
_HERMES = _writer(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")
_PARAMETER = "<parameter=KEY>\nVALUE\n</parameter>\n"
_XML = _writer(
    "<tool_call>\n<function=NAME>\n$ARGS</function>\n</tool_call>", "\n", "$", _PARAMETER, _PARAMETER
)
_GEMMA = _writer("<|tool_call>call:NAME{$ARGS}<tool_call|>", "", "$", 'KEY:<|"|>VALUE<|"|>', "KEY:VALUE", ",")
_HARMONY = _writer("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>$JSON")
_MISTRAL = _writer("[TOOL_CALLS]NAME[ARGS]$JSON")
_LIST = "<｜tool▁calls▁begin｜>$<｜tool▁calls▁end｜>"
_R1 = _writer(
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n$JSON\n```<｜tool▁call▁end｜>", "\n", _LIST
)
_V3_1 = _writer("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>$JSON<｜tool▁call▁end｜>", "", _LIST)
_LFM = _writer("NAME($ARGS)", ", ", "<|tool_call_start|>[$]<|tool_call_end|>", other="KEY=VALUE", comma=", ")


def _dsml(block: str) -> Writer:
    text, other = (
        f'<｜DSML｜parameter name="KEY" string="{kind}">VALUE</｜DSML｜parameter>\n'
        for kind in ("true", "false")
    )
    call = '<｜DSML｜invoke name="NAME">\n$ARGS</｜DSML｜invoke>\n'
    return _writer(call, "", f"\n\n<｜DSML｜{block}>\n$</｜DSML｜{block}>", text, other)


def _glm(gap: str) -> Writer:
    pair = f"<arg_key>KEY</arg_key>{gap}<arg_value>VALUE</arg_value>{gap}"
    return _writer(f"{gap}<tool_call>NAME{gap}$ARGS</tool_call>", "", "$", pair, pair)


# The first row whose pattern fits a file's name counts.
FAMILIES = (
    Family("Qwen, JSON calls", "Qwen-Qwen2.5*", _HERMES),
    Family("Qwen, JSON calls", "Qwen-Q*", _HERMES, _THINK),
    Family("Qwen, XML calls", "Qwen3-Coder*", _XML),
    Family("Qwen, XML calls", "Qwen3.*", _XML, _THINK),
    Family("Gemma 4", "google-gemma-4*", _GEMMA, "<|channel>thought\n$\n<channel|>"),
    Family(
        "gpt-oss",
        "openai-gpt-oss*",
        _HARMONY,
        "<|channel|>analysis<|message|>$<|end|><|start|>assistant",
        several=False,
        words=False,
        final="<|channel|>final<|message|>",
    ),
    Family("Mistral", "mistralai-Ministral*", _MISTRAL, "[THINK]$[/THINK]", _blocks),
    Family("Mistral", "*Mistral-Nemo*", _writer(_OBJECT[:-1] + ', "id": "$ID"}', ", ", "[TOOL_CALLS][$]")),
    Family("Mistral", "Mistral-Small-3.2*", _writer("[TOOL_CALLS]NAME[CALL_ID]$ID[ARGS]$JSON")),
    Family("Mistral", "*Devstral*", _MISTRAL),
    Family(
        "Llama", "meta-llama-*", _writer('{"name": "NAME", "parameters": $JSON}'), several=False, words=False
    ),
    Family("DeepSeek", "*R1-Distill-Llama*", _R1, _THINK, _json_arguments, words=False),
    Family("DeepSeek", "*R1-Distill-Qwen*", _R1, _THINK),
    Family("DeepSeek", "llama-cpp-deepseek-r1", _R1, _THINK, words=False),
    Family("DeepSeek", "*DeepSeek-V3.1*", _V3_1, _TIGHT),
    Family("DeepSeek", "*DeepSeek-V3.2*", _dsml("function_calls"), _TIGHT),
    Family("DeepSeek", "*DeepSeek-V4*", _dsml("tool_calls"), _TIGHT),
    Family("GLM", "GLM-4.[56]*", _glm("\n"), "\n<think>$</think>\n"),
    Family("GLM", "GLM-*", _glm(""), _TIGHT),
    Family("LFM2", "LFM2-*", _LFM, "", _calls_as_content),
    Family("LFM2", "LFM2.5-Instruct*", _LFM, _TIGHT, _calls_as_content),
    Family("LFM2", "LFM2.5*", _LFM, _TIGHT),
    Family("Granite", "*granite-3*", _writer(_OBJECT, ", ", "<|tool_call|>[$]"), _TIGHT, _calls_as_content),
    Family("Granite", "*granite-4*", _HERMES),
)
