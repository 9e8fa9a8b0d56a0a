"""DRY, XTC and top-n-sigma: against llama.cpp's own samplers, and worked out by hand."""

import ctypes
import random
import sys

import llama_cpp.llama_cpp as llama
import numpy as np
import pytest

from engine.backend.sampling.penalties_and_masks import Rules, Shaper
from engine.backend.sampling.questions import Questions
from engine.backend.sampling.sampler import answer, sample
from engine.protocol.values import Dry, Sampler, Xtc
from tests.engine.backend.constraints import applied
from tests.engine.backend.test_sampler_stages import LOGITS, PROBS, padded
from workbench.state.tokens.rivals import Sifting, describe

LETTERS = [b"a", b"b", b"c", b"d", b"e", b"f"]


def shaped_by(stage, logits, context=()):
    """Returns the logits that a sampler of llama.cpp's leaves after this context, and frees it."""
    for token in context:
        llama.llama_sampler_accept(stage, token)
    left = applied(stage, logits)
    llama.llama_sampler_free(stage)
    return left


def drawn(rules, sampler, context=()):
    return sample(LOGITS, rules.joined(sampler), 0.5, Shaper(rules, LETTERS, context, None))


@pytest.mark.parametrize("breakers", [[], ["\n", ":"], ["#$"]], ids=str)
@pytest.mark.parametrize("dry", [Dry(0.8), Dry(2, 1.1, 1), Dry(0.5, 1, 4)], ids=str)
def test_dry_takes_off_what_llama_cpp_takes_off(words, dry, breakers):
    theirs, tokenizer = words.theirs, words.tokenizer
    rng, lowered = random.Random(0), 0
    logits = np.zeros(len(tokenizer.pieces), np.float32)
    runs = [tokenizer.spell(word, None, False) for word in ("x", "y", "xyx", "\n", "#$", "$")]
    spelled = (ctypes.c_char_p * len(breakers))(*map(str.encode, breakers))
    for _ in range(6):
        tokens = [token for word in rng.choices(runs, [9, 3, 9, 1, 1, 1], k=30) for token in word]
        given = rng.randrange(len(tokens))
        shaper = Shaper(Rules(dry=dry, dry_breakers=breakers), tokenizer.pieces, tokens[:given], None)
        for count in range(given, min(given + 12, len(tokens))):
            settings = dry.multiplier, dry.base, dry.allowed_length, 1000
            stage = llama.llama_sampler_init_dry(theirs, *settings, spelled, len(breakers))
            expected = shaped_by(stage, logits, tokens[:count])
            np.testing.assert_allclose(shaper.apply(logits)[0], expected, 1e-5)
            lowered += expected.any()
            shaper.consume(tokens[count])
    assert lowered > 10


def test_dry_is_named_for_the_token_that_would_repeat():
    # "cda" came before, followed by "b". That is one more than 2, so "b" loses 2 x 1.5.
    choice = drawn(Rules(dry=Dry(2, 1.5, 2)), Sampler(top_k=2), context=[2, 3, 0, 1, 5, 2, 3, 0])
    assert choice.removed == {"dry": [1], "top-k": [3, 4, 5]}
    assert choice.sampler_probs == padded([40 / 55, 0, 15 / 55])
    weights = PROBS * np.exp([0, -3, 0, 0, 0, 0])
    assert choice.shaped.probs == pytest.approx(sorted(weights / weights.sum(), reverse=True), abs=1e-6)


def test_dry_survives_an_endless_repeat_and_runs_no_more_python_for_a_longer_context():
    def lines(length):
        shaper, events = Shaper(Rules(dry=Dry(1), dry_breakers=["\n"]), LETTERS, [0, 1] * length, None), []

        def trace(frame, event, _):
            events.append(event)
            return trace if "sampling" in frame.f_code.co_filename else None

        assert sample(LOGITS, Sampler(0), 0, shaper).token == 1
        shaper.consume(0)
        before = sys.gettrace()
        sys.settrace(trace)
        shaped, _ = shaper.apply(LOGITS)
        sys.settrace(before)
        assert shaped.tolist() == [LOGITS[0], np.float32(-1e30), *LOGITS[2:]]
        return events.count("line")

    assert lines(100) == lines(50_000) > 0


