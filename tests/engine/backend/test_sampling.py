import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.backend.sampling.sampler import sample
from engine.backend.sampling.softmax import Softmax, survey
from engine.protocol.values import Sampler

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32)) + 7


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(0), {1: 1}),
        (Sampler(), {0: 0.1, 1: 0.4, 2: 0.2, 3: 0.3}),
        (Sampler(0.5), {0: 1 / 30, 1: 16 / 30, 2: 4 / 30, 3: 9 / 30}),
        (Sampler(top_k=2), {1: 4 / 7, 3: 3 / 7}),
        (Sampler(top_p=0.75), {1: 4 / 9, 3: 3 / 9, 2: 2 / 9}),
        (Sampler(top_p=0), {1: 1}),
        (Sampler(min_p=0.6), {1: 4 / 7, 3: 3 / 7}),
        (Sampler(top_k=3, top_p=0.75), {1: 4 / 7, 3: 3 / 7}),  # 7/9 of what top-k left is enough
        (Sampler(0.5, min_p=0.5), {1: 16 / 25, 3: 9 / 25}),
    ],
    ids=str,
)
def test_draws_follow_the_hand_calculation(sampler, expected):
    choices = [sample(LOGITS, sampler, (n + 0.5) / 1000) for n in range(1000)]
    shares = {token: count / 1000 for token, count in Counter(choice.token for choice in choices).items()}
    assert shares == pytest.approx(expected, abs=0.002)
    assert choices[0].sampler_probs == pytest.approx(
        [expected.get(token, 0) for token in (1, 3, 2, 0)], abs=1e-6
    )


def test_greedy_still_records_the_models_own_probabilities():
    choice = sample(LOGITS, Sampler(0), 0.9)
    assert choice.distribution.ids == [1, 3, 2, 0]
    assert choice.distribution.probs == pytest.approx([0.4, 0.3, 0.2, 0.1], abs=1e-6)
    assert choice.distribution.entropy == pytest.approx(1.27985, abs=1e-5)
    assert (choice.logprob, choice.rank) == (pytest.approx(math.log(0.4), abs=1e-6), 1)


@given(
    seed=st.integers(0, 999),
    size=st.sampled_from([50, 1500, 20011]),
    temperature=st.floats(0.2, 2),
    top_k=st.sampled_from([0, 1, 40, 700]),
    top_p=st.sampled_from([1, 0.3, 0.9]),
    min_p=st.sampled_from([0, 0.01, 0.3]),
    uniform=st.floats(0, 1, exclude_max=True),
)
def test_filters_agree_with_transformers(seed, size, temperature, top_k, top_p, min_p, uniform):
    logits = (3 * np.random.default_rng(seed).normal(size=size)).astype(np.float32)
    scores = torch.from_numpy(logits).double()[None]
    model = scores[0].log_softmax(0)
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or size)]
    for warper in [*warpers, TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]:
        scores = warper(None, scores)
    expected = scores[0].softmax(0)

    choice = sample(logits, Sampler(temperature, top_k, top_p, min_p), uniform)

    assert choice.sampler_prob == pytest.approx(float(expected[choice.token]), rel=1e-3)
    assert choice.distribution.ids == model.topk(32).indices.tolist()
    assert choice.sampler_probs == pytest.approx(
        expected[choice.distribution.ids].tolist(), rel=1e-3, abs=1e-12
    )
    assert choice.logprob == pytest.approx(float(model[choice.token]), abs=1e-4)
    assert choice.rank == int((model > model[choice.token]).sum()) + 1


