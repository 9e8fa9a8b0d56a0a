"""Defines what a pass asks of a row of logits, and the answers. Unlike `sampler`, it needs no torch."""

from typing import NamedTuple

from engine.protocol.values import Choice, Distribution, Sampler

Top = tuple[list[int], list[float]]  # the likeliest ids and their probabilities


class Questions(NamedTuple):
    draws: dict[Sampler, list[float]]  # Each draw has one uniform number.
    tops: set[tuple[float, int]]  # Each is a temperature, and how many tokens to list.


class Answers(NamedTuple):
    distribution: Distribution  # This is the model's own, before any mask or temperature.
    choices: dict[Sampler, list[Choice]]
    tops: dict[tuple[float, int], Top]
