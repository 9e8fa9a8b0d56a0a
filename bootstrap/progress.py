"""The one line that each step of the set-up gets: its name, a bar while it runs, and then its time."""

from __future__ import annotations

import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from bootstrap.shell import Command, clear_log

_FRAME_SECONDS = 0.2
_BAR, _PULSE = 20, 4  # in characters
_BUILD_PROGRESS = re.compile(r"^\s*\[ *(\d+)(?:/(\d+)|%)\]", re.MULTILINE)  # as ninja and make print it


def spelled_time(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Step:
    """A context manager. Where stderr is no terminal, the line has no bar and is never drawn twice."""

    def __init__(self, label: str, log: Path | None = None) -> None:
        """The commands that it runs write to `log`."""
        self._label, self._log = f"start.py: {label}", log
        self._started = time.monotonic()
        self._on_terminal = sys.stderr.isatty()
        self._drawn = 0  # the width of what is on the line

    def __enter__(self) -> Step:
        if self._log:
            clear_log(self._log)
        if not self._on_terminal:
            print(f"{self._label} ...", end="", file=sys.stderr, flush=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ending = self._elapsed() if kind is None else "failed" if issubclass(kind, Exception) else "stopped"
        whole = f"\r{' ' * self._drawn}\r{self._label} ..." if self._on_terminal else ""
        print(f"{whole} {ending}", file=sys.stderr, flush=True)

    def run(self, words: Sequence[object], variables: Mapping[str, str] | None = None) -> Command:
        assert self._log
        return self.wait(Command(words, self._log, variables))

    def wait(self, command: Command) -> Command:
        """If we are interrupted, the command ends too."""
        try:
            while not command.ends_within(_FRAME_SECONDS):
                if self._on_terminal:
                    self._draw(_BUILD_PROGRESS.findall(command.output()))
        finally:
            command.stop()
        return command

    def _elapsed(self) -> str:
        return spelled_time(time.monotonic() - self._started)

    def _draw(self, progress: list[tuple[str, str]]) -> None:
        if progress:
            done, total = progress[-1]
            bar = "#" * (_BAR * int(done) // int(total or 100))
        else:  # pip does not say how far it is, so a pulse goes back and forth
            frame, span = int((time.monotonic() - self._started) / _FRAME_SECONDS), _BAR - _PULSE
            bar = " " * (span - abs(span - frame % (2 * span))) + "#" * _PULSE
        width = shutil.get_terminal_size().columns - 1  # a line that wraps could not be drawn over
        tail = f" [{bar:{_BAR}}] {self._elapsed()}"
        line = (self._label[: max(width - len(tail), 0)] + tail).ljust(self._drawn)[:width]
        self._drawn = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
