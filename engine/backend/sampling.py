"""Distributions and draws from one row of logits, in torch."""

import math

import torch
from torch import Tensor

from engine.protocol.values import RECORDED, Choice, Distribution, Sampler
from engine.scheduler.work import Floats


_GREEDY_BELOW = 1e-5
_GROUPS = 1024


def describe(values: Floats, top_k: int) -> Distribution:
    logprobs, probs = _softmax(values)
    return _distribution(logprobs, probs, _top(logprobs, top_k))


def score(values: Floats, token: int) -> Choice:
    """The model's opinion of a token that was given rather than drawn."""
    logprobs, probs = _softmax(values)
    distribution = _distribution(logprobs, probs, _top(logprobs, RECORDED))
    return Choice(token, float(logprobs[token]), _rank(logprobs, distribution, token), distribution)


def sample(values: Floats, sampler: Sampler, uniform: float) -> Choice:
    """Draw a token. `uniform`, in [0, 1), is all the randomness there is."""
    logprobs, probs = _softmax(values)
    top = _top(logprobs, RECORDED)
    distribution = _distribution(logprobs, probs, top)
    if sampler.temperature < _GREEDY_BELOW:
        token, chance, chances = distribution.ids[0], 1.0, [1.0]
    else:
        scaled = probs if sampler.temperature == 1 else (logprobs / sampler.temperature).softmax(0)
        ids = _survivors(logprobs, scaled, sampler, top)
        weights = scaled if ids is None else scaled[ids]
        index, total = _draw(weights, uniform)
        token, chance = index if ids is None else int(ids[index]), float(weights[index]) / total
        leading = weights[top] if ids is None else weights[:RECORDED]
        chances = [weight / total for weight in leading.tolist()]
    chances += [0.0] * (len(top) - len(chances))
    rank = _rank(logprobs, distribution, token)
    return Choice(token, float(logprobs[token]), rank, distribution, sampler, chance, chances)


def _softmax(values: Floats) -> tuple[Tensor, Tensor]:
    logprobs = torch.from_numpy(values).log_softmax(0)
    if math.isnan(logprobs[0]):
        raise ArithmeticError("the model's logits are not numbers")
    return logprobs, logprobs.exp()


def _distribution(logprobs: Tensor, probs: Tensor, top: Tensor) -> Distribution:
    entropy = -float(probs @ logprobs)
    if math.isnan(entropy):  # a token at minus infinity
        entropy = float(torch.special.entr(probs).sum())
    return Distribution(top.tolist(), probs[top].tolist(), abs(entropy))


def _rank(logprobs: Tensor, distribution: Distribution, token: int) -> int:
    if token in distribution.ids:
        return distribution.ids.index(token) + 1
    return max(int((logprobs > logprobs[token]).sum()), len(distribution.ids)) + 1


def _top(scores: Tensor, k: int) -> Tensor:
    """The ids of the k highest scores, best first."""
    size = len(scores)
    if k > _GROUPS // 2 or size < 8 * _GROUPS:
        return scores.topk(min(k, size)).indices
    # Among the maxima of disjoint groups, the k-th largest is a floor for the k-th score. Finding it is
    # vectorised and leaves little more than k candidates, which is several times faster than `topk`.
    maxima = scores[: size - size % _GROUPS].view(-1, _GROUPS).amax(0)
    floor = maxima.topk(k).values[-1]
    candidates = torch.from_numpy((scores.numpy() >= float(floor)).nonzero()[0])
    return candidates[scores[candidates].argsort(descending=True, stable=True)[:k]]


def _survivors(logprobs: Tensor, scaled: Tensor, sampler: Sampler, top: Tensor) -> Tensor | None:
    """The ids that pass top-k, top-p and min-p, likeliest first; None if no filter is on."""
    size = len(scaled)
    limit = min(sampler.top_k or size, size)
    if limit == size and sampler.top_p >= 1 and sampler.min_p <= 0:
        return None

    def best(count: int) -> Tensor:
        return top[:count] if count <= len(top) else _top(logprobs, count)

    count, mass = limit, 1.0
    if limit < size:
        top = best(limit)
        mass = float(scaled[top].sum())
    if sampler.min_p > 0:
        count = min(count, int((scaled >= sampler.min_p * float(scaled[top[0]])).sum()))
    if sampler.top_p >= 1:
        return best(count)
    # Sorting the whole vocabulary costs as much as a decode step, so look further only when needed.
    tried = min(RECORDED, count)
    while True:
        ids = best(tried)
        reached = int(torch.searchsorted(scaled[ids].cumsum(0), sampler.top_p * mass)) + 1
        if reached <= tried or tried == count:
            return ids[:reached]
        tried = min(tried * 12, count)


def _draw(weights: Tensor, uniform: float) -> tuple[int, float]:
    """An index in proportion to its weight, and the sum of the weights."""
    cumulative = weights.cumsum(0, dtype=torch.float64)
    total = float(cumulative[-1])
    target = min(uniform * total, math.nextafter(total, 0))
    return int(torch.searchsorted(cumulative, target, right=True)), total
