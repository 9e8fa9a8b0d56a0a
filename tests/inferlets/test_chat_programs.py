"""The chat contract, from the client's request through the default program to the client's answer."""

import json
import re

import pytest

from engine.protocol import commands, events
from tests.scripted_model import CALL, CONTEXT, STOP, TOOLS, token, without
from tests.support import ROOT, in_main, program
from workbench.client import chat
from workbench.client.chat import Message, Request, ToolCall
from workbench.client.programs import read_program

HI = Message("user", "Hi")
THOUGHT = ["<think>", "\na", "b", "c", "d", "e", "f\n", "</think>", "\n\n"]
IDS = [token(each) for each in (*THOUGHT, "X", "Y", "Z")]


def answered(engine, request, source=None):
    """Returns the client's answer, with the run's events as its `result`."""
    launch = commands.Launch(program(source) if source else read_program(chat.default_program()), [], 0)
    number, answer = engine.ask(launch), chat.Answer()
    engine.ask(
        commands.SendMessage(number, request if isinstance(request, str) else request.input().texts[0])
    )
    answer.result = engine.finish(number)
    for event in answer.result.events:
        answer.take(event)
    return answer


def whole(answer):
    assert answer.problem == ""
    return answer.reasoning, answer.content, answer.tool_calls, answer.finish_reason, answer.ids


def test_the_default_program_streams_reasoning_and_then_content(scripted):
    answer = answered(scripted, Request([HI]))
    assert whole(answer) == ("abcdef", "XYZ", [], "stop", IDS)
    assert [part.reasoning or part.content for part in answer.parts] == list("abcdefXYZ")


def test_settings_template_arguments_and_the_model_are_the_requests(scripted):
    assert whole(answered(scripted, Request([HI], settings={"max_tokens": 3})))[::3] == ("ab", "length")
    assert whole(answered(scripted, Request([HI], settings={"thinking_budget": 1})))[:2] == ("a", "XYZ")
    assert whole(answered(scripted, Request([HI], settings={"regex": "42"})))[:2] == ("abcdef", "42")
    off = Request([HI], template={"opening": "<think>\n\n</think>\n\n"})
    assert whole(answered(scripted, off)) == ("", "XYZ", [], "stop", IDS[-3:])
    other = Request([HI], settings={"logit_bias": without("[TH")}, model="brackets")
    assert whole(answered(scripted, other)) == ("", "XYZ", [], "stop", IDS[-3:])


def test_a_call_ends_the_answer_and_its_result_gets_the_next(scripted):
    asking = answered(scripted, Request([HI], TOOLS, {"tool_choice": "tide"}))
    assert whole(asking)[:4] == ("abcdef", "", [ToolCall(**CALL)], "tool_calls")
    earlier = [HI, Message("assistant", "", "abcdef", asking.tool_calls, asking.ids), Message("tool", "4.2")]
    assert whole(answered(scripted, Request(earlier, TOOLS))) == ("abcdef", "XYZ", [], "stop", IDS)


@pytest.mark.parametrize(
    ("bias", "expected"),
    [({token(b"\xe2"): 30}, ("ab€cdef", "XYZ", [])), (without("X"), ("abcdef", "", [ToolCall(**CALL)]))],
    ids=["text", "call"],
)
def test_an_answer_that_is_continued_after_any_token_is_the_same_answer(scripted, bias, expected):
    settings = {"logit_bias": bias}
    unbroken = whole(answered(scripted, Request([HI], TOOLS, settings)))
    assert unbroken[:3] == expected
    for count in range(1, len(ids := unbroken[-1]) + 1):
        begun = Message("assistant", "", ids=ids[:count], open=True)
        assert whole(answered(scripted, Request([HI, begun], TOOLS, settings))) == unbroken, count


def test_a_stop_token_at_the_end_of_an_open_message_ends_the_answer(scripted):
    begun = Message("assistant", "", ids=[*IDS[:-1], token(STOP)], open=True)
    answer = answered(scripted, Request([HI, begun]))
    assert whole(answer) == ("abcdef", "XY", [], "stop", IDS[:-1])
    assert not answer.result.of(events.TokenChosen)


