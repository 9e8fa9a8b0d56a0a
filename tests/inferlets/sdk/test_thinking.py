"""Thinking and tool calls in `generate` and `stream`, on a model whose words are known."""

import json
import textwrap

import jsonschema
import pytest

from engine.protocol import events
from tests import tiny_families
from tests.engine.debug.support import Live, Past, tokens_of
from tests.scripted_model import CALL, CONTEXT, STOP, TEMPLATES, TOOLS, token, without
from tests.support import Engine
from workbench.state.session.session import Session

THOUGHT = "<think>\nabcdef\n</think>\n\n"
CALLED = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'
OPEN, OFF = {"opening": "<think>\n"}, {"opening": "<think>\n\n</think>\n\n"}
CORK = {"properties": {"port": {"const": "Cork"}}, "required": ["port"]}
STRICT = {"tools": [{"function": {"name": "tide", "parameters": CORK, "strict": True}}]}
FORTY_TWO = {"json_schema": {"const": 42}}
PRELUDE = f"""
TOOLS = {TOOLS}
def asked(model=None, text="Hi", **template):
    ctx = inferlet.Context(inferlet.model(model), **template)
    ctx.user(text), ctx.fill("")
    return ctx
def turn(ctx):
    return ctx.model.detokenize(ctx.tokens[len(asked(ctx.model.name).tokens):])
"""
# Each way to generate must give the same text, parts and tokens.
WAYS = """
plain = asked(MODEL, **TEMPLATE)
streamed, parted, drafted, misled = (plain.fork() for _ in range(4))
start, options = len(plain.tokens), {"temperature": 0, **OPTIONS}
text = await plain.generate(**options)
assert "".join([chunk async for chunk in streamed.stream(**options)]) == text
stream = parted.stream(**options)
parts = [part async for part in stream.parts()]
assert stream.finish_reason == text.finish_reason
assert "".join(value for kind, value in parts if kind == "reasoning") == text.reasoning, parts
assert "".join(value for kind, value in parts if kind == "content") == text.content, parts
assert [value for kind, value in parts if kind == "tool_call"] == text.tool_calls
free = asked(MODEL, **TEMPLATE)
await free.generate(30, 0, logit_bias=OPTIONS.get("logit_bias"))
for ctx, known in ((drafted, plain), (misled, free)):
    again = await ctx.generate(**options, drafter=lambda tokens: [known.tokens[len(tokens):]])
    assert (again, again.reasoning, again.ids) == (text, text.reasoning, text.ids)
assert plain.tokens == streamed.tokens == parted.tokens == drafted.tokens == misled.tokens
assert len(text.ids) == len(text.logprobs) and plain.model.detokenize(text.ids) == text
assert plain.tokens[len(plain.tokens) - len(text.ids):] == text.ids
return plain.model.detokenize(plain.tokens[start:]), text, text.reasoning, text.content, text.tool_calls, text.finish_reason
"""


def run(engine, body, **constants):
    lines = [f"{name} = {value!r}" for name, value in constants.items()]
    return engine.do("\n".join([PRELUDE, *lines, textwrap.dedent(body)]))


@pytest.fixture
def said(scripted):
    """Returns the turn's text, the string, its reasoning, content and calls, and why it ended."""

    def said(model="tags", template=None, ban=(), **options):
        options |= {"logit_bias": without(*ban)} if ban else {}
        return tuple(run(scripted, WAYS, MODEL=model, TEMPLATE=template or {}, OPTIONS=options).value)

    return said


def test_the_string_is_the_whole_turn_and_its_parts_have_no_markers(said):
    assert said() == (THOUGHT + "XYZ", THOUGHT + "XYZ", "abcdef", "XYZ", [], "stop")
    assert said(template=OPEN, ban=["<think>"])[1:4] == ("abcdef\n</think>\n\nXYZ", "abcdef", "XYZ")
    assert said(template=OFF)[1:4] == ("XYZ", "", "XYZ")
    assert said(max_tokens=4) == ("<think>\nabc", "<think>\nabc", "abc", "", [], "length")


def test_a_call_is_parsed_and_its_finish_reason_is_still_stop(said):
    assert said(template={"tools": TOOLS}, ban=["X"])[1:] == (THOUGHT + CALLED, "abcdef", "", [CALL], "stop")


