"""What Debug costs a token while no breakpoint is hit, and how long it takes to go back."""

import time
from pathlib import Path
from statistics import median, quantiles

from benchmarks.product import SAMPLING, Product
from engine.protocol import events
from engine.protocol.commands import ReadScopes, Revisit, StartWhatIf, Stop
from engine.protocol.debugging import Breakpoints, LineBreakpoint, ModelBreakpoint, Moment, TapedRun

_DEBUG_TARGET, _BACK_TARGET = 1.03, 1 / 3
_TURN, _TOKEN = 24, 500

_BY_HAND = b"""
import random
import inferlet

async def main(tokens: int):
    ctx = inferlet.Context()
    ctx.fill("Once upon a time, in a village at the edge of a great forest,")
    for _ in range(tokens):
        top = await ctx.distribution()
        weights = [prob ** 1.25 for prob in top.probs]
        ctx.append(random.choices(top.ids, weights)[0])
"""
_NEVER = b"\ndef never():\n    pass\n"
_PROGRAMS = {
    "`generate`": (SAMPLING + _NEVER, []),
    "`stream`": (SAMPLING + _NEVER, ["--stream=true"]),
    "`distribution` and `append`": (_BY_HAND + _NEVER, []),
}
_TRIGGERS = [ModelBreakpoint("text", "zebra crossing"), ModelBreakpoint("entropy", "99")]


def measure(product: Product, _: Path, rounds: int | None, __: int) -> bool:
    return _debugging(product, 6 * (rounds or 10)) & _going_back(product, rounds or 10)


def _picks(seen: list[events.Event]) -> list[events.TokenChosen | events.DistributionRead]:
    return [event for event in seen if isinstance(event, events.TokenChosen | events.DistributionRead)]


def _debugging(product: Product, rounds: int) -> bool:
    print("\n| Program | Run | Debug | Ratio | Middle half | Target |\n|---|---|---|---|---|---|")
    met = True
    for name, (source, flags) in _PROGRAMS.items():
        unhit = Breakpoints([LineBreakpoint(source.count(b"\n"))], _TRIGGERS)
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for seed in range(rounds):
            for debug in (bool(seed % 2), not seed % 2):
                picks = _picks(
                    product.run(source, ["--tokens", str(_TURN), *flags], seed, unhit if debug else None)
                )
                seconds[debug].append((picks[-1].time - picks[0].time) / (len(picks) - 1))
        low, ratio, high = quantiles(ours / plain for plain, ours in zip(*seconds.values(), strict=True))
        met &= ratio <= _DEBUG_TARGET
        print(
            f"| {name} | {median(seconds[False]) * 1e3:.2f} ms | {median(seconds[True]) * 1e3:.2f} ms | {ratio:.3f} "
            f"| {low:.2f} to {high:.2f} | {_DEBUG_TARGET}{', MISSED' * (ratio > _DEBUG_TARGET)} |"
        )
    return met


def _going_back(product: Product, rounds: int) -> bool:
    print(
        f"\n| Program | Generating {_TOKEN} tokens | Going back | Ratio | Target | Going on from there | Ratio |"
    )
    print("|---|---|---|---|---|---|---|")
    met = True
    for name, (source, flags) in _PROGRAMS.items():
        results = [_return_trip(product, source, flags, seed) for seed in range(max(rounds // 3, 1))]
        there, back, live = map(median, zip(*results, strict=True))
        look, branch = (median(each[index] / each[0] for each in results) for index in (1, 2))
        met &= look < _BACK_TARGET
        print(
            f"| {name} | {there:.2f} s | {back * 1e3:.0f} ms | {look:.3f} "
            f"| {_BACK_TARGET:.2f}{', MISSED' * (look >= _BACK_TARGET)} | {live:.2f} s | {branch:.2f} |"
        )
    return met


def _return_trip(product: Product, source: bytes, flags: list[str], seed: int) -> tuple[float, float, float]:
    """Seconds to generate up to the token, to show the variables there, and to stand there in a live run."""
    seen = product.run(source, ["--tokens", str(_TOKEN + 12), *flags], seed)
    start = next(event for event in reversed(seen) if isinstance(event, events.RunStarted))
    own = [event for event in seen if event.run == start.run]
    token, tape = _picks(own)[_TOKEN - 1], [event.data for event in own if isinstance(event, events.Taped)]
    record = TapedRun(
        start.run or 0, start.time, start.program, start.source, start.arguments, seed, None, tape
    )
    moment, began = Moment(token.moment or 0), time.perf_counter()
    visit = product.ask(Revisit(record, moment))
    if not product.ask(ReadScopes(visit.number, (visit.halt.task or 0, 0))).locals:
        raise RuntimeError("the visit shows no variables")
    visited = time.perf_counter()
    branch = product.ask(StartWhatIf(record, moment))
    branched = time.perf_counter()
    product.ask(Stop(visit.number))
    product.stop([branch])
    return token.time - start.time, visited - began, branched - visited
