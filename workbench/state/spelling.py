"""Formats tokens and numbers for display. Invisible characters in tokens get visible marks."""

import functools
import itertools
import math
import unicodedata

from engine.protocol.events import MessageDropped

_MARKS = {" ": "·", "\n": "↵", "\t": "→", "\r": "␍"}
_UNSEEN = {"Cc", "Cf", "Cn", "Zl", "Zp", "Zs"}


@functools.lru_cache(maxsize=16384)
def spell(piece: bytes) -> tuple[tuple[str, bool], ...]:
    """Splits a token into stretches of text. A flag is set on the marks for invisible characters."""
    characters = map(_visible, piece.decode(errors="surrogateescape"))
    groups = itertools.groupby(characters, key=lambda each: (each[1], each[1] and each[0][0] == "‹"))
    stretches = tuple(("".join(text for text, _ in group), mark) for (mark, _), group in groups)
    return stretches or (("∅", True),)


def completed(earlier: bytes, piece: bytes) -> str:
    """Returns the character whose first bytes end `earlier` and whose last bytes begin `piece`, if any."""
    for count in range(1, 4):
        if earlier[-count : len(earlier) - count + 1] >= b"\xc0":
            character = (earlier[-count:] + piece).decode(errors="replace")[0]
            return "" if character == "\ufffd" or len(character.encode()) <= count else character
    return ""


def label(piece: bytes) -> str:
    return "".join(text for text, _ in spell(piece))


def _visible(character: str) -> tuple[str, bool]:
    if character in _MARKS:
        return _MARKS[character], True
    if "\udc80" <= character <= "\udcff":  # This is one byte of a character that spans tokens.
        return f"‹{ord(character) - 0xDC00:02X}›", True
    if unicodedata.category(character) in _UNSEEN:
        return f"‹U+{ord(character):04X}›", True
    return character, False


def percent(probability: float) -> str:
    value = 100 * probability
    if 0 < value < 0.001:
        return f"{value:.0e}%".replace("e-0", "e-")
    return f"{value:.{3 if 0 < value < 0.1 else 2 if 0 < value < 1 else 1}f}%"


def bits(nats: float) -> float:
    return nats / math.log(2)


def figure(value: float | None, places: int = 2) -> str:
    if value is None or math.isnan(value):
        return ""
    return (f"{value:,.{places}f}" if math.isfinite(value) else "∞" if value > 0 else "-∞").replace("-", "−")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if abs(seconds) >= 1:
        return f"{seconds:,.2f} s" if abs(seconds) < 100 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.1f} ms" if abs(seconds) >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def one_line(text: str) -> str:
    return "".join(" " if each == " " else _visible(each)[0] for each in text[:300])


def dropped(event: MessageDropped) -> str:
    what = counted(event.count, "message") + ("" if event.topic is None else f" on the topic {event.topic!r}")
    why = {
        "no subscriber": "nobody subscribes to it",
        "buffer full": "the run's subscription is full",
        "unread": "never read",
    }
    return f"Dropped {what}: {why[event.reason]}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")
