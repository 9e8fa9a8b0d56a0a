"""Checks the sampler settings that a guest sends. Unlike `sampler`, it needs no torch."""

import math

from engine.protocol.values import Sampler, Xtc

RawSampler = tuple[float, int, float, float, float, float, float, float]  # `runner.wit` names the numbers.


def checked_sampler(settings: RawSampler) -> Sampler:
    """The SDK has checked all this, but a guest can go round the SDK."""
    temperature, top_k, top_p, min_p, typical_p, sigmas, probability, threshold = settings
    bounded = all(0 <= share <= 1 for share in (top_p, min_p, typical_p, probability, threshold))
    if not (bounded and all(0 <= number < math.inf for number in (temperature, top_k, sigmas))):
        raise ValueError(f"the sampler {settings} is out of range")
    xtc = Xtc(probability, threshold) if probability else None
    return Sampler(temperature, top_k, top_p, min_p, typical_p, top_n_sigma=sigmas, xtc=xtc)


def mass_temperature(sampler: Sampler) -> float:
    """Returns the temperature at which a draw needs the weight of the whole vocabulary, or 0 if it needs none."""
    return 0 if sampler.top_k or (sampler.min_p and sampler.top_p >= 1) else sampler.temperature
