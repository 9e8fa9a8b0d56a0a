"""How each family of models writes its thinking and its tool calls. All patterns are for `regex`."""

from dataclasses import dataclass

from regex import escape

from engine.backend.text.turns import calls
from engine.backend.text.turns.calls import GEMMA_QUOTE, GEMMA_STRING, NAME, PYTHON_STRING, STRING, Reader

AT_START = r"(?<=\A\s*)"


@dataclass(frozen=True)
class Thinking:
    start: str
    end: str
    only_first: bool = False  # Later in an answer, the model is only talking about the marker.


@dataclass(frozen=True)
class Calls:
    """One way to write calls. `read` gets the text between `start` and `end`."""

    start: str  # It is empty of markers if `bare` is set.
    end: str | None  # Without an end, the calls last as long as the turn.
    read: Reader
    quoted: str = STRING  # An `end` inside this pattern belongs to an argument.
    quote: str = '"'  # This begins `quoted`.
    bare: bool = False  # No marker tells such a call from an answer, so it must name a tool on offer.


@dataclass(frozen=True)
class Family:
    calls: tuple[Calls, ...] = ()
    markers: tuple[str, ...] = ()
    thinking: Thinking | None = None  # Without one, the template shows whether the model uses THINK.
    frame: str | None = None  # Text that matches this only separates the parts of a turn.


THINK = Thinking("<think>", "</think>", only_first=True)

# An answer begins after the last of these.
HEADERS = (
    "<|im_start|>assistant\n",
    "<|turn>model\n",
    "<tool_response|>",
    "<|start|>assistant",
    "[/INST]",
    "[/TOOL_RESULTS]",
    "<|end_header_id|>\n\n",
    "<|header_end|>\n\n",
    "<｜Assistant｜>",
    "<｜tool▁outputs▁end｜>",
    "<｜tool▁output▁end｜>",
    "</function_results>",
    "<|assistant|>",
    "<|end_of_role|>",
)

_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

HERMES = Family((Calls("<tool_call>", "</tool_call>", calls.json_objects),), _TOOL_TAGS)

# The template puts one line break on each side of a value.
_PARAMETER = (
    r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"
)
QWEN_XML = Family(
    (
        Calls(
            "<tool_call>",
            "</tool_call>",
            calls.either(
                calls.tagged(rf"<function=(?P<name>{NAME})>", _PARAMETER, "</function>"), calls.json_objects
            ),
            "<parameter=(?>.*?</parameter>)",
            "<parameter=",
        ),
    ),
    _TOOL_TAGS,
)

_ARG = r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))"
GLM = Family(
    (
        Calls(
            "<tool_call>",
            "</tool_call>",
            calls.tagged(f"(?P<name>{NAME})", _ARG),
            "<arg_value>(?>.*?</arg_value>)",
            "<arg_value>",
        ),
    ),
    (*_TOOL_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

GEMMA = Family(
    (Calls(r"<\|tool_call>", r"<tool_call\|>", calls.gemma, GEMMA_STRING, escape(GEMMA_QUOTE)),),
    ("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|channel>", GEMMA_QUOTE),
    Thinking("<|channel>thought", "<channel|>"),
    r"(?<=<tool_call\|>\s*)<\|tool_response>",
)

_CONSTRAINT = r"(?: ?(?:<\|constrain\|>)? ?\w+)?"
HARMONY = Family(
    (
        Calls(
            r"(?<=\A|<\|start\|>assistant) to=|<\|channel\|>\w+ to=",
            r"<\|call\|>|<\|end\|>",
            calls.named_json(
                rf"functions\.(?P<name>{NAME})\s*(?:<\|channel\|>\w+)?{_CONSTRAINT}\s*<\|message\|>(?P<json>.+)"
            ),
        ),
    ),
    ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"),
    Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    rf"<\|start\|>assistant|<\|end\|>|<\|return\|>|<\|channel\|>(?:final|commentary){_CONSTRAINT}<\|message\|>",
)

_MISTRAL_CALL = calls.named_json(rf"\s*(?P<name>{NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{{))(?P<json>.+)")
MISTRAL = Family(
    (Calls(r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])|\Z", calls.either(_MISTRAL_CALL, calls.json_objects)),),
    ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
MISTRAL_THINK = Thinking("[THINK]", "[/THINK]")

_JSON_OR_PYTHON = calls.either(calls.json_objects, calls.python_list)
LLAMA = Family(
    (
        Calls(r"<\|python_tag\|>", None, _JSON_OR_PYTHON),
        Calls(r"<\|python_start\|>", r"<\|python_end\|>", _JSON_OR_PYTHON, PYTHON_STRING, "[\"']"),
        Calls(rf'{AT_START}(?:\{{\s*"(?:name|type)"|\[\s*[\w.-]+\()', None, _JSON_OR_PYTHON, bare=True),
    ),
    ("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
)

DEEPSEEK = Family(
    (
        Calls(
            r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>",
            "<｜tool▁call▁end｜>",
            calls.either(
                calls.named_json(rf"function<｜tool▁sep｜>(?P<name>{NAME})\s*```(?:json)?(?P<json>.*)```\s*"),
                calls.named_json(rf"(?P<name>{NAME})<｜tool▁sep｜>(?P<json>.*)"),
            ),
        ),
        Calls(
            r"(?:<｜DSML｜[ \w]*calls>\s*)?<｜DSML｜ ?invoke ",
            r'</｜DSML｜ ?invoke>|(?<=invoke name="[^"]*"\s*)/>',
            calls.tagged(
                rf'name="(?P<name>{NAME})"\s*>?',
                r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
                r"(?P<value>.*?)</｜DSML｜ ?parameter>(?=\s*(?:<｜DSML｜|\Z))",
            ),
            "<｜DSML｜ ?parameter (?>.*?</｜DSML｜ ?parameter>)",
            "<｜DSML｜ ?parameter ",
        ),
    ),
    (
        *(
            f"<｜tool▁{part}▁{side}｜>"
            for part in ("calls", "call", "outputs", "output")
            for side in ("begin", "end")
        ),
        "<｜tool▁sep｜>",
        "｜DSML｜",
    ),
    frame=r"(?<=<｜tool▁call▁end｜>\s*)<｜tool▁calls▁end｜>|(?<=(?:invoke|/)>\s*)</｜DSML｜[ \w]*calls>",
)

LFM = Family(
    (Calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _JSON_OR_PYTHON, PYTHON_STRING, "[\"']"),),
    ("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_response_start|>", "<|tool_response_end|>"),
)

# Granite 4 writes as HERMES does.
GRANITE_3 = Family(
    (Calls(r"<\|tool_call\|>", None, calls.json_objects),),
    ("<|tool_call|>",),
    frame=r"(?<=(?:\A|</think>)\s*)<response>|(?<=<response>.*)</response>",
)
