"""OpenAI's own client talks to /v1/chat/completions."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch

from tests.scripted_model import CALL, CONTEXT, STOP, TOOLS, token, without

HELLO = [{"role": "user", "content": "Hello"}]
CALLING = {"tools": TOOLS, "logit_bias": without("X")}
FRANCE = "What is the capital of France?"


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Returns a completion. A streamed one is put together by the package's own helper."""

    def ask(messages=HELLO, model="scripted", **options):
        if request.param == "whole":
            return client.chat.completions.create(model=model, messages=messages, **options)
        options["stream_options"] = {"include_usage": True}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(model=model, messages=messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def said(completion):
    (choice,) = completion.choices
    return getattr(choice.message, "reasoning_content", ""), choice.message.content, choice.finish_reason


def test_an_answer_has_its_reasoning_under_both_names_and_its_usage(chat):
    completion = chat()
    assert said(completion) == ("abcdef", "XYZ", "stop")
    assert (completion.choices[0].message.reasoning, completion.model) == ("abcdef", "scripted")
    usage, prompt = completion.usage, 3 + len("user\nHello") + len("assistant\n")
    thought = ["<think>", "\na", "b", "c", "d", "e", "f\n", "</think>"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, len([*thought, "\n\n", *"XYZ"]))
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert usage.completion_tokens_details.reasoning_tokens == len(thought)


def test_a_stream_has_the_role_first_and_the_usage_last(client):
    options = {"model": "scripted", "messages": HELLO, "stream_options": {"include_usage": True}}
    with client.chat.completions.with_streaming_response.create(stream=True, **options) as response:
        assert response.headers["content-type"] == "text/event-stream"
        *lines, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    first, *middle, last, usage = chunks = list(map(json.loads, lines))
    assert done == "[DONE]"
    assert {(each["id"], each["object"]) for each in chunks} == {(first["id"], "chat.completion.chunk")}
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert [text for each in middle if (text := each["choices"][0]["delta"].get("content"))] == list("XYZ")
    assert {each["choices"][0]["finish_reason"] for each in middle} == {None}
    assert (last["choices"][0]["finish_reason"], usage["choices"]) == ("stop", [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 3}, ("ab", "", "length")),
        ({"max_tokens": 3, "max_completion_tokens": 10}, ("abcdef", "X", "length")),
        (
            {"max_tokens": 10**12, "temperature": None, "extra_body": {"novelty": 1}},
            ("abcdef", "XYZ", "stop"),
        ),
        ({"stop": "YZ"}, ("abcdef", "X", "stop")),
        ({"stop": ["", "Z", "?"]}, ("abcdef", "XY", "stop")),
        ({"reasoning_effort": "none"}, ("", "XYZ", "stop")),
        ({"logit_bias": {token(b"\xe2"): 50}, "max_tokens": 7}, None),
        ({"extra_body": {"chat_template_kwargs": {"opening": "<think>\nd"}}}, ("ef", "XYZ", "stop")),
    ],
)
def test_settings_reach_the_model(chat, options, expected):
    assert said(chat(**options)) == (expected or ("ab€c", "", "length"))


def test_an_answer_without_a_limit_runs_to_the_contexts_end(client):
    completion = client.chat.completions.create(model="scripted", messages=HELLO, logit_bias=without(STOP))
    assert (completion.choices[0].finish_reason, completion.usage.total_tokens) == ("length", CONTEXT)


def test_a_final_message_of_the_assistant_is_continued(chat):
    begun = [*HELLO, {"role": "assistant", "content": "Well, X"}]
    assert said(chat(begun)) == ("", "YZ", "stop")
    assert said(chat(begun, extra_body={"continue_final_message": False})) == ("abcdef", "XYZ", "stop")


def test_a_tool_is_called_and_its_result_answered(chat):
    (choice,) = chat(**CALLING).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "abcdef")
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
    result = {"role": "tool", "tool_call_id": call.id, "content": "High at noon"}
    assert said(chat([*HELLO, choice.message.model_dump(), result], tools=TOOLS))[1] == "XYZ"


@pytest.mark.parametrize(
    ("options", "called"),
    [
        ({"tool_choice": "required", "tools": TOOLS[:1], "logit_bias": {}}, ["tide"]),
        ({"tool_choice": {"type": "function", "function": {"name": "wind"}}}, ["wind"]),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": TOOLS[1:]},
                }
            },
            ["wind"],
        ),
        ({"tool_choice": "none", "max_tokens": 20}, []),
    ],
)
def test_the_choice_of_tools_is_enforced(chat, options, called):
    calls = chat(**CALLING | options).choices[0].message.tool_calls or []
    assert [call.function.name for call in calls] == called


def test_several_calls_have_ids_of_their_own_unless_only_one_is_allowed(chat):
    eager = {"tools": TOOLS, "max_tokens": 21, "logit_bias": without("X", STOP) | {token("<tool_call>"): 10}}
    calls = chat(**eager).choices[0].message.tool_calls
    assert len({call.id for call in calls}) == len(calls) == 3
    assert len(chat(parallel_tool_calls=False, **eager).choices[0].message.tool_calls) == 1


