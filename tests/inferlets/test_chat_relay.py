"""`send_all` lets the engine send an answer's parts. The client must get what the program's own loop sends."""

import json

import pytest

from engine.protocol import commands, events
from tests.engine.debug.support import Live
from tests.inferlets.chatting import HI, answered, whole
from tests.scripted_model import STOP, TOOLS, token, without
from tests.support import in_main
from workbench.client.chat import Message, Request, default_program
from workbench.client.programs import read_program

LOOP = in_main("""
    request = await inferlet.chat_request()
    ctx = request.context()
    answer = ctx.stream(**request.settings)
    async for kind, value in answer.parts():
        request.send(kind, value)
    return request.finish(ctx, answer.finish_reason)
""")
ENDLESS = {"logit_bias": without(STOP), "max_tokens": 70}


def sent(result):
    return [json.loads(each.text) for each in result.of(events.MessageSent)]


def assert_same_as_the_loop(engine, request):
    relayed, looped = answered(engine, request), answered(engine, request, LOOP)
    assert whole(relayed) == whole(looped)
    assert sent(relayed.result) == sent(looped.result)
    assert relayed.result.of(events.RunEnded)[0].value == looped.result.of(events.RunEnded)[0].value
    return relayed


@pytest.mark.parametrize(
    "request_",
    [
        Request([HI], settings=ENDLESS),
        Request([HI], TOOLS, {"logit_bias": without("X")}),
        Request([HI], TOOLS, {"logit_bias": {token(b"\xe2"): 30}}),
        Request([HI], settings={"regex": "4<think>2€3"}),
        Request([HI], settings={"thinking_budget": 2}),
        Request([HI], settings={"stop": "YZ"}),
        Request([HI], logprobs=2),
        Request([], prompt="<think>", settings=ENDLESS),
    ],
    ids=["long", "call", "character", "constraint", "budget", "stop", "logprobs", "prompt"],
)
def test_the_engine_sends_what_the_loop_would(scripted, request_):
    assert_same_as_the_loop(scripted, request_)


@pytest.mark.parametrize("settings", [{"temperature": 1.5}, {"regex": 'a "b"\n🙂é漢\\\\ c'}])
def test_it_does_so_for_a_real_model_and_with_fewer_calls_of_the_guest(engine, settings):
    request = Request([Message("user", "Привет! 🙂")], settings=settings | {"max_tokens": 40, "seed": 3})
    relayed = assert_same_as_the_loop(engine, request)
    entries = [
        sum(each.count for each in answer.result.of(events.Taped))
        for answer in (relayed, answered(engine, request, LOOP))
    ]
    assert entries[0] < entries[1]


def test_a_patched_answer_is_relayed_and_can_be_read_afterwards(engine):
    program = """
        request = await inferlet.chat_request()
        ctx = request.context()
        ctx.patch("mlp_out", 20, VALUE)
        ctx.append(ctx.model.embeddings(ctx.model.tokenize("Well")[0]))
        answer = ctx.stream(**request.settings)
        SEND
        last = await ctx.read("resid_post", -1, -2)
        inferlet.log(likeliest=(await last.logits().top(1)).ids, last=ctx.tokens[-1:])
        return request.finish(ctx, answer.finish_reason)
    """
    request = Request([Message("user", "Tell a story.")], settings={"temperature": 0, "max_tokens": 8})
    relay, loop = "await request.send_all(answer)", "[request.send(*part) async for part in answer.parts()]"
    relayed, looped, plain = (
        answered(engine, request, in_main(program.replace("VALUE", value).replace("SEND", send))).result
        for value, send in [("0", relay), ("0", loop), ("None", relay)]
    )
    assert sent(relayed) == sent(looped)
    first, unpatched = (each.of(events.TokenChosen)[0].choice for each in (relayed, plain))
    assert first.distribution.probs != unpatched.distribution.probs
    (logged,) = relayed.of(events.Logged)
    assert logged.row["likeliest"] == logged.row["last"]


def test_the_debugger_holds_the_engines_messages_and_a_what_if_does_not_repeat_them(scripted):
    run = Live.launch(scripted, read_program(default_program()), ("message", '"Y"'))
    scripted.ask(commands.SendMessage(run.number, *Request([HI]).input().texts))
    assert json.loads(run.paused().halt.message.text) == {"content": "Y"}
    result = run.finish(message='{"content": "?"}')
    assert sent(result)[-3:] == [{"content": each} for each in "X?Z"]

    drawn = next(each for each in result.of(events.TokenChosen) if each.text == "e")
    parts = sent(Live.branch(scripted, run.number, drawn.moment).finish())
    assert ["".join(part.values()) for part in parts] == list("efXYZ")


def test_only_a_stream_can_be_sent(scripted):
    source = in_main("await (await inferlet.chat_request()).send_all('text')")
    assert (
        "answer must be what stream() returns, not str" in answered(scripted, Request([HI]), source).problem
    )
