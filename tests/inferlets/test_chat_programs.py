"""The chat contract, from the client's request through the default program to the client's answer."""

import pytest

from engine.protocol import events
from tests.inferlets.chatting import HI, IDS, MANUALS_PROGRAM, PROMPT_TOKENS, answered, whole
from tests.scripted_model import CALL, CONTEXT, STOP, TOOLS, token, without
from tests.support import in_main
from workbench.client.chat import Message, Request, ToolCall
from workbench.client.programs import examples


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
    assert (second.finish_reason, len(second.ids)) == ("length", CONTEXT - PROMPT_TOKENS)
    passes = second.result.of(events.PassSubmitted)
    assert sum(len(each.tokens) for each in passes if each.reused) >= PROMPT_TOKENS + 300 - 16


def test_the_manuals_program_continues_an_answer_from_its_forks(scripted):
    begun = Message("assistant", "", ids=IDS[:3], open=True)
    assert whole(answered(scripted, Request([HI, begun]), MANUALS_PROGRAM)) == (
        "abcdef",
        "XYZ",
        [],
        "stop",
        IDS,
    )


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


def test_only_new_leaves_out_what_an_open_message_had(scripted):
    def added(text):
        begun = Message("assistant", text, "Hm", open=True)
        return whole(answered(scripted, Request([HI, begun], settings={"temperature": 0}, only_new=True)))

    assert added("Well, X") == ("", "YZ", [], "stop", IDS[-2:])
    assert added("Well, ") == ("", "", [], "stop", [])  # The parser holds back a space at the end.


def usage(answer):
    return answer.prompt_tokens, answer.completion_tokens, answer.reasoning_tokens


@pytest.mark.parametrize("source", [None, MANUALS_PROGRAM], ids=["default", "manual"])
def test_an_answer_counts_its_tokens_and_names_its_stop_string(scripted, source):
    answer = answered(scripted, Request([HI]), source)
    assert (usage(answer), answer.stop_string) == ((PROMPT_TOKENS, 12, 8), None)
    stopped = answered(scripted, Request([HI], settings={"stop": ["no", "YZ"]}), source)
    assert (stopped.content, stopped.stop_string, usage(stopped)) == ("X", "YZ", (PROMPT_TOKENS, 10, 8))
    begun = Message("assistant", "", ids=IDS[:3], open=True)
    cut_off = answered(scripted, Request([HI, begun], settings={"max_tokens": 2}), source)
    assert usage(cut_off) == (PROMPT_TOKENS + 3, 2, 2)


def test_thinking_is_counted_where_its_end_is_several_tokens(scripted):
    answer = answered(
        scripted, Request([HI], settings={"logit_bias": without("f\n", "<|end|>")}, model="brackets")
    )
    thought = ["[TH", "INK]", *"abcdef", "[/THI", "NK]"]
    assert (answer.content, answer.reasoning_tokens) == ("XYZ", len(thought))


def test_no_tokens_only_counts_the_prompt_however_long_it_is(scripted):
    answer = answered(scripted, Request([Message("user", "Hi" + "-" * 5000)], settings={"max_tokens": 0}))
    assert (usage(answer), answer.finish_reason) == ((PROMPT_TOKENS + 5000, 0, 0), "length")
    assert not answer.result.of(events.PassSubmitted)


def test_a_limit_past_the_contexts_end_ends_the_answer_there(scripted):
    settings = {"logit_bias": without(STOP), "max_tokens": 32000}
    answer = answered(scripted, Request([Message("user", "Hi" + "-" * 580)], settings=settings))
    assert (answer.finish_reason, answer.prompt_tokens + answer.completion_tokens) == ("length", CONTEXT)


@pytest.mark.parametrize("constraint", [{"regex": "X{30}"}, {"tool_choice": "required"}])
@pytest.mark.parametrize("most", [1, 4, 14])
def test_the_limit_counts_the_thinking_before_a_constraint(scripted, constraint, most):
    settings = constraint | {"max_tokens": most, "logit_bias": without("</think>")}
    answer = answered(scripted, Request([HI], TOOLS * ("regex" not in constraint), settings))
    assert (len(answer.ids), answer.finish_reason) == (most, "length")


def test_beside_a_schema_the_model_may_still_call_a_tool(scripted):
    def said(**settings):
        answer = answered(scripted, Request([HI], TOOLS[:1], {"json_schema": {"const": 42}} | settings))
        return whole(answer)[:3]

    calling, answering = ("abcdef", "", [ToolCall(**CALL)]), ("abcdef", "42", [])
    assert said() == said(tool_choice="auto") == said(tool_choice="required") == calling
    assert said(logit_bias=without("<tool_call>")) == said(tool_choice="none") == answering


def test_beside_tools_a_constrained_answer_still_gets_its_channel(scripted):
    settings = {
        "regex": "42",
        "logit_bias": without("f\n") | {token("4"): 10, token("f"): 1},
        "temperature": 0,
    }
    answer = answered(scripted, Request([HI], TOOLS, settings, model="channels"))
    assert whole(answer)[:4] == ("abcdef", "42", [], "stop")
    assert token("<|message|>") == answer.ids[-3]


@pytest.mark.parametrize("source", [None, MANUALS_PROGRAM], ids=["default", "manual"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_without_parallel_calls_the_first_call_ends_the_answer(scripted, choice, source):
    bias = without("X", STOP) | {
        token("<tool_call>"): 10,
        token("\n"): 5,
        token("<think>"): -1000,
        token("a"): -50,
    }
    settings = {"tool_choice": choice, "max_tokens": 300, "temperature": 0, "logit_bias": bias}
    assert len(answered(scripted, Request([HI], TOOLS, settings), source).tool_calls) > 1
    answer = answered(scripted, Request([HI], TOOLS, settings | {"parallel_tool_calls": False}), source)
    assert whole(answer)[1:4] == ("", [ToolCall(**CALL)], "tool_calls")


def test_the_gallerys_chat_program_streams_the_surest_opening(scripted):
    source = examples()["best_opening"].read_text("utf-8")
    # With this bias, half of the forks spell a sign that the model finds unlikely.
    settings = {"logit_bias": {token(b"\xe2"): 20} | without(STOP), "max_tokens": 30}
    answer = answered(scripted, Request([HI], settings=settings, logprobs=0), source)
    drawn = [event.choice.token for event in answer.result.of(events.TokenChosen)]
    assert token(b"\xe2") in drawn
    assert len(drawn) < 4 * 20
    assert (answer.reasoning, answer.content, answer.finish_reason) == ("abcdef", "XYZ" * 7, "length")
    assert [each.id for each in answer.logprobs] == answer.ids
    assert not answered(scripted, Request([HI]), source).logprobs
    counting = answered(scripted, Request([HI], settings={"max_tokens": 0}), source)
    assert counting.prompt_tokens == PROMPT_TOKENS
    assert not counting.result.of(events.PassSubmitted)
