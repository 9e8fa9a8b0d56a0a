"""Runs our side and its rivals in interleaved rounds, and reports the ratios of their times."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median, quantiles
from typing import NamedTuple

SETTLE_SECONDS = 0.05  # lets the other side's threads stop spinning
HEADER = "| Work | Against | Ours | Theirs | Ratio | Middle half | Target |\n|---|---|---|---|---|---|---|"
_TRIALS = 2  # the first warms up


class Lap(NamedTuple):
    seconds: float
    work: object = None  # what was done; it must equal the other sides'


Side = Callable[[int], Lap]  # from the round's number


class Target(NamedTuple):
    """On our time as a multiple of theirs, or with `speed`, on the inverse."""

    ratio: float | None
    speed: bool = False

    def is_met(self, ratio: float) -> bool:
        return self.ratio is None or (ratio >= self.ratio if self.speed else ratio <= self.ratio)


class Rival(NamedTuple):
    name: str
    settings: Mapping[str, Side]  # a trial picks the quickest
    target: Target


class Standing(NamedTuple):
    work: str
    rival: str
    ours: list[float]
    theirs: list[float]
    target: Target

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.target.speed else ours / theirs for ours, theirs in pairs]

    @property
    def quartiles(self) -> list[float]:
        return quantiles(self.ratios, method="inclusive")

    @property
    def met(self) -> bool:
        return self.target.is_met(median(self.ratios))

    def __str__(self) -> str:
        (low, ratio, high), (bound, speed) = self.quartiles, self.target
        goal = "none" if bound is None else f"{'at least' if speed else 'at most'} {bound:g}"
        cells = [self.work, self.rival, *(_spelled(median(each)) for each in (self.ours, self.theirs))]
        cells += [f"{ratio:.2f}x {'speed' if speed else 'time'}", f"{low:.2f} to {high:.2f}"]
        return f"| {' | '.join(cells)} | {goal}{'' if self.met else ', MISSED'} |"


def _spelled(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _lap(side: Side, number: int) -> Lap:
    time.sleep(SETTLE_SECONDS)
    return side(number)


def _quickest(settings: Mapping[str, Side]) -> tuple[str, Side]:
    """Every side has the same trial laps, since the contexts of some grow from lap to lap."""
    laps = [{name: _lap(side, trial).seconds for name, side in settings.items()} for trial in range(_TRIALS)]
    best = min(settings, key=lambda name: min(lap[name] for lap in laps))
    return best, settings[best]


def race(work: str, ours: Side, rivals: Sequence[Rival], rounds: int) -> Iterator[Standing]:
    names, sides = zip(*map(_quickest, [{"": ours}, *(rival.settings for rival in rivals)]), strict=True)
    seconds: list[list[float]] = [[] for _ in sides]
    for number in range(_TRIALS, _TRIALS + rounds):
        order = range(len(sides))[:: 1 if number % 2 else -1]  # so that a drift favours nobody
        laps = {index: _lap(sides[index], number) for index in order}
        for index, lap in laps.items():
            if lap.work != laps[0].work:
                raise RuntimeError(f"{work}: we did {laps[0].work}, and {rivals[index - 1].name} {lap.work}")
            seconds[index].append(lap.seconds)
    for rival, setting, theirs in zip(rivals, names[1:], seconds[1:], strict=True):
        yield Standing(
            work, f"{rival.name}, {setting}" if setting else rival.name, seconds[0], theirs, rival.target
        )
