"""Puts a row of tokens in reading order, by the main rules of Unicode's bidirectional algorithm."""

import functools
import itertools
import unicodedata

Stretches = tuple[tuple[str, bool], ...]  # A token's texts. A flag is set on a mark for something invisible.

_CLASSES = {"L": "L", "R": "R", "AL": "R", "EN": "digit", "AN": "digit"}


@functools.lru_cache(16384)
def _direction(parts: Stretches) -> str:
    classes = (unicodedata.bidirectional(each) for text, mark in parts if not mark for each in text)
    found = next(filter(None, map(_CLASSES.get, classes)), None)
    return found or ("unfinished" if parts[-1][1] and parts[-1][0].endswith("›") else "neutral")


def visual_order(row: list[Stretches]) -> list[tuple[int, bool]]:
    """The tokens' indices from left to right, and whether each reads from the right."""
    kinds = list(map(_direction, row))
    if "R" not in kinds:
        return [(index, False) for index in range(len(row))]
    for index in reversed(range(len(kinds) - 1)):
        if kinds[index] == "unfinished":  # the first bytes of a character go with its last
            kinds[index] = kinds[index + 1]
    levels, strong = [], (base := "L" if "L" in kinds else "R")
    for index, kind in enumerate(kinds):
        strong = kind if kind in ("L", "R") else strong
        following = next((each for each in kinds[index:] if each in ("L", "R", "digit")), base)
        levels.append(0 if strong == "L" or following == "L" else 2 if kind == "digit" else 1)
    order = list(range(len(row)))
    for level in (2, 1):
        runs = itertools.groupby(order, lambda index: levels[index] >= level)  # noqa: B023
        order = [index for turned, run in runs for index in list(run)[:: -1 if turned else 1]]
    return [(index, levels[index] == 1) for index in order]
