"""Formats, orders and filters the cells of the results table."""

import json
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

Test = Callable[[Mapping[str, Any]], bool]

_TERM = re.compile(r'(?:(?:"([^"]*)"|([^\s"<>=!]+))\s*(<=|>=|!=|==?|<|>)\s*)?(?:"([^"]*)"?|(\S+))')
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def text_of(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def brief(value: Any) -> str:
    """Returns a cell's short text. A float keeps five significant digits, or all before its point."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"
    return text_of(value)


def range_text(low: float, high: float) -> str:
    """Returns an interval's text. Its ends have the places that give its width two significant digits."""
    if not 1e-6 < high - low < 1e15:
        return f"{brief(low)} to {brief(high)}"
    places = max(1 - math.floor(math.log10(high - low)), 0)
    return f"{low:z.{places}f} to {high:z.{places}f}"


def number_of(value: Any) -> float | None:
    """Returns a cell's finite number. True counts as 1, and so does "1", because CSV cells are text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def order_of(value: Any) -> tuple[int, float | str]:
    """Returns a sort key that puts numbers first, then text, then empty cells."""
    if (number := number_of(value)) is not None:
        return 0, number
    return (1, text.casefold()) if (text := text_of(value)) else (2, "")


def _comparison(name: str, sign: str, word: str) -> Test:
    wanted = order_of({"true": True, "false": False}.get(word.casefold(), word))
    if sign in _ORDERS:
        return lambda row: (found := order_of(row.get(name)))[0] == wanted[0] and _ORDERS[sign](found, wanted)
    return lambda row: (order_of(row.get(name)) == wanted) != (sign == "!=")


def _search(word: str) -> Test:
    word = word.casefold()
    return lambda row: any(
        word in (each if isinstance(each, str) else text_of(each)).casefold() for each in row.values()
    )


def parse_filter(text: str, columns: Collection[str]) -> list[Test]:
    """Returns a test for each term. A term such as `score>0.5` compares a column; others search cells."""
    tests = []
    for term in _TERM.finditer(text):
        name, word = term[1] or term[2], term[4] or term[5] or ""
        if name in columns:
            tests.append(_comparison(name, term[3], word))
        else:
            tests.append(_search(term[0] if term[3] else word))
    return tests
