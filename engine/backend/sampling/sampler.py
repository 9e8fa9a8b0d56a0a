"""Computes distributions and draws from one row of logits, or from its softmax if the batch has that."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec import structs

from engine.backend.sampling import choice_record
from engine.backend.sampling.penalties_and_masks import Shaper
from engine.backend.sampling.questions import Answers, Questions
from engine.backend.sampling.settings import draws_among_few
from engine.backend.sampling.softmax import Ids, Softmax
from engine.protocol.values import GREEDY_BELOW, RECORDED, Choice, Distribution, Sampler, Stage
from engine.scheduler.work import Floats, Mask

_LONG = 1024  # From this length on, torch's cumulative sum is faster than NumPy's.
_CERTAIN = np.ones(1, np.float32)


def describe(logits: Floats | Softmax, top_k: int) -> Distribution:
    return Softmax.of(logits, top_k).distribution


def score(logits: Floats | Softmax, token: int) -> Choice:
    """Returns the model's log-probability and rank for a token that was given rather than drawn."""
    model = Softmax.of(logits)
    return Choice(token, model.logprob(token), model.rank(token), model.distribution)


def sample(
    logits: Floats | Softmax, sampler: Sampler, uniform: float, shaper: Shaper | None = None
) -> Choice:
    """Draws a token. `uniform`, in [0, 1), is the only source of randomness."""
    model = Softmax.of(logits)
    if shaper is None:
        return _choose(model, model, None, sampler, [uniform])[0]
    assert not isinstance(logits, Softmax), "penalties depend on the logits' signs"
    shaped, allowed = shaper.apply(logits)
    source = model if shaped is logits else Softmax.of(shaped)
    (choice,) = _choose(model, source, allowed, sampler, [uniform], shaper)
    shaper.consume(choice.token)
    return choice


def answer(logits: Floats | Softmax, questions: Questions, allowed: Mask | None) -> Answers:
    """Answers all that a pass asks of one row, with one softmax for each sampler or temperature."""
    model = Softmax.of(logits)
    source = model if allowed is None else Softmax.of(np.where(allowed, model.logits, -np.inf))
    draws = questions.draws.items()
    choices = {sampler: _choose(model, source, allowed, sampler, uniforms) for sampler, uniforms in draws}
    tops = {}
    for temperature, count in questions.tops:
        ids = source.best(count)
        if temperature < GREEDY_BELOW:
            tops[temperature, count] = ids.tolist(), [float(not index) for index in range(len(ids))]
        else:
            weights, total = source.at(temperature)
            tops[temperature, count] = ids.tolist(), (weights[ids] / total).tolist()
    return Answers(model.distribution, choices, tops)


def _tossed(chance: float, uniforms: list[float], choose: Callable[..., list[Choice]]) -> list[Choice]:
    """Draws once for each uniform number, which first decides whether XTC applies."""
    # Stretching the interval of either outcome gives a new, independent uniform number.
    hits = [uniform / chance for uniform in uniforms if uniform < chance]
    misses = [(uniform - chance) / (1 - chance) for uniform in uniforms if uniform >= chance]
    applied = iter(choose(hits, excludes=True) if hits else ())
    spared = iter(choose(misses, excludes=False) if misses else ())
    return [next(applied if uniform < chance else spared) for uniform in uniforms]


