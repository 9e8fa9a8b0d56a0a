"""Which stage removed each token, worked out by hand: in the engine's record, and in the window's preview."""

import numpy as np
import pytest

from engine.backend.sampling.penalties_and_masks import Rules, Shaper
from engine.backend.sampling.sampler import sample
from engine.protocol.values import Sampler
from workbench.state.tokens.rivals import Sifting

pytestmark = pytest.mark.inspector

PROBS = np.array([0.40, 0.25, 0.15, 0.10, 0.06, 0.04])
LOGITS = (np.log(PROBS) + 5).astype(np.float32)

CASES = [
    (Sampler(), PROBS, {}),
    (Sampler(0, top_k=3), [1], {"greedy": [1, 2, 3, 4, 5]}),
    (Sampler(top_p=0.7), [0.5, 0.3125, 0.1875], {"top-p": [3, 4, 5]}),
    # Top-k leaves 0.96, of which 0.85 is 0.816: that takes four. Min-p wants 0.3 x 0.40 = 0.12.
    (Sampler(1, 5, 0.85, 0.3), [0.5, 0.3125, 0.1875], {"top-k": [5], "top-p": [4], "min-p": [3]}),
    # Squared: 0.16, 0.0625, 0.0225, 0.01, 0.0036, 0.0016, in all 0.2602. 0.9 of that takes three.
    (Sampler(0.5, 0, 0.9, 0.2), [0.16 / 0.2225, 0.0625 / 0.2225], {"top-p": [3, 4, 5], "min-p": [2]}),
    # Top-k leaves 0.9. The entropy is then 1.259, and the surprises 0.811, 1.281, 1.792 and 2.197.
    (Sampler(top_k=4, typical_p=0.25), [0, 1], {"top-k": [4, 5], "typical-p": [0, 2, 3]}),
]


def padded(chances):
    return pytest.approx([*chances, *[0] * (6 - len(chances))], abs=1e-6)


@pytest.mark.parametrize(("sampler", "chances", "removed"), CASES, ids=str)
def test_the_record_names_the_first_filter_that_removed_each_token(sampler, chances, removed):
    choice = sample(LOGITS, sampler, 0.5)
    assert (choice.sampler_probs, choice.removed) == (padded(chances), removed)
    assert np.log(choice.distribution.probs) + choice.distribution.log_total == pytest.approx(
        LOGITS, abs=1e-5
    )


@pytest.mark.parametrize(("sampler", "chances", "removed"), CASES, ids=str)
def test_the_preview_does_the_same(sampler, chances, removed):
    odds = [Sifting(np.log(PROBS), sampler).odds(place) for place in range(6)]
    assert [chance for chance, _ in odds] == padded(chances)
    assert {token: stage for token, (_, stage) in enumerate(odds) if stage} == {
        token: stage for stage, tokens in removed.items() for token in tokens
    }


def test_a_penalty_is_blamed_only_for_a_token_that_would_otherwise_have_passed():
    # Halved or less, tokens 0 and 5 get 0.04 and 0.02. With 2 banned, top-k keeps 0.25 and 0.10.
    rules = Rules(bias={0: float(np.log(0.1)), 5: float(np.log(0.5))}, banned=[2])
    choice = sample(LOGITS, Sampler(top_k=2), 0.5, Shaper(rules, [b""] * 6, [], None))
    assert choice.removed == {"mask": [2], "penalty": [0], "top-k": [4, 5]}
    assert choice.sampler_probs == padded([0, 25 / 35, 0, 10 / 35])
    assert (choice.shaped.ids, choice.shaped.allowed) == ([1, 3, 4, 0, 5], 5)
    assert choice.shaped.probs == pytest.approx(np.array([25, 10, 6, 4, 2]) / 47, abs=1e-6)
    assert np.exp(choice.shaped.logprobs) == pytest.approx(PROBS[[1, 3, 4, 0, 5]], abs=1e-6)
