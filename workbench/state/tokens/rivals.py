"""Lists the alternatives to a token: as recorded, from the whole vocabulary, or under other settings."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.protocol.values import GREEDY_BELOW, Choice, Distribution, Sampler, Stage
from workbench.state.spelling import label
from workbench.state.tokens.branches import Pieces, Token, logarithm, probability_of

Values = NDArray[np.float64]
Odds = tuple[float | None, Stage | None]  # These are the sampler's probability and the removing stage.

MOST_MATCHES = 200


class Rival(NamedTuple):
    """One candidate for a position. None marks a value that is not known."""

    id: int
    piece: bytes
    probability: float
    rank: int | None
    logit: float | None
    cumulative: float | None
    chance: float | None = None  # This is the probability under the sampler.
    stage: Stage | None = None
    approximate: bool = False  # It was computed again, and the run may have had a slightly different value.


def recorded(token: Token, alone: bool = False) -> list[Rival]:
    """Returns the rivals in the distribution that the token was picked from, or else under the model `alone`."""
    _, distribution, choice = token.own if alone else token.odds
    approximate = token.rescored and not token.exact and distribution is token.distribution
    return rivals_in(distribution, choice, token.branch.pieces, approximate) if distribution else []


def rivals_in(
    distribution: Distribution, choice: Choice | None, pieces: Pieces, approximate: bool = False
) -> list[Rival]:
    """Returns the model's likeliest tokens, then any others that the sampler favoured or chose."""
    total = distribution.log_total
    chances: dict[int, float | None] = {}
    stages: dict[int, Stage] = {}
    others: dict[int, float] = {}
    if choice:
        stages = {token_id: stage for stage, ids in choice.removed.items() for token_id in ids}
        chances = dict(zip(distribution.ids, choice.sampler_probs, strict=False))
        if shaped := choice.shaped:
            chances.update(zip(shaped.ids, shaped.sampler_probs, strict=True))
            others = dict(zip(shaped.ids, shaped.logprobs, strict=True))
        chances[choice.token], others[choice.token] = choice.sampler_prob, choice.logprob

    def rival(token_id: int, logprob: float, rank: int | None, cumulative: float | None) -> Rival:
        # A recorded probability of 0 may only have been too small for single precision.
        logit = None if total is None or (logprob == -math.inf and cumulative) else total + logprob
        odds = chances.get(token_id), stages.get(token_id)
        probability = probability_of(logprob)
        return Rival(token_id, pieces[token_id], probability, rank, logit, cumulative, *odds, approximate)

    leading = zip(distribution.ids, distribution.probs, itertools.accumulate(distribution.probs), strict=True)
    found = [rival(each, logarithm(p), rank, min(mass, 1)) for rank, (each, p, mass) in enumerate(leading, 1)]
    for token_id in sorted(others.keys() - set(distribution.ids), key=lambda token_id: -others[token_id]):
        rank = choice.rank if choice and token_id == choice.token else None
        found.append(rival(token_id, others[token_id], rank, None))
    return found


class Ranking:
    """The model's distribution over its whole vocabulary. The arrays are in the order of rank."""

    def __init__(self, logits: bytes, pieces: list[bytes]) -> None:
        values = np.frombuffer(logits, np.float32).astype(np.float64)
        self.pieces = pieces
        self.exact = False  # It is set if the run had the very same logits.
        self.ids = np.argsort(-values, kind="stable")
        self.places = np.argsort(self.ids)  # This maps a token's id to its index in the arrays.
        self.logits: Values = values[self.ids]
        shifted = self.logits - self.logits[0]
        self.logprobs: Values = shifted - np.log(np.exp(shifted).sum())
        self.cumulative: Values = np.exp(self.logprobs).cumsum().clip(max=1)

    def rival(self, token_id: int) -> Rival:
        place = self.places.item(token_id)
        values = self.logits.item(place), self.cumulative.item(place)
        probability = probability_of(self.logprobs.item(place))
        return Rival(
            token_id, self.pieces[token_id], probability, place + 1, *values, approximate=not self.exact
        )

    def deviation(self, token: Token) -> float | None:
        """Returns the largest difference between a recorded probability and the recomputed one."""
        if not (distribution := token.distribution) or token.rescored:
            return None
        return float(np.abs(np.exp(self.logprobs[self.places[distribution.ids]]) - distribution.probs).max())

    def matches(self, record: Distribution) -> bool:
        """Returns whether each recorded probability is the recomputed one, as far as single precision tells."""
        return np.allclose(np.exp(self.logprobs[self.places[record.ids]]), record.probs, 1e-4, 1e-30)


