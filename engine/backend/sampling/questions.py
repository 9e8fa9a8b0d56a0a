"""What a pass asks of one row of logits, and what it gets. Apart from `sampling`, which imports torch."""

from typing import NamedTuple

from engine.protocol.values import Choice, Distribution, Sampler

Top = tuple[list[int], list[float]]  # the likeliest ids and their probabilities


class Questions(NamedTuple):
    draws: dict[Sampler, list[float]]  # a uniform number for each draw
    tops: set[tuple[float, int]]  # temperature and length


class Answers(NamedTuple):
    distribution: Distribution  # the model's own
    choices: dict[Sampler, list[Choice]]
    tops: dict[tuple[float, int], Top]