class Tide(pydantic.BaseModel):
    port: Literal["Brest"]


def test_the_packages_helpers_parse_a_format_and_a_call(client):
    asked = {"model": "scripted", "messages": HELLO}
    message = client.chat.completions.parse(response_format=Tide, **asked).choices[0].message
    assert (message.reasoning_content, message.parsed) == ("abcdef", Tide(port="Brest"))
    tools = [openai.pydantic_function_tool(Tide, name="tide")]
    with client.chat.completions.stream(tools=tools, logit_bias=without("X"), **asked) as stream:
        done = [each for each in stream if each.type == "tool_calls.function.arguments.done"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (
        [each.parsed_arguments for each in done] == [call.function.parsed_arguments] == [Tide(port="Brest")]
    )


def test_json_mode_gives_an_object(chat):
    completion = chat(response_format={"type": "json_object"}, logit_bias={token("}"): 15, token("{"): 15})
    assert said(completion) == ("abcdef", "{}", "stop")


def test_tokens_and_log_probabilities_are_those_of_transformers(chat, reference):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": FRANCE}]},
    ]
    completion = chat(messages, "smol", temperature=0, max_tokens=4, logprobs=True, top_logprobs=3)
    ids = reference.chat(("system", "Be brief."), ("user", FRANCE), prompt=True)
    assert completion.usage.prompt_tokens == len(ids)
    entries = completion.choices[0].logprobs.content
    answer = reference.encode(completion.choices[0].message.content)
    rows = torch.tensor(reference.logits(ids + answer)[-5:-1]).log_softmax(-1)
    assert rows.argmax(-1).tolist() == answer
    for entry, row in zip(entries, rows, strict=True):
        values, best = row.topk(3)
        assert [each.token for each in entry.top_logprobs] == [reference.tokenizer.decode(i) for i in best]
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(values.tolist(), abs=2e-3)
        assert (entry.logprob, bytes(entry.bytes).decode()) == (entry.top_logprobs[0].logprob, entry.token)


def test_choices_differ_and_a_seed_repeats_them(chat):
    def texts(**options):
        completion = chat(
            temperature=1000, max_tokens=6, logit_bias=dict.fromkeys(range(97, 123), 10**5), **options
        )
        assert [choice.index for choice in completion.choices] == list(range(options.get("n", 1)))
        assert completion.usage.prompt_tokens == 23
        return [choice.message.content for choice in completion.choices]

    many = texts(n=20, seed=7)
    assert len({*many, *texts(n=2, seed=8), *texts(seed=-1), *texts(seed=-1), *texts(seed=-(2**63))}) == 25
    assert (texts(n=3, seed=7), texts(seed=7)) == (many[:3], many[:1])


def test_a_later_turn_reports_the_tokens_that_it_did_not_compute(chat, request):
    first = [{"role": "user", "content": f"{request.node.name[::-1]} is long enough for some pages."}]
    before = chat(first).usage
    after = chat([*first, {"role": "assistant", "content": "XYZ"}, *HELLO]).usage
    assert before.prompt_tokens_details.cached_tokens < 16
    assert after.prompt_tokens_details.cached_tokens == before.prompt_tokens


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BROKEN_CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{"}}


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("messages", {"messages": []}),
        ("messages[0].role", {"messages": [{"role": "robot", "content": "Hello"}]}),
        ("messages[0].role", {"messages": [{"content": "Hello"}]}),
        ("messages[0].content[0]", {"messages": [{"role": "user", "content": [IMAGE]}]}),
        ("messages[0].tool_call_id", {"messages": [{"role": "tool", "tool_call_id": "a", "content": ""}]}),
        (
            "messages[0].tool_calls[0].function.arguments",
            {"messages": [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]},
        ),
        ("temperature", {"temperature": -1}),
        ("n", {"n": 129}),
        ("max_completion_tokens", {"max_completion_tokens": 0}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("logit_bias", {"logit_bias": {"word": 1}}),
        ("logit_bias", {"logit_bias": {10**6: 1}}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "moon"}}}),
        ("tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "patch"}}]}),
        ("functions", {"functions": [{"name": "tide"}]}),
        ("modalities", {"modalities": ["text", "audio"]}),
        ("web_search_options", {"web_search_options": {}}),
        ("response_format.json_schema.schema", {"response_format": {"type": "json_schema"}}),
        (
            "response_format",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
        ),
    ],
)
def test_a_wrong_request_gets_a_400_that_names_the_field(chat, field, options):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(**options)
    assert (caught.value.param, caught.value.type) == (field, "invalid_request_error")
    assert field in caught.value.body["message"]


@pytest.mark.parametrize("length", [CONTEXT, 5 << 20])
def test_a_long_prompt_gets_the_words_that_clients_know_and_stays_out_of_the_log(chat, server, length):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT} tokens") as caught:
        chat([{"role": "user", "content": "secret" * (length // 6)}])
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert server.log.endswith("POST '/v1/chat/completions': 400, context_length_exceeded, messages.\n")
    assert "secretsecret" not in server.log