def _choose(
    model: Softmax,
    source: Softmax,
    allowed: Mask | None,
    sampler: Sampler,
    uniforms: list[float],
    shaper: Shaper | None = None,
    excludes: bool | None = None,  # It says whether XTC applies, once that is decided.
) -> list[Choice]:
    """Draws from `source`, which is `model` after bias, penalties and mask. Ranks come from `model`."""
    if sampler.xtc and excludes is None:
        choose = partial(_choose, model, source, allowed, sampler, shaper=shaper)
        return _tossed(sampler.xtc.probability, uniforms, choose)
    ids: Ids | None
    filters, floor, excluded = sampler, -math.inf, list[int]()
    cuts: dict[Stage, int] = {}
    if sampler.temperature < GREEDY_BELOW:
        ids, weights, indices, total = source.top[:1], _CERTAIN, [0] * len(uniforms), 1.0
    elif draws_among_few(sampler):
        weights = source.weights_of(ids := source.best(sampler.top_k), sampler.temperature)
        cuts = _cuts(weights, sampler)
        ids, weights = ids[: (count := min(cuts.values()))], weights[:count]
        indices, total = _draw(weights, uniforms)
    else:
        probs, mass = source.at(sampler.temperature)
        if sampler.top_n_sigma:
            # The spread is the model's own. One heavy penalty would inflate it, and so switch the filter off.
            floor = max(-sampler.top_n_sigma * float(model.logits[model.logits > -np.inf].std()), -1e38)
            within = int(np.count_nonzero(source.logits >= floor))
            filters = structs.replace(sampler, top_k=min(sampler.top_k or within, within))
        ids = _survivors(source, probs, mass, filters)
        if sampler.typical_p < 1:
            ids = _typical(probs, ids, sampler.typical_p)
        if sampler.xtc and excludes:
            ids, excluded = _without_top_choices(probs, ids, sampler.xtc.threshold)
        weights = probs if ids is None else probs[ids]
        indices, total = _draw(weights, uniforms)
    left = choice_record.Left(filters, ids, weights, total, floor, excluded, cuts)
    record = choice_record.record(model, source, left, allowed, shaper)
    choices = []
    for index in indices:
        token, chance = index if ids is None else ids.item(index), weights.item(index) / total
        logprob, rank = model.logprob(token), model.rank(token)
        choices.append(Choice(token, logprob, rank, model.distribution, sampler, chance, *record))
    return choices


def _cuts(weights: Floats, sampler: Sampler) -> dict[Stage, int]:
    """Returns how many tokens each filter leaves. `weights` are those that top-k leaves, the largest first."""
    cuts: dict[Stage, int] = {"top-k": len(weights)}
    if sampler.top_p < 1:
        masses = weights.cumsum(dtype=np.float64)
        cuts["top-p"] = int(masses.searchsorted(sampler.top_p * masses.item(-1))) + 1
    if sampler.min_p > 0:
        cuts["min-p"] = int(np.count_nonzero(weights >= sampler.min_p * weights[0]))
    return cuts


def _survivors(source: Softmax, probs: Floats, mass: float, sampler: Sampler) -> Ids | None:
    """Returns the ids that pass top-k, top-p and min-p, likeliest first. Returns None if no filter is on."""
    size = len(probs)
    count = min(sampler.top_k or size, size)
    if count == size and sampler.top_p >= 1 and sampler.min_p <= 0:
        return None
    top = source.top

    def best(k: int) -> Ids:
        return top[:k] if k <= len(top) else source.best(k)

    if count < size:
        top = best(count)  # Later calls of `best` reuse this sorted list.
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
    """Returns the ids whose surprise is nearest to the entropy, until they hold `mass` of what is left."""
    ids = probs.nonzero()[0] if ids is None else ids[probs[ids] > 0]
    shares = probs[ids] / probs[ids].sum(dtype=np.float64)
    surprises = -np.log(shares)
    order = np.abs(surprises - (shares * surprises).sum()).argsort()
    kept: Ids = ids[order[: shares[order].cumsum().searchsorted(mass) + 1]]
    return kept


def _without_top_choices(probs: Floats, ids: Ids | None, threshold: float) -> tuple[Ids | None, list[int]]:
    """Applies XTC. Returns the ids that are left, and those that it drops."""
    weights = probs if ids is None else probs[ids]
    reaching = np.flatnonzero((weights >= threshold * weights.sum(dtype=np.float64)) & (weights > 0))
    if len(reaching) < 2:
        return ids, []
    dropped = reaching[(-weights[reaching]).argsort(kind="stable")[:-1]]
    ids = np.arange(len(probs)) if ids is None else ids
    return np.delete(ids, dropped), ids[dropped].tolist()


def _draw(weights: Floats, uniforms: list[float]) -> tuple[list[int], float]:
    """Returns an index for each uniform number, drawn in proportion to the weights, and the weights' sum."""
    if len(weights) > _LONG:
        cumulative = torch.from_numpy(weights).cumsum(0, dtype=torch.float64).numpy()
    else:
        cumulative = weights.cumsum(dtype=np.float64)
    total = float(cumulative[-1])
    highest = math.nextafter(total, 0)
    indices = [int(cumulative.searchsorted(min(uniform * total, highest), "right")) for uniform in uniforms]
    return indices, total
