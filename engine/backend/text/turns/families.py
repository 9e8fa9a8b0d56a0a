"""How each family of models writes its thinking and its tool calls."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import regex

from engine.backend.text.turns import calls
from engine.backend.text.turns.calls import GEMMA_QUOTE, NAME, Reader
from engine.backend.text.turns.scanner import Marker
from engine.backend.text.turns.spelling import Members, Spelling

# A marker counts only in its place. "first" is before any content or call. "wrapped" is after a first frame.
Place = Literal["anywhere", "first", "after a call", "wrapped"]


class Thinking(NamedTuple):
    start: str
    end: str
    place: Place = "anywhere"


class Frame(NamedTuple):
    """A marker that only separates the parts of a turn."""

    marker: Marker
    place: Place = "anywhere"


class Quote(NamedTuple):
    """A quoted argument. Inside it, the end of a call is only text."""

    start: Marker
    end: Marker
    escapes: tuple[str, ...] = ()


_JSON_STRING = Quote('"', '"', ('\\"', "\\\\"))
_PYTHON_STRINGS = (_JSON_STRING, Quote("'", "'", ("\\'", "\\\\")))


@dataclass(frozen=True)
class Calls:
    """One way to write calls. `read` gets the text from `start` to an end, the next start or the turn's end."""

    start: Marker
    ends: tuple[Marker, ...]
    read: Reader
    quotes: tuple[Quote, ...] = (_JSON_STRING,)
    place: Place = "anywhere"
    needs_tools: bool = False  # Without tools on offer, such text is content.
    needs_end: bool = False  # Only the end shows that no argument is missing.
    is_bare: bool = False  # `start` is the call's own text, not a marker. So it must name a tool on offer.


@dataclass(frozen=True)
class Family:
    name: str
    calls: tuple[Calls, ...]
    spelling: Spelling
    starts: tuple[str, ...]  # A call with a marker has one of these texts at or near its start.
    markers: tuple[str, ...]
    thinking: Thinking | None = None  # Without one, the template shows whether the model thinks, and how.
    frames: tuple[Frame, ...] = ()


_GAP = r"\s{0,32}"


def _before(marker: str, first: str) -> Marker:
    """Matches `marker` only where the pattern `first` follows. Elsewhere the model only mentions it."""
    return regex.compile(rf"{regex.escape(marker)}(?={_GAP}(?:{first}))")


def json_between(name: str, opening: str, closing: str, is_list: bool = False) -> Family:
    """Returns a family whose calls are JSON objects after a marker. Both texts may include whitespace."""
    start, ends = opening.strip(), tuple(closing.split())
    head, tail = '{"name": "$", "arguments": ', "}"
    spelling = (
        Spelling(head, tail, None, ", ", f"{opening}[", f"]{closing}")
        if is_list
        else Spelling(opening + head, tail + closing, None, "\n" if ends else "")
    )
    form = Calls(_before(start, r"[{[]"), ends, calls.json_objects)
    return Family(name, (form,), spelling, (start,), (start, *ends))


_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# Qwen 2.5, Qwen 3 and Granite 4 write in this way.
HERMES = replace(json_between("Hermes", "<tool_call>\n", "\n</tool_call>"), markers=_TOOL_TAGS)

# A model with no known form gets this one. Such a model would not know when to stop, so it makes one call.
PLAIN = replace(
    HERMES,
    name="plain",
    calls=(replace(HERMES.calls[0], needs_tools=True),),
    spelling=replace(HERMES.spelling, between=None),
)

GRANITE_3 = replace(
    json_between("Granite 3", "<|tool_call|>", "", is_list=True),
    frames=(Frame("<response>", "first"), Frame("</response>", "wrapped")),
)

# The template puts one line break on each side of a value.
_PARAMETER = (
    r"<parameter=(?P<key>[^<>\n]++)>\n?+(?P<value>.*?)\n?</parameter>(?=\s*+(?:<parameter=|</function>|\Z))"
)
_QWEN_QUOTE = Quote("<parameter=", _before("</parameter>", "<parameter=|</function>|</tool_call>"))
_QWEN_VALUE = "\n$\n</parameter>\n"
QWEN_XML = Family(
    "Qwen XML",
    (
        Calls(
            _before("<tool_call>", r"<function=|\{"),
            ("</tool_call>",),
            calls.either(
                calls.tagged(rf"<function=(?P<name>{NAME})>", _PARAMETER, "</function>"), calls.json_objects
            ),
            (_QWEN_QUOTE, _JSON_STRING),
        ),
        Calls(  # Qwen3-Coder often leaves out `<tool_call>`.
            regex.compile(rf"<function=(?=[\w.:/-]{{1,256}}>{_GAP}<(?:parameter=|/function>))"),
            ("</function>",),
            calls.tagged(rf"<function=(?P<name>{NAME})>", _PARAMETER),
            (_QWEN_QUOTE,),
            needs_tools=True,
            needs_end=True,
            is_bare=True,
        ),
    ),
    Spelling(
        "<tool_call>\n<function=$>\n",
        "</function>\n</tool_call>",
        Members("<parameter=$>", _QWEN_VALUE, _QWEN_VALUE, has_python_constants=True),
        "\n",
    ),
    ("<tool_call>", "<function="),
    _TOOL_TAGS,
    frames=(Frame("</tool_call>", "after a call"),),
)


