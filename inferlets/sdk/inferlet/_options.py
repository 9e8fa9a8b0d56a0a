"""The arguments of `generate` and `stream`, checked and in the form that the engine takes."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from inferlet import _checks
from inferlet._model import Model

Sampler = tuple[float, int, float, float, float, float, float, float]

CONSTRAINTS = ("regex", "json_schema", "grammar", "choices")
_LARGEST = 1e9
_MOST_LISTED = 32  # The engine finds so many of the likeliest tokens at every draw.
_BREAKERS = ["\n", ":", '"', "*"]


class Options(NamedTuple):
    max_tokens: int | None
    total_tokens: int | None
    sampler: Sampler
    stops: list[str]
    seed: int | None
    rules: dict[str, Any]  # the bias, penalties, mask and grammar
    thinking_budget: int | None
    wishes: str  # the engine's `Wishes` as JSON, or empty
    drafter: Any
    lists_odds: bool
    one_call: bool


def checked_options(model: Model, given: Mapping[str, Any]) -> Options:
    stop, seed, drafter = given["stop"], given["seed"], given["drafter"]
    listed = (
        () if stop is None else stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    )
    stops = [_checks.text("stop", text) for text in listed]
    if "" in stops:
        raise ValueError("stop must not be, or hold, an empty string")
    if not (drafter is None or callable(drafter) or callable(getattr(drafter, "draft", None))):
        raise TypeError(
            f"drafter must be a function or have a draft method, not be a {type(drafter).__name__}"
        )
    most, budget, rules = given["max_tokens"], given["thinking_budget"], _rules(model, given)
    wishes, total = _wishes(given, rules), given["total_tokens"]
    return Options(
        None if most is None else _checks.integer("max_tokens", most),
        None if total is None else _checks.integer("total_tokens", total),
        checked_sampler(given),
        stops,
        None if seed is None else _checks.integer("seed", seed, -(2**63), 2**64 - 1),
        rules,
        None if budget is None else _checks.integer("thinking_budget", budget),
        json.dumps(wishes) if wishes or most is None else "",
        drafter,
        "top_logprobs" in wishes,
        "one_call" in wishes,
    )


def checked_top(name: str, count: Any) -> int:
    return _checks.integer(name, count, 0, _MOST_LISTED)


def _wishes(given: Mapping[str, Any], rules: Mapping[str, Any]) -> dict[str, Any]:
    for name in ("heal", "parallel_tool_calls"):
        if not isinstance(given[name], bool):
            raise TypeError(f"{name} must be True or False, not {type(given[name]).__name__}")
    wishes = _tool_choice(given["tool_choice"])
    if wishes.get("tool_choice") == "required" and "grammar" in rules:
        raise ValueError(f"give only one of {rules['grammar'][0]} and a tool_choice that asks for a call")
    wishes |= {
        "constraint": rules.get("grammar"),
        "has_budget": given["thinking_budget"] is not None,
        "heal": given["heal"],
        "one_call": not given["parallel_tool_calls"],
    }
    wishes = {name: value for name, value in wishes.items() if value}
    if given["top_logprobs"] is not None:
        wishes["top_logprobs"] = checked_top("top_logprobs", given["top_logprobs"])
    return wishes


def _tool_choice(choice: Any) -> dict[str, Any]:
    if choice is None:
        return {}
    if choice in ("auto", "none", "required"):
        return {"tool_choice": choice}
    if isinstance(choice, Mapping):  # This is OpenAI's form, which can also name a tool called "auto".
        function = choice.get("function", choice)
        choice = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(choice, str):
        raise TypeError('tool_choice must be "auto", "none", "required", a name, or a dict with a name')
    return {"tool_choice": "required", "tool_names": [_checks.text("tool_choice", choice)]}


def checked_sampler(given: Mapping[str, Any]) -> Sampler:
    def share(name: str, off: float) -> float:
        return off if given[name] is None else _checks.real(name, given[name], 0, 1)

    sigmas = given["top_n_sigma"]
    top_k = 0 if given["top_k"] is None else _checks.integer("top_k", given["top_k"])
    return (
        _checks.real("temperature", given["temperature"]),
        top_k,
        share("top_p", 1.0),
        share("min_p", 0.0),
        share("typical_p", 1.0),
        0.0 if sigmas is None else _checks.real("top_n_sigma", sigmas, 0, _LARGEST),
        share("xtc_probability", 0.0),
        share("xtc_threshold", 0.1),
    )


def _rules(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    rules = _dry(given)
    for name, low, off in (
        ("repetition_penalty", 1e-9, 1),
        ("frequency_penalty", -_LARGEST, 0),
        ("presence_penalty", -_LARGEST, 0),
    ):
        if given[name] is not None and (value := _checks.real(name, given[name], low, _LARGEST)) != off:
            rules[name] = value
    if (bias := given["logit_bias"]) is not None:
        if not isinstance(bias, Mapping):
            raise TypeError(f"logit_bias must map token ids to numbers, not be a {type(bias).__name__}")
        pairs = list(zip(_checks.tokens("logit_bias", bias, model.vocab_size), bias.values(), strict=True))
        rules["banned"] = [token for token, value in pairs if value == -math.inf]
        rules["bias"] = {
            token: _checks.real("a value of logit_bias", value, -_LARGEST, _LARGEST)
            for token, value in pairs
            if value != -math.inf
        }
    if given["allowed"] is not None:
        rules["allowed"] = _checks.tokens("allowed", given["allowed"], model.vocab_size)
        if not rules["allowed"]:
            raise ValueError("allowed must hold at least one token id")
    if len(kinds := [kind for kind in CONSTRAINTS if given[kind] is not None]) > 1:
        raise ValueError(f"give only one of {' and '.join(kinds)}")
    if kinds:
        rules["grammar"] = kinds[0], _constraint(kinds[0], given[kinds[0]])
    return rules


def _dry(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the rules for DRY, if it is on."""

    def number(name: str, default: float, low: float = 0) -> float:
        return default if given[name] is None else _checks.real(name, given[name], low, _LARGEST)

    length, listed = given["dry_allowed_length"], given["dry_breakers"]
    dry = {
        "multiplier": number("dry_multiplier", 0),
        "base": number("dry_base", 1.75, 1),
        "allowed_length": 2 if length is None else _checks.integer("dry_allowed_length", length, 1),
    }
    listed = _BREAKERS if listed is None else _checks.items("dry_breakers", listed)
    breakers = [_checks.text("a breaker", each) for each in listed]
    if len(breakers) > 100 or not all(0 < len(each) <= 100 for each in breakers):
        raise ValueError("dry_breakers can hold 100 strings, each of 1 to 100 characters")
    return {"dry": dry, "dry_breakers": breakers} if dry["multiplier"] else {}


def _constraint(kind: str, value: Any) -> str:
    if kind == "choices":
        if not (choices := [_checks.text("a choice", each) for each in _checks.items(kind, value)]):
            raise ValueError("choices must hold at least one string")
        return json.dumps(choices)
    if kind == "json_schema" and not isinstance(value, str):
        if not isinstance(value, Mapping):
            raise TypeError(f"json_schema must be a dict or JSON text, not {type(value).__name__}")
        return _checks.as_json(kind, dict(value))
    if kind == "regex" and isinstance(value, re.Pattern):
        if value.flags & re.ASCII:
            raise ValueError("regex cannot have the flag re.ASCII; write [0-9] for \\d, and so on")
        flags = "".join(
            letter
            for letter, flag in zip("imsx", (re.I, re.M, re.S, re.X), strict=True)
            if value.flags & flag
        )
        return f"(?{flags})" * bool(flags) + _checks.text(kind, value.pattern)
    return _checks.text(kind, value)
