"""Defines the sampler defaults that a model's makers can recommend, and the values that make sense."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

GGUF_PREFIX = "general.sampling."


class _Default(NamedTuple):
    key: str  # In a GGUF file, this follows `GGUF_PREFIX`.
    low: float
    high: float
    kind: type[float] = float


# Each name is an argument of `generate`, and also a key of `generation_config.json`.
DEFAULTS = {
    "temperature": _Default("temp", 0, 10),
    "top_k": _Default("top_k", 0, 1_000_000, int),
    "top_p": _Default("top_p", 0.001, 1),
    "min_p": _Default("min_p", 0, 1),
    "repetition_penalty": _Default("penalty_repeat", 0.01, 10),
    "xtc_probability": _Default("xtc_probability", 0, 1),
    "xtc_threshold": _Default("xtc_threshold", 0, 1),
}


def sensible(given: Mapping[str, object]) -> dict[str, float]:
    """Returns the known defaults in `given` that are numbers of the right kind and range."""
    found = {}
    for name, (_, low, high, kind) in DEFAULTS.items():
        value = given.get(name)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if low <= value <= high and kind(value) == value:
            found[name] = kind(value)
    return found


def read_recommended(metadata: Callable[[str], str]) -> dict[str, float]:
    """`metadata` returns the value of a GGUF key as text, which is empty if the key is missing."""
    numbers = {}
    for name, default in DEFAULTS.items():
        with suppress(ValueError):
            numbers[name] = float(metadata(GGUF_PREFIX + default.key))
    return sensible(numbers)
