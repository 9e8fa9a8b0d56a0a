"""Tracks the distributions that a guest combines from logits, and the tokens picked from them."""

from collections.abc import Callable
from typing import NamedTuple

from engine.protocol import events
from engine.protocol.values import RECORDED, Distribution
from workbench.state.tokens.branches import Branch, Combination, Pieces, Reading, Token
from workbench.state.tokens.rivals import Rival, rivals_in

_OPERANDS_BEST = 3  # This many of each operand's top tokens are listed, even if the result lacks them.


class Share(NamedTuple):
    """A probability. If it is not `exact`, it was not recorded and `value` is an upper bound."""

    value: float
    exact: bool = True


class Contender(NamedTuple):
    """A token's probability in the result and in each operand. `rival` is set if the result recorded it."""

    id: int
    piece: bytes
    rival: Rival | None
    combined: Share
    operands: list[Share]


def contenders(combination: Combination, pieces: Pieces) -> list[Contender]:
    """Returns the result's likeliest tokens, and then those that an operand would have preferred."""
    rivals = {rival.id: rival for rival in rivals_in(combination.distribution, combination.choice, pieces)}
    best = [token for operand in combination.operands for token in operand.distribution.ids[:_OPERANDS_BEST]]
    result = combination.distribution
    combined = _shares(result, {token: rival.probability for token, rival in rivals.items()})
    shares = [
        _shares(operand.distribution, dict(zip(result.ids, operand.probs, strict=True)))
        for operand in combination.operands
    ]
    return [
        Contender(token, pieces[token], rivals.get(token), combined(token), [each(token) for each in shares])
        for token in dict.fromkeys([*rivals, *best])
    ]


def _shares(distribution: Distribution, more: dict[int, float]) -> Callable[[int], Share]:
    known = dict(zip(distribution.ids, distribution.probs, strict=True)) | more
    rest = Share(distribution.probs[-1], False) if len(distribution.ids) >= RECORDED else Share(0.0)
    return lambda token: Share(known[token]) if token in known else rest


class _Offer(NamedTuple):
    """A combination from which a token may still be appended, with the readings of its operands."""

    combination: Combination
    readings: dict[tuple[Branch, Token], Reading]  # The key is a context and its last token at the time.
    moment: int | None


class Combinations:
    """Matches an appended token to its combination by place and id, since no event links the two."""

    def __init__(self) -> None:
        self._reads: list[tuple[events.DistributionRead, Reading]] = []  # All are of the latest moment.
        # The keys are an operand's last token, and then the id of the drawn token, if any.
        self._after: dict[Token, dict[int | None, _Offer]] = {}
        self._drawn: dict[int | None, _Offer] = {}  # This is each task's draw, until it submits another pass.

    def read(self, event: events.DistributionRead, reading: Reading, tip: Token | None) -> None:
        """Notes a reading. A guest that picks by itself is assumed to pick from its latest reading."""
        if tip in self._after:
            self._after[tip].pop(None, None)
        if self._reads and self._reads[0][0].moment != event.moment:
            self._reads.clear()
        self._reads.append((event, reading))

    def combine(self, event: events.LogitsCombined, branches: list[Branch | None]) -> None:
        combination = Combination(event.formula, event.distribution, event.operands, event.choice, branches)
        offer = _Offer(combination, {}, event.moment)
        for operand, branch in zip(event.operands, branches, strict=True):
            if branch and (tip := branch.at(operand.length - 1)):
                self._after.setdefault(tip, {})[event.choice.token if event.choice else None] = offer
                for read, reading in self._reads:
                    if (read.context, read.distribution) == (operand.context, operand.distribution):
                        offer.readings[branch, tip] = reading
        if event.choice:
            self._drawn[event.task] = offer

    def go_on(self, task: int | None) -> None:
        self._drawn.pop(task, None)

    def claim(self, token: Token, event: events.TokensAdded) -> None:
        """Links a token that the guest has just appended to the combination that it came from, if any."""
        if not (before := token.previous) or not (offer := self._offer(token, before, event)):
            return
        combination, choice = offer.combination, offer.combination.choice
        inherited = (reading for (_, tip), reading in offer.readings.items() if tip is before)
        if reading := offer.readings.get((token.branch, before)) or next(inherited, None):
            token.note_pick(reading, choice if combination.is_plain else None)
        if not combination.is_plain:
            token.combination, token.kind, token.moment = combination, "generated", offer.moment
            token.add_up()

    def _offer(self, token: Token, before: Token, event: events.TokensAdded) -> _Offer | None:
        offers = self._after.get(before, {})
        # A context that is no operand can get the token too, but only straight from the draw.
        fresh = self._drawn.get(event.task) if len(event.tokens) == 1 else None
        if fresh and fresh.combination.choice and fresh.combination.choice.token == token.id:
            return fresh if fresh.combination is not before.combination else None
        return offers.get(token.id) or offers.get(None)
