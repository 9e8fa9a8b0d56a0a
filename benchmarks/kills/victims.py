"""A process of the product, what it has said, and killing it or its engine."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Literal

import psutil

Aim = Literal["app", "engine", "all"]


class Fault(Exception):
    """The product has broken a promise."""


def require(condition: object, promise: str) -> None:
    if not condition:
        raise Fault(promise)


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


class Victim:
    def __init__(self, module: str, *arguments: object) -> None:
        command, pipe = [sys.executable, "-m", module, *map(str, arguments)], subprocess.PIPE
        self._process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        self._family: set[psutil.Process] = set()
        self.said: list[Any] = []  # its lines of JSON
        self.printed: list[str] = []  # These are its other lines.
        self.complaints = ""
        self.killed_at = float("inf")
        self._readers = [
            threading.Thread(target=self._read_lines, args=[self._process.stdout]),
            threading.Thread(target=self._read_complaints, args=[self._process.stderr]),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def status(self) -> int | None:
        status: int | None = self._process.poll()
        return status

    def kill(self, aim: Aim) -> bool:
        """False if there was nothing to kill."""
        with suppress(psutil.NoSuchProcess):
            self._family |= set(family := self._process.children(recursive=True))
            engines = [each for each in family if not _is_gone(each) and each.cmdline()[-1:] == ["engine"]]
            targets = engines if aim == "engine" else [self._process, *(family if aim == "all" else ())]
            if targets and self.status is None:
                if aim != "engine":
                    self.killed_at = time.time()
                for each in targets:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                return True
        return False

    def bury(self, seconds: float) -> None:
        """It must end by itself, with all that it has started."""
        ended = wait_for(lambda: self.status is not None and all(map(_is_gone, self._family)), seconds)
        for each in () if ended else (self._process, *self._family):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        self._process.wait()
        for reader in self._readers:
            reader.join()
        require(ended, f"a process was left after {seconds:g} s")
        require("Traceback" not in self.complaints, f"it showed a traceback:\n{self.complaints}")
        require(self.status in (0, 1, 2, -9), f"it crashed with {self.status}:\n{self.complaints}")
        require(self.status not in (1, 2) or "pie-workbench: " in self.complaints, "it failed without a word")

    def _read_lines(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                try:
                    self.said.append(json.loads(line))
                except ValueError:
                    self.printed.append(line.decode(errors="replace").strip())

    def _read_complaints(self, pipe: IO[bytes]) -> None:
        with pipe:
            self.complaints = pipe.read().decode(errors="replace")