@pytest.mark.parametrize("size", [2048, 20011])
def test_rows_that_share_a_softmax_each_get_their_own_distribution(size):
    rows = (3 * np.random.default_rng(size).normal(size=(5, size))).astype(np.float32)
    rows[1, -1] += 30  # past the last whole group
    temperatures = [1, 0.5, 0.8, 2, 0.8]
    found = survey(rows, temperatures, 2)
    for row, softmax, temperature in zip(torch.from_numpy(rows).double(), found, temperatures, strict=True):
        choice = sample(softmax, Sampler(temperature, top_p=0.9), 0.7)
        expected = TopPLogitsWarper(0.9)(None, row[None] / temperature)[0].softmax(0)
        assert choice.distribution.ids == row.topk(32).indices.tolist()
        assert choice.distribution.probs == pytest.approx(row.softmax(0).topk(32).values.tolist(), rel=1e-4)
        assert choice.distribution.entropy == pytest.approx(
            float(torch.special.entr(row.softmax(0)).sum()), abs=1e-4
        )
        assert choice.sampler_prob == pytest.approx(float(expected[choice.token]), rel=1e-3)


@pytest.mark.parametrize(("size", "count", "threads"), [(49152, 2, 2), (50257, 5, 2), (151936, 3, 8)])
def test_a_shared_softmax_has_the_very_numbers_of_a_row_alone(size, count, threads):
    rows = (3 * np.random.default_rng(size).normal(size=(count, size))).astype(np.float32)
    sampler = Sampler(0.8, top_p=0.9)
    together = [sample(each, sampler, 0.7) for each in survey(rows, [0.8] * count, threads)]
    assert together == [sample(row, sampler, 0.7) for row in rows]


@pytest.mark.parametrize("offset", [0, 55, -55, 300])
@pytest.mark.parametrize("temperature", [0.02, 0.5, 1, 3])
def test_large_logits_and_low_temperatures_overflow_no_sum(offset, temperature):
    rows = np.random.default_rng(0).normal(size=(2, 4096)).astype(np.float32)
    rows[0] += offset
    found = survey(rows, [temperature, 0.9], 1)
    for row, softmax in zip(torch.from_numpy(rows).double(), found, strict=True):
        likeliest, entropy = (row / temperature).softmax(0).max(), torch.special.entr(row.softmax(0)).sum()
        assert softmax.mass(temperature) == pytest.approx(1 / float(likeliest), rel=1e-5)
        assert softmax.distribution.entropy == pytest.approx(float(entropy), abs=1e-4)


@pytest.mark.parametrize(
    ("place", "value"), [(5, np.nan), (slice(None), np.nan), (5, np.inf), (slice(None), -np.inf)]
)
@pytest.mark.parametrize("size", [2048, 20011])
def test_a_row_that_is_not_numbers_spoils_no_other_of_its_batch(place, value, size):
    rows = np.zeros((3, size), np.float32)
    rows[0, 5], rows[1, place] = -np.inf, value
    first, second, third = survey(rows, [1, 1, 1], 1)
    assert second is None
    entropies = [first.distribution.entropy, third.distribution.entropy]
    assert entropies == pytest.approx([math.log(size - 1), math.log(size)])


@pytest.mark.parametrize("size", [100, 312, 1000])
def test_a_flat_row_with_barred_tokens_lists_each_real_token_once(size):
    logits = np.zeros(size, np.float32)
    logits[[1, size - 1]] = -np.inf
    assert sorted(Softmax.of(logits).best(size)) == list(range(size))
    assert sample(logits, Sampler(1, top_p=0.999), 0.9999).sampler_prob == pytest.approx(1 / (size - 2))


def test_a_token_at_minus_infinity_is_never_drawn():
    logits = np.array([-np.inf, 0, 0, -np.inf], np.float32)
    choices = [sample(logits, Sampler(0.7), uniform) for uniform in (0, math.nextafter(1, 0))]
    assert [choice.token for choice in choices] == [1, 2]
    assert choices[0].distribution.entropy == pytest.approx(math.log(2))


@pytest.mark.parametrize("size", [4, 5000])
def test_logits_that_are_not_numbers_are_an_error(size):
    logits = np.zeros(size, np.float32)
    logits[2] = np.nan
    with pytest.raises(ArithmeticError, match="not numbers"):
        sample(logits, Sampler(), 0.5)
