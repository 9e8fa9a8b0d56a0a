"""Events as terminal output: the inferlet's on stdout, everything else on stderr."""

import itertools
import sys
from pathlib import Path
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from engine.protocol import events
from engine.protocol.home import replacing
from engine.protocol.values import Failure
from workbench.state.blobs import blob_name
from workbench.state.spelling import counted, dropped


class _Jobs:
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


class Printer:
    def __init__(self, as_json: bool, show_seed: bool, blob_folder: Path | None) -> None:
        self._blob_folder = blob_folder
        self._blob_numbers = itertools.count(1)
        self._drops: set[tuple[str | None, str]] = set()
        self._as_json = as_json
        self._show_seed = show_seed
        self._jobs = _Jobs()
        self._children: set[int | None] = set()
        self._line_open = False
        self._closed = False
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace", encoding=None if stream.isatty() else "utf-8")

    def is_first(self, event: events.Event) -> bool:
        """Whether it comes from the run that the user started, and not from one that this has launched."""
        return event.run not in self._children

    def show(self, batch: list[events.Event]) -> None:
        if self._closed:
            return
        if self._as_json:
            sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(batch))
        for event in batch:
            self._tell(event)
            if not self._as_json:
                self._print(event)
        sys.stdout.flush()

    def _tell(self, event: events.Event) -> None:
        match event:
            case events.Progress():
                self._jobs.update(event)
            case events.JobEnded():
                self._jobs.end(event.cause)
            case events.RunStarted(parent=int()):
                self._children.add(event.run)
            case events.RunStarted() if self._show_seed:
                self._write(sys.stderr, f"Running {event.program} with --seed {event.seed}\n")
            case events.ModelLoaded() if event.model.warning:
                self._write(sys.stderr, f"warning: {event.model.warning}\n")
            case events.Notice():
                self._write(sys.stderr, f"warning: {event.text}\n")
            case events.BlobSent() if self._blob_folder:
                self._write(sys.stderr, f"Saved {self._save(self._blob_folder, event.data)}\n")
            case events.BlobSent() if not self._as_json:
                size = counted(len(event.data), "byte")
                self._write(
                    sys.stderr, f"warning: the inferlet sent a blob of {size}; --save-blobs DIR keeps it\n"
                )
            # Input left over is usual, as in `yes | ...`.
            case events.MessageDropped(topic=str()) if (event.topic, event.reason) not in self._drops:
                self._drops.add((event.topic, event.reason))
                self._write(sys.stderr, f"warning: {dropped(event)}\n")
            case events.Gap():
                self._write(
                    sys.stderr,
                    f"warning: output was read too slowly; events {event.first} to {event.last} are lost\n",
                )

    def _save(self, folder: Path, data: bytes) -> Path:
        """Never over an earlier run's."""
        paths = (folder / blob_name(number, data) for number in self._blob_numbers)
        path = next(path for path in paths if not path.exists())
        with replacing(path) as draft:
            draft.write_bytes(data)
        return path

    def _print(self, event: events.Event) -> None:
        match event:
            case events.Output(stream, text):
                self._write(sys.stdout if stream == "stdout" else sys.stderr, text)
            case events.RunEnded() | events.RunWaiting() if not self.is_first(event):
                pass
            case events.MessageSent(text) | events.RunEnded(value=str(text)):
                self._write(sys.stdout, "\n" * self._line_open + text + "\n")
            case events.RunWaiting(True) if sys.stdin and sys.stdin.isatty():
                self._write(sys.stderr, "> ")

    def _write(self, stream: TextIO, text: str) -> None:
        if stream is sys.stdout:
            self._line_open = not text.endswith("\n")
        else:
            sys.stdout.flush()  # keeps the order where both go to one terminal
        stream.write(text)
        if stream is sys.stderr:
            stream.flush()

    def failure(self, failure: Failure, program: str) -> None:
        if failure.traceback:
            self.close()
            print(failure.traceback, end="", file=sys.stderr)
        else:
            self.error(f"{program}{f', line {failure.site.line}' if failure.site else ''}: {failure.message}")

    def error(self, message: str) -> None:
        self.close()
        print(f"pie-workbench: {message}", file=sys.stderr)

    def close(self) -> None:
        self._closed = True
        self._jobs.close()
