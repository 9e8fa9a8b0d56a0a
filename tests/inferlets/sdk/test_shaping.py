"""Bias, penalties, further samplers, masks and grammars."""

import json
import re
from collections import Counter

import jsonschema
import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TypicalLogitsWarper

from engine.protocol import events
from engine.protocol.values import Dry, Sampler
from tests.engine.api.pie.support import softmax

PROMPT = "The cat sat on the mat. The cat sat on the"
START = f"ctx = inferlet.Context()\nctx.fill({PROMPT!r})\n"


def choices(engine, call, seed=0):
    result = engine.do(f"{START}return await ctx.generate({call})", seed)
    assert result.failure is None, result.failure.message
    return [event.choice for event in result.of(events.TokenChosen)]


def test_bias_and_penalties_come_before_the_temperature_and_the_filters(engine, reference):
    tokens = reference.encode(PROMPT)
    (floor,), (mat,) = reference.encode(" floor"), reference.encode(" mat")
    drawn = choices(
        engine,
        f"40, 0.7, top_k=8, logit_bias={{{floor}: 2.5, {mat}: float('-inf')}}, "
        "repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=-0.5",
    )
    own = [choice.token for choice in drawn]
    assert max(Counter(own).values()) > 1
    for step, (choice, logits) in enumerate(
        zip(drawn, reference.logits(tokens + own)[len(tokens) - 1 :], strict=False)
    ):
        assert np.exp(choice.logprob) == pytest.approx(
            softmax(logits)[choice.token], rel=2e-3
        )  # the model's own
        logits[floor], logits[mat] = logits[floor] + 2.5, -np.inf
        seen = torch.tensor([tokens + own[:step]])
        logits = RepetitionPenaltyLogitsProcessor(1.1)(seen, torch.tensor(logits[None]))[0].numpy()
        for token, count in Counter(own[:step]).items():
            logits[token] -= 0.3 * count - 0.5
        logits[logits < np.sort(logits)[-8]] = -np.inf
        assert choice.sampler_probs == pytest.approx(softmax(logits, 0.7)[choice.distribution.ids], abs=1e-3)
    assert (drawn[0].masked, drawn[0].sampler.biased, drawn[0].sampler.repetition_penalty) == ((mat,), 1, 1.1)


@pytest.mark.parametrize("mass", [0.2, 0.9])
def test_typical_p_keeps_what_transformers_keeps(engine, reference, mass):
    tokens, drawn = reference.encode(PROMPT), choices(engine, f"6, 1.5, typical_p={mass}")
    rows = reference.logits(tokens + [choice.token for choice in drawn])[len(tokens) - 1 :]
    for choice, logits in zip(drawn, rows, strict=False):
        expected = softmax(TypicalLogitsWarper(mass)(None, torch.tensor(logits[None]) / 1.5)[0].numpy())
        assert choice.sampler_probs == pytest.approx(expected[choice.distribution.ids], abs=2e-3)
        assert choice.sampler_prob == pytest.approx(expected[choice.token], rel=0.01)


def test_dry_breaks_a_repeat_unless_a_breaker_is_in_it(engine, reference):
    (mat,) = reference.encode(" mat")
    (dried,) = choices(engine, "1, 0, dry_multiplier=5")
    (broken,) = choices(engine, "1, 0, dry_multiplier=5, dry_breakers=['on']")
    assert (dried.removed["dry"], dried.sampler.dry, broken.token) == ([mat], Dry(5, 1.75, 2), mat)


def test_a_seed_repeats_dry_xtc_and_top_n_sigma_in_a_stream_and_with_drafts(engine):
    result = engine.do(
        START
        + """
rules = {"max_tokens": 8, "seed": 5, "dry_multiplier": 0.01, "top_n_sigma": 2}
rules |= {"xtc_probability": 0.5, "xtc_threshold": 0.02}
whole = await ctx.fork().generate(**rules)
streamed = "".join([piece async for piece in ctx.fork().stream(**rules)])
return whole, streamed, await ctx.generate(**rules, drafter=lambda tokens: [whole.ids[:3]])
"""
    )
    drawn = [event.choice for event in result.of(events.TokenChosen)]
    assert len(set(result.value)) == 1
    assert {"xtc" in choice.removed for choice in drawn} == {True, False}
    assert any("top-n-sigma" in choice.removed for choice in drawn)


def test_logits_and_raw_passes_have_top_n_sigma_and_xtc(do, reference):
    tokens = reference.encode(PROMPT)
    logits = reference.logits(tokens)[-1]
    near = np.flatnonzero(logits >= logits.max() - 1.5 * logits.std())
    assert len(near) > 1
    # XTC without a threshold leaves the least likely of the tokens that top-n-sigma has left.
    assert do(
        START
        + f"""
settings = {{"top_n_sigma": 1.5, "xtc_probability": 1, "xtc_threshold": 0}}
output = await inferlet.Queue().forward({tokens}, sample=[-1], **settings)
return [await (await ctx.logits()).sample(**settings), *output.tokens]
"""
    ) == 2 * [near[logits[near].argmin()]]


def test_samplers_that_are_off_change_no_draw(engine):
    off = "dry_multiplier=0, dry_base=3, top_n_sigma=0, xtc_probability=0, xtc_threshold=0.01"
    assert [each.sampler for each in choices(engine, f"1, {off}")] == [Sampler()]


