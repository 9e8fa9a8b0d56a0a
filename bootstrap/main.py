"""Installs what is missing, then becomes the application or the tests."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from bootstrap import backends, llama, prerequisites
from bootstrap.environment import Environment
from bootstrap.shell import START, SetupError, say
from workbench import display

_WITHOUT_WINDOW = (
    "run",
    "serve",
    "worker",
    "users",
    "models",
    "doctor",
    "desktop-entry",
    "rebuild",
    "-h",
    "--help",
    "--version",
)


def _can_install(environment: Environment, command: str, backend: backends.Backend | None) -> bool:
    """`backend` is given if llama.cpp is to be installed."""
    needs_venv = "venv" in environment.pending(False)
    needs_compiler = backend is not None and not llama.cached_wheel(backend)
    if backend and (refusal := prerequisites.refusal(needs_compiler)):
        raise SetupError(refusal)
    problems = prerequisites.problems(
        environment.folder,
        needs_venv,
        needs_compiler,
        needs_qt=command not in _WITHOUT_WINDOW,
        on_screen=command not in (*_WITHOUT_WINDOW, "test"),
    )
    for problem in problems:
        say(problem)
    return not problems


def _prepare(environment: Environment, command: str) -> bool:
    while True:  # a step may find that an earlier one has to be done again
        pending = environment.pending(command == "test")
        if not _can_install(environment, command, environment.backend() if "llama" in pending else None):
            return False
        if not pending:
            break
        environment.install(command == "test")
    if command == "doctor" and not display.no_display():  # it reports those that are still missing
        prerequisites.supply_libraries(environment.folder, on_screen=True)
    return True


def _rebuild(environment: Environment, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=f"{START} rebuild",
        description="Install llama.cpp and torch for a backend, and keep to it. Without one, detect the best.",
    )
    parser.add_argument("backend", nargs="?", type=str.lower, choices=backends.CHOICES)
    choice = parser.parse_args(arguments).backend
    backend = backends.choose(choice)
    if not _can_install(environment, "rebuild", backend):
        return 2
    environment.rebuild(choice, backend)
    say(f"Pie Workbench is now built for {backend.name}. `{START} doctor` checks it.")
    return 0


def main(arguments: list[str]) -> int:
    environment = Environment(Path(__file__).resolve().parent.parent)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments[:1] == ["rebuild"]:
            return _rebuild(environment, arguments[1:])
        if arguments[:1] in (["-h"], ["--help"]):
            say(f"`{START} test` runs the tests, and `{START} rebuild` changes the backend.")
        if not _prepare(environment, arguments[0] if arguments else ""):
            return 2
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.")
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
    signal.signal(signal.SIGINT, lambda *_: None)  # the child gets Ctrl+C too, and must be left to tidy up
    return subprocess.call(command)
