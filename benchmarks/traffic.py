"""The window under load, against the same load without a window; and the size and opening of recordings."""

import asyncio
import itertools
import time
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.product import Product
from benchmarks.window import in_window, scratch_home
from engine.protocol import events
from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import Launch, LoadModel, Publish, Stop
from engine.protocol.values import ModelOptions, Program
from workbench.recordings.format import read_contents
from workbench.recordings.recorder import Recorder

if TYPE_CHECKING:
    from workbench.ui.shell.window import Window

_RUNS, _TALKERS, _TURN_SECONDS, _TICK = 32, 8, 4.0, 0.01
_MOST_LAG, _LEAST_THROUGHPUT, _MOST_BYTES, _MOST_OPENING = 0.05, 0.80, 4000, 3.0
_TABS = ("Timeline", "Queues", "Pages", "Messages", "Metrics")
_GENERATING = Program(
    "generate.py",
    b"""
import inferlet

async def main():
    with inferlet.subscribe("go") as turns:
        async for tokens in turns:
            ctx = inferlet.Context()
            ctx.fill("Once upon")
            while len(ctx.tokens) < int(tokens):
                await ctx.generate(temperature=0.8, top_p=0.95)
""",
)
_TALKING = Program(
    "talk.py",
    b"""
import asyncio, random, time
import inferlet

async def main():
    with inferlet.subscribe("go") as turns, inferlet.subscribe(topic := str(random.random())) as chat:
        await anext(turns)
        began, sent = time.monotonic(), 0
        while True:
            while sent < 130 * (time.monotonic() - began):
                inferlet.broadcast(topic, f"message {sent}")
                await anext(chat)
                sent += 1
            await asyncio.sleep(0.02)
""",
)
_EVENTFUL = b"""
import inferlet

async def main(count: int):
    ctx = inferlet.Context()
    ctx.fill("Once upon a time")
    await ctx.generate(64, temperature=0.8, top_p=0.95, logit_bias={2: -99})
    with inferlet.subscribe("chat") as chat:
        for n in range(count // 2):
            inferlet.broadcast("chat", str(n))
            await anext(chat)
"""


class _Turn(NamedTuple):
    tokens: float  # a second
    messages: float


async def _turn(client: Client, counts: list[float]) -> _Turn:
    """`counts` has the time of the last token that the viewer has seen, and how many tokens and broadcasts."""

    async def ask(command: Launch | Publish | Stop) -> int:
        return await asyncio.wrap_future(client.request(command)) or 0

    runs = [await ask(Launch(program)) for program in [_TALKING] * _TALKERS + [_GENERATING] * _RUNS]
    await asyncio.sleep(1)
    await ask(Publish("go", "1000"))
    await asyncio.sleep(1)
    marks = [counts[:]]
    await asyncio.sleep(_TURN_SECONDS)
    marks.append(counts[:])
    for run in runs:
        await ask(Stop(run))
    seconds, tokens, messages = (after - before for before, after in zip(*marks, strict=True))
    return _Turn(tokens / seconds, messages / seconds)


def _count(counts: list[float], batch: list[events.Event]) -> None:
    times = [event.time for event in batch if type(event) is events.TokenChosen]
    counts[0] = times[-1] if times else counts[0]
    counts[1] += len(times)
    counts[2] += sum(type(event) is events.Broadcast for event in batch)


