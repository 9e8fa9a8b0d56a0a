"""Distributions and draws from one row of logits.

torch does the softmaxes and the sums over the vocabulary. Simpler steps use NumPy views of the same
memory: a decode step empties the processor's caches, and then every further torch call costs tens of
microseconds.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from engine.backend.questions import Answers, Questions
from engine.backend.shaping import Shaper
from engine.protocol.values import RECORDED, Choice, Distribution, Sampler
from engine.scheduler.work import Floats, Mask

Ids = NDArray[np.intp]

_GREEDY_BELOW = 1e-5
_GROUPS = 1024
_LOG2_E = 1 / math.log(2)
_NOT_NUMBERS = "the model's logits are not numbers"


class _Softmax:
    """A distribution at temperature 1. Its own `logits` are shifted so that the largest is 0."""

    def __init__(self, logits: Floats, top_k: int = RECORDED) -> None:
        self.top = _top(logits, top_k)
        peak = float(logits[self.top[0]]) if len(self.top) else math.nan
        if not math.isfinite(peak):
            raise ArithmeticError(_NOT_NUMBERS)
        self.logits = logits = logits - peak  # for the entropy's precision
        self.probs = np.empty_like(logits)
        scores, self._probs = torch.from_numpy(logits), torch.from_numpy(self.probs)
        probs = torch.softmax(scores, 0, out=self._probs)
        leading = self.probs[self.top].tolist()
        if math.isnan(leading[0]):
            raise ArithmeticError(_NOT_NUMBERS)
        self._log_total = -math.log(leading[0])
        entropy = self._log_total - probs.dot(scores).item()
        if math.isnan(entropy):  # a token at minus infinity
            entropy = torch.special.entr(probs).sum().item()
        self.distribution = Distribution(self.top.tolist(), leading, abs(entropy))
        self._temperature = self._total = 1.0

    def at(self, temperature: float) -> tuple[Floats, float]:
        """Weights and their sum, valid until the next call. Fresh memory would cost as much as the arithmetic."""
        if temperature != self._temperature:
            self._temperature = temperature
            np.multiply(self.logits, max(_LOG2_E / temperature, 1e-30), out=self.probs)
            self._total = self._probs.exp2_().sum().item()  # a third quicker than a softmax
        return self.probs, self._total

    def best(self, k: int) -> Ids:
        return self.top[:k] if k <= len(self.top) else _top(self.logits, k)

    def logprob(self, token: int) -> float:
        return float(self.logits[token]) - self._log_total

    def rank(self, token: int) -> int:
        ids = self.distribution.ids
        if token in ids:
            return ids.index(token) + 1
        return max(int(np.count_nonzero(self.logits > self.logits[token])), len(ids)) + 1


def describe(logits: Floats, top_k: int) -> Distribution:
    return _Softmax(logits, top_k).distribution


def score(logits: Floats, token: int) -> Choice:
    """The model's opinion of a token that was given rather than drawn."""
    model = _Softmax(logits)
    return Choice(token, model.logprob(token), model.rank(token), model.distribution)


def sample(logits: Floats, sampler: Sampler, uniform: float, shaper: Shaper | None = None) -> Choice:
    """Draw a token. `uniform`, in [0, 1), is all the randomness there is."""
    model = _Softmax(logits)
    if shaper is None:
        return _choose(model, model, None, sampler, [uniform])[0]
    shaped, allowed = shaper.apply(logits)
    (choice,) = _choose(model, _Softmax(shaped), allowed, sampler, [uniform])
    shaper.consume(choice.token)
    return choice


def answer(logits: Floats, questions: Questions, allowed: Mask | None) -> Answers:
    """All that a pass asks of one row, with one softmax for each setting."""
    model = _Softmax(logits)
    source = model if allowed is None else _Softmax(np.where(allowed, logits, -np.inf))
    choices = {
        sampler: _choose(model, source, allowed, sampler, uniforms)
        for sampler, uniforms in questions.draws.items()
    }
    tops = {}
    for temperature, count in questions.tops:
        ids = source.best(count)
        if temperature < _GREEDY_BELOW:
            tops[temperature, count] = ids.tolist(), [float(not index) for index in range(len(ids))]
        else:
            weights, total = source.at(temperature)
            tops[temperature, count] = ids.tolist(), (weights[ids] / total).tolist()
    return Answers(model.distribution, choices, tops)