def test_only_allowed_tokens_are_drawn_and_the_next_call_is_free_again(do, reference):
    masked, free = do(
        START
        + "return (await ctx.generate(40, 3, allowed=range(500, 504))).ids, (await ctx.generate(1, 0)).ids"
    )
    assert {501, 502} <= set(masked) <= {500, 501, 502, 503}
    assert free == reference.greedy(reference.encode(PROMPT) + masked, 1)


SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 5, "maximum": 40},
        "tags": {"type": "array", "items": {"enum": ["é", 1]}, "maxItems": 3},
    },
    "required": ["n", "tags"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("constraint", "valid"),
    [
        (r"regex=r'\+[0-9]{2} [거북]{3}'", lambda text: re.fullmatch(r"\+[0-9]{2} [거북]{3}", text)),
        (
            f"json_schema={SCHEMA}",
            lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text)),
        ),
        (
            "choices=['a', 'a \"b\"', '🏋️', '<|im_end|>']",
            lambda text: text in ("a", 'a "b"', "🏋️", "<|im_end|>"),
        ),
        ("""grammar='start: "(" ("x" | "y"){2,4} ")"'""", lambda text: re.fullmatch(r"\([xy]{2,4}\)", text)),
        ("""grammar='root ::= "n=" [0-9] [0-9]?'""", lambda text: re.fullmatch(r"n=[0-9]{1,2}", text)),
    ],
    ids=["regex", "json_schema", "choices", "lark", "gbnf"],
)
def test_constrained_text_is_valid_at_any_temperature_and_ends_by_itself(do, constraint, valid):
    outcomes = do(
        START
        + f"texts = await asyncio.gather(*(ctx.fork().generate(temperature=t, {constraint}) for t in (0, 1, 2, 5, 9, 20)))\n"
        "return [(text, text.finish_reason) for text in texts]"
    )
    assert [text for text, reason in outcomes if not valid(text) or reason != "stop"] == []
    assert len({text for text, _ in outcomes}) > 1


def test_a_grammar_spans_strides_streams_and_drafts_and_shows_what_it_forbade(engine, reference):
    result = engine.do(
        START
        + """
rules = {"regex": "( (one|two|three)){40}", "seed": 5}
whole = await ctx.fork().generate(**rules)
streamed = "".join([piece async for piece in ctx.fork().stream(**rules)])
drafted = await ctx.generate(**rules, drafter=lambda tokens: [tokens[-1:] * 3, tokens[-2:]])
return whole, streamed, drafted
"""
    )
    whole, streamed, drafted = result.value
    assert (len(whole.split()), streamed, drafted) == (40, whole, whole)
    first = result.of(events.TokenChosen)[0].choice
    assert (first.sampler.constraint, first.masked[0]) == (
        "regex",
        reference.greedy(reference.encode(PROMPT), 1)[0],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("regex='(a'", "ValueError: regex is not valid"),
        ("grammar='start: missing'", "ValueError: grammar is not valid"),
        ("json_schema={'type': 'thing'}", "ValueError: json_schema is not valid"),
        ("json_schema='{'", "ValueError: json_schema is not valid"),
        ("json_schema=int", "TypeError: json_schema must be a dict or JSON text"),
        ("choices='yes'", "TypeError: choices must be a list, not str"),
        ("choices=[]", "ValueError: choices must hold at least one"),
        ("regex='a', choices=['a']", "ValueError: give only one of regex and choices"),
        ("allowed=[]", "ValueError: allowed must hold at least one"),
        ("allowed=[49152]", "ValueError: a token id in allowed must be from 0 to 49151"),
        (
            "allowed=[500], regex='[0-9]'",
            "ValueError: allowed, logit_bias and the grammar together leave no token",
        ),
        ("logit_bias={'a': 1}", "TypeError: a token id in logit_bias must be an int"),
        ("logit_bias={1: float('nan')}", "ValueError: a value of logit_bias must be"),
        ("repetition_penalty=0", "ValueError: repetition_penalty must be"),
        ("dry_multiplier=1, dry_base=0.5", "ValueError: dry_base must be from 1 to"),
        ("dry_multiplier=1, dry_breakers=':'", "TypeError: dry_breakers must be a list, not str"),
        ("dry_multiplier=1, dry_breakers=['']", "ValueError: dry_breakers can hold 100 strings"),
        ("xtc_probability=2", "ValueError: xtc_probability must be from 0 to 1"),
        ("top_n_sigma=-1", "ValueError: top_n_sigma must be from 0 to"),
        ("typical_p=2", "ValueError: typical_p must be from 0 to 1"),
        ("drafter=3", "TypeError: drafter must be a function"),
        ("drafter=lambda tokens: [1, 2]", "TypeError: a draft must be a list, not int"),
    ],
)
def test_misuse_raises_an_ordinary_exception_and_leaves_the_context_valid(do, arguments, message):
    error, after = do(
        f"{START}try:\n    await ctx.generate({arguments})\n"
        "except Exception as e:\n    return f'{type(e).__name__}: {e}', await ctx.generate(1, 0)"
    )
    assert (error[: len(message)], after) == (message, " mat")


def test_a_constraint_holds_after_half_a_character_and_keeps_flags_and_odd_characters(do):
    year, choice = do("""
        import re
        ctx = inferlet.Context()
        ctx.fill("Hi 🦩")
        ctx.rewind(1)
        return await ctx.generate(regex=re.compile("[0-9]{2}  # year", re.X)), await ctx.generate(choices=["a\\x7f"])
    """)
    assert (year.isdecimal(), len(year), choice) == (True, 2, "a\x7f")
