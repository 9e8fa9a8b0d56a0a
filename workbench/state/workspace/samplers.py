"""Defines the sampler settings that the window offers, and turns them into arguments of `generate`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# These are the settings that the user has changed, by their names in `generate`. The others follow the model.
Chosen = dict[str, int | float | list[str]]


class Control(NamedTuple):
    """One number of the form. It is whole if its `step` is."""

    label: str
    tip: str
    low: float
    high: float
    step: float
    off: float | None  # With this value, the setting does nothing.
    needs: str | None = None  # The setting has an effect only while this other one is on.


CONTROLS = {
    "max_tokens": Control("Most tokens", "The text is cut off after so many tokens", 1, 1_000_000, 1, None),
    "temperature": Control("Temperature", "0 always takes the likeliest token", 0, 10, 0.1, None),
    "top_k": Control("Top-k", "Keeps so many of the likeliest tokens", 0, 1_000_000, 1, 0),
    "top_p": Control("Top-p", "Keeps the likeliest tokens up to this total probability", 0.001, 1, 0.05, 1),
    "min_p": Control("Min-p", "Drops tokens below this share of the best one's probability", 0, 1, 0.01, 0),
    "repetition_penalty": Control(
        "Repetition penalty", "Above 1, it weakens tokens that the context holds", 0.01, 10, 0.05, 1
    ),
    "seed": Control("Seed", "The same seed gives the same text", 0, 2**31 - 1, 1, 0),
    "typical_p": Control("Typical-p", "Keeps the most typical tokens up to this total", 0.001, 1, 0.05, 1),
    "top_n_sigma": Control(
        "Top-n-sigma", "Keeps logits within so many standard deviations of the best", 0, 20, 0.1, 0
    ),
    "frequency_penalty": Control(
        "Frequency penalty", "Lowers a token's logit for each earlier draw of it", -10, 10, 0.1, 0
    ),
    "presence_penalty": Control(
        "Presence penalty", "Lowers a token's logit once it has been drawn", -10, 10, 0.1, 0
    ),
    "dry_multiplier": Control("DRY multiplier", "Weakens tokens that repeat a passage", 0, 10, 0.1, 0),
    "dry_base": Control(
        "DRY base", "The penalty grows by this factor for each token", 1, 10, 0.05, None, "dry_multiplier"
    ),
    "dry_allowed_length": Control(
        "DRY allowed length", "A repeat of so many tokens is free", 1, 1000, 1, None, "dry_multiplier"
    ),
    "xtc_probability": Control("XTC probability", "How often the top choices are dropped", 0, 1, 0.05, 0),
    "xtc_threshold": Control(
        "XTC threshold", "A token this likely is a top choice", 0, 1, 0.01, None, "xtc_probability"
    ),
}
# These hold where the model recommends nothing. Every other setting is then off.
_USUAL = {
    "max_tokens": 2048,
    "temperature": 0.8,
    "top_p": 0.95,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "xtc_threshold": 0.1,
}


def values_of(chosen: Mapping[str, object], recommended: Mapping[str, float]) -> dict[str, float]:
    """Returns the value of every control. It is the user's, or else the model's, or else the usual one."""
    values = {}
    for name, control in CONTROLS.items():
        offers = chosen.get(name), recommended.get(name), _USUAL.get(name), control.off
        value = next(each for each in offers if isinstance(each, int | float))
        value = max(control.low, min(value, control.high))  # A settings file may have been edited.
        values[name] = int(value) if control.step == 1 else float(value)
    return values


def is_on(name: str, values: Mapping[str, float]) -> bool:
    control = CONTROLS[name]
    return is_on(control.needs, values) if control.needs else values[name] != control.off


def stops_of(chosen: Mapping[str, object]) -> list[str]:
    stops = chosen.get("stop")
    return [each for each in stops if each] if isinstance(stops, list) else []


def arguments_of(chosen: Mapping[str, object], recommended: Mapping[str, float]) -> dict[str, Any]:
    """Returns the keyword arguments of `generate`, without those that are off."""
    values, stops = values_of(chosen, recommended), stops_of(chosen)
    arguments: dict[str, Any] = {name: value for name, value in values.items() if is_on(name, values)}
    return arguments | ({"stop": stops} if stops else {})