def test_a_strict_tools_call_fits_its_schema_without_a_tool_choice(said):
    calls = [{"name": "tide", "arguments": {"port": "Cork"}}]
    assert said(template=STRICT, ban=["X"])[2:] == ("abcdef", "", calls, "stop")
    assert said(template=STRICT, ban=["X"], thinking_budget=2)[2:] == ("ab", "", calls, "stop")
    assert said(template=STRICT | OFF, ban=["X"], heal=True)[2:] == ("", "", calls, "stop")


def test_a_strict_tool_leaves_text_and_endless_thinking_as_they_are(scripted):
    body = """
    async def both(**options):
        return [await ctx.generate(**options) for ctx in (asked(tools=TOOLS[:1]), asked(**STRICT))]
    endless = await both(max_tokens=None, logit_bias=NO_END)
    return endless, await both(max_tokens=30, temperature=30, seed=1, logit_bias=NO_CALL)
    """
    bans = {"NO_END": without("</think>"), "NO_CALL": without("<tool_call>", STOP)}
    (loose, strict), (wild, same) = run(scripted, body, STRICT=STRICT, **bans).value
    assert (strict, same) == (loose, wild)
    assert strict.count("abcdef") > CONTEXT / 8
    assert "</think>" not in strict
    assert not wild.startswith(THOUGHT)


def test_half_a_call_stays_content(said):
    found = said(template={"tools": TOOLS, **OFF}, ban=["X"], max_tokens=2)
    assert found[3:] == ('<tool_call>\n{"name": "tide", ', [], "length")


def test_tokens_that_only_spell_a_marker_are_text(said):
    quoted = "abc</think>def"
    bias = {"logit_bias": {token("</"): 30}}
    assert said(**bias)[2:4] == (quoted, "XYZ")
    assert said(**bias, **FORTY_TWO)[1:4] == ("42", quoted, "42")


def test_parts_have_nothing_of_a_stop_string(said):
    assert said(stop="cde") == ("<think>\nab", "<think>\nab", "ab", "", [], "stop")
    assert said(stop=["cdx", "YZ"])[2:4] == ("abcdef", "X")


def test_each_call_reports_only_what_it_added(scripted):
    body = """
    ctx = asked()
    return [(each.reasoning, each.content) for each in [await ctx.generate(count, 0) for count in (3, 7, 9)]]
    """
    assert run(scripted, body).value == [["ab", ""], ["cdef", "X"], ["", "YZ"]]


def test_raw_text_is_all_content_and_a_constraint_begins_at_once(scripted):
    body = """
    ctx = inferlet.Context()
    ctx.fill("<|im_start|>assistant\\n")
    number, text = await ctx.fork().generate(regex="42", thinking_budget=5), await ctx.generate(20, 0)
    return number, text.reasoning, text.content
    """
    assert run(scripted, body).value == ["42", "", THOUGHT + "XYZ"]


@pytest.mark.parametrize(("budget", "thought"), [(0, ""), (2, "ab"), (50, "abcdef")])
def test_a_budget_closes_the_thinking_and_the_answer_follows(said, budget, thought):
    whole = f"<think>\n{thought}\n</think>\n\nXYZ"
    assert said(thinking_budget=budget) == (whole, whole, thought, "XYZ", [], "stop")
    opened = said(template=OPEN, ban=["<think>"], thinking_budget=budget)
    assert opened[1:4] == (whole.removeprefix("<think>\n"), thought, "XYZ")


def test_a_budget_never_cuts_a_character(said):
    assert said(thinking_budget=3, logit_bias={token(b"\xe2"): 30})[2:4] == ("ab€", "XYZ")


def test_without_a_constraint_max_tokens_counts_the_thinking_too(said):
    assert said(thinking_budget=2, max_tokens=7)[1:] == (
        "<think>\nab\n</think>\n\nX",
        "ab",
        "X",
        [],
        "length",
    )
    assert said(thinking_budget=2, max_tokens=5)[1] == "<think>\nab\n</think>"
    assert said(thinking_budget=9, max_tokens=3)[1] == "<think>\nab"


