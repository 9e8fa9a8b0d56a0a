"""The `openai` package asks a real server for responses. The scripted model thinks `abcdef`, and answers `XYZ`."""

import json
import math

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.scripted_model import TOOLS
from workbench.client import chat
from workbench.server.endpoint.responses.exchange import Responses

EVENT = TypeAdapter(ResponseStreamEvent)
HELLO = {"role": "user", "content": "Hello"}
TIDE, WIND = OFFERED = [{"type": "function", **each["function"]} for each in TOOLS]
SEA = {"type": "namespace", "name": "sea", "description": "", "tools": [WIND]}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


def call(id, name="tide", arguments="{}"):
    return {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}


def output(id, content):
    return {"type": "function_call_output", "call_id": id, "output": content}


def events_of(client, **given):
    with client.responses.with_streaming_response.create(stream=True, **given) as response:
        lines = [line.partition(": ")[2] for line in response.iter_lines() if line and line[0] != ":"]
    events = [EVENT.validate_json(data, strict=True) for data in lines[1::2]]
    assert [(event.sequence_number, event.type) for event in events] == list(enumerate(lines[::2]))
    return events


def whole(client, **given):
    return Response.model_validate_json(client.responses.with_raw_response.create(**given).text, strict=True)


def streamed(client, **given):
    """The deltas must add up to the items, and the items to the response."""
    *events, last = events_of(client, **given)
    items = [event.item for event in events if event.type == "response.output_item.done"]
    assert (last.type, last.response.output) == (f"response.{last.response.status}", items)
    for item in items:
        deltas = [each.delta for each in events if each.type.endswith("delta") and each.item_id == item.id]
        fields = item.to_dict()
        assert "".join(deltas) == (fields.get("arguments") or fields.get("input") or item.content[0].text)
    return last.response


@pytest.fixture(params=[whole, streamed])
def ask(request, client):
    return lambda **given: request.param(client, **{"model": "scripted", "input": "Hello"} | given)


def translated(*items, **given):
    return Responses(json.dumps({"input": items or "Hello", **given}).encode()).jobs[0].request


def test_reasoning_comes_before_the_message(ask):
    response = ask(instructions="Hi.", metadata={"a": "b"}, temperature=0.5, store=True)
    thought, _ = response.output
    assert (thought.content[0].text, thought.summary, response.output_text) == ("abcdef", [], "XYZ")
    assert (response.status, response.metadata, response.temperature) == ("completed", {"a": "b"}, 0.5)
    assert response.to_dict()["store"] is False
    usage, prompt = response.usage, len("|system\nHi.||user\nHello||assistant\n")
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 12, prompt + 12)
    assert usage.output_tokens_details.reasoning_tokens == 8


def test_reasoning_can_be_a_summary_or_be_turned_off(ask):
    assert ask(reasoning={"effort": "low", "summary": "auto"}).output[0].summary[0].text == "abcdef"
    assert [item.type for item in ask(reasoning={"effort": "none"}).output] == ["message"]


def test_a_response_that_is_cut_off_is_incomplete_and_can_be_continued(ask):
    for limit, statuses in ((3, ["incomplete"]), (10, ["completed", "incomplete"])):
        cut = ask(max_output_tokens=limit)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.status for item in cut.output] == statuses
        rest = ask(input=[HELLO, *cut.output])
        assert "".join(item.content[0].text for item in cut.output + rest.output) == "abcdefXYZ"
    assert ask(input=[HELLO, {"role": "assistant", "content": "So: X"}]).output_text == "YZ"
    assert ask(input=[HELLO, *rest.output]).output_text == "XYZ"


def test_the_stream_helper_follows_text_and_calls(client):
    with client.responses.stream(model="scripted", input="Hello") as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "XYZ"
    tools = [TIDE | {"strict": True}]
    with client.responses.stream(
        model="scripted", input="Hello", tools=tools, tool_choice="required"
    ) as stream:
        assert stream.get_final_response().output[-1].parsed_arguments == {"port": "Brest"}


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "wind"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "wind"}]},
    ],
)
def test_a_call_can_be_demanded(ask, choice):
    response = ask(tools=[*OFFERED, {"type": "web_search"}], tool_choice=choice, parallel_tool_calls=False)
    _, used = response.output
    assert (used.name, json.loads(used.arguments), response.status) == ("wind", {"knots": 7}, "completed")
    assert [tool.name for tool in response.tools] == ["tide", "wind"]
    assert response.tool_choice.to_dict() == choice


def test_a_call_names_its_namespace(ask):
    used = ask(tools=[SEA], tool_choice="required").output[-1]
    assert (used.namespace, used.name) == ("sea", "wind")
    sent_back = translated(HELLO, used.to_dict(), output(used.call_id, ""), tools=[SEA])
    assert sent_back.messages[1].tool_calls[0].name == sent_back.tools[0]["function"]["name"]


