"""The real window, for benchmarks. It opens on the display if there is one, and else off screen."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, TypeVar
from unittest import mock

from engine.protocol.commands import LoadModel
from engine.protocol.home import cache_dir
from engine.protocol.values import ModelOptions
from workbench import display

if TYPE_CHECKING:
    from workbench.ui.shell.window import Window

_T = TypeVar("_T")


@contextmanager
def scratch_home(parent: Path | None = None) -> Iterator[Path]:
    """So that the user's own settings, models and recordings stay as they are."""
    (runners := cache_dir() / "runners").mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        mock.patch.dict(os.environ, PIE_WORKBENCH_HOME=folder),
    ):
        cache_dir().mkdir()
        (cache_dir() / "runners").symlink_to(runners)
        yield Path(folder)


def choose_display() -> None:
    if display.no_display():
        os.environ.update(QT_QPA_PLATFORM="offscreen", QT_LOGGING_RULES="default.warning=false")


def in_window(
    model: str, threads: int, work: "Callable[[Window], Awaitable[_T]]", needs_model: bool = True
) -> _T:
    choose_display()
    if problem := display.prepare():
        raise RuntimeError(problem)
    import qasync
    from PySide6.QtWidgets import QApplication

    from workbench.ui.shell.window import Window

    async def run() -> _T:
        options = ModelOptions(threads=threads)
        window = Window([], [LoadModel(model, options)], options)
        window.show()
        try:
            await asyncio.sleep(0.5)
            if not await window.models.ensure() and needs_model:
                raise RuntimeError(f"{model} did not load")
            window.showNormal()
            window.resize(1366, 768)
            return await work(window)
        finally:
            window.quit()
            await asyncio.sleep(0.1)

    application = QApplication.instance() or QApplication([])
    QApplication.setQuitOnLastWindowClosed(False)
    with qasync.QEventLoop(application) as loop:
        asyncio.set_event_loop(loop)
        result: _T = loop.run_until_complete(run())
        return result


def paint_now() -> None:
    from PySide6.QtCore import QCoreApplication, QEvent

    for kind in (QEvent.Type.MetaCall, QEvent.Type.LayoutRequest, QEvent.Type.UpdateRequest):
        QCoreApplication.sendPostedEvents(None, kind)


def report_ratios(times: dict[str, list[list[float]]], short: str, long: str, target: float) -> bool:
    """Prints each action's seconds in a short and a long case. Returns whether all ratios meet the target."""
    print(f"\n| Action | {short} | {long} | Ratio | Target |\n|---|---|---|---|---|")
    met = True
    for name, pairs in times.items():
        ratio = median(second / first for first, second in pairs)
        met &= ratio <= target
        medians = " | ".join(f"{median(side) * 1e3:.1f} ms" for side in zip(*pairs, strict=True))
        print(f"| {name} | {medians} | {ratio:.2f} | {target:g}{', MISSED' * (ratio > target)} |")
    return met
