"""Progress on stderr: of downloads and loads, and of runs."""

import math
import shutil
import sys
import threading
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from engine.protocol import events

_LINE_SECONDS = 10  # at least, between two lines of a log; or a tenth of the time so far


class Jobs:
    """Progress bars on a terminal, and a line for each step anywhere else."""

    def __init__(self) -> None:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        self._bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._steps: dict[int | None, tuple[str, TaskID]] = {}
        self._quarters: dict[int | None, int] = {}

    def update(self, event: events.Progress) -> None:
        label, task = self._steps.get(event.cause, ("", None))
        if task is None or label != event.label:
            self.end(event.cause)
            task = self._bars.add_task(event.label, total=event.total)
            self._steps[event.cause], self._quarters[event.cause] = (event.label, task), -1
        self._bars.update(task, completed=event.done, total=event.total)
        quarter = 4 * event.done // event.total if event.total else 0
        if sys.stderr.isatty():
            self._bars.start()
        elif quarter > self._quarters[event.cause]:
            self._quarters[event.cause] = quarter
            print(event.label + (f": {25 * quarter}%" if quarter else ""), file=sys.stderr)

    def end(self, cause: int | None) -> None:
        if step := self._steps.pop(cause, None):
            self._bars.remove_task(step[1])
        if not self._steps:
            self.close()

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()


def _clock(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Meter:
    """How far a run or a sweep has come: a line that changes on a terminal, and sparse lines anywhere else."""

    def __init__(self, settings: int = 1, now: Callable[[], float] = time.monotonic) -> None:
        self._settings = settings
        self._now = now
        self._began = self._told = now()
        self._finished = 0
        self._step: events.RunProgress | None = None
        self._width = 0
        self._news = False
        self._lock = threading.RLock()

    def note(self, step: events.RunProgress) -> None:
        if self._step and step.done < self._step.done and self._settings == 1:
            self._began = self._now()  # another count has begun
        self._step, self._news = step, True

    def end_setting(self) -> None:
        self._finished, self._step, self._news = self._finished + 1, None, True

    def text(self) -> str:
        parts, share = [], float(self._finished)
        if self._settings > 1:
            parts.append(f"setting {self._finished + 1:,} of {self._settings:,}")
        if step := self._step:
            parts.append(f"{step.done:,} of {step.total:,}" if step.total else f"{step.done:,} done")
            share += min(step.done / step.total, 1) if step.total else 0
        if share := share / self._settings:
            left = (self._now() - self._began) * (1 - share) / share
            parts += [f"{int(100 * share)}%", f"about {_clock(left)} left"]
        return ", ".join(parts)

    def show(self) -> None:
        if self._finished >= self._settings or not (text := self.text()):
            return
        with self._lock:
            now = self._now()
            if sys.stderr.isatty():
                if self._news or not self._width:
                    text = text[: shutil.get_terminal_size().columns - 1]
                    print("\r" + text.ljust(self._width), end="", file=sys.stderr, flush=True)
                    self._width, self._news = max(len(text), self._width), False
            elif self._news and now - self._told >= max(_LINE_SECONDS, (now - self._began) / 10):
                print(text, file=sys.stderr, flush=True)
                self._told, self._news = now, False

    def clear(self) -> None:
        """Before anything else is written."""
        with self._lock:
            if self._width:
                print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
            self._width = 0
