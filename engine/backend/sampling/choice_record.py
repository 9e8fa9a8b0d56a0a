"""Records a draw: the sampler's odds for the likeliest tokens, and the stage that removed each token."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from engine.backend.sampling.penalties_and_masks import Shaper
from engine.backend.sampling.softmax import Softmax, Tokens, Weights
from engine.protocol.values import GREEDY_BELOW, RECORDED, Sampler, Shaped, Stage
from engine.scheduler.work import Mask

_ROUNDING = 1e-4  # A logit that moved by less than this was not penalised.


class Left(Struct, gc=False):
    """The tokens that the filters left to draw from. `ids` is None if they left every token."""

    sampler: Sampler  # Its top-k is no larger than the count that top-n-sigma left.
    ids: Tokens | None
    weights: Weights  # This and the next belong to `ids`, if there are any.
    cumulative: Weights
    total: float
    cuts: dict[Stage, int]  # Where it is known, this has how many of the likeliest tokens each filter leaves.
    floor: float = -math.inf  # Top-n-sigma removed the logits below this.
    excluded: Sequence[int] = ()  # XTC removed these.


# These are the last fields of a Choice: `sampler_probs`, `masked`, `removed` and `shaped`.
ChoiceDetails = tuple[list[float], tuple[int, ...], dict[Stage, list[int]], Shaped | None]


def record(
    model: Softmax, source: Softmax, left: Left, allowed: Mask | None, shaper: Shaper | None
) -> ChoiceDetails:
    sampler, ids, weights, total, excluded = left.sampler, left.ids, left.weights, left.total, left.excluded
    own = model.distribution.ids
    if source is model and sampler.typical_p >= 1 and not excluded:  # What is left is simply the likeliest.
        leading = model.leading(RECORDED, sampler.temperature)[1] if ids is None else weights[:RECORDED]
        gone = own[len(leading) :]
        chances = [float(weight) / total for weight in leading] + [0.0] * len(gone)
        return chances, (), _past(left.cuts, own) if left.cuts else _filtered(source, left, gone), None

    theirs = list(
        itertools.compress(source.distribution.ids, np.isfinite(source.row[source.distribution.ids]))
    )
    listed = list(dict.fromkeys([*own, *theirs]))
    if ids is None:
        shares = source.weights_of(listed, sampler.temperature) / total
        odds = dict(zip(listed, shares.tolist(), strict=True))
    else:
        ids, weights = np.asarray(ids), np.asarray(weights)
        found = np.isin(ids, listed)
        odds = dict(zip(ids[found].tolist(), (weights[found] / total).tolist(), strict=True))
    barred = [] if allowed is None else list(itertools.compress(own, ~allowed[own]))
    removed: dict[Stage, list[int]] = {}
    for token in barred:
        removed.setdefault("grammar" if shaper and not shaper.lists_out(token) else "mask", []).append(token)
    gone = [token for token in listed if token not in odds and token not in barred]
    blamed: dict[int, Stage] = {token: "xtc" for token in gone if token in excluded}
    if shaper and ids is not None:
        blamed = _penalised(model, source, ids, gone, shaper.before_dry) | blamed
    for token, stage in blamed.items():
        removed.setdefault(stage, []).append(token)
    gone = [token for token in gone if token not in blamed]
    shaped = None
    if source is not model:
        probs, logprobs = source.distribution.probs[: len(theirs)], list(map(model.logprob, theirs))
        permitted = None if allowed is None else int(np.count_nonzero(allowed))
        shaped = Shaped(theirs, probs, logprobs, [odds.get(token, 0.0) for token in theirs], permitted)
    removed |= _filtered(source, left, gone)
    return [odds.get(token, 0.0) for token in own], tuple(barred), removed, shaped


def _past(cuts: dict[Stage, int], likeliest: list[int]) -> dict[Stage, list[int]]:
    """Groups the tokens that are past a cut by the first filter that removed them."""
    removed, end = {}, len(likeliest)
    for stage, count in cuts.items():
        if count < end:
            removed[stage], end = likeliest[count:end], count
    return dict(reversed(removed.items()))


def _penalised(
    model: Softmax, source: Softmax, left: Tokens, gone: list[int], before_dry: dict[int, float]
) -> dict[int, Stage]:
    """Returns the tokens of `gone` that a penalty or DRY lowered, and that would have been left without it."""
    before, after = model.row[gone], source.row[gone]
    lowest = source.row[left].min()
    lowered = itertools.compress(gone, (after < before - _ROUNDING) & (before >= lowest))
    blamed: dict[int, Stage] = dict.fromkeys(lowered, "penalty")
    return blamed | {token: "dry" for token in gone if before_dry.get(token, -np.inf) >= lowest}


@functools.lru_cache(256)
def _filters(sampler: Sampler) -> list[Stage]:
    """Returns the sampler's filters that are on, in the order in which they apply."""
    if sampler.temperature < GREEDY_BELOW:
        return ["greedy"]
    switches: dict[Stage, bool] = {
        "top-n-sigma": sampler.top_n_sigma > 0,
        "top-k": sampler.top_k > 0,
        "top-p": sampler.top_p < 1,
        "min-p": sampler.min_p > 0,
        "typical-p": sampler.typical_p < 1,
    }
    return [stage for stage, on in switches.items() if on]


def _filtered(source: Softmax, left: Left, gone: list[int]) -> dict[Stage, list[int]]:
    """Groups the tokens of `gone` by the first filter that removed them."""
    if not gone:
        return {}
    sampler = left.sampler
    *earlier, last = _filters(sampler)
    if not earlier:
        return {last: gone}
    temperature = sampler.temperature
    mass = (
        np.sum(source.leading(sampler.top_k, temperature)[1]) if sampler.top_k else source.mass(temperature)
    )
    leading = source.leading(len(source.distribution.ids), temperature)[1]
    masses_ahead = itertools.accumulate([0.0, *leading])
    places = dict(zip(source.distribution.ids, enumerate(masses_ahead), strict=False))
    removed: dict[Stage, list[int]] = {}
    for token in gone:
        if token in places:
            rank, ahead = places[token]
        else:
            above = source.weights_of((source.row > source.row[token]).nonzero()[0], temperature)
            rank, ahead = len(above), float(above.sum())
        fails = {
            "top-n-sigma": sampler.top_n_sigma and source.logits[token] < left.floor,
            "top-k": rank >= sampler.top_k,
            "top-p": rank > 0 and ahead >= sampler.top_p * mass,
            "min-p": source.weight(token, temperature) < sampler.min_p,
        }
        removed.setdefault(next((stage for stage in earlier if fails[stage]), last), []).append(token)
    return removed
