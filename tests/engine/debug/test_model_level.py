"""Breaking on tokens, messages, pages and calls; intervening; pausing the engine."""

import math
import time

import numpy as np
import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import ModelBreakpoint
from engine.protocol.errors import EngineError
from engine.protocol.values import Program
from tests.engine.api.pie.support import CURRENT, Guest, arguments, softmax
from tests.engine.debug.support import Live, Past, tokens_of
from tests.support import in_main

pytestmark = pytest.mark.debugger

PROMPT = "The capital of France is"
OPENING = f"ctx = inferlet.Context()\nctx.fill({PROMPT!r})\n"
GENERATE = in_main(OPENING + "return (await ctx.generate(6, 0)).ids")
STREAM = in_main(OPENING + "async for _ in ctx.stream(6, 0): pass\nreturn ctx.tokens[-6:]")
DRAFTED = in_main(OPENING + "return (await ctx.generate(6, 0, drafter=lambda _: [DRAFT])).ids")
BY_HAND = in_main(
    OPENING + "for _ in range(6):\n    ctx.append((await ctx.distribution()).ids[0])\nreturn ctx.tokens[-6:]"
)
WIT_LOOP = """
    pages, tokens, done = allocate(PAGE, 2), list(prompt), 0
    for _ in range(6):
        step = build(q, tokens[done:], pages, done)
        forward.output_tokens(step, [len(tokens) - done - 1], 0)
        done = len(tokens)
        tokens += wait(step.execute()).get_tokens()
    return tokens[-6:]
"""


@pytest.fixture(scope="module")
def course(reference):
    """The prompt, its greedy continuation, and that with the third token's runner-up forced."""
    prompt = reference.encode(PROMPT)
    plain = reference.greedy(prompt, 6)
    second = int(np.argsort(reference.logits(prompt + plain[:2])[-1])[-2])
    return prompt, plain, [*plain[:2], second, *reference.greedy([*prompt, *plain[:2], second], 3)]


@pytest.fixture(params=["generate", "stream", "drafted", "by hand", "component"])
def decoder(request, engine, course):
    """A program that decodes greedily, and its arguments."""
    if request.param == "component":
        guest = Guest(engine, CURRENT)
        return Program("guest.wasm", b"", guest.info.digest), arguments(WIT_LOOP, prompt=course[0])
    sources = {
        "generate": GENERATE,
        "stream": STREAM,
        "drafted": DRAFTED.replace("DRAFT", str(course[1][:4])),
        "by hand": BY_HAND,
    }
    return sources[request.param], ()


def test_a_forced_token_has_the_continuation_that_transformers_gives(engine, course, decoder):
    prompt, _, forced = course
    run = Live.launch(engine, decoder[0], arguments=decoder[1], step="token").paused()
    lengths = [run.halt.candidate.length, *(run.step("token").candidate.length for _ in range(2))]
    assert lengths == [len(prompt) + index for index in range(3)]
    assert run.halt.candidate.distribution.ids[1] == forced[2]
    result = run.finish(force=forced[2])
    assert result.value == forced
    assert [each.kind for each in result.of(events.Intervened)] == ["token"]
    assert Past(engine, run.number).visit.value == result.text


def test_what_if_from_a_finished_run_does_likewise(engine, course, decoder):
    _, plain, forced = course
    original = engine.run(decoder[0], *decoder[1])
    assert original.value == plain
    third = original.of((events.TokenChosen, events.DistributionRead))[2]
    branch = Live.branch(engine, third.run, third.moment)
    result = branch.finish(force=forced[2])
    assert (result.value, result.events[0].origin.run) == (forced, third.run)
    assert Past(engine, branch.number).visit.value == result.text


def test_a_token_outside_the_chart_is_forced_with_the_models_opinion_of_it(engine, reference, course):
    run = Live.launch(engine, GENERATE, step="token").paused()
    with pytest.raises(EngineError, match="not in the vocabulary"):
        run.ask(commands.Resume, force=10**6)
    choice = run.finish(force=40_000).of(events.TokenChosen)[0].choice
    probs = softmax(reference.logits(course[0])[-1])
    assert choice.logprob == pytest.approx(math.log(probs[40_000]), abs=1e-3)
    assert choice.rank == pytest.approx((probs > probs[40_000]).sum() + 1, abs=2)


def test_a_grammar_refuses_a_token_and_follows_one_that_it_allows(engine, reference):
    run = Live.launch(
        engine,
        in_main(OPENING + "return await ctx.generate(9, 0, choices=[' Paris!', ' Lyon?'])"),
        step="token",
    ).paused()
    with pytest.raises(EngineError, match="choices does not allow"):
        run.ask(commands.Resume, force=reference.encode(" Rome")[0])
    assert run.finish(force=reference.encode(" Lyon")[0]).text == " Lyon?"


def test_each_trigger_stops_at_the_token_that_transformers_says(engine, reference, course):
    prompt, plain, _ = course
    probs = softmax(reference.logits(prompt + plain)[len(prompt) - 1 : -1])
    entropies, chances = -(probs * np.log(probs + 1e-30)).sum(1), probs.max(1)
    cases = [
        (("entropy", str(entropies.max() - 0.01)), entropies.argmax()),
        (("probability", str(chances.min() + 0.001)), chances.argmin()),
        (("token", f"#{plain[1]}"), plain.index(plain[1])),
        (("token", reference.tokenizer.decode(plain[:1]).strip()), 0),
        (("text", f"France is.{{{len(reference.tokenizer.decode(plain[:3])) + 1}}}"), 3),
    ]
    for point, index in cases:
        run = Live.launch(engine, GENERATE, point).paused()
        assert run.halt.candidate.choice.token == plain[index], point
        assert tokens_of(run.stop()) == plain[:index], point
    by_hand = Live.launch(engine, BY_HAND, cases[1][0]).paused()
    assert by_hand.locals()["_"] == str(chances.argmin())
    by_hand.stop()


