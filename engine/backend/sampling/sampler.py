"""Computes distributions and draws from one row of logits, or from its softmax if the batch has that."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from operator import neg

import numpy as np
from msgspec import structs

from engine.backend.sampling import choice_record
from engine.backend.sampling.choice_record import Left
from engine.backend.sampling.penalties_and_masks import Shaper
from engine.backend.sampling.questions import Answers, Questions
from engine.backend.sampling.settings import mass_temperature
from engine.backend.sampling.softmax import Softmax, Tokens, Weights, find
from engine.backend.sampling.summary import LEADERS, Doubles, Ids
from engine.protocol.values import GREEDY_BELOW, RECORDED, Choice, Distribution, Sampler, Stage
from engine.scheduler.work import Floats, Mask

_CERTAIN = [1.0]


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
    temperature = mass_temperature(sampler)
    model = Softmax.of(logits, RECORDED, 0 if shaper else temperature)
    if shaper is None:
        return _choose(model, model, None, sampler, [uniform])[0]
    assert not isinstance(logits, Softmax), "penalties depend on the logits' signs"
    shaped, allowed = shaper.apply(logits)
    source = model if shaped is logits else Softmax.of(shaped, RECORDED, temperature)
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
        if temperature < GREEDY_BELOW:
            ids = source.best(count)
            probs = [float(not index) for index in range(len(ids))]
        else:
            (ids, weights), mass = source.leading(count, temperature), source.mass(temperature)
            probs = [float(weight) / mass for weight in weights]
        tops[temperature, count] = list(map(int, ids)), probs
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
    left = _filter(model, source, sampler, bool(excludes))
    record = choice_record.record(model, source, left, allowed, shaper)
    choices = []
    for uniform in uniforms:
        if left.ids is None:
            token = source.draw(sampler.temperature, uniform)
            weight = source.weight(token, sampler.temperature)
        else:
            index, _ = find(left.cumulative, uniform)
            token, weight = int(left.ids[index]), float(left.weights[index])
        logprob, rank = model.logprob(token), model.rank(token)
        choices.append(
            Choice(token, logprob, rank, model.distribution, sampler, weight / left.total, *record)
        )
    return choices


def _filter(model: Softmax, source: Softmax, sampler: Sampler, excludes: bool) -> Left:
    """Applies the sampler's filters in their order."""
    if (temperature := sampler.temperature) < GREEDY_BELOW:
        return Left(sampler, source.distribution.ids[:1], _CERTAIN, _CERTAIN, 1.0, {"greedy": 1})
    floor = -math.inf
    excluded: list[int] = []
    if sampler.top_n_sigma:
        # The spread is the model's own. One heavy penalty would inflate it, and so switch the filter off.
        floor = max(-sampler.top_n_sigma * float(model.logits[model.logits > -np.inf].std()), -1e38)
        within = int(np.count_nonzero(source.logits >= floor))
        sampler = structs.replace(sampler, top_k=min(sampler.top_k or within, within))
    reshapes = sampler.typical_p < 1 or excludes
    cuts: dict[Stage, int] = {}
    if 0 < sampler.top_k < source.size or sampler.top_p < 1 or sampler.min_p > 0:
        ids, weights, cumulative, cuts = _likeliest(source, sampler)
    elif reshapes:
        ids, weights = np.arange(source.size), source.weights_of(slice(None), temperature)
    else:
        return Left(sampler, None, _CERTAIN, _CERTAIN, source.mass(temperature), cuts)
    if reshapes:
        ids, weights = np.asarray(ids), np.asarray(weights)
        if sampler.typical_p < 1:
            ids, weights = ids[kept := _typical(weights, sampler.typical_p)], weights[kept]
        if sampler.xtc and excludes:
            excluded = ids[dropped := _top_choices(weights, sampler.xtc.threshold)].tolist()
            ids, weights = np.delete(ids, dropped), np.delete(weights, dropped)
        cumulative = weights.cumsum()
    cuts = {} if sampler.top_n_sigma else cuts
    return Left(sampler, ids, weights, cumulative, float(cumulative[-1]), cuts, floor, excluded)


def _likeliest(source: Softmax, sampler: Sampler) -> tuple[Tokens, Weights, Weights, dict[Stage, int]]:
    """Applies top-k, top-p and min-p, which each leave some of the likeliest tokens.

    Returns those tokens, their weights, the weights' running sum, and how many tokens each filter leaves.
    """
    temperature, limited = sampler.temperature, 0 < sampler.top_k < source.size
    count = sampler.top_k if limited else LEADERS
    while True:
        ids, weights = source.leading(count, temperature)
        cumulative = list(accumulate(weights)) if isinstance(weights, list) else weights.cumsum()
        cuts: dict[Stage, int] = {"top-k": count} if limited else {}
        if sampler.top_p < 1:
            mass = cumulative[-1] if limited else source.mass(temperature)
            cuts["top-p"] = bisect_left(cumulative, sampler.top_p * mass) + 1
        if sampler.min_p > 0 and weights[-1] < sampler.min_p:
            cuts["min-p"] = bisect_right(weights, -sampler.min_p, key=neg)
        if (kept := min(cuts.values(), default=count + 1)) <= count or count >= source.size:
            return ids[:kept], weights[:kept], cumulative[:kept], cuts
        count *= 12  # Sorting the whole vocabulary is slow, so look further only when no filter has cut yet.


def _typical(weights: Doubles, mass: float) -> Ids:
    """Returns the indices whose surprise is nearest to the entropy, until they hold `mass` of the weights."""
    possible = weights.nonzero()[0]
    shares = weights[possible] / weights.sum()
    surprises = -np.log(shares)
    order = np.abs(surprises - (shares * surprises).sum()).argsort()
    kept: Ids = possible[order[: shares[order].cumsum().searchsorted(mass) + 1]]
    return kept


def _top_choices(weights: Doubles, threshold: float) -> Ids:
    """Returns the indices that XTC drops: all that reach the threshold, except the least likely of them."""
    reaching = np.flatnonzero((weights >= threshold * weights.sum()) & (weights > 0))
    return reaching[(-weights[reaching]).argsort(kind="stable")[:-1]]
