import json
import random
import sys

import pytest
import regex

from engine.backend.text.turns import Turn, format_of, parser
from tests.engine.backend.turns.forms import CALLS, FORMS, TOOLS

each_form = pytest.mark.parametrize("name", FORMS)
NOW = [CALLS[1]]
HERMES_NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'


def turns_of(name):
    return format_of(FORMS[name].signs, None)


def streamed(turns, prefix, pieces, tools=TOOLS):
    reader = turns.parser(prefix, tools)
    return Turn.of([part for piece in pieces for part in reader.feed(piece)] + reader.finish())


def parsed(name, text, prefix="", tools=TOOLS):
    """Parses the text whole and by character, which must agree."""
    turns = turns_of(name)
    whole = turns.parse(prefix, text, tools)
    assert streamed(turns, prefix, text, tools) == whole
    return whole


@each_form
def test_calls_are_read_and_written_with_their_whitespace_and_types(name):
    form = FORMS[name]
    assert json.dumps(parsed(name, form.text)) == json.dumps(["", "", form.calls])
    assert turns_of(name).write_calls(form.calls) == form.text


@each_form
def test_a_call_that_is_cut_off_stays_content_and_never_lacks_an_argument(name):
    form, turns = FORMS[name], turns_of(name)
    text = form.text.partition("hi")[0]
    assert parsed(name, text) == ("", text, [])
    for length in range(len(form.text)):
        calls = turns.parse("", form.text[:length], TOOLS).tool_calls
        assert calls == form.calls[: len(calls)], form.text[:length]