def test_with_a_budget_stop_strings_begin_after_the_thinking(said):
    assert said(thinking_budget=50, stop=["\n", "c", "Z"])[1:4] == (THOUGHT + "XY", "abcdef", "XY")


def test_a_budget_leaves_alone_a_model_that_does_not_think_or_that_ends_its_turn(said):
    assert said(thinking_budget=0, ban=["<think>", "a"])[:4] == ("XYZ", "XYZ", "", "XYZ")
    assert said(thinking_budget=0, template=OFF)[:4] == ("XYZ", "XYZ", "", "XYZ")
    assert said(thinking_budget=9, ban=["d", "</"])[1:] == ("<think>\nabc", "abc", "", [], "stop")


def test_a_budget_that_is_not_reached_leaves_a_seeds_text_as_it_is(scripted):
    body = """
    async def both(seed):
        options = {"temperature": 1, "seed": seed, "logit_bias": BIAS, "max_tokens": 60}
        return [await asked().generate(**options), await asked().generate(**options, thinking_budget=99)]
    return await asyncio.gather(*map(both, range(8)))
    """
    pairs = run(scripted, body, BIAS={token(b"\xe2"): 20, token(STOP): -21}).value
    assert [free for free, _ in pairs] == [budgeted for _, budgeted in pairs]
    assert len({free for free, _ in pairs}) > 3


@pytest.mark.parametrize(
    "constraint", [FORTY_TWO, {"regex": "42"}, {"choices": ["42"]}, {"grammar": 'start: "42"'}]
)
def test_a_constraint_begins_after_the_thinking_and_the_string_is_only_its_text(said, constraint):
    assert said(**constraint, max_tokens=3) == (THOUGHT + "42", "42", "abcdef", "42", [], "stop")


def test_under_a_constraint_the_thinking_is_closed_whatever_the_model_does(said):
    assert said(**FORTY_TWO, thinking_budget=1)[:3] == ("<think>\na\n</think>\n\n42", "42", "a")
    assert said(**FORTY_TWO, ban=["d", "</"])[:3] == ("<think>\nabc\n</think>\n\n42", "42", "abc")
    assert said(**FORTY_TWO, ban=["<think>"])[:3] == ("42", "42", "")
    assert said(**FORTY_TWO, template=OFF)[:3] == ("42", "42", "")


def test_endless_thinking_before_a_constraint_gets_half_of_the_room(scripted):
    body = """
    ctx = asked(text="-" * 500, opening="<think>\\n")
    start = len(ctx.tokens)
    text = await ctx.generate(temperature=0, json_schema={"const": 42}, logit_bias=BIAS)
    return start, text, ctx.tokens.index(END) - 1 - start
    """
    found = run(scripted, body, BIAS=without("<think>", "</think>"), END=token("</think>")).value
    assert found[1:] == ["42", (CONTEXT - found[0]) // 2]


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": 'start: "hm" </think> "42"'},
        {"grammar": f'start: "hm" <[{token("</think>")}]> "42"'},
    ],
)
def test_a_grammar_that_names_the_marker_governs_the_thinking(said, constraint):
    assert said(template=OPEN, **constraint)[:4] == ("hm</think>42", "hm</think>42", "hm", "42")


def test_a_constraint_after_an_open_answer_or_an_earlier_call_begins_outside_the_thinking(scripted):
    body = """
    begun, closed = inferlet.Context(opening="<think>\\n"), asked()
    begun.user("Hi"), begun.assistant("It is ", open=True)
    await closed.generate(8, 0)
    return [(await ctx.generate(regex="42"), turn(ctx)) for ctx in (begun, closed)]
    """
    assert run(scripted, body).value == [["42", "<think>\n\n</think>\n\nIt is 42"], ["42", THOUGHT + "42"]]


def test_channels_are_opened_for_the_constrained_text(said):
    analysis, final = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
    whole = f"{analysis}abcdef<|end|><|start|>assistant{final}42"
    assert said("channels", ban=["f\n"], **FORTY_TWO)[:4] == (whole, "42", "abcdef", "42")
    assert said("channels", ban=["analysis"], **FORTY_TWO)[:4] == (final + "42", "42", "", "42")
    assert said("channels", thinking_budget=2, max_tokens=25)[0].startswith(
        f"{analysis}ab<|end|><|start|>assistant{final}"
    )