def test_an_edited_answer_goes_on_from_its_text(scripted):
    edited = answered(scripted, Request([HI, Message("assistant", "Well, X", "Hm", open=True)]))
    assert whole(edited)[:2] == ("Hm", "Well, XYZ")
    again = Message("assistant", "", ids=edited.ids[:-1], open=True)
    assert whole(answered(scripted, Request([HI, again]))) == whole(edited)
    thinking = answered(scripted, Request([HI, Message("assistant", "", "So: d", open=True)]))
    assert whole(thinking)[:2] == ("So: def", "XYZ")


def test_an_answer_runs_to_the_contexts_end_and_going_on_with_it_computes_little(scripted):
    endless = {"logit_bias": without(STOP)}
    first = answered(scripted, Request([HI], settings=endless | {"max_tokens": 300}))
    second = answered(
        scripted, Request([HI, Message("assistant", "", ids=first.ids, open=True)], [], endless)
    )
    prompt = len(f"user\nHi{'assistant'}\n") + 3
    assert (second.finish_reason, len(second.ids)) == ("length", CONTEXT - prompt)
    passes = second.result.of(events.PassSubmitted)
    assert sum(len(each.tokens) for each in passes if each.reused) >= prompt + 300 - 16
    too_long = answered(scripted, Request([Message("user", "-" * CONTEXT)]))
    assert f"maximum context length is {CONTEXT}" in too_long.problem


def test_the_manuals_program_continues_an_answer_from_its_forks(scripted):
    page = (ROOT / "docs" / "conversations.md").read_text("utf-8")
    (source,) = [code for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if "chat_request" in code]
    begun = Message("assistant", "", ids=IDS[:3], open=True)
    assert whole(answered(scripted, Request([HI, begun]), source)) == ("abcdef", "XYZ", [], "stop", IDS)


def test_a_program_of_ones_own_can_decode_by_hand(scripted):
    body = """
    request = await inferlet.chat_request()
    ctx = request.context()
    ctx.fill("!")
    request.send("content", "!")
    return request.finish(ctx)
    """
    begun = Message("assistant", "", ids=IDS, open=True)
    answer = answered(scripted, Request([HI, begun]), in_main(body))
    assert whole(answer) == ("abcdef", "XYZ!", [], "stop", [*IDS, token("!")])


@pytest.mark.parametrize(
    ("body", "problem"),
    [("inferlet.send('hello')", "sent 'hello'"), ("return {'finish_reason': 'bored'}", "returned")],
)
def test_a_program_that_breaks_the_contract_is_named_for_it(scripted, body, problem):
    source = in_main(f"await inferlet.chat_request()\n{body}")
    assert problem in answered(scripted, Request([HI]), source).problem


USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("Hello", "must be JSON"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "robot"}]}, "role in messages[0] must be one of"),
        ({"messages": [USER | {"ids": [1]}]}, "cannot have ids"),
        ({"messages": [{"role": "assistant", "open": True}, USER]}, "only the last message"),
        ({"messages": [USER, {"role": "assistant", "ids": [9999]}]}, "in messages[1], a token id"),
        ({"messages": [USER, {"role": "assistant", "open": True, "tool_calls": [CALL]}]}, "with its ids"),
        ({"messages": [USER], "tools": [{}]}, "tools[0] must be"),
        ({"messages": [USER], "settings": {"heat": 1}}, "no field 'heat'"),
        ({"messages": [USER], "settings": {"temperature": -1}}, "temperature must be"),
        ({"messages": [USER], "model": "nobody"}, "nobody"),
    ],
)
def test_a_bad_request_gets_a_message_that_names_its_fault(scripted, request_, message):
    assert (
        message in answered(scripted, request_ if isinstance(request_, str) else json.dumps(request_)).problem
    )
