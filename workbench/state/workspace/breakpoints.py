"""Holds the user's breakpoints: those on the lines of a changing text, and those on the model."""

import functools
import io
import math
import tokenize
from typing import NamedTuple

from msgspec import Struct, structs

from engine.protocol.debugging import LineBreakpoint, ModelBreakpoint, Trigger
from workbench.state.workspace.documents import moved_line, same_line


class Spot(Struct, frozen=True, omit_defaults=True):
    """A breakpoint on a line. `code` finds the line again if the file changes while the window is closed."""

    line: int
    condition: str = ""
    hits: int = 0
    log: str = ""
    enabled: bool = True
    code: str = ""

    @property
    def terms(self) -> str:
        """The breakpoint's condition, hit count and log message, as text."""
        terms = [f"if {self.condition}"] * bool(self.condition) + [f"from hit {self.hits}"] * (self.hits > 1)
        return ", ".join(terms + [f"logs {self.log}"] * bool(self.log))


class Rule(Struct, frozen=True, omit_defaults=True):
    """A breakpoint on the model. Its `value` is as typed, so an entropy is in bits."""

    trigger: Trigger
    value: str
    enabled: bool = True

    def for_engine(self) -> ModelBreakpoint:
        """Converts the value's unit. Raises ValueError for a bad number; the engine checks the rest."""
        if self.trigger == "entropy":
            bits = _number(self.value.strip().removesuffix("bits").removesuffix("bit"))
            if not 0 <= bits < math.inf:
                raise ValueError(f"{self.value!r} is not an entropy: give a number of bits, such as 3.")
            return ModelBreakpoint("entropy", repr(bits * math.log(2)))
        if self.trigger == "probability" and self.value.strip().endswith("%"):
            percent = _number(self.value.strip()[:-1])
            if not 0 <= percent <= 100:
                raise ValueError(f"{self.value!r} is not a probability: give one from 0% to 100%.")
            return ModelBreakpoint("probability", repr(percent / 100))
        return ModelBreakpoint(self.trigger, self.value)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


class Wording(NamedTuple):
    phrase: str  # The phrase follows "Break when".
    example: str


TRIGGERS: dict[Trigger, Wording] = {
    "text": Wording("the text matches", r"a regular expression: \d{4}"),
    "token": Wording("the token drawn is", "its text, or # and its id"),
    "entropy": Wording("entropy is above", "bits: 3"),
    "probability": Wording("probability is below", "of the chosen token: 0.1 or 10%"),
    "message": Wording("a message matches", "a regular expression"),
    "topic": Wording("a topic matches", "a regular expression"),
    "pages": Wording("pages are more than", "a count"),
    "call": Wording("the host call is", "its name"),
}


@functools.lru_cache(maxsize=16)
def _last_code_line(text: str) -> int:
    """Returns the last line on which something begins that Python could stop at."""
    inert = tokenize.COMMENT, tokenize.ENDMARKER
    try:
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        code = (each for each in tokens if each.type not in inert and each.string.strip(" \t\n\f)]},:"))
        return max((each.start[0] for each in code), default=0)
    except (tokenize.TokenError, SyntaxError, ValueError):  # The text is half typed.
        return text.count("\n") + 1


class Spots:
    """The line breakpoints of one text. Each follows its line through edits, and is deleted with it."""

    def __init__(self) -> None:
        self.by_line: dict[int, Spot] = {}
        self.problems: dict[int, str] = {}  # A line's problem stays until its breakpoint is changed.
        self._text = ""

    def follow(self, text: str) -> bool:
        """Moves the breakpoints to their lines in the new text, and returns whether any has moved."""
        old, self._text = self._text, text
        moves = {line: moved_line(old, text, line) for line in self.by_line}
        if all(line == new for line, new in moves.items()):
            return False
        kept = [(line, new) for line, new in sorted(moves.items(), reverse=True) if new]
        self.by_line = {new: structs.replace(self.by_line[line], line=new) for line, new in kept}
        self.problems = {new: self.problems[line] for line, new in kept if line in self.problems}
        return True

    def put(self, spot: Spot) -> None:
        self.by_line[spot.line] = spot
        self.problems.pop(spot.line, None)

    def remove(self, line: int) -> None:
        self.by_line.pop(line, None)
        self.problems.pop(line, None)

    def listed(self) -> list[Spot]:
        """Returns the breakpoints in line order, each with the code of its line."""
        lines = self._text.split("\n") if self.by_line else []
        spots = sorted(self.by_line.items())
        return [structs.replace(spot, code=lines[line - 1].strip()) for line, spot in spots]

    def restore(self, saved: list[Spot]) -> None:
        lines = [line.strip() for line in self._text.split("\n")] if saved else []
        for spot in saved:
            alike = [number for number, code in enumerate(lines, 1) if code == spot.code]
            line = min(alike, key=lambda number: abs(number - spot.line), default=spot.line)
            if 1 <= line <= len(lines):
                self.put(structs.replace(spot, line=line))

    def obstacle(self, line: int) -> str:
        """Returns why no run can hit the breakpoint on this line, or ""."""
        if not self.by_line[line].enabled:
            return "It is switched off."
        return "There is no code on this line or after it." * (line > _last_code_line(self._text))

    def for_source(self, source: str, module: str = "") -> list[LineBreakpoint]:
        """Returns the enabled breakpoints whose lines exist in `source`, an earlier version of the text."""
        places = ((same_line(self._text, source, line), spot) for line, spot in sorted(self.by_line.items()))
        return [
            LineBreakpoint(line, spot.condition, spot.hits, spot.log, module)
            for line, spot in places
            if line and spot.enabled
        ]

    def missing_from(self, source: str) -> set[int]:
        return {line for line in self.by_line if same_line(self._text, source, line) is None}
