"""A chat request that is at fault gets a refusal, which names its field. A program's own fault gets none."""

import json

import pytest

from engine.protocol import events
from tests.inferlets.chatting import HI, IDS, MANUALS_PROGRAM, PROMPT_TOKENS, answered
from tests.scripted_model import CALL, CONTEXT, TOOLS
from tests.support import in_main
from workbench.client.chat import Message, Request

USER = {"role": "user", "content": "Hi"}
BEGUN = {"role": "assistant", "content": "Well", "open": True}
LOOPING = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/nowhere"}}}}


def asking(**fields):
    return {"messages": [USER, BEGUN]} | fields


@pytest.mark.parametrize(
    ("request_", "field", "message"),
    [
        ("Hello", None, "must be JSON"),
        ({"messages": []}, "messages", "at least one message"),
        ({"messages": [{"role": "robot"}]}, "messages", "role in messages[0] must be one of"),
        ({"messages": [USER | {"ids": [1]}]}, "messages", "cannot have ids"),
        ({"messages": [USER | {"content": "\ud800"}]}, "messages", "surrogate"),
        ({"messages": [BEGUN, USER]}, "messages", "only the last message"),
        (
            {"messages": [USER, {"role": "assistant", "ids": [9999]}]},
            "messages",
            "in messages[1], a token id",
        ),
        ({"messages": [USER, BEGUN | {"tool_calls": [CALL]}]}, "messages", "with its ids"),
        (
            {"messages": [USER, BEGUN | {"content": "", "reasoning": "Hm"}], "model": "unmarked"},
            "messages",
            "not think",
        ),
        (asking(tools=[{}]), "tools", "tools[0] must be"),
        (asking(tools=[{"name": "f", "parameters": 3}]), "tools", "parameters in tools[0]"),
        (asking(tools=[LOOPING], settings={"tool_choice": "required"}), "tools", "cannot be enforced"),
        (asking(tools=TOOLS, settings={"tool_choice": "sun"}), "tool_choice", "no tool 'sun'"),
        (asking(settings={"tool_choice": "required"}), "tool_choice", "needs"),
        (asking(settings={"heat": 1}), "heat", "no field 'heat'"),
        (asking(settings={"top_k": 3, "temperature": -1, "seed": 1}), "temperature", "temperature must be"),
        (asking(settings={"max_tokens": "9"}), "max_tokens", "must be an int"),
        (asking(settings={"logit_bias": {"9999": 1}}), "logit_bias", "a token id"),
        (asking(settings={"json_schema": {"type": "colour"}}), "json_schema", "is not valid"),
        (asking(settings={"grammar": "start: ("}), "grammar", "is not valid"),
        (asking(template={"model": 1}), "template", "model"),
        (asking(model="nobody"), "model", "nobody"),
        (asking(logprobs=33), "logprobs", "from 0 to 32"),
        (asking(echo=True), "echo", "needs a prompt"),
        (asking(prompt="a"), "messages", "cannot have messages"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": [1, 9999]}, "prompt", "a token id in prompt"),
        ({"prompt": [1, 9999], "echo": True}, "prompt", "a token id in prompt"),
    ],
)
def test_a_bad_request_is_refused_before_any_part_or_pass(scripted, request_, field, message):
    answer = answered(scripted, request_ if isinstance(request_, str) else json.dumps(request_))
    assert answer.refusal, answer.problem
    assert (answer.refusal.field, answer.refusal.too_long) == (field, False)
    assert message in answer.refusal.message
    assert answer.refusal.message in answer.problem
    assert not (answer.accepted)
    assert not (answer.parts)
    assert not (answer.result.of(events.PassSubmitted))


@pytest.mark.parametrize(
    ("request_", "length"),
    [
        (Request([Message("user", "Hi" + "-" * 700)]), PROMPT_TOKENS + 700),
        (Request(prompt=[5] * CONTEXT, settings={"max_tokens": 1}), CONTEXT),
        (Request(prompt="-" * 641, settings={"max_tokens": 0}, logprobs=1, echo=True), 641),
        (Request(prompt=[5] * 1_100_000), 1_100_000),
    ],
    ids=["chat", "full", "echo", "past any context"],
)
def test_a_prompt_that_does_not_fit_is_refused_without_a_pass(scripted, request_, length):
    answer = answered(scripted, request_)
    assert f"this model's maximum context length is {CONTEXT} tokens" in answer.refusal.message
    assert answer.refusal.too_long
    assert (answer.refusal.prompt_tokens, answer.refusal.context_length) == (length, CONTEXT)
    assert not answer.result.of(events.PassSubmitted)


def test_a_program_can_refuse_and_its_own_fault_is_no_refusal(scripted):
    def answer(line):
        return answered(scripted, Request([HI]), in_main(f"request = await inferlet.chat_request()\n{line}"))

    refusal = answer("request.refuse('too hot', 'temperature')").refusal
    assert (refusal.message, refusal.field) == ("too hot", "temperature")
    for line in (
        "await request.context().generate(temperature=-1)",
        "await request.context().generate(regex='(')",
    ):
        failed = answer(line)
        assert "ValueError" in failed.problem
        assert failed.refusal is None


def test_a_program_may_shorten_a_prompt_that_is_too_long(scripted):
    body = """
    request = await inferlet.chat_request()
    try:
        ctx = request.context()
    except ValueError:
        del request.messages[0]
        ctx = request.context()
    await ctx.generate(**request.settings)
    return request.finish(ctx)
    """
    answer = answered(scripted, Request([Message("user", "-" * CONTEXT), HI]), in_main(body))
    assert (answer.refusal, answer.prompt_tokens, answer.ids) == (None, PROMPT_TOKENS, IDS)


def test_log_probabilities_that_a_program_does_not_give_are_refused(scripted):
    body = """
    request = await inferlet.chat_request()
    ctx = request.context()
    ctx.fill("!"), request.send("content", "!")
    return request.finish(ctx)
    """
    answer = answered(scripted, Request([HI], logprobs=1), in_main(body))
    assert (answer.refusal.field, answer.finish_reason) == ("logprobs", None)
    generating = answered(scripted, Request([HI], logprobs=1), MANUALS_PROGRAM)
    assert [each.id for each in generating.logprobs] == IDS