async def _load(
    model: str, threads: int, rounds: int, window: "Window"
) -> dict[str, list[tuple[_Turn, _Turn, list[float]]]]:
    from PySide6.QtCore import Qt, QTimer

    ours, theirs, ticks = [0.0] * 3, [0.0] * 3, list[float]()
    headless = EngineClient(partial(_count, theirs), print)
    await asyncio.wrap_future(headless.request(LoadModel(model, ModelOptions(threads=threads))))
    session, apply = window.hub.session, window.hub.session.apply

    def watch(batch: list[events.Event]) -> None:
        apply(batch)
        _count(ours, batch)
        if session.runs and window.hub.selection.run is not session.runs[-1]:
            window.hub.select(session.runs[-1])

    session.apply = watch  # type: ignore[method-assign, assignment]
    window.layouts.switch("Traffic")
    timer = QTimer(window, interval=round(_TICK * 1e3), timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(
        lambda: (
            ticks.append(time.perf_counter())
            if any(run.activity.pending for run in session.live.values())
            else None
        )
    )
    results: dict[str, list[tuple[_Turn, _Turn, list[float]]]] = {tab: [] for tab in _TABS}
    for _ in range(rounds):
        for tab in _TABS:
            window.layouts.reveal(tab)
            ticks.clear()
            timer.start()
            shown = await _turn(window.link.connection.client, ours)
            timer.stop()
            lags = [max(after - before - _TICK, 0) for before, after in itertools.pairwise(ticks)]
            results[tab].append((shown, await _turn(headless, theirs), lags))
    headless.close()
    return results


def measure(product: Product, model: Path, rounds: int | None, _: int) -> bool:
    with scratch_home():
        threads = product.model.threads
        results = in_window(str(model), threads, partial(_load, str(model), threads, rounds or 5))
    print(
        "| Panel | Tokens a second | Headless | Ratio | Messages a second | Lag, 99th percentile |\n|---|---|---|---|---|---|"
    )
    met = True
    for tab, turns in results.items():
        rates = median(shown.tokens for shown, _, _ in turns), median(bare.tokens for _, bare, _ in turns)
        ratio = median(shown.tokens / headless.tokens for shown, headless, _ in turns)
        lag = quantiles([each for _, _, lags in turns for each in lags], n=100)[-1]
        met &= ratio >= _LEAST_THROUGHPUT and lag < _MOST_LAG
        print(
            f"| {tab} | {rates[0]:.0f} | {rates[1]:.0f} | {ratio:.2f}{', MISSED' * (ratio < _LEAST_THROUGHPUT)} "
            f"| {median(shown.messages for shown, _, _ in turns):,.0f} | {lag * 1e3:.0f} ms{', MISSED' * (lag >= _MOST_LAG)} |"
        )
    return met


def _record(product: Product, path: Path, source: bytes, arguments: list[str]) -> int:
    """Returns the number of generated tokens."""
    seen, recorder = (
        product.run(source, arguments),
        Recorder(lambda problem: print(problem) if problem else None, path),
    )
    recorder.feed([events.ModelLoaded(product.model), *seen])
    recorder.close()
    return sum(isinstance(event, events.TokenChosen) for event in seen)


async def _openings(paths: list[Path], rounds: int, window: "Window") -> list[list[tuple[float, float]]]:
    """For each round and file: the seconds until its tokens have been painted, and until all of it is read."""
    from workbench.ui.panels.tokens import TokensPanel

    view, recordings = window.panel(TokensPanel).view, window.recordings
    window.layouts.switch("Traffic")

    async def opening(path: Path, wholly: bool) -> tuple[float, float]:
        recordings.dismiss()
        await asyncio.sleep(0.5)
        started = time.perf_counter()
        await window.open(path)
        while not (view.isVisible() and view.flow.rows):
            await asyncio.sleep(0.001)
        window.repaint()
        first = time.perf_counter() - started
        while wholly and recordings.seeking:
            await asyncio.sleep(0.01)
        return first, time.perf_counter() - started

    return [[await opening(path, number == rounds - 1) for path in paths] for number in range(rounds)]


def measure_recordings(product: Product, model: Path, rounds: int | None, _: int) -> bool:
    with scratch_home() as home:
        plain = _EVENTFUL.replace(b"(64,", b"(512,")
        tokens = _record(product, home / "plain.pierec", plain, ["--count=0"])
        size = (home / "plain.pierec").stat().st_size / tokens
        paths = [home / f"{count}.pierec" for count in (100_000, 1_000_000)]
        for path in paths:
            _record(product, path, _EVENTFUL, [f"--count={path.stem}"])
        counts = [read_contents(path).events for path in paths]
        times = in_window(str(model), 1, partial(_openings, paths, rounds or 10))
    ratio = median(long[0] / short[0] for short, long in times)
    print(
        f"{size:,.0f} bytes a token over {tokens} tokens; the target is {_MOST_BYTES:,}{', MISSED' * (size > _MOST_BYTES)}\n"
    )
    print("| Events | First view | All of it |\n|---|---|---|")
    for count, own in zip(counts, zip(*times, strict=True), strict=True):
        print(f"| {count:,} | {median(first for first, _ in own) * 1e3:.0f} ms | {own[-1][1]:.1f} s |")
    print(
        f"\nRatio of the first views: {ratio:.2f}; the target is {_MOST_OPENING:g}{', MISSED' * (ratio > _MOST_OPENING)}"
    )
    return size <= _MOST_BYTES and ratio <= _MOST_OPENING
