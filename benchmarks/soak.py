"""Uses the real window at random for half an hour, while clients call its endpoint.

Exits 1 on a crash, a hang, a broken answer, a lost page or steady growth.
"""

import argparse
import asyncio
import faulthandler
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple

import psutil

from benchmarks.callers import Callers
from benchmarks.window import in_window, scratch_home
from engine.models.fetch_and_convert import prepare
from engine.models.sources import parse_source, ready_file
from engine.protocol.commands import Launch, ReadStatus, Stop
from engine.protocol.values import Program
from workbench.client.programs import examples
from workbench.remote.addresses import Address

if TYPE_CHECKING:
    from workbench.ui.hub import Alert
    from workbench.ui.shell.window import Window

_PERIODS, _PATIENCE, _MOST_LIVE = 12, 180, 6
_CALLERS, _CALLERS_PAUSE = 2, 3.0
_FULL_MINUTES = 30  # The window's caches are still filling in a shorter soak, so its growth is not judged.
_MOST_GROWTH, _SPARE_HANDLES = 1.10, 4
_START = "import asyncio, inferlet\nasync def main():\n    ctx = inferlet.Context()\n    ctx.fill('Once')\n"
_FAILING = [
    f"{_START}    await ctx.generate(3)\n    {line}\n"
    for line in (
        "1 / 0",
        "while True: pass",
        "bytearray(2**30)",
        "(deeper := lambda: deeper())()",
        "__import__('os').abort()",
        "kept = [inferlet.Page.allocate(64) for _ in range(99)]",
        "await asyncio.gather(ctx.fork().generate(99), ctx.generate(regex='('))",
        "await inferlet.launch('def main(): raise KeyError')",
        "for n in range(2000): print('x' * 99)\n    await inferlet.receive()",
        "return (",
    )
]
_BROOM = b"""
import inferlet

def main():
    for kind in ("pages", "embeddings", "adapters"):
        for name in inferlet.exports(kind):
            inferlet.release(name, kind)
"""
_DEBUGGING = (
    *("Pause", "Continue", "Attach to this run", "Step over", "Step into", "Step by token", "Step by pass"),
    *("Step back by line", "Step back by token", "Go to the selected token", "Continue live from here"),
    "Back to the present",
)


class _Usage(NamedTuple):
    megabytes: float
    threads: int
    handles: int

    @classmethod
    def of(cls, pid: int | None) -> "_Usage":
        process = psutil.Process(pid)
        if sys.platform == "win32":
            handles = process.num_handles()
        else:
            handles = process.num_fds()
        return cls(process.memory_info().rss / 1e6, process.num_threads(), handles)

    def __str__(self) -> str:
        return f"{self.megabytes:,.0f} MB | {self.threads} | {self.handles}"


def _levels_off(usages: list[_Usage]) -> bool:
    """The last third against the middle one."""
    third = len(usages) // 3
    before, after = (
        _Usage._make(map(mean, zip(*part, strict=True))) for part in (usages[third:-third], usages[-third:])
    )
    more = max(after.threads - before.threads, after.handles - before.handles)
    return after.megabytes <= _MOST_GROWTH * before.megabytes and more <= _SPARE_HANDLES


