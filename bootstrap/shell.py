"""Messages and child processes. Everything goes to stderr: stdout belongs to the inferlet."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

START = "python start.py" if sys.platform == "win32" else "python3 start.py"


class SetupError(Exception):
    pass


def say(text: str) -> None:
    print(f"start.py: {text}", file=sys.stderr, flush=True)


def show(line: str) -> None:
    if not line.startswith(("Requirement already", "Looking in")):
        print(f"  {line}", file=sys.stderr, flush=True)


def run(
    command: Sequence[object],
    on_line: Callable[[str], None] = show,
    environment: Mapping[str, str] | None = None,
    folder: str | None = None,
) -> bool:
    """Run to the end and say whether it worked. If we are interrupted, its whole process group ends too."""
    with subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", **(environment or {})},
        cwd=folder,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                on_line(line.rstrip())
        except BaseException:
            if sys.platform == "win32":
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
            else:
                with suppress(ProcessLookupError, PermissionError):  # the second is macOS's for a zombie
                    os.killpg(process.pid, signal.SIGINT)  # pip and ninja tidy up after this one
            raise
    return process.returncode == 0


def output_of(command: Sequence[str]) -> str:
    """Empty if the program is missing or fails."""
    lines: list[str] = []
    return "\n".join(lines) if shutil.which(command[0]) and run(command, lines.append) else ""
