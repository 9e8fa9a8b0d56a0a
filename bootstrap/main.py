"""Installs what is missing, then becomes the application or the tests."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from pathlib import Path

from bootstrap import llama, prerequisites
from bootstrap.environment import Environment
from bootstrap.shell import SetupError, say

_WITHOUT_WINDOW = ("run", "models", "doctor", "-h", "--help", "--version")


def _prepare(environment: Environment, command: str) -> bool:
    testing = command == "test"
    pending = environment.pending(testing)
    backend = llama.detect_backend() if pending else None
    problems = prerequisites.problems(
        environment.folder,
        needs_venv="venv" in pending,
        needs_compiler=backend is not None and "llama" in pending and not llama.cached_wheel(backend),
        needs_qt=command not in _WITHOUT_WINDOW,
        on_screen=command not in _WITHOUT_WINDOW and not testing,
    )
    for problem in problems:
        say(problem)
    if backend and not problems:
        environment.install(testing, backend)
    return not problems


def main(arguments: list[str]) -> int:
    environment = Environment(Path(__file__).resolve().parent.parent)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not _prepare(environment, arguments[0] if arguments else ""):
            return 2
    except KeyboardInterrupt:
        say("Interrupted. Starting again goes on from here.")
        return 130
    except (SetupError, OSError) as error:
        say(str(error))
        return 2
    command = [str(environment.python), "-P", "-m", "workbench", *arguments]
    if arguments[:1] == ["test"]:
        os.chdir(environment.root)
        command = [str(environment.python), "-m", "pytest", *arguments[1:]]
    if sys.platform != "win32":
        os.execv(command[0], command)
    return subprocess.call(command)