def test_a_format_shapes_the_text_after_the_reasoning(ask):
    response = ask(text={"format": {"type": "json_schema", "name": "it", "schema": {"const": {"é": [1]}}}})
    assert (response.output[0].content[0].text, json.loads(response.output_text)) == ("abcdef", {"é": [1]})


def test_log_probabilities_cover_the_text_alone(ask):
    """The script puts a token's rival 20 below it."""
    tokens = ask(include=["message.output_text.logprobs"], top_logprobs=2).output[1].content[0].logprobs
    assert [(each.token, each.bytes) for each in tokens] == [("X", [88]), ("Y", [89]), ("Z", [90])]
    first, rival = tokens[0].top_logprobs
    assert (first.token, rival.token) == ("X", "<tool_call>")
    assert math.isclose(rival.logprob, -20, abs_tol=0.01)
    assert math.isclose(tokens[0].logprob, 0, abs_tol=0.01)


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_returns_to_the_model_from_whichever_field_a_client_keeps(client, kept):
    given = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    thought, used = whole(
        client, model="scripted", input="Hi", tools=[TIDE], tool_choice="required", **given
    ).output
    items = {"type": "reasoning", kept: thought.to_dict()[kept]}, used.to_dict(), output(used.call_id, "High")
    assert translated(HELLO, *items).messages[1:] == [
        chat.Message("assistant", "", "abcdef", [chat.ToolCall("tide", {"port": "Brest"})]),
        chat.Message("tool", "High"),
    ]


def test_a_real_answer_that_is_sent_back_is_found_in_the_cache(client):
    question = {"role": "user", "content": "Describe the tides of the Atlantic at length."}
    first = streamed(client, model="smol", input=[question], max_output_tokens=40, temperature=0)
    second = whole(client, model="smol", input=[question, *first.output, HELLO], max_output_tokens=1)
    assert first.usage.output_tokens > 32
    assert second.usage.input_tokens_details.cached_tokens >= (first.usage.total_tokens - 1) // 16 * 16


def test_a_prompt_that_is_too_long_has_the_code_that_clients_know(ask):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(input="-" * 1000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("background", {"background": True}),
        ("prompt", {"prompt": {"id": "pmpt_1"}}),
        ("input", {"input": []}),
        ("input", {"input": [HELLO, call("a")]}),
        ("input[0]", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0]", {"input": [{"id": "msg_1"}]}),
        ("input[0].type", {"input": [{"type": "computer_call"}]}),
        ("input[0].role", {"input": [{"content": "Hello"}]}),
        ("input[0].content[0].type", {"input": [{"role": "user", "content": [IMAGE]}]}),
        ("input[0].content[0].text", {"input": [{"role": "user", "content": [{"type": "input_text"}]}]}),
        ("input[1].arguments", {"input": [HELLO, call("a", arguments="{"), output("a", "")]}),
        ("input[2].output[0].type", {"input": [HELLO, call("a"), output("a", [IMAGE])]}),
        ("input[2].call_id", {"input": [HELLO, call("a"), output("b", "")]}),
        ("tools[0].type", {"tools": [{"type": "web_search"}]}),
        ("tools[0].name", {"tools": TOOLS}),
        ("tools[1].name", {"tools": [SEA, WIND | {"name": "sea__wind"}]}),
        ("tool_choice.type", {"tools": OFFERED, "tool_choice": {"type": "web_search"}}),
        ("tool_choice", {"tool_choice": "required"}),
        (
            "text.format.schema",
            {"text": {"format": {"type": "json_schema", "name": "it", "schema": {"type": 1}}}},
        ),
        ("top_logprobs", {"top_logprobs": 33}),
    ],
)
def test_a_refusal_names_its_field(client, field, given):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(**{"model": "scripted", "input": "Hello", "stream": True} | given)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", field)


def test_items_become_alternating_turns_with_results_in_order():
    rules = {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}
    more = {"type": "additional_tools", "role": "developer", "tools": [WIND]}
    calls = call("a"), call("b", "wind"), output("b", "Calm"), output("a", "High")
    items = rules, HELLO, more, HELLO, {"role": "assistant", "content": "Wait."}, *calls
    request = translated(*items, instructions="Be kind.", tools=[TIDE], parallel_tool_calls=False)
    assert request.messages == [
        chat.Message("system", "Be kind.\n\nBe brief."),
        chat.Message("user", "Hello\n\nHello"),
        chat.Message("assistant", "Wait.", tool_calls=[chat.ToolCall("tide"), chat.ToolCall("wind")]),
        chat.Message("tool", "High"),
        chat.Message("tool", "Calm"),
    ]
    assert (request.tools, request.settings) == (TOOLS, {"parallel_tool_calls": False})
