"""Selecting and scrolling in the real window, in a short run and in one a hundred times as long."""

import asyncio
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from engine.protocol.commands import LoadModel
from engine.protocol.home import cache_dir
from engine.protocol.values import ModelOptions, Program
from workbench import display
from workbench.state.runs import RunState

if TYPE_CHECKING:
    from workbench.ui.window import Window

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
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    os.environ.setdefault("QT_LOGGING_RULES", "default.warning=false")  # of what that platform lacks
    if problem := display.prepare():
        raise RuntimeError(problem)
    import qasync
    from PySide6.QtWidgets import QApplication

    from tests import tiny_models

    with tempfile.TemporaryDirectory() as folder, qasync.QEventLoop(QApplication([])) as loop:
        home, runners, earlier = Path(folder), cache_dir() / "runners", dict(os.environ)
        (home / "cache").mkdir()
        (home / "cache" / "runners").symlink_to(runners)
        tiny_models.save(home / "tiny", tiny_models.byte_level())
        os.environ["PIE_WORKBENCH_HOME"] = folder  # so that the user's own window stays as it is
        asyncio.set_event_loop(loop)
        try:
            times = loop.run_until_complete(_measure(str(home / "tiny"), rounds or 10))
        finally:
            os.environ.clear()
            os.environ.update(earlier)
    print(f"| Action | {_SHORT:,} tokens | {_LONG:,} tokens | Ratio | Target |\n|---|---|---|---|---|")
    met = True
    for name, pairs in times.items():
        ratio = median(long / short for short, long in pairs)
        met &= ratio <= _TARGET
        medians = " | ".join(f"{median(side) * 1e3:.1f} ms" for side in zip(*pairs, strict=True))
        print(f"| {name} | {medians} | {ratio:.2f} | {_TARGET:g}{', MISSED' * (ratio > _TARGET)} |")
    return met


async def _measure(model: str, rounds: int) -> dict[str, list[list[float]]]:
    from workbench.ui.window import Window

    options = ModelOptions(threads=1)
    window = Window([], [LoadModel(model, options)], options)
    window.show()
    try:
        await asyncio.sleep(0.5)
        if not await window.models.ensure():
            raise RuntimeError("the tiny model did not load")
        window.showNormal()
        window.resize(1366, 768)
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
    finally:
        window.quit()


async def _generate(window: "Window", count: int) -> RunState:
    run = await window.hub.inspector.launch(Program("long.py", _PROGRAM), [f"--tokens={count}"])
    while run.live:
        await asyncio.sleep(0.5)
    if run.generated != count:
        raise RuntimeError(f"the run has {run.generated} tokens: {run.failure}")
    return run


def _select(window: "Window", run: RunState, share: float) -> None:
    tokens = run.branches[0].tokens
    window.hub.select_token(tokens[int(share * len(tokens))])


def _scroll(window: "Window", _: RunState, share: float) -> None:
    from workbench.ui.panels.tokens import TokensPanel

    bar = window.panel(TokensPanel).view.verticalScrollBar()
    bar.setValue(int(share * bar.maximum()))


async def _time(
    window: "Window", run: RunState, action: Callable[["Window", RunState, float], None], seed: int
) -> float:
    """The mean time until all panels have been painted, for jumps to random places."""
    from PySide6.QtCore import QCoreApplication, QEvent

    _select(window, run, 0)
    await asyncio.sleep(0.4)
    shares, seconds = random.Random(seed), 0.0
    for _ in range(_STEPS):
        started = time.perf_counter()
        action(window, run, shares.random())
        for kind in (QEvent.Type.MetaCall, QEvent.Type.LayoutRequest, QEvent.Type.UpdateRequest):
            QCoreApplication.sendPostedEvents(None, kind)
        seconds += time.perf_counter() - started
        await asyncio.sleep(0.01)
    return seconds / _STEPS
