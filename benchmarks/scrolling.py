"""Selecting and scrolling in the real window, in a short run and in one a hundred times as long."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.window import in_window, paint_now, report_ratios, scratch_home
from engine.protocol.values import Program
from workbench.state.session.run_state import RunState

if TYPE_CHECKING:
    from workbench.ui.shell.window import Window

_SHORT, _LONG, _TARGET, _STEPS = 1000, 100_000, 2.0, 20
_PROGRAM = b"""
import inferlet

async def main(tokens: int):
    ctx = inferlet.Context()
    ctx.fill("One, two")
    bias = dict.fromkeys(ctx.model.stop_ids, -float("inf"))
    for end in range(250, tokens + 1, 250):
        await ctx.generate(250, logit_bias=bias)
        ctx.hide(0, end - 32)
        ctx.drop_hidden()
"""


def measure(_: object, __: Path, rounds: int | None, ___: int) -> bool:
    """The model is a tiny one with random weights, which generates that many tokens in minutes."""
    from tests import tiny_models

    with scratch_home() as home:
        tiny_models.save(home / "tiny", tiny_models.byte_level())
        times = in_window(str(home / "tiny"), 1, partial(_measure, rounds or 10))
    return report_ratios(times, f"{_SHORT:,} tokens", f"{_LONG:,} tokens", _TARGET)


async def _measure(rounds: int, window: "Window") -> dict[str, list[list[float]]]:
    window.layouts.switch("Inspect")
    runs = [await _generate(window, count) for count in (_SHORT, _LONG)]
    times = defaultdict(list)
    for seed in range(rounds):
        for name, tab, action in (
            ("Select, with Curves", "Curves", _select),
            ("Select, with Branches", "Branches", _select),
            ("Scroll", "Curves", _scroll),
        ):
            window.layouts.reveal(tab)
            times[name].append([await _time(window, run, action, seed) for run in runs])
    return times


async def _generate(window: "Window", count: int) -> RunState:
    run = await window.inspector.launch(Program("long.py", _PROGRAM), [f"--tokens={count}"])
    while run.live:
        await asyncio.sleep(0.5)
    if run.tree.generated != count:
        raise RuntimeError(f"the run has {run.tree.generated} tokens: {run.failure}")
    return run


def _select(window: "Window", run: RunState, share: float) -> None:
    tokens = run.tree.branches[0].tokens
    window.hub.select_token(tokens[int(share * len(tokens))])


def _scroll(window: "Window", _: RunState, share: float) -> None:
    from workbench.ui.panels.tokens import TokensPanel

    bar = window.panel(TokensPanel).view.verticalScrollBar()
    bar.setValue(int(share * bar.maximum()))


async def _time(
    window: "Window", run: RunState, action: Callable[["Window", RunState, float], None], seed: int
) -> float:
    """The mean time until all panels have been painted, for jumps to random places."""
    _select(window, run, 0)
    await asyncio.sleep(0.4)
    shares, seconds = random.Random(seed), 0.0
    for _ in range(_STEPS):
        started = time.perf_counter()
        action(window, run, shares.random())
        paint_now()
        seconds += time.perf_counter() - started
        await asyncio.sleep(0.01)
    return seconds / _STEPS