@pytest.mark.parametrize("seed", range(5))
def test_top_n_sigma_and_xtc_leave_what_llama_cpp_leaves(seed):
    logits = np.random.default_rng(seed).normal(0, 2, 30).astype(np.float32)
    for sampler, stage in (
        (Sampler(top_n_sigma=1.5), llama.llama_sampler_init_top_n_sigma(1.5)),
        (Sampler(xtc=Xtc(1, 0.04)), llama.llama_sampler_init_xtc(1, 0.04, 1, 0)),
    ):
        weights, choice = np.exp(shaped_by(stage, logits)), sample(logits, sampler, 0.5)
        assert not weights.all()
        assert choice.sampler_probs == pytest.approx(
            weights[choice.distribution.ids] / weights.sum(), abs=1e-6
        )


# The logits lie 0, 0.470, 0.981, 1.386, 1.897 and 2.303 below the best. Their standard deviation is 0.791.
CASES = [
    (Sampler(top_n_sigma=1.5), [0.5, 0.3125, 0.1875], {"top-n-sigma": [3, 4, 5]}),
    (Sampler(0.5, top_n_sigma=1), [64 / 89, 25 / 89], {"top-n-sigma": [2, 3, 4, 5]}),
    (Sampler(top_k=2, top_n_sigma=2), [8 / 13, 5 / 13], {"top-n-sigma": [4, 5], "top-k": [2, 3]}),
    # Top-n-sigma leaves 0.8, of which 0.8 is 0.64: that takes two.
    (Sampler(top_p=0.8, top_n_sigma=1.5), [8 / 13, 5 / 13], {"top-n-sigma": [3, 4, 5], "top-p": [2]}),
    (Sampler(xtc=Xtc(1, 0.12)), [0, 0, 15 / 35, 10 / 35, 6 / 35, 4 / 35], {"xtc": [0, 1]}),
    (Sampler(xtc=Xtc(1, 0.3)), PROBS, {}),
    # Of the 0.8 that top-k leaves, the second token has 0.3125.
    (Sampler(top_k=3, xtc=Xtc(1, 0.3)), [0, 0.625, 0.375], {"xtc": [0], "top-k": [3, 4, 5]}),
    (Sampler(0, xtc=Xtc(1, 0.1), top_n_sigma=1), [1], {"greedy": [1, 2, 3, 4, 5]}),
]


@pytest.mark.parametrize(("sampler", "chances", "removed"), CASES)
def test_the_record_and_the_preview_name_the_stage(sampler, chances, removed):
    choice = sample(LOGITS, sampler, 0.5)
    assert (choice.sampler_probs, choice.removed) == (padded(chances), removed)
    within = 6 - len(removed.get("top-n-sigma", []))
    odds = list(map(Sifting(np.log(PROBS), choice.sampler, within, xtc=True).odds, range(6)))
    assert [chance for chance, _ in odds] == padded(chances)
    assert {(stage, token) for token, (_, stage) in enumerate(odds) if stage} == {
        (stage, token) for stage, tokens in removed.items() for token in tokens
    }


def test_a_heavy_penalty_or_a_mask_does_not_widen_top_n_sigma():
    choice = drawn(Rules(bias={1: -1e6}, banned=[5]), Sampler(top_n_sigma=1.5))
    assert choice.removed == {"mask": [5], "penalty": [1], "top-n-sigma": [3, 4]}


def test_xtc_never_leaves_only_barred_tokens():
    assert drawn(Rules(allowed=[1, 2]), Sampler(xtc=Xtc(1, 0))).token == 2


def test_one_uniform_number_decides_both_xtc_and_the_token():
    uniforms = (np.arange(1000) + 0.5) / 1000
    sampler = Sampler(xtc=Xtc(0.35, 0.12))
    tokens = [sample(LOGITS, sampler, uniform).token for uniform in uniforms]
    together = answer(LOGITS, Questions({sampler: uniforms[::-1].tolist()}, set()), None).choices[sampler]
    assert [choice.token for choice in together] == tokens[::-1]
    expected = 0.65 * PROBS + [0, 0, 0.15, 0.10, 0.06, 0.04]
    assert np.bincount(tokens) / 1000 == pytest.approx(expected, abs=0.002)


def test_the_inspector_lists_the_settings_in_their_order():
    sampler = Sampler(0.8, top_k=40, dry=Dry(0.8), top_n_sigma=1.5, xtc=Xtc(0.5))
    assert describe(sampler) == "DRY 0.8, T 0.8, top-n-sigma 1.5, top-k 40, XTC 0.5 from 0.1"
