"""Token healing, against what transformers says after the prompt without its broken token."""

import pytest

from engine.protocol import events
from tests.engine.debug.support import Live, Past

FRANCE = "The capital of France is"
HEALED = """
ctx = inferlet.Context()
ctx.fill(PROMPT)
twin, drafted = ctx.fork(), ctx.fork()
text = await ctx.generate(temperature=0, heal=True, **OPTIONS)
assert "".join([chunk async for chunk in twin.stream(temperature=0, heal=True, **OPTIONS)]) == text == text.content
await drafted.generate(temperature=0, heal=True, drafter=lambda tokens: [ctx.tokens[len(tokens):]], **OPTIONS)
assert ctx.tokens == twin.tokens == drafted.tokens
assert ctx.model.detokenize(ctx.tokens) == PROMPT + text
return text, ctx.tokens, text.ids
"""


@pytest.mark.parametrize(
    "broken", [" ", *(pytest.param(each, marks=pytest.mark.slow) for each in (" Par", " Pari"))]
)
def test_a_prompt_that_ends_inside_a_token_goes_on_as_if_it_had_ended_before_it(do, reference, broken):
    expected = reference.greedy(reference.encode(FRANCE), 3)
    whole = reference.tokenizer.decode(expected)
    assert whole.startswith(" Paris")
    text, tokens, ids = do(HEALED, PROMPT=FRANCE + broken, OPTIONS={"max_tokens": 3})
    assert (text, tokens, ids) == (whole.removeprefix(broken), reference.encode(FRANCE) + expected, expected)


@pytest.mark.slow
def test_a_whole_token_is_drawn_again_and_does_not_count(do, reference):
    expected = reference.greedy(reference.encode(FRANCE), 2)
    assert do(HEALED, PROMPT=FRANCE, OPTIONS={"max_tokens": 2})[1:] == [
        reference.encode(FRANCE) + expected,
        expected,
    ]


@pytest.mark.parametrize("constraint", [{"choices": ["Rome", "Paris"]}, {"regex": "Rome|Paris"}])
def test_a_constraint_begins_after_the_prompt_but_shares_its_last_token(do, reference, constraint):
    text, tokens, _ = do(HEALED, PROMPT=FRANCE + " ", OPTIONS=constraint)
    assert (text, tokens) == ("Paris", reference.encode(FRANCE + " Paris"))


@pytest.mark.parametrize(("stop", "text"), [("Paris", ""), ("ris", "Pa")])
def test_a_stop_string_in_the_healed_token_leaves_the_prompt_whole(do, stop, text):
    assert do(HEALED, PROMPT=FRANCE + " ", OPTIONS={"stop": stop})[0] == text


def test_a_failure_or_a_cancellation_leaves_the_prompt_whole(do):
    body = """
    ctx = inferlet.Context()
    ctx.fill("One two ")
    before, other = ctx.tokens, asyncio.create_task(asyncio.sleep(9))
    task = asyncio.create_task(ctx.generate(heal=True))
    await asyncio.sleep(0)
    during = len(ctx.tokens)
    task.cancel(), other.cancel()
    await asyncio.wait([task])
    cancelled = ctx.tokens
    try:
        await ctx.generate(heal=True, regex="x", allowed=[5])
    except ValueError:
        return len(before) - during, cancelled == before, ctx.tokens == before
    """
    assert do(body) == [1, True, True]


def test_the_templates_tokens_and_the_very_first_stay(engine):
    result = engine.do(
        """
        asked, short = inferlet.Context(), inferlet.Context()
        asked.user("Hi"), short.fill(" ")
        for ctx in (asked, short):
            await ctx.generate(1, 0, heal=True)
        """
    )
    assert len(result.of(events.TokenChosen)) == 2
    assert not result.of(events.Rewound)


def test_a_healed_open_answer_is_one_message_and_survives_replay_and_a_what_if(engine, reference):
    result = engine.do(
        f"""
        ctx = inferlet.Context()
        ctx.user("What is the capital of France?"), ctx.assistant("{FRANCE} ", open=True)
        text = await ctx.generate(2, 0, heal=True)
        ctx.user("Thanks")
        return text, ctx.tokens
        """
    )
    text, tokens = result.value
    turns = ("user", "What is the capital of France?"), ("assistant", f"{FRANCE} Paris."), ("user", "Thanks")
    messages = [{"role": role, "content": content} for role, content in turns]
    assert (text, tokens) == ("Paris.", reference.tokenizer.apply_chat_template(messages, return_dict=False))
    number = result.events[0].run
    assert Past(engine, number).visit.value == result.text
    assert Live.branch(engine, number, result.of(events.TokenChosen)[-1].moment).finish().text == result.text
