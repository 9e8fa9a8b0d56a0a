"""Measures how the cost of parsing a turn grows with its length. Exits 1 if it grows faster than the text.

    python -m benchmarks.turn_parsing

A long argument is fed four characters at a time, as tokens would bring it. Hostile turns are a sample call
that is cut at some point, and goes on with one fragment over and over.
"""

import sys
import time
from functools import partial

from engine.backend.text.turns import TurnFormat, format_of
from tests.engine.backend.turns.forms import FORMS, TOOLS

_MOST_GROWTH = 2.5  # A quadratic cost would give 10 for the hostile turns, and more for the streamed ones.
_FRAGMENTS = (
    " ",
    "a",
    '"',
    '\\"',
    "'",
    "[",
    "{a",
    ", ",
    "<",
    "```",
    '<|"|>',
    "</parameter>",
    "</arg_value> ",
)


def _per_token(turns: TurnFormat, tokens: int) -> float:
    code = "x = 1 < 2\n  " * (tokens // 3)
    text = turns.write_calls([{"name": "fs.write-file", "arguments": {"code": code}}])
    parser, start = turns.parser("", TOOLS), time.process_time()
    for at in range(0, len(text), 4):
        parser.feed(text[at : at + 4])
    parser.finish()
    return (time.process_time() - start) / (len(text) / 4)


def _per_character(turns: TurnFormat, head: str, fragment: str, tail: str, length: int) -> float:
    text, start = head + fragment * (length // len(fragment)) + tail, time.process_time()
    turns.parse("", text, TOOLS)
    return (time.process_time() - start) / length


def main() -> int:
    print("form\tµs a token at 1,000\tat 50,000\tworst hostile µs a character at 2,000\tits like at 20,000")
    is_linear = True
    for name, form in FORMS.items():
        turns, text = format_of(form.signs, None), form.text
        turns.parse("", text, TOOLS)
        short, long = _per_token(turns, 1000), _per_token(turns, 50_000)
        hostile = [
            partial(_per_character, turns, text[:cut], fragment, text[cut:])
            for cut in range(0, len(text), 17)
            for fragment in _FRAGMENTS
        ]
        small, worst = max(((each(2000), each) for each in hostile), key=lambda pair: pair[0])
        large = worst(20_000)
        print(name, *(f"{each * 1e6:.0f}" for each in (short, long, small, large)), sep="\t", flush=True)
        is_linear &= long < short * _MOST_GROWTH and large < small * _MOST_GROWTH
    return int(not is_linear)


if __name__ == "__main__":
    sys.exit(main())
