"""Runs inside a guest. It spoils a sound program's host calls, and repeats earlier ones out of turn."""

import json
import random

INTEGERS = [0, 1, 2, 3, 15, 16, 17, 255, 256, 257, 319, 320, 4096, 65_536, 2**31 - 1]
IN_JSON = [-1, -(2**31), 2**31, 2**32, 2**63, 2**64, 10**30, 0.5, 1e308, None, True, "", "\ud800", [], {}]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-45, 1e-30, 1e30, 3e38, float("inf"), float("-inf"), float("nan")]
TEXTS = ["", " ", "\0", "e", "../e", "{{ x }}", "<s>", "田" * 2000, "[" * 5000, "null", "AAAA", "system"]


def spoiled(rng, value, in_json=False):
    """Of the same type, since another would end the guest before the engine saw it."""
    if in_json and rng.random() < 0.2:
        return rng.choice(IN_JSON)
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, abs(value - 1), rng.choice(INTEGERS), 2**32 - 1 if value else 2])
        case float():
            return rng.choice(FLOATS)
        case str() if value[:2] in ('{"', "[[", "[{") and rng.random() < 0.9:
            return json.dumps(spoiled(rng, json.loads(value), True))
        case str():
            return rng.choice([*TEXTS, value[:-1], value * 2])
        case bytes() if value:
            at = rng.randrange(min(len(value), 600))
            return rng.choice([value[:at], value[:at] + rng.randbytes(1) + value[at + 1 :]])
        case list() if not value or rng.random() < 0.5:
            return rng.choice([[], value[1:], value[::-1], value * 2, value * 17, value[:1] * 300])
        case list() | tuple() if value:
            at = rng.randrange(len(value))
            return type(value)([*value[:at], spoiled(rng, value[at], in_json), *value[at + 1 :]])
        case dict() if value:
            key = rng.choice(list(value))
            return {**value, key: spoiled(rng, value[key], in_json)}
    return value


def meddle(modules, seed, length):
    """It begins somewhere within `length` calls. Seed 0 leaves them alone. Returns the list of calls."""
    rng, calls = random.Random(seed), []
    onset = rng.randrange(length) if seed else float("inf")
    rate = rng.choice([0.03, 0.1, 0.4])

    def wrapped(function):
        def call(*arguments):
            calls.append((function, arguments))
            while len(calls) > onset and rng.random() < rate:
                other, given = rng.choice(calls[-rng.choice([1, 5, 30, len(calls)]) :])
                try:  # noqa: SIM105
                    other(*(spoiled(rng, given) if rng.random() < 0.7 else given))
                except Exception:
                    pass
            if len(calls) > onset and rng.random() < rate / 4:
                arguments = spoiled(rng, arguments)
            return function(*arguments)

        return call

    for module in modules:
        owners = [module, *(each for each in vars(module).values() if hasattr(each, "__enter__"))]
        for owner in owners:
            for name, item in list(vars(owner).items()):
                if name[0] != "_" and type(item) is type(meddle) and item.__module__ == module.__name__:
                    setattr(owner, name, wrapped(item))
    return calls
