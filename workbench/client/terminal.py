"""Shows warnings, failures and progress on stderr, for the command line and for scripts."""

import shutil
import sys
import threading
import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from engine.protocol import events
from engine.protocol.values import Failure
from workbench.client import progress

_LINE_SECONDS = 10  # Logged lines are at least this far apart, or a tenth of the time so far.


def warn(text: str | None) -> None:
    if text:
        print(f"warning: {text}", file=sys.stderr)


def spelled_failure(failure: Failure, program: str) -> str:
    place = f"{program}, line {failure.site.line}" if failure.site else program
    return failure.traceback.removesuffix("\n") or f"{place}: {failure.message}"


class Jobs:
    """Shows the engine's jobs as progress bars on a terminal, and as a line for each step elsewhere."""

    def __init__(self) -> None:
        label = TextColumn("{task.description}", markup=False)
        columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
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


class Meter:
    """Shows the progress of a run or sweep: as one changing line on a terminal, else as sparse lines."""

    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self._now = now
        self._began = self._told = now()
        self._progress: progress.RunPace | None = None
        self._place: progress.Place | None = None
        self._earlier: list[float] = []
        self._width = 0
        self._news = False
        self._lock = threading.RLock()

    def begin(self, place: progress.Place | None) -> None:
        self._progress, self._place, self._news = progress.RunPace(self._now()), place, True

    def note(self, event: events.Event) -> None:
        """Takes the events of the top-level run."""
        if self._progress and isinstance(event, events.RunProgress):
            self._progress.note(event)
            self._news = True
        elif self._progress and isinstance(event, events.RunEnded):
            self._earlier += [self._now() - self._progress.started] * (event.status == "finished")
            self._progress = None

    def show(self) -> None:
        now, run = self._now(), self._progress
        if not (outlook := run and run.outlook(now, self._place, self._earlier)):
            return
        text = outlook.text + (f" · {int(100 * outlook.share)}%" if outlook.share else "")
        with self._lock:
            if sys.stderr.isatty():
                if self._news or not self._width:
                    text = text[: shutil.get_terminal_size().columns - 1]
                    print("\r" + text.ljust(self._width), end="", file=sys.stderr, flush=True)
                    self._width, self._news = max(len(text), self._width), False
            elif self._news and now - self._told >= max(_LINE_SECONDS, (now - self._began) / 10):
                print(text, file=sys.stderr, flush=True)
                self._told, self._news = now, False

    def clear(self) -> None:
        """Erases the meter's line. Call this before writing anything else."""
        with self._lock:
            if self._width:
                print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
            self._width = 0
