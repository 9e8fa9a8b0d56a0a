"""Finds fonts for a figure's text, and measures it. A character that no font has is spelled out."""

import functools
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import regex
from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path

SANS, MONO = "DejaVu Sans", "DejaVu Sans Mono"  # matplotlib comes with these.
LINE = 1.3  # A line of a title is this many font sizes high.

_UNSEEN = {"Cc", "Cs", "Cn", "Co", "Zl", "Zp"}
_LONGEST_LABEL = 28


@functools.cache
def _installed() -> dict[str, str]:
    """Returns the file of each family's regular font. matplotlib's own list lacks fonts that are newer."""
    manager = font_manager.fontManager
    for path in set(font_manager.findSystemFonts()) - {each.fname for each in manager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):
            manager.addfont(path)
    # The fonts for TeX put their symbols at the codes of other characters, and Last Resort has only boxes.
    usable = (each for each in manager.ttflist if not each.name.startswith(("cm", "STIX", "Last", ".")))
    ranked = sorted(usable, key=lambda each: (each.name != SANS, "Sans" not in each.name, each.name))
    return {each.name: each.fname for each in ranked if each.style == "normal" and each.weight == 400}


def _covered(path: str, characters: set[str]) -> set[str]:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return set()
    return {each for each in characters if font.scalable and font.get_char_index(ord(each))}


class Fonts:
    """The fonts that some characters need beside the usual one."""

    def __init__(self, characters: set[str]) -> None:
        wanted = {each for each in characters if unicodedata.category(each) not in _UNSEEN}
        missing = wanted - _covered(font_manager.findfont(SANS), wanted)
        self.others: dict[str, str] = {}
        for name, path in _installed().items() if missing else ():
            if missing and "Color" not in name and (found := _covered(path, missing)):
                self.others[name], missing = path, missing - found
        lacking = (characters - wanted | missing) - {"\n"}
        self._spellings = {ord(each): f"‹U+{ord(each):04X}›" for each in lacking} | {9: "    "}

    @property
    def truetype(self) -> bool:
        return all(Path(path).suffix.lower() == ".ttf" for path in self.others.values())

    def families(self, mono: bool = False) -> list[str]:
        return [*[MONO] * mono, SANS, *self.others]

    def spelled(self, text: str) -> str:
        return text.translate(self._spellings)


class Lettering:
    """Measures text of one size, in points."""

    def __init__(self, fonts: Fonts, size: float) -> None:
        self.fonts, self.size = fonts, size
        self._widths: dict[tuple[str, bool], float] = {}

    def font(self, mono: bool = False, scale: float = 1) -> FontProperties:
        return FontProperties(family=self.fonts.families(mono), size=self.size * scale)

    def width(self, text: str, mono: bool = False) -> float:
        if mono and text.isascii() and len(text) != 1:
            return len(text) * self.width("|", mono)
        if (text, mono) not in self._widths:
            # Bars on both sides make spaces and side bearings count.
            self._widths[text, mono] = self._extent(f"|{text}|", mono) - self._extent("||", mono)
        return self._widths[text, mono]

    def _extent(self, text: str, mono: bool) -> float:
        return text_to_path.get_text_width_height_descent(text, self.font(mono), False)[0]

    def wrapped(self, text: str, room: float) -> list[str]:
        lines = [""]
        for word in text.split():
            for part in cut(word, room, self.width):
                if lines[-1] and self.width(f"{lines[-1]} {part}") > room:
                    lines.append("")
                lines[-1] = f"{lines[-1]} {part}".lstrip()
        return lines if lines[0] else []

    def label(self, text: str, room: float | None = None, mono: bool = False) -> str:
        """Returns one line that fits `room`. A longer text loses its middle, since names often differ at an end."""
        whole = text = text.replace("\n", "↵")
        room = _LONGEST_LABEL * self.size / 2 if room is None else room
        keep = min(len(whole), 200)
        while keep > 2 and (len(text) > 200 or self.width(text, mono) > room):
            keep -= 1 + keep // 16
            text = f"{whole[: keep - keep // 3]}…{whole[len(whole) - keep // 3 :]}"
        return text


def cut(text: str, room: float, width: Callable[[str], float]) -> list[str]:
    """Divides a text that is wider than `room` between its characters."""
    if len(text) < 200 and width(text) <= room:
        return [text]
    parts, used = [""], 0.0
    for character in regex.findall(r"\X", text):
        if used and used + width(character) > room:
            parts.append("")
            used = 0
        parts[-1] += character
        used += width(character)
    return parts
