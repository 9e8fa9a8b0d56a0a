"""A strict tool leaves a turn free until a call begins, in every form."""

import random

import jsonschema
import pytest

from engine.backend.text.turns import Turn, format_of
from engine.backend.text.turns.reader import TurnReader
from engine.backend.text.turns.watch import CallWatch
from tests.engine.backend.turns.forms import CALLS, FORMS, SCHEMA
from tests.engine.backend.turns.test_call_grammar import each_form, each_kind, vocabulary, walk

WRITE = "fs.write-file"
TOOLS = [
    {"name": WRITE, "parameters": SCHEMA, "strict": True},
    {"name": "now", "parameters": {"properties": {"zone": {"const": "UTC"}}, "required": ["zone"]}},
]
PROSE = 'If a < b, use {"name": "Bob"} or [now] to=fun, <tool> and <function>.\n'
BAD = {"name": WRITE, "arguments": {"tag": "x"}}


def watching(name, kind="special", begun=""):
    tokenizer, grammars = vocabulary(kind)
    turns = format_of(FORMS[name].signs, tokenizer)
    calls = grammars.matcher("grammar", turns.strict_grammar(TOOLS))
    return CallWatch(
        turns, tokenizer, calls, TurnReader(turns, tokenizer, TOOLS, []), tokenizer.encode(begun)
    )


def admits(name, text, kind="special", begun=""):
    """`text` may be a list of pieces, each of which is then one token."""
    tokenizer, watch = vocabulary(kind)[0], watching(name, kind, begun)
    is_text = isinstance(text, str)
    tokens = tokenizer.encode(text) if is_text else [tokenizer.pieces.index(each.encode()) for each in text]
    for token in tokens + [tokenizer.eos] * is_text:
        if not watch.allowed()[token]:
            return False
        watch.consume(token)
    return True


def written(name, *calls):
    return format_of(FORMS[name].signs, None).write_calls(calls)


@each_form
@each_kind
def test_text_and_fitting_calls_pass_and_a_strict_tools_other_arguments_do_not(name, kind):
    before = "" if name.startswith("llama") else PROSE  # Llama's calls count only at a turn's start.
    assert admits(name, PROSE, kind)
    assert admits(name, FORMS[name].text, kind)  # `now` is not strict, so it may go without its zone.
    assert admits(name, before + written(name, CALLS[0]), kind)
    assert not admits(name, written(name, BAD), kind)
    assert not admits(name, before + written(name, BAD), kind)
    assert not admits(name, written(name, CALLS[1], BAD), kind)


@each_form
def test_a_tool_that_is_not_strict_has_any_arguments_but_a_marked_call_names_a_tool(name):
    key = "other" if name in ("llama 4", "lfm") else "-i"
    assert admits(name, written(name, {"name": "now", "arguments": {key: True, "zone": "Mars"}}))
    assert admits(name, written(name, {"name": "then", "arguments": {}})) == name.startswith("llama")


@pytest.mark.parametrize(
    ("name", "begun"),
    [
        ("hermes", "So <tool_call>"),
        ("qwen xml", "So <function="),
        ("gpt-oss", " to=functions."),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>analysis to=functions.",
        ),
        ("llama 3", "<|python_tag|>"),
        ("llama 3", f' {{"type": "function",\n"name":"{WRITE}"'),
        ("llama 4", "<|python_start|>"),
        ("llama 4", f"[ {WRITE}("),
        ("deepseek 3.1", "<｜tool▁call▁begin｜>"),
        ("deepseek 4", "<｜DSML｜"),
    ],
)
def test_whatever_follows_another_opening_is_a_call_that_fits(name, begun):
    tokenizer, rng, checked = vocabulary("special")[0], random.Random(begun), 0
    turns = format_of(FORMS[name].signs, tokenizer)
    for tokens in filter(None, (walk(watching(name, begun=begun), tokenizer, rng) for _ in range(8))):
        turn = Turn.of(TurnReader(turns, tokenizer, TOOLS, []).read(tokenizer.encode(begun) + tokens, True))
        assert turn.tool_calls, tokenizer.decode(tokens)
        for call in turn.tool_calls:
            if call["name"] != "now":
                assert call["name"] == WRITE
                jsonschema.validate(call["arguments"], SCHEMA)
                checked += 1
    assert checked


@pytest.mark.parametrize(
    "text",
    [
        f"[{WRITE}(tag='x')]",
        f'So <function={WRITE}>{{"tag": "x"}}</function>',
        f'{{"type": "function", "parameters": {{}}, "name": "{WRITE}"}}',
    ],
)
def test_a_form_that_only_the_parser_knows_is_barred(text):
    assert format_of(FORMS["llama 3"].signs, None).parse("", text, TOOLS).tool_calls
    assert not admits("llama 3", text)


def test_an_answer_in_json_is_not_taken_for_an_unmarked_call():
    assert admits("llama 3", '{"name": "Bob", "age": 3}')
    assert admits("llama 3", f"For example, {written('llama 3', BAD)}")


def test_a_token_that_reaches_past_the_opening_must_fit_too():
    begun = f'{{"name": "{WRITE}'
    assert admits("llama 3", ['",'], begun=begun)
    assert not admits("llama 3", ['"}'], begun=begun)
    assert admits("llama 3", ['"}'], begun='{"name": "Bob')


@each_kind
def test_the_thinking_may_hold_any_call_and_the_answer_after_it_may_not(kind):
    thought = f"<think>Perhaps {written('hermes', BAD)}</think>"
    assert admits("hermes", thought + written("hermes", CALLS[0]), kind)
    assert not admits("hermes", thought + written("hermes", BAD), kind)


def test_a_call_that_was_begun_earlier_is_still_held_unless_it_has_left_the_grammar():
    begun = f'<tool_call>\n{{"name": "{WRITE}", "arguments": '
    assert admits("hermes", '{"code": "x"}}\n</tool_call>', begun=begun)
    assert not admits("hermes", "{}}\n</tool_call>", begun=begun)
    assert admits("hermes", "} and so on", begun="<tool_call>{")