@each_form
def test_an_argument_may_hold_the_end_of_a_call(name):
    ends = (
        "</tool_call> <tool_call>{ <tool_call|> <|end|> [TOOL_CALLS]f{ <|tool_call_end|> </function> )] }} '"
    )
    calls = [
        {
            "name": "fs.write-file",
            "arguments": {
                "code": f"{ends} <｜tool▁call▁end｜> </｜DSML｜invoke> /> \\",
                "modes": ["</parameter> </arg_value> </｜DSML｜parameter>"],
            },
        }
    ]
    assert parsed(name, turns_of(name).write_calls(calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("hermes", "<think>\n", "\n</think>\n\n"),
        ("qwen xml", "<think>", "</think>"),
        ("glm 4.5", "\n<think>", "</think>\n"),
        ("gemma", "<|channel>thought\n", "\n<channel|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("deepseek 3.1", "<think>", "</think>"),
    ],
)
def test_calls_are_not_looked_for_inside_thinking(name, start, end):
    form = FORMS[name]
    thought = f"Perhaps {form.text}\n\nwill do."
    assert parsed(name, start + thought + end + form.text) == (thought, "", form.calls)
    assert parsed(name, thought, prefix=start) == (thought, "", [])


@pytest.mark.parametrize(
    ("name", "text", "turn"),
    [
        ("hermes", "  Two  spaces \n", ("", "  Two  spaces \n", [])),
        ("hermes", "Write <think> and </think>.", ("", "Write <think> and </think>.", [])),
        ("hermes", f"I use <tool_call> tags.\n{HERMES_NOW}", ("", "I use <tool_call> tags.", NOW)),
        ("hermes", f"<tool_call>{{oops{HERMES_NOW}", ("", "<tool_call>{oops", NOW)),
        ("hermes", f"Before.\n{HERMES_NOW}After.", ("", "Before.\nAfter.", NOW)),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}', ("", "", NOW)),
        ("qwen xml", "Now.\n<function=now>\n</function>\n</tool_call>", ("", "Now.", NOW)),
        ("glm 4.5", "</think>Hello.", ("", "Hello.", [])),
        ("gemma", "<|tool_call>call:now{}<tool_call|><|tool_response>", ("", "", NOW)),
        ("gpt-oss", "<|channel|>final<|message|>Four.<|return|>", ("", "Four.", [])),
        ("gpt-oss", " to=functions.now<|channel|>commentary json<|message|>{}<|call|>", ("", "", NOW)),
        ("mistral", "Wait.[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", ("", "Wait.", NOW)),
        ("llama 3", '<|python_tag|>{"name": "now", "parameters": {}}; {"name": "now"}', ("", "", NOW * 2)),
        ("granite 3", "<think>Hm.</think><response>Yes.</response>", ("Hm.", "Yes.", [])),
    ],
)
def test_a_turn_is_split_into_its_parts(name, text, turn):
    assert parsed(name, text) == turn


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 2000 + "</tool_call>"),
        ("llama 3", '{"name": "Ada"}'),
        ("llama 3", 'For example {"name": "now"}'),
        ("lfm", "<|tool_call_start|>[now(a=__import__('os').x)]<|tool_call_end|>"),
        (
            "deepseek 3.1",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_text_that_is_not_a_call_stays_content(name, text):
    assert parsed(name, text) == ("", text, [])


@pytest.mark.parametrize("name", ["plain", "llama 3", "llama 4"])
def test_a_form_without_its_own_marker_needs_tools_on_offer(name):
    assert parsed(name, FORMS[name].text, tools=None) == ("", FORMS[name].text, [])


def test_python_arguments_are_read_as_python_reads_them():
    text = (
        r"""[f(a='it\'s "so"', b='\x41\d\u00e9\U0001F600\\', c={'k': [None, False,]}, d=-1.5e+3, e=1e999)]"""
    )
    arguments = {
        "a": 'it\'s "so"',
        "b": "A\\dé😀\\",
        "c": {"k": [None, False]},
        "d": -1500,
        "e": sys.float_info.max,
    }
    assert parsed("lfm", f"<|tool_call_start|>{text}").tool_calls == [{"name": "f", "arguments": arguments}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]}, "{'x': 1}", {"x": 1}),
        ({"enum": ["1", 2]}, "1", "1"),
        ({}, "[1]", [1]),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    tools = [
        {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": {"point": {"type": "object"}}}}
    ]
    call = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert repr(parsed("glm 4.7", call, tools=tools).tool_calls[0]["arguments"]) == repr({"a": value})


def test_a_schema_of_endless_alternatives_leaves_the_value_as_text():
    levels = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(60)}
    tools = [{"name": "f", "parameters": {"properties": {"a": levels["0"]}, "$defs": levels}}]
    call = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"
    assert parsed("glm 4.7", call, tools=tools).tool_calls == [{"name": "f", "arguments": {"a": "1"}}]


def test_only_the_last_turn_of_the_prompt_sets_the_state():
    earlier = (
        "<|im_start|>assistant\n<think>Old<|im_end|><|im_start|>user\n<tool_call>{<|im_start|>assistant\n"
    )
    assert parsed("hermes", "Hi", earlier) == ("", "Hi", [])
    assert parsed("hermes", "Hm</think>Hi", earlier + "<think>\n") == ("Hm", "Hi", [])
    assert parsed("hermes", "world", earlier + "Hello ") == ("", "world", [])
    assert parsed("hermes", HERMES_NOW[6:], earlier + HERMES_NOW[:6]) == ("", "", NOW)
    turns = turns_of("hermes")
    answers = ("", "<think>\n", "<think>\n\n</think>\n\n", "Hello")
    assert [turns.may_think(earlier + each) for each in answers] == [True, True, False, False]


def test_parts_come_as_soon_as_they_are_certain():
    reader = turns_of("hermes").parser("", TOOLS)
    assert (reader.feed("<think>"), reader.thinking) == ([], True)
    assert reader.feed("Hm</th") == [("reasoning", "Hm")]
    assert (reader.feed("ink>"), reader.thinking) == ([], False)
    assert reader.feed("A <tool_call> is a tag.<tool") == [("content", "A <tool_call> is a tag.")]
    assert reader.feed(HERMES_NOW[5:]) == [("tool_call", NOW[0])]
    assert reader.finish() == []


