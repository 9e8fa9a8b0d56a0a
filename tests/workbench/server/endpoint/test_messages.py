"""The `anthropic` package asks a real server. The scripted model thinks `abcdef`, and answers `XYZ`."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.scripted_model import CONTEXT, TOOLS
from workbench.client import chat
from workbench.server.endpoint.messages.exchanges import Messages

EVENT = TypeAdapter(RawMessageStreamEvent)
HELLO = {"role": "user", "content": "Hello"}
THINKING = {"type": "enabled", "budget_tokens": 1024}
OFFERED = [
    {"name": each["function"]["name"], "input_schema": each["function"]["parameters"]} for each in TOOLS
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def use(id, name="tide"):
    return {"type": "tool_use", "id": id, "name": name, "input": {}}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def whole(claude, **given):
    return Message.model_validate(claude.messages.with_raw_response.create(**given).json(), strict=True)


def streamed(claude, **given):
    with claude.messages.stream(**given) as stream:
        return stream.get_final_message()


@pytest.fixture(params=[whole, streamed])
def ask(request, claude):
    usual = {"model": "scripted", "max_tokens": 64, "messages": [HELLO]}
    return lambda **given: request.param(claude, **usual | given)


def translated(*messages, **given):
    return Messages(json.dumps({"messages": messages or [HELLO], **given}).encode()).jobs[0].request


def test_an_answer_is_one_block_of_text_unless_thinking_is_asked_for(ask):
    for given in ({}, {"thinking": {"type": "disabled"}}):
        message = ask(**given)
        assert [(block.type, block.text) for block in message.content] == [("text", "XYZ")]
        assert (message.stop_reason, message.stop_sequence, message.model) == ("end_turn", None, "scripted")


@pytest.mark.parametrize("thinking", [THINKING, {"type": "adaptive"}])
def test_thinking_comes_before_the_text(ask, thinking):
    message = ask(thinking=thinking)
    thought, answer = message.content
    assert (thought.thinking, answer.text) == ("abcdef", "XYZ")
    assert thought.signature
    # The tokens are <think>, \na, b, c, d, e, f\n, </think>, \n\n, X, Y and Z.
    assert (message.usage.output_tokens, message.usage.output_tokens_details.thinking_tokens) == (12, 8)


def test_a_budget_cuts_the_thinking_short(ask):
    thought, answer = ask(thinking=THINKING | {"budget_tokens": 3}).content
    assert (thought.thinking, answer.text) == ("abc", "XYZ")


def test_a_stop_sequence_is_named(ask):
    message = ask(stop_sequences=["never", "YZ"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "X",
        "stop_sequence",
        "YZ",
    )


def test_the_two_limits_have_their_own_reasons(ask):
    message = ask(thinking=THINKING, max_tokens=3)
    assert (message.content[0].thinking, message.stop_reason) == ("ab", "max_tokens")
    message = ask(thinking=THINKING, max_tokens=32000, messages=[user(text("-" * (CONTEXT - 24)))])
    usage = message.usage
    assert message.stop_reason == "model_context_window_exceeded"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT


def test_a_prefill_is_continued_and_not_repeated(ask):
    assert [block.text for block in ask(messages=[HELLO, assistant(text("So: X"))]).content] == ["YZ"]


@pytest.mark.parametrize(
    ("choice", "call"),
    [
        ({"type": "any", "disable_parallel_tool_use": True}, ("tide", {"port": "Brest"})),
        ({"type": "tool", "name": "wind"}, ("wind", {"knots": 7})),
    ],
)
def test_a_call_can_be_demanded(ask, choice, call):
    tools = OFFERED if "name" in choice else OFFERED[:1]
    message = ask(tools=tools, tool_choice=choice, thinking=THINKING, max_tokens=200)
    thought, used = message.content
    assert (thought.thinking, (used.name, used.input), message.stop_reason) == ("abcdef", call, "tool_use")


def test_a_format_shapes_the_text_after_the_thinking(ask):
    form = {"type": "json_schema", "schema": {"const": {"é": [1]}}}
    thought, answer = ask(output_config={"format": form}, thinking=THINKING).content
    assert (thought.thinking, json.loads(answer.text)) == ("abcdef", {"é": [1]})


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_answer_that_is_sent_back_is_found_in_the_cache(ask, display, request):
    """The scripted model spells its answer in longer tokens than its tokenizer does, so the count is by hand."""
    question = user(text(request.node.name))
    given = {"tools": OFFERED[:1], "thinking": THINKING | {"display": display}, "max_tokens": 200}
    first = ask(messages=[question], tool_choice={"type": "any"}, **given)
    thought, used = first.content
    assert thought.thinking == ("" if display == "omitted" else "abcdef")
    history = [question, assistant(*first.content), user(result(used.id, "High"))]
    second = ask(messages=history, **given).usage
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    turn = '<\nabcdef\n>\n\n<\n{"name": "tide", "arguments": {"port": "Brest"}}\n>|'  # A marker is one token.
    added = len(turn) - 1 + len("|tool\nHigh||assistant\n")  # The two newlines are one token too.
    assert second.input_tokens + second.cache_read_input_tokens == prompt + added
    assert second.cache_read_input_tokens >= prompt // 16 * 16


def test_a_real_answer_is_cached_although_the_billing_line_changes(claude):
    def asked(messages, mark):
        system = [text(f"x-anthropic-billing-header: cc_version=2; cch={mark};"), text("Be helpful.")]
        given = {"model": "smol", "max_tokens": 40, "extra_body": {"temperature": 0}}
        return streamed(claude, messages=messages, system=system, **given)

    question = user(text("Describe the harbour of Brest at length."))
    first = asked([question], "a1")
    second = asked([question, assistant(*first.content), HELLO], "b2")
    usage = first.usage
    computed = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens - 1
    assert usage.output_tokens > 32
    assert second.usage.cache_read_input_tokens >= computed // 16 * 16


def test_every_event_has_its_type_and_place(claude):
    given = {"tools": OFFERED[:1], "tool_choice": {"type": "any"}, "thinking": THINKING, "stream": True}
    create = claude.messages.with_streaming_response.create
    with create(model="scripted", max_tokens=200, messages=[HELLO], **given) as response:
        lines = [line.partition(": ")[2] for line in response.iter_lines() if line and line[0] != ":"]
    events = [EVENT.validate_json(data, strict=True) for data in lines[1::2]]
    assert [event.type for event in events] == lines[::2]
    steps = [(event.delta if "block_delta" in event.type else event).type for event in events]
    assert [step for step in steps if step != "thinking_delta"] == [
        "message_start",
        *("content_block_start", "signature_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        "message_delta",
        "message_stop",
    ]


def test_a_prompt_is_counted_also_past_the_context(claude, ask):
    messages = [user(text("-" * 1000))]
    length = len("|system\nHi.||user\n") + 1000 + len("||assistant\n")
    given = {"model": "scripted", "system": "Hi.", "messages": messages}
    assert claude.messages.count_tokens(**given).input_tokens == length
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {length} tokens > 639 maximum"):
        ask(**given)


CALLED = [HELLO, assistant(use("a"))]


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("messages", {"messages": []}),
        ("messages", {"messages": CALLED}),
        ("messages[0].role", {"messages": [{"role": "tool", "content": ""}]}),
        ("messages[0].content[1].type", {"messages": [user(text("See"), IMAGE)]}),
        ("messages[0].content[0].type", {"messages": [user({"type": "document"})]}),
        ("messages[0].content[0].type", {"messages": [user({"type": []})]}),
        ("messages[0].content[0].type", {"messages": [user(use("a"))]}),
        ("messages[0].content[0].text", {"messages": [user({"type": "text"})]}),
        ("messages[2].content[0].content[0].type", {"messages": [*CALLED, user(result("a", [IMAGE]))]}),
        ("messages[2].content[0].tool_use_id", {"messages": [*CALLED, user(result("b", ""))]}),
        (
            "messages[0].content[0].signature",
            {"messages": [assistant({"type": "thinking", "thinking": "", "signature": "pie1.?"})]},
        ),
        ("system[0].type", {"system": [IMAGE]}),
        ("max_tokens", {"max_tokens": -1}),
        ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        ("tools[0].name", {"tools": [{"input_schema": {}}]}),
        ("tool_choice", {"tools": OFFERED, "tool_choice": {"type": "tool", "name": "sun"}}),
        ("tool_choice.name", {"tools": OFFERED, "tool_choice": {"type": "tool"}}),
        (
            "output_config.format.schema",
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
        ),
        (
            "output_config.format",
            {
                "messages": [HELLO, assistant(text("{"))],
                "output_config": {"format": {"type": "json_schema", "schema": {}}},
            },
        ),
        ("container", {"container": "one"}),
    ],
)
def test_a_refusal_names_its_field(claude, field, given):
    with pytest.raises(anthropic.BadRequestError) as caught:
        streamed(claude, **{"model": "scripted", "max_tokens": 8, "messages": [HELLO]} | given)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body, strict=True).error
    assert error.type == "invalid_request_error"
    assert error.message.startswith(f"`{field}` ")


def test_results_follow_their_calls_in_order_and_errors_say_so():
    results = result("b", [text("No"), text("wind")], is_error=True), result("a", "High")
    request = translated(
        HELLO, assistant(text("Wait."), use("a"), use("b", "wind")), user(*results, text("And?"))
    )
    assert request.messages[1:] == [
        chat.Message("assistant", "Wait.", tool_calls=[chat.ToolCall("tide"), chat.ToolCall("wind")]),
        chat.Message("tool", "High"),
        chat.Message("tool", "Error: No\nwind"),
        chat.Message("user", "And?"),
    ]


def test_system_messages_keep_their_place_until_they_are_cleared():
    passing = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    lasting = {"role": "system", "content": "Always."}
    history = HELLO, HELLO, lasting, passing, assistant(text("Hi")), HELLO, passing
    request = translated(*history, system="x-anthropic-billing-header: cch=1;\nBe kind.")
    assert [(each.role, each.content) for each in request.messages] == [
        ("system", "Be kind."),
        ("user", "Hello\n\nHello"),
        ("system", "Always."),
        ("assistant", "Hi"),
        ("user", "Hello"),
        ("system", "Now."),
    ]


def test_a_deferred_tool_is_offered_once_the_conversation_names_it():
    def offered(*messages, more=()):
        tools = [OFFERED[0], OFFERED[1] | {"defer_loading": True}, {"type": "web_search_20250305"}, *more]
        return [each["function"]["name"] for each in translated(*messages, tools=tools).tools]

    def change(kind, name):
        return {
            "role": "system",
            "content": [{"type": kind, "tool": {"type": "tool_reference", "name": name}}],
        }

    assert offered() == ["tide"]
    assert offered(*CALLED, user(result("a", [{"type": "tool_reference", "tool_name": "wind"}]))) == [
        "tide",
        "wind",
    ]
    assert offered(HELLO, change("tool_addition", "wind"), change("tool_removal", "tide")) == ["wind"]
    assert offered(more=[{"type": "tool_search_tool_regex_20251119"}]) == ["tide", "wind"]


def test_the_effort_reaches_the_template_and_the_choices_reach_the_sampler():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    given = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}, "top_k": 3}
    request = translated(tools=OFFERED, tool_choice=choice, **given)
    assert request.settings == {"top_k": 3, "parallel_tool_calls": False}
    assert request.template == {"enable_thinking": True, "thinking": True, "reasoning_effort": "low"}
    assert translated(tools=OFFERED, tool_choice={"type": "none"}).settings["tool_choice"] == "none"
