"""The colours of the light and dark themes, and the scale that tokens are shaded on."""

import functools
from dataclasses import dataclass


@dataclass(frozen=True)
class Colours:
    window: str
    base: str
    border: str
    text: str
    muted: str
    accent: str
    on_accent: str
    selection: str
    error: str
    warning: str
    success: str
    keyword: str
    string: str
    number: str
    likely: str  # People with any kind of colour blindness can tell this blue from the orange of `unlikely`.
    middling: str
    unlikely: str
    paused: str  # It marks a live run that is paused.
    past: str  # It marks a moment in a run's past.
    runs: tuple[str, ...]


LIGHT = Colours(
    window="#f2f3f5",
    base="#ffffff",
    border="#d8dbe0",
    text="#1f2329",
    muted="#666e7a",
    accent="#1f6fd0",
    on_accent="#ffffff",
    selection="#d5e6fb",
    error="#c02c2c",
    warning="#9a5b00",
    success="#1d7a46",
    keyword="#7d3cc0",
    string="#1d7a46",
    number="#a85200",
    likely="#3d8fe8",
    middling="#b46bd0",
    unlikely="#f08a1c",
    paused="#c27c00",
    past="#8448d0",
    runs=("#0072b2", "#c96a00", "#00896a", "#b35c96", "#5b5fc7", "#857a00"),
)
DARK = Colours(
    window="#23262c",
    base="#1a1c21",
    border="#373b44",
    text="#dfe2e8",
    muted="#939aa7",
    accent="#62a8f5",
    on_accent="#0e1622",
    selection="#29436a",
    error="#f58080",
    warning="#eab05c",
    success="#6ccb92",
    keyword="#c79bf2",
    string="#8fd1a0",
    number="#f0b070",
    likely="#4d9bef",
    middling="#b878d8",
    unlikely="#f5962f",
    paused="#f0c050",
    past="#bb92f5",
    runs=("#56b4e9", "#e69f00", "#34c39c", "#dd94c0", "#9b9ff5", "#d8cc48"),
)


def level_colour(colours: Colours, level: float) -> str:
    """Returns a colour between orange, at level 0, and blue, at level 1."""
    return _blend((colours.unlikely, colours.middling, colours.likely), round(level, 2))


def level_opacity(level: float, steep: bool = False) -> float:
    """Returns how strongly a token's background is painted. A `steep` scale makes low levels stand out."""
    return 0.13 + 0.47 * (1 - level) ** 2 if steep else 0.32 - 0.16 * level


@functools.cache
def _blend(stops: tuple[str, str, str], level: float) -> str:
    upper = level > 0.5
    low, high = (bytes.fromhex(stop[1:]) for stop in stops[upper : upper + 2])
    share = min(max(2 * level - upper, 0), 1)
    return "#" + bytes(round(a + (b - a) * share) for a, b in zip(low, high, strict=True)).hex()
