"""Messages and child processes. Everything goes to stderr: stdout belongs to the inferlet."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress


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
        env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
        cwd=folder,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                on_line(line.rstrip())
        except BaseException:
            if sys.platform == "win32":
                process.kill()
            else:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGINT)  # pip and ninja tidy up after this one
            raise
    return process.returncode == 0