@pytest.mark.parametrize("ban", [[], ["NK]"]], ids=["ends with its token", "ends inside a token"])
def test_markers_may_be_several_tokens(said, ban):
    found = said("brackets", ban=["f\n", "<|end|>", *ban], **FORTY_TWO)
    assert found[:4] == ("[THINK]abcdef[/THINK]42", "42", "abcdef", "42")


def test_a_turn_that_opens_without_a_token_is_still_a_turn_if_the_model_does_not_think(scripted):
    body = """
    ctx = asked("brackets")
    await ctx.generate(temperature=0, regex="42", logit_bias=BIAS)
    ctx.user("More")
    return ctx.model.detokenize(ctx.tokens)
    """
    assert run(scripted, body, BIAS=without("[TH")).text == f"[INST]Hi[/INST]42{STOP}[INST]More[/INST]"


def test_tool_choice_forces_a_call_or_a_named_one_after_the_thinking(said):
    offered, wind = {"tools": TOOLS}, {"name": "wind", "arguments": {"knots": 7}}
    assert said(template=offered, tool_choice="auto")[3:5] == ("XYZ", [])
    whole, text, reasoning, content, (call,), reason = said(template=offered, tool_choice="required")
    assert (whole, reasoning, content, reason) == (THOUGHT + text, "abcdef", "", "stop")
    assert call in (CALL, wind)
    assert said(template=offered, tool_choice="wind")[4] == [wind]
    named = {"type": "function", "function": {"name": "tide"}}
    assert said(template=offered, tool_choice=named)[:2] == (THOUGHT + CALLED, CALLED)
    assert said("channels", offered, ["f\n"], tool_choice="wind")[2:5] == ("abcdef", "", [wind])


def test_a_forced_call_after_some_text_is_a_call_even_where_calls_have_no_marker(scripted):
    body = """
    ctx = asked("unmarked", tools=TOOLS)
    ctx.fill("Let me see. ")
    turn = await ctx.generate(temperature=0, tool_choice="tide")
    return turn, turn.content, turn.tool_calls
    """
    assert run(scripted, body).value == ['{"name": "tide", "parameters": {"port": "Brest"}}', "", [CALL]]


def test_tool_choice_none_bars_the_call_that_the_model_would_make(said):
    options = {"template": {"tools": TOOLS}, "logit_bias": {token("<tool_call>"): 30, token("<think>"): 30}}
    assert said(**options)[4] == [CALL]
    assert said(**options, tool_choice="none")[:5] == (THOUGHT + "XYZ", "XYZ", "abcdef", "XYZ", [])


def test_tool_choice_none_bars_an_unmarked_call_only_where_it_could_begin(scripted):
    body = """
    ctxs = [asked("unmarked", tools=tools) for tools in (TOOLS, TOOLS, None)]
    ctxs[1].fill("So ")
    return [await ctx.generate(1, 0, tool_choice="none", logit_bias=BIAS) == "{" for ctx in ctxs]
    """
    assert run(scripted, body, BIAS={token("{"): 1000}).value == [False, True, True]


def test_a_tools_result_may_be_any_json_value(scripted):
    body = """
    ctx = asked(tools=TOOLS)
    for result in ("é", 4, None, {"é": [True]}):
        ctx.tool(result)
    try:
        ctx.tool({1})
    except TypeError as error:
        return ctx.model.detokenize(ctx.tokens).split("<|im_start|>tool\\n")[1:], str(error)
    """
    results, error = run(scripted, body).value
    assert results == [each + STOP for each in ("é", "4", "null", '{"é": [true]}')]
    assert "must be JSON values" in error