def test_breaks_on_pages_calls_and_passes_and_the_log_of_calls(engine):
    body = "ctx = inferlet.Context()\nctx.extend([7] * 40)\ntwin = ctx.fork()\ninferlet.store['k'] = 'v'\nawait twin.generate(3, 0)"
    run = Live.launch(engine, in_main(body), ("pages", "2"), ("call", "messages.store-set")).paused()
    assert (run.halt.line, run.halt.text, "twin" in run.locals()) == (5, "The run holds 3 pages.", False)
    assert (run.step().line, run.halt.text) == (6, "It calls messages.store-set(key='k', value='v').")
    logged = {each.name: each for each in run.ask(commands.ReadCalls)}
    assert (logged["contexts.fork"].arguments, logged["contexts.fork"].result) == ("context=1, line=5", "2")
    assert "40 in all" in logged["contexts.append"].arguments
    assert "with 1 input" in run.step("pass").text
    assert len(run.stop().of(events.PassSubmitted)) == 2


def test_messages_are_held_edited_and_dropped_in_order(engine):
    body = """
        got = [await inferlet.receive() for _ in range(2)]
        with inferlet.subscribe("held") as news:
            inferlet.broadcast("held", "one")
            got.append(await anext(news))
        inferlet.send("secret")
        inferlet.send("open")
        return got
    """
    run = Live.launch(engine, in_main(body), ("message", "^(bad|typo|secret)"), ("topic", "held"))
    for text in ("bad", "typo", "fine"):
        engine.ask(commands.SendMessage(run.number, text))
    seen = [
        run.paused().halt,
        run.step(drop=True),
        run.step(message="mended"),
        run.step(message="two"),
        run.step(message="three"),
    ]
    assert [(each.message.incoming, each.message.text) for each in seen] == [
        (True, "bad"),
        (True, "typo"),
        (False, "one"),
        (True, "two"),
        (False, "secret"),
    ]
    result = run.finish(drop=True)
    assert result.value == ["mended", "fine", "three"]
    assert [each.text for each in result.of(events.MessageSent)] == ["open"]
    assert len(result.of(events.Intervened)) == 5


def test_a_component_never_sees_a_dropped_message_and_a_branch_still_gets_a_held_one(engine):
    script = arguments("return wait(message.receive()).get()")
    run = Live.launch(
        engine,
        Program("guest.wasm", b"", Guest(engine, CURRENT).info.digest),
        arguments=script,
        step="message",
    )
    engine.wait_for(events.RunWaiting, run.number)
    for text in ("first", "second"):
        engine.ask(commands.SendMessage(run.number, text))
    assert run.paused().halt.message.text == "first"
    branch = Live.branch(engine, run.number, run.halt.moment)
    assert branch.step("message").message.text == "first"
    assert branch.finish(message="other").value == "other"
    assert run.finish(drop=True).value == "second"


@pytest.mark.parametrize(
    ("trigger", "value", "cause"),
    [
        ("text", "(a", "missing \\)"),
        ("text", "(a{999}){999}", "repeats"),
        ("entropy", "high", "not a number"),
        ("probability", "nan", "from 0 to 1"),
        ("call", "fork", "contexts.fork"),
    ],
)
def test_a_broken_breakpoint_is_named_and_ignored(engine, trigger, value, cause):
    with pytest.raises(EngineError, match=cause):
        engine.ask(commands.CheckBreakpoint(ModelBreakpoint(trigger, value)))
    result = engine.finish(Live.launch(engine, in_main("return 1"), (trigger, value)).number)
    assert (result.value, "is ignored" in result.of(events.Notice)[0].text) == (1, True)


def test_a_pattern_that_would_never_end_is_switched_off(engine):
    run = Live.launch(
        engine, in_main("inferlet.send('a' * 60 + 'b')"), ("message", "^(a|aa|(a))+\\2$")
    ).paused()
    assert (run.halt.reason, "switched off" in run.halt.text) == ("problem", True)
    assert len(run.finish().of(events.MessageSent)) == 1


def test_a_paused_run_keeps_its_pages_while_another_waits_for_them(engine, course):
    paused = Live.launch(engine, GENERATE, step="token").paused()
    assert engine.run(GENERATE).value == course[1]
    greedy_run = engine.launch(in_main("inferlet.Page.allocate(256)\nreturn 'got them'"))
    engine.wait_for(events.RunBlocked, greedy_run)
    time.sleep(0.3)
    assert paused.finish().value == course[1]
    assert engine.finish(greedy_run).text == "got them"


def test_the_engine_steps_a_batch_at_a_time(engine, course):
    def count(kind):
        time.sleep(0.2)
        engine.ask(commands.ListHostCalls(False))  # a reply brings the events before it
        return sum(isinstance(event, kind) for event in engine.events[first:])

    first = len(engine.events)
    engine.ask(commands.PauseEngine())
    try:
        runs = [engine.launch(STREAM) for _ in range(2)]
        assert count(events.ContextOpened) == 0
        for step in range(1, 5):
            engine.ask(commands.StepEngine())
            while count(events.BatchRan) < step:
                assert engine.death is None
            assert count(events.BatchStarted) == step
        looked_at = Live(engine, runs[0])
        looked_at.ask(commands.Pause)
        assert looked_at.paused().halt.line == 5
        assert count(events.BatchStarted) == 4
    finally:
        engine.ask(commands.PauseEngine(False))
    assert looked_at.finish().value == engine.finish(runs[1]).value == course[1]
