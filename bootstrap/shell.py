"""Messages and child processes. Everything goes to stderr: stdout belongs to the inferlet."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

START = "python start.py" if sys.platform == "win32" else "python3 start.py"
_GRACE_SECONDS = 5
_SHOWN_LINES, _SHOWN_WIDTH = 5, 200
_COMPLAINT = re.compile(r"\b(ERROR|[Ee]rror|[Ff]atal)\b(?![.-])|\wError:|No space left")


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(f"start.py: {text}", file=sys.stderr, flush=True)


def output_of(command: Sequence[object], folder: str | None = None) -> str | None:
    """Runs a short command. Returns None if the program is missing or fails."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd=folder,
            encoding="utf-8",
            errors="replace",
        )
    return None


def clear_log(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_bytes(b"")


class Command:
    """A child process whose output is added to a log. It starts at once."""

    def __init__(
        self, words: Sequence[object], log: Path, variables: Mapping[str, str] | None = None
    ) -> None:
        arguments = [str(word) for word in words]
        self.log = log
        with log.open("ab") as file:
            file.write(f"$ {shlex.join(arguments)}\n".encode(errors="replace"))
            file.flush()
            self._start = file.tell()
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **(variables or {})},
                start_new_session=True,
            )

    def ends_within(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    def output(self) -> str:
        return self.log.read_bytes()[self._start :].decode(errors="replace")

    def failure(self, headline: str) -> SetupError:
        """Quotes the first lines that look like errors, since the last ones are usually pip's general advice."""
        lines = [line.strip()[:_SHOWN_WIDTH] for line in self.output().splitlines() if line.strip()]
        complaints = list(dict.fromkeys(line for line in lines if _COMPLAINT.search(line)))
        shown = complaints[:_SHOWN_LINES] or lines[-_SHOWN_LINES:]
        return SetupError("\n".join([headline, *(f"  {line}" for line in shown), f"The log is {self.log}"]))

    def stop(self) -> None:
        """Ends its whole process group, if it is still running."""
        if self.ends_within(0):
            return
        if sys.platform == "win32":
            output_of(["taskkill", "/F", "/T", "/PID", self._process.pid])
            return
        # pip and ninja tidy up after SIGINT. A background job of a script inherits SIGINT as ignored.
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError):  # the second is macOS's for a zombie
                os.killpg(self._process.pid, number)
            if self.ends_within(_GRACE_SECONDS):
                return