def _glm(gap: str) -> Family:
    pair = (
        r"<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>(?=\s*+(?:<arg_key>|\Z))"
    )
    read = calls.tagged(f"(?P<name>{NAME})", pair)
    start = _before("<tool_call>", rf"[\w.:/-]{{1,256}}{_GAP}<(?:arg_key|/tool_call)>")
    quote = Quote("<arg_value>", _before("</arg_value>", "<arg_key>|</tool_call>"))
    value = f"<arg_value>$</arg_value>{gap}"
    return Family(
        "GLM",
        (Calls(start, ("</tool_call>",), read, (quote,), needs_end=True),),
        Spelling(
            f"<tool_call>${gap}", "</tool_call>", Members(f"<arg_key>$</arg_key>{gap}", value, value), gap
        ),
        ("<tool_call>",),
        (*_TOOL_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )


GLM_4_5, GLM_4_7 = _glm("\n"), _glm("")

GEMMA = Family(
    "Gemma 4",
    (
        Calls(
            _before("<|tool_call>", "call:"),
            ("<tool_call|>",),
            calls.gemma,
            (Quote(GEMMA_QUOTE, GEMMA_QUOTE), _JSON_STRING),
        ),
    ),
    Spelling(
        "<|tool_call>call:${",
        "}<tool_call|>",
        Members("$:", text=f"{GEMMA_QUOTE}${GEMMA_QUOTE}", separator=",", is_nested=True),
    ),
    ("<|tool_call>",),
    ("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|channel>", GEMMA_QUOTE),
    Thinking("<|channel>thought", "<channel|>"),
    (Frame("<|tool_response>", "after a call"),),
)

_CONSTRAINT = r"(?: ?(?:<\|constrain\|>)? ?\w{1,32}+)?"
_HARMONY_CALL = Calls(
    regex.compile(r"(?:<\|start\|>assistant|<\|channel\|>\w{1,16}) to=(?=functions\.)"),
    ("<|call|>", "<|end|>"),
    calls.named_json(
        rf"functions\.(?P<name>{NAME})\s*+(?:<\|channel\|>\w++)?{_CONSTRAINT}\s*+<\|message\|>(?P<json>.+)"
    ),
)
HARMONY = Family(
    "gpt-oss",
    (_HARMONY_CALL, replace(_HARMONY_CALL, start=_before("to=", r"functions\."), place="first")),
    Spelling("<|channel|>commentary to=functions.$ <|constrain|>json<|message|>", between=None),
    ("to=functions.",),
    ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"),
    Thinking("<|channel|>analysis<|message|>", "<|end|>"),
    (
        *map(Frame, ("<|start|>assistant", "<|end|>", "<|return|>")),
        Frame(regex.compile(rf"<\|channel\|>(?:final|commentary){_CONSTRAINT}<\|message\|>")),
    ),
)

_MISTRAL_CALL = calls.named_json(rf"\s*+(?P<name>{NAME})(?:\[CALL_ID\]\w*+)?(?:\[ARGS\]|(?=\{{))(?P<json>.+)")
MISTRAL = Family(
    "Mistral",
    (
        Calls(
            _before("[TOOL_CALLS]", r"[\w.:/-]{0,256}[{[]"),
            (),
            calls.either(_MISTRAL_CALL, calls.json_objects),
        ),
    ),
    Spelling("[TOOL_CALLS]$[ARGS]"),
    ("[TOOL_CALLS]",),
    ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
)
MISTRAL_NEMO = replace(MISTRAL, spelling=json_between("Mistral", "[TOOL_CALLS]", "", is_list=True).spelling)

_JSON_OR_PYTHON = calls.either(calls.json_objects, calls.python_list)
_PYTHON_LIST = Spelling("$(", ")", Members("$=", separator=", ", has_python_constants=True), ", ", "[", "]")
LLAMA_3 = Family(
    "Llama",
    (
        Calls(_before("<|python_tag|>", r"[{[]"), (), _JSON_OR_PYTHON, _PYTHON_STRINGS),
        Calls(_before("<|python_start|>", r"[{[]"), ("<|python_end|>",), _JSON_OR_PYTHON, _PYTHON_STRINGS),
        Calls(
            regex.compile(rf'\{{{_GAP}"(?:name|type)"|\[{_GAP}[\w.:/-]{{1,256}}\('),
            (),
            _JSON_OR_PYTHON,
            (),
            "first",
            needs_tools=True,
            is_bare=True,
        ),
        Calls(
            "<function=",
            ("</function>",),
            calls.named_json(rf"(?P<name>{NAME})>(?P<json>.*)"),
            needs_end=True,
            needs_tools=True,
        ),
    ),
    Spelling('{"name": "$", "parameters": ', "}", between=None),  # The template refuses a second call.
    ("<|python_tag|>", "<|python_start|>", "<function="),
    ("<|python_tag|>", "<|python_start|>", "<|python_end|>"),
)
LLAMA_4 = replace(LLAMA_3, spelling=_PYTHON_LIST)
FUNCTIONARY = replace(LLAMA_3, spelling=Spelling("<function=$>", "</function>"))

LFM = Family(
    "LFM2",
    (
        Calls(
            _before("<|tool_call_start|>", r"[{[]"), ("<|tool_call_end|>",), _JSON_OR_PYTHON, _PYTHON_STRINGS
        ),
    ),
    replace(_PYTHON_LIST, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),
    ("<|tool_call_start|>",),
    ("<|tool_call_start|>", "<|tool_call_end|>", "<|tool_response_start|>", "<|tool_response_end|>"),
)


def _dsml_calls(tag: str) -> Calls:
    parameter = (
        rf'<{tag}parameter name="(?P<key>[^"]++)" string="(?P<string>true|false)">'
        rf"(?P<value>.*?)</{tag}parameter>(?=\s*+(?:<{tag}parameter |\Z))"
    )
    return Calls(
        regex.compile(rf"(?:<{tag}\w{{0,16}}calls>{_GAP})?<{tag}invoke "),
        (f"</{tag}invoke>", "/>"),
        calls.tagged(rf'name="(?P<name>{NAME})"\s*+>?', parameter),
        (Quote(f"<{tag}parameter ", _before(f"</{tag}parameter>", f"<{tag}parameter |</{tag}invoke>")),),
        needs_end=True,
    )


_V3_CALL = calls.named_json(rf"function<｜tool▁sep｜>(?P<name>{NAME})\s*+```(?:json)?+(?P<json>.*)```\s*+")
DEEPSEEK_3_1 = Family(
    "DeepSeek",
    (
        Calls(
            regex.compile(f"(?:<｜tool▁calls▁begin｜>{_GAP})?<｜tool▁call▁begin｜>"),
            ("<｜tool▁call▁end｜>",),
            calls.either(_V3_CALL, calls.named_json(rf"(?P<name>{NAME})<｜tool▁sep｜>(?P<json>.*)")),
            needs_end=True,
        ),
        _dsml_calls("｜DSML｜"),
        _dsml_calls("｜DSML｜ "),
    ),
    Spelling(
        "<｜tool▁call▁begin｜>$<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        opening="<｜tool▁calls▁begin｜>",
        closing="<｜tool▁calls▁end｜>",
    ),
    ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "｜DSML｜"),
    (
        *(
            f"<｜tool▁{part}▁{side}｜>"
            for part in ("calls", "call", "outputs", "output")
            for side in ("begin", "end")
        ),
        "<｜tool▁sep｜>",
        "｜DSML｜",
    ),
    frames=(Frame(regex.compile(r"<｜tool▁calls▁end｜>|</｜DSML｜[ \w]{0,16}calls>"), "after a call"),),
)
DEEPSEEK_3 = replace(
    DEEPSEEK_3_1,
    spelling=replace(
        DEEPSEEK_3_1.spelling,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
)


def _dsml(block: str, gap: str = "") -> Family:
    tag = f"｜DSML｜{gap}"
    value, text = (f'"{is_string}">$</{tag}parameter>\n' for is_string in ("false", "true"))
    members = Members(f'<{tag}parameter name="$" string=', value, text)
    head, tail = f'<{tag}invoke name="$">\n', f"</{tag}invoke>\n"
    return replace(
        DEEPSEEK_3_1, spelling=Spelling(head, tail, members, "", f"<{tag}{block}>\n", f"</{tag}{block}>")
    )


DEEPSEEK_3_2, DEEPSEEK_4, DEEPSEEK_4_1 = _dsml("function_calls"), _dsml("tool_calls"), _dsml("calls", " ")