def _choose(
    model: _Softmax, source: _Softmax, allowed: Mask | None, sampler: Sampler, uniforms: list[float]
) -> list[Choice]:
    """Draw from `source`, which is `model` after any bias, penalties and mask, and report the draws as `model` sees them."""
    if sampler.temperature < _GREEDY_BELOW:
        best = source.distribution.ids[0]
        drawn = [(best, 1.0)] * len(uniforms)
        chances = [float(token == best) for token in model.distribution.ids]
    else:
        probs, mass = source.at(sampler.temperature)
        ids = _survivors(source, probs, mass, sampler)
        if sampler.typical_p < 1:
            ids = _typical(probs, ids, sampler.typical_p)
        weights = probs if ids is None else probs[ids]
        indices, total = _draw(weights, uniforms)
        drawn = [
            (index if ids is None else ids.item(index), weights.item(index) / total) for index in indices
        ]
        if ids is None:
            leading = weights[model.top]
        else:
            in_order = source is model and sampler.typical_p >= 1
            leading = weights[:RECORDED] if in_order else probs[model.top] * np.isin(model.top, ids)
        chances = [weight / total for weight in leading.tolist()]
        chances += [0.0] * (len(model.top) - len(chances))
    masked = () if allowed is None else tuple(model.top[~allowed[model.top]].tolist())
    return [
        Choice(
            token,
            model.logprob(token),
            model.rank(token),
            model.distribution,
            sampler,
            chance,
            chances,
            masked,
        )
        for token, chance in drawn
    ]


def _top(logits: Floats, k: int) -> Ids:
    """The ids of the k highest logits, best first. Greedy decoding breaks a tie by the lower id."""
    size = len(logits)
    # Of the maxima of disjoint groups, the k-th largest is a floor for the k-th logit. Finding it is
    # vectorised and leaves little more than k candidates, which is several times faster than `topk`.
    grouped = k <= _GROUPS // 2 and size >= _GROUPS
    pool = logits[: size - size % _GROUPS].reshape(-1, _GROUPS).max(0) if grouped else logits
    candidates: Ids = (logits >= np.sort(pool)[-min(k, size)]).nonzero()[0]
    order = (-logits[candidates]).argsort(kind="stable" if k <= RECORDED else None)  # only None is vectorised
    return candidates[order[:k]]


def _survivors(source: _Softmax, probs: Floats, mass: float, sampler: Sampler) -> Ids | None:
    """The ids that pass top-k, top-p and min-p, likeliest first; None if no filter is on."""
    size = len(probs)
    count = min(sampler.top_k or size, size)
    if count == size and sampler.top_p >= 1 and sampler.min_p <= 0:
        return None
    top = source.top

    def best(k: int) -> Ids:
        return top[:k] if k <= len(top) else source.best(k)

    if count < size:
        top = best(count)
        mass = float(probs[top].sum())
    if sampler.min_p > 0:
        count = min(count, int(np.count_nonzero(probs >= sampler.min_p * probs[top[0]])))
    if sampler.top_p >= 1:
        return best(count)
    # Sorting the whole vocabulary is slow, so look further only when the mass falls short.
    tried = min(RECORDED, count)
    while True:
        ids = best(tried)
        reached = int(probs[ids].cumsum(dtype=np.float64).searchsorted(sampler.top_p * mass)) + 1
        if reached <= tried or tried == count:
            return ids[:reached]
        tried = min(tried * 12, count)


def _typical(probs: Floats, ids: Ids | None, mass: float) -> Ids:
    """Those whose surprise is nearest to the entropy, until they have `mass` of what is left."""
    ids = probs.nonzero()[0] if ids is None else ids[probs[ids] > 0]
    shares = probs[ids] / probs[ids].sum(dtype=np.float64)
    surprises = -np.log(shares)
    order = np.abs(surprises - (shares * surprises).sum()).argsort()
    kept: Ids = ids[order[: shares[order].cumsum().searchsorted(mass) + 1]]
    return kept


def _draw(weights: Floats, uniforms: list[float]) -> tuple[list[int], float]:
    """For each uniform, an index in proportion to its weight; and the sum of the weights."""
    if len(weights) > _GROUPS:
        cumulative = torch.from_numpy(weights).cumsum(0, dtype=torch.float64).numpy()
    else:
        cumulative = weights.cumsum(dtype=np.float64)
    total = float(cumulative[-1])
    highest = math.nextafter(total, 0)
    return [
        int(cumulative.searchsorted(min(uniform * total, highest), "right")) for uniform in uniforms
    ], total