class Finder:
    """Finds tokens by their text, by the marks that stand for it, or as `#id`."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._texts = [label(piece).casefold() for piece in pieces]

    def find(self, query: str, ranking: Ranking) -> tuple[list[int], int]:
        """Returns the best matches and the count of all. Whole words come first, then the likeliest."""
        wanted = label(query.encode(errors="replace")).casefold()
        ids = [token_id for token_id, text in enumerate(self._texts) if wanted in text]
        places, whole = ranking.places.tolist(), (wanted, "·" + wanted)
        ids.sort(key=lambda token_id: (self._texts[token_id] not in whole, places[token_id]))
        digits = query[1:]
        if query[0] == "#" and digits.isdecimal() and len(digits) < 10 and int(digits) < len(self._texts):
            ids.insert(0, int(digits))
        return list(dict.fromkeys(ids[:MOST_MATCHES])), len(ids)


def token_named(name: str, pieces: list[bytes]) -> int:
    """Returns the id of a token, given as `#id`, exact text or displayed text. Raises ValueError."""
    if name[:1] == "#" and name[1:].isdecimal() and len(name) < 10:
        if int(name[1:]) >= len(pieces):
            raise ValueError(f"There is no token {name}: the vocabulary has {len(pieces):,}.")
        return int(name[1:])
    for text in (name, name.replace("·", " ").replace("↵", "\n")):
        if text and (piece := text.encode(errors="replace")) in pieces:
            return pieces.index(piece)
    raise ValueError(f"No single token is {name!r}. Most words begin with a space.")


class Sifting:
    """Applies a sampler's temperature and filters to log-probabilities that are in falling order.

    Top-n-sigma leaves `within` tokens. XTC applies only if `xtc` is set, because it depends on chance.
    """

    def __init__(self, logprobs: Values, sampler: Sampler, within: int = 0, xtc: bool = False) -> None:
        self._ends: list[tuple[int, Stage]] = []  # This lists how many tokens each filter leaves.
        greedy = sampler.temperature < GREEDY_BELOW
        weights = np.ones(1) if greedy else np.exp((logprobs - logprobs[0]) / sampler.temperature)
        if greedy:
            self._ends.append((1, "greedy"))
        if within:
            weights = self._cut(weights, within, "top-n-sigma")
        if sampler.top_k:
            weights = self._cut(weights, sampler.top_k, "top-k")
        if sampler.top_p < 1:
            reached = weights.cumsum().searchsorted(sampler.top_p * weights.sum())
            weights = self._cut(weights, int(reached) + 1, "top-p")
        if sampler.min_p > 0:
            weights = self._cut(weights, int(np.count_nonzero(weights >= sampler.min_p)), "min-p")
        self._atypical = np.zeros(len(weights), bool)
        if sampler.typical_p < 1:
            shares = weights / weights.sum()
            surprises = -np.log(shares.clip(min=1e-300))
            order = np.abs(surprises - shares @ surprises).argsort()
            self._atypical[order[shares[order].cumsum().searchsorted(sampler.typical_p) + 1 :]] = True
            weights = np.where(self._atypical, 0, weights)
        self._excluded = np.zeros(len(weights), bool)
        if xtc and sampler.xtc:
            reaching = (weights >= sampler.xtc.threshold * weights.sum()) & (weights > 0)
            self._excluded[np.flatnonzero(reaching)[:-1]] = True
            weights = np.where(self._excluded, 0, weights)
        self.chances: Values = weights / weights.sum()
        self.count = len(weights) - int(self._atypical.sum() + self._excluded.sum())

    def odds(self, place: int) -> Odds:
        if place < len(self.chances):
            if self._excluded[place]:
                return 0.0, "xtc"
            return self.chances.item(place), "typical-p" if self._atypical[place] else None
        return 0.0, next(stage for end, stage in self._ends if place >= end)

    def _cut(self, weights: Values, count: int, stage: Stage) -> Values:
        self._ends.append((count, stage))
        return weights[:count]


class Preview:
    """Applies other sampler settings to what is known of a distribution. Penalties and constraints stay."""

    def __init__(self, token: Token, ranking: Ranking | None, sampler: Sampler) -> None:
        shaped = token.choice and token.choice.shaped
        self._ranking = None if shaped else ranking
        self._places: dict[int, int] = {}
        self.known_mass = None  # If the preview is approximate, this is the mass of the known tokens.
        removed = token.choice.removed if token.choice else {}
        if self._ranking:
            logprobs = self._ranking.logprobs
        else:
            assert token.distribution
            known = shaped or token.distribution
            self._places = {token_id: place for place, token_id in enumerate(known.ids)}
            logprobs = np.array(list(map(logarithm, known.probs)))
            all_known = shaped and shaped.allowed == len(known.ids)
            if not (all_known or 0 < sampler.top_k <= len(known.ids) or sampler.temperature < GREEDY_BELOW):
                self.known_mass = min(sum(known.probs), 1)
        within = min(
            (self._places.get(each, len(logprobs)) for each in removed.get("top-n-sigma", [])), default=0
        )
        if ranking and sampler.top_n_sigma:
            spread = ranking.logits[np.isfinite(ranking.logits)].std()
            within = int(np.count_nonzero(logprobs >= logprobs[0] - sampler.top_n_sigma * spread))
        xtc = "xtc" in removed or bool(sampler.xtc and sampler.xtc.probability == 1)
        self.sifting = Sifting(logprobs, sampler, within, xtc)

    def apply(self, rival: Rival) -> Rival:
        if rival.stage in ("mask", "grammar"):
            return rival
        place = self._ranking.places.item(rival.id) if self._ranking else self._places.get(rival.id)
        chance, stage = (None, None) if place is None else self.sifting.odds(place)
        return rival._replace(chance=chance, stage=stage)


def describe(sampler: Sampler) -> str:
    off = Sampler()

    def changed(*names: str) -> list[str]:
        values = [(name, value) for name in names if (value := getattr(sampler, name)) != getattr(off, name)]
        return [f"{name.removesuffix('_penalty').replace('_', '-')} {value:g}" for name, value in values]

    penalties = changed("repetition_penalty", "frequency_penalty", "presence_penalty")
    parts = ["bias"] * bool(sampler.biased) + penalties
    parts += [f"DRY {sampler.dry.multiplier:g}"] if sampler.dry else []
    parts += [sampler.constraint.replace("_", " ")] if sampler.constraint else []
    if not sampler.temperature:
        return ", ".join([*parts, "greedy"])
    parts += [f"T {sampler.temperature:g}", *changed("top_n_sigma", "top_k", "top_p", "min_p", "typical_p")]
    parts += [f"XTC {sampler.xtc.probability:g} from {sampler.xtc.threshold:g}"] if sampler.xtc else []
    return ", ".join(parts)