def test_a_tools_result_follows_a_generated_call(scripted):
    body = """
    ctx = asked(tools=TOOLS)
    await ctx.generate(temperature=0, tool_choice="tide", thinking_budget=2)
    ctx.tool("4.2 metres")
    return ctx.model.detokenize(ctx.tokens)
    """
    ending = f"assistant\n<think>\nab\n</think>\n\n{CALLED}{STOP}<|im_start|>tool\n4.2 metres{STOP}"
    assert run(scripted, body).text.endswith(ending)


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ({}, {"tool_choice": "required"}, "needs a Context(tools=...)"),
        ({"tools": TOOLS}, {"tool_choice": "rain"}, "there is no tool 'rain'"),
        ({"tools": TOOLS}, {"tool_choice": "tide", "regex": "a"}, "only one of regex and"),
        ({"tools": TOOLS}, {"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({}, {"thinking_budget": -1}, "thinking_budget must be at least 0"),
        (OPEN, {"thinking_budget": 9, "grammar": 'start: "hm" </think>'}, "this constraint names </think>"),
        ({}, {"heal": "yes"}, "heal must be True or False"),
        ({}, {"regex": "("}, "regex is not valid"),
    ],
)
def test_a_bad_option_is_refused_before_any_token_is_drawn(scripted, template, options, message):
    body = """
    ctx = asked(**TEMPLATE)
    try:
        await ctx.generate(**OPTIONS)
    except (TypeError, ValueError) as error:
        return str(error)
    """
    result = run(scripted, body, TEMPLATE=template, OPTIONS=options)
    assert message in result.text
    assert not result.of(events.TokenChosen)


def test_without_max_tokens_the_text_runs_to_the_end_of_the_context(scripted):
    body = """
    ctx = asked(text="-" * 550)
    text = await ctx.generate(None, 0, logit_bias=BIAS)
    try:
        await ctx.generate(None)
    except ValueError as error:
        return text.finish_reason, len(ctx.tokens), str(error)
    """
    reason, length, error = run(scripted, body, BIAS=without(STOP)).value
    assert (reason, length) == ("length", CONTEXT)
    assert f"maximum context length is {CONTEXT} tokens" in error


def test_a_stream_gives_its_text_or_its_parts_but_not_both(scripted):
    body = """
    stream = asked().stream()
    await anext(stream)
    await anext(stream.parts())
    """
    assert "either its text or its parts()" in run(scripted, body).failure.message


BUDGETED = """
parts = asked().stream(temperature=0, thinking_budget=3, regex="4[0-9]").parts()
return [part async for part in parts]
"""


def test_the_window_shows_the_closing_tokens_as_forced(scripted):
    result, session = run(scripted, BUDGETED), Session()
    session.apply([scripted.wait_for(events.ModelLoaded, None, lambda each: each.model.name == "tags")])
    session.apply(result.events)
    (branch,) = session.runs[0].tree.branches
    tokens = [each for each in branch.tokens if each.choice]
    assert [(each.id, each.kind) for each in tokens[:7]] == [
        *((token(each), "generated") for each in ("<think>", "\na", "b", "c")),
        *((token(each), "forced") for each in ("\n", "</think>", "\n\n")),
    ]


def test_it_replays_and_a_what_if_goes_on_from_any_draw(scripted):
    result = run(scripted, BUDGETED)
    number = result.events[0].run
    assert Past(scripted, number).visit.value == result.text
    for drawn in (each for each in result.of(events.TokenChosen) if each.choice.sampler):
        again = Live.branch(scripted, number, drawn.moment).finish()
        assert (again.text, tokens_of(again)) == (result.text, tokens_of(result))


@pytest.mark.slow
def test_a_hybrid_model_thinks_within_its_budget_and_then_gives_json():
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
    schema["additionalProperties"] = False
    body = """
    plain = asked(opening="<think>\\n")
    drafted, options = plain.fork(), {"temperature": 0, "thinking_budget": 40, "json_schema": SCHEMA}
    text = await plain.generate(**options)
    await drafted.generate(**options, drafter=lambda tokens: [plain.tokens[len(tokens):][:5] + [7]])
    return text, text.reasoning, turn(plain), plain.tokens == drafted.tokens
    """
    path = tiny_families.saved("qwen3_5_text")[1]
    with Engine(path, kv_type="f32", threads=1, chat_template=TEMPLATES["tags"]) as engine:
        text, reasoning, whole, same = run(engine, body, SCHEMA=schema).value
    jsonschema.validate(json.loads(text), schema)
    assert reasoning
    assert same
    assert whole.endswith(f"\n</think>\n\n{text}")