@each_form
def test_the_parts_of_garbled_text_do_not_depend_on_how_it_is_cut(name):
    rng, turns = random.Random(name), turns_of(name)
    words = regex.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", FORMS[name].text, regex.DOTALL)
    strays = [*words, turns.open_thinking or "", turns.close_thinking or "", " " * 40, "\\", "'", "<|end|>"]
    for _ in range(20):
        garbled = words * 2
        for _ in range(rng.randint(1, 6)):
            at = rng.choice([0, rng.randrange(len(garbled))])
            garbled[at : at + rng.randint(0, 2)] = rng.choices(strays, k=rng.randint(0, 2))
        text = "".join(garbled)
        cuts = sorted(rng.choices(range(len(text)), k=60))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert streamed(turns, "", pieces) == turns.parse("", text, TOOLS), text


@each_form
def test_no_search_grows_with_the_turn(name, monkeypatch):
    lengths, find = [], parser.find
    monkeypatch.setattr(parser, "find", lambda *given: lengths.append(len(given[1])) or find(*given))
    text = FORMS[name].text
    for cut in range(0, len(text), 23):
        for filler in " a":
            turns_of(name).parse("", text[:cut] + filler * 2000, TOOLS)
    assert max(lengths) < 512


def template_with(call, header="<bot>"):
    return (
        (
            "{% for m in messages %}{{ '<human>' if m.role == 'user' else 'HEADER' }}{{ m.content }}"
            "{% for c in m.tool_calls %}CALL{% endfor %}<over>{% endfor %}{{ 'HEADER' if add_generation_prompt }}"
        )
        .replace("CALL", call)
        .replace("HEADER", header)
    )


@pytest.mark.parametrize("call", ["<|invoke|>$", "<CALLS>[$]</CALLS>", "<do>\n$\n</do>"])
def test_a_marked_json_form_is_learned_from_the_template(call):
    turns = format_of(template_with(call.replace("$", "{{ c.function | tojson }}")), None)
    text = call.replace("$", json.dumps(NOW[0]))
    assert turns.parse("<human>Hi<over><bot>", f"Well.{text}") == ("", "Well.", NOW)
    assert turns.write_calls(NOW) == text


@pytest.mark.parametrize(
    "call", ["{{ c.function | tojson }}", "<do>{{ c.function.name }}", "{{ 1 / 0 }}", "{% if"]
)
def test_any_other_template_gets_the_plain_form(call):
    turns = format_of(template_with(call), None)
    assert turns.is_plain
    assert turns.parse("", HERMES_NOW, TOOLS) == ("", "", NOW)


def test_an_unknown_header_and_thinking_tag_are_learned_from_the_template():
    turns = format_of(template_with("") + "{# </my:think> #}", None)
    prompt = "<human>Hi<over><bot><my:think>Old</my:think>Hello<over><human>And?<over><bot>"
    assert turns.parse(prompt, "<my:think>New</my:think>Yes") == ("New", "Yes", [])


def test_the_description_of_tools_lists_them_and_shows_a_call():
    turns = turns_of("plain")
    lines = turns.describe_tools(TOOLS).splitlines()
    assert list(map(json.loads, lines[1:3])) == [TOOLS[0]["function"], TOOLS[1]]
    assert len(turns.parse("", "\n".join(lines), TOOLS).tool_calls) == 1


@pytest.mark.parametrize(("name", "counts"), [("hermes", True), ("qwen xml", False), ("glm 4.7", False)])
def test_only_some_forms_count_a_call_that_is_cut_off_in_its_closing_marker(name, counts):
    turns = format_of(FORMS[name].signs, None)
    text = turns.write_calls(NOW).removesuffix("_call>")
    assert turns.parse("", text, TOOLS)[1:] == (("</tool", NOW) if counts else (text, []))
