"""Tells whether a template could notice a difference between two values."""

from operator import is_not
from typing import Any

from jinja2 import Undefined

_SCALARS = (str, int, bool, type(None), Undefined)


def is_data(value: Any) -> bool:
    """Returns whether a template is unable to change the value. It can change a namespace or a generator."""
    if type(value) is dict:
        return all(map(is_data, value.items()))
    return all(map(is_data, value)) if type(value) in (list, tuple) else type(value) in _SCALARS


def same(old: Any, new: Any) -> bool:
    """This is stricter than `==`, because `1` and `True`, or two orders of a mapping, print differently.

    What a template can change is made anew in each rendering, and so is never the same.
    """
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is dict:
        return same(list(old.items()), list(new.items()))
    if kind in (list, tuple):
        return len(old) == len(new) == common_start(old, new)
    return kind in _SCALARS and bool(old == new)


def common_start(old: Any, new: Any, known: int = 0) -> int:
    """Returns how many first items of two lists, tuples or ranges are the same. At least `known` of them are."""
    if (kind := type(old)) is not type(new):
        return 0
    shorter = min(len(old), len(new))
    if kind is range:
        return shorter if (old.start, old.step) == (new.start, new.step) else 0
    if known:
        return known + common_start(old[known:], new[known:])
    others = bytes(
        map(is_not, old, new)
    )  # Most items are the very same objects, and Python need not see them.
    index = others.find(1)
    while index >= 0 and same(old[index], new[index]):
        index = others.find(1, index + 1)
    return shorter if index < 0 else index