class _User:
    def __init__(self, window: "Window", seed: int) -> None:
        self.window, self.session, self.rng = window, window.hub.session, random.Random(seed)
        self.done, self.faults = Counter[str](), list[str]()
        self.callers = Callers(seed, _CALLERS_PAUSE)
        window.hub.noticed.connect(self._watch)
        sys.excepthook = self._note_exception

    def _note_exception(self, _: object, error: BaseException, __: object) -> None:
        self.faults.append(repr(error))
        traceback.print_exception(error)

    def _watch(self, notice: "Alert") -> None:
        if notice.error and notice.topic in ("engine", "recorder", "autosave", "model"):
            self.faults.append(notice.text)

    def _press(self, deed: str, *names: str) -> None:
        actions = self.window.commands.actions
        if enabled := [actions[name] for name in names if actions[name].isEnabled()]:
            self.rng.choice(enabled).trigger()
            self.done[deed] += 1

    def _agree(self) -> None:
        """Confirms a load that would end the runs of other clients."""
        from PySide6.QtWidgets import QMessageBox

        for box in self.window.findChildren(QMessageBox):
            for button in box.buttons() if box.isVisible() else ():
                if button.text() == "Load":
                    button.click()

    async def until(self, condition: Callable[[], object]) -> None:
        """If it never holds, the watchdog ends the soak."""
        while not condition():
            await asyncio.sleep(0.05)

    async def act(self) -> None:
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        window, rng, roll = self.window, self.rng, self.rng.random()
        if len(self.session.live) > _MOST_LIVE or roll < 0.08:
            window.hub.select(rng.choice([*self.session.live.values(), None]))
            self._press("stops", "Run: Stop")
        elif roll < 0.36:
            await self._launch()
        elif roll < 0.58:
            self._press("pauses and steps", *(f"Debug: {name}" for name in _DEBUGGING))
        elif roll < 0.78 and self.session.runs:
            window.hub.select(run := rng.choice(self.session.runs[-8:]))
            self._press("selections", "Inspect: Next uncertain token", "Inspect: Previous uncertain token")
            if run.controllable:
                window.hub.message_entered.emit(run, "Hello")
        elif roll < 0.80:
            self._press(
                "explorations", "Inspect: Expand from the selected token", "Inspect: Score the prompt"
            )
        elif roll < 0.88:
            self._press("layouts", *(name for name in window.commands.actions if name.endswith("layout")))
        else:
            window.layouts.reveal(rng.choice(list(window.layouts.docks)))
        await asyncio.sleep(rng.uniform(0, 0.8))

    async def _launch(self) -> None:
        editors, failing = self.window.editors, self.rng.random() < 0.3
        if len(editors.tabs) > 8:
            (oldest := editors.tabs[0]).replace_text(oldest.stored.text)
            await editors.close_tab(oldest)
        if failing:
            editors.new(self.rng.choice(_FAILING))
        else:
            await editors.open(self.rng.choice(list(examples().values())))
        self._press("failing guests" if failing else "examples", "Run: Run", "Run: Run", "Debug: Debug")

    async def rest(self) -> None:
        """Stop everything, and see that every page has come back."""
        window = self.window
        self.callers.stop()
        await self.until(lambda: not window.launcher.starting)
        window.debugger.return_to_present()
        await window.link.request(Launch(Program("broom.py", _BROOM)))
        while (live := (await window.link.request(ReadStatus())).runs) or self.callers.busy:
            await asyncio.sleep(0.5)
            window.launcher.stop_all()
            for run in live:  # "Stop all" spares requests, and one of them may be paused.
                await window.link.request(Stop(run))
        await window.link.request(Launch(Program("broom.py", _BROOM)))
        for _ in range(100):
            await asyncio.sleep(0.3)
            pools = (await window.link.request(ReadStatus())).pools
            if not any(used for pool in pools.values() for used, _ in pool.values()):
                return
        self.faults.append(f"Not all has come back: {pools}")

    async def swap(self, model: str) -> None:
        """Loads another model while runs and requests are under way."""
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        self.callers.start(self.window.link.listener.base_url, _CALLERS)
        for _ in range(3):
            await self._launch()
            await asyncio.sleep(0.3)
        self.window.models.load(model)
        while self.window.models.loading:
            self._agree()
            await asyncio.sleep(0.1)
        if [each.source for each in self.session.models.values()] != [model]:
            self.faults.append(f"{model} did not load.")
        self.done["model swaps"] += 1


async def _soak(models: list[str], minutes: float, seed: int, window: "Window") -> bool:
    """Each period takes one of the other models, and then the first, so that all measurements are alike."""
    await window.link.listener.listen(Address(port=0))
    user, started, samples = _User(window, seed), time.monotonic(), []
    periods = min(max(round(2 * minutes), 2), _PERIODS)
    print("| Minute | Runs | Window | Threads | Handles | Engine | Threads | Handles |\n" + "|---" * 8 + "|")
    for half in range(1, 2 * periods + 1):
        await user.swap(models[half % 2 * (1 + half // 2 % 2)])
        while time.monotonic() < started + half * 30 * minutes / periods:
            await user.act()
        await user.rest()
        if half % 2 == 0:
            samples.append(usages := [_Usage.of(None), _Usage.of(window.link.pid)])
            runs = max(run.number for run in user.session.runs)
            print(
                f"| {(time.monotonic() - started) / 60:.1f} | {runs:,} | {usages[0]} | {usages[1]} |",
                flush=True,
            )
    faulthandler.cancel_dump_traceback_later()
    for name, series in zip(("window", "engine"), zip(*samples, strict=True), strict=True):
        if minutes >= _FULL_MINUTES and not _levels_off(list(series)):
            user.faults.append(f"The {name} does not level off.")
    outcomes = user.callers.outcomes
    user.faults += user.callers.faults + ["The window dropped a connection."] * outcomes["cut off"]
    user.faults += ["No request was answered."] * (not outcomes["answered"])
    for title, counts in (("\nIn the window", user.done), ("Requests", outcomes)):
        print(f"{title}: " + ", ".join(f"{count:,} {what}" for what, count in counts.most_common()))
    print(
        "\n".join(f"{count} times: {fault}" for fault, count in Counter(user.faults).items()) or "No faults."
    )
    return not user.faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=_FULL_MINUTES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="swapped with its F16")
    parser.add_argument("--hybrid", help="swapped in too (default: a tiny Qwen 3.5 with random weights)")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    from tests import tiny_families

    hybrid = options.hybrid or str(tiny_families.saved("qwen3_5_text")[1])
    models = [
        str(ready_file(parse_source(source)) or prepare(source, lambda *_, **__: None))
        for source in (options.model, hybrid, f"{options.model}:F16")
    ]
    with scratch_home():
        work = partial(_soak, models, options.minutes, options.seed)
        return int(not in_window(models[0], options.threads, work))


if __name__ == "__main__":
    sys.exit(main())
