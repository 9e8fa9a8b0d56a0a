"""The virtual environment, installed in steps that are each recorded when done, so that set-up resumes."""

from __future__ import annotations

import hashlib
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bootstrap import backends, llama, torch_builds
from bootstrap.backends import Backend
from bootstrap.shell import SetupError, run, say, show

_BACKEND_STEPS = ("torch", "llama")


def _try_lock(descriptor: int) -> bool:
    """The lock lasts until the file is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _read(path: Path) -> str | None:
    return path.read_text("utf-8") if path.exists() else None


def _write(path: Path, text: str | None) -> None:
    if text is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.python = self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        self._choice = self.folder / "backend"
        self._constraints = root / "constraints.txt"
        self._torch = re.findall(r"^torch==\S+", self._constraints.read_text("utf-8"), re.MULTILINE)[0]
        project = str(root).encode() + (root / "pyproject.toml").read_bytes() + self._constraints.read_bytes()
        digest = hashlib.sha256(project).hexdigest()
        # A step is done again when what it was done for has changed.
        self._recipes: dict[str, str] = {
            "venv": "1",
            "torch": self._torch,
            "llama": llama.REQUIREMENT,
            "app": digest,
            "test": digest,
        }

    def pending(self, testing: bool) -> list[str]:
        steps = [step for step in self._recipes if testing or step != "test"]
        if not self.python.exists() or not self._is_done("venv"):
            return steps
        return [step for step in steps if not self._is_done(step)]

    def backend(self) -> Backend:
        """The one that `rebuild` was given, or else the best."""
        choice = _read(self._choice)
        return backends.choose(choice if choice in backends.CHOICES else None)

    def install(self, testing: bool) -> None:
        with self._locked():
            self._do(self.pending(testing))  # another start may have done some while we waited

    def rebuild(self, choice: str | None, backend: Backend) -> None:
        """Nothing changes until the new build has loaded. If interrupted after that, the next start goes on."""
        with self._locked():
            changes = {self._choice: choice, **{self._stamp(step): None for step in _BACKEND_STEPS}}
            before = {path: _read(path) for path in changes}
            working = "venv" not in self.pending(False) and self._stamp("app").exists()
            try:
                if working:
                    llama.proven_wheel(self.python, backend)
                for path, text in changes.items():
                    _write(path, text)
                if working:
                    self._do(_BACKEND_STEPS)
            except SetupError as error:  # pip takes back an install that fails
                for path, text in before.items():
                    _write(path, text)
                raise SetupError(f"{error}\nThe installation keeps its former backend.") from None
            self._do(self.pending(False))

    def _do(self, steps: Iterable[str]) -> None:
        for step in steps:
            self._forget_half_installed()
            if not self._install(step):
                raise SetupError("Installing failed; the cause is above. The same command goes on from here.")
            _write(self._stamp(step), self._recipes[step])

    def _stamp(self, step: str) -> Path:
        return self.folder / "steps" / step

    def _is_done(self, step: str) -> bool:
        return _read(self._stamp(step)) == self._recipes[step]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("ab") as lock:
            if not _try_lock(lock.fileno()):
                say("Waiting for another start.py to finish installing.")
                while not _try_lock(lock.fileno()):
                    time.sleep(0.5)
            yield

    def _forget_half_installed(self) -> None:
        """pip writes INSTALLER last, yet would take a package without it for installed."""
        for pattern in ("lib/*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
            for record in self.folder.glob(pattern):
                if not (record / "INSTALLER").exists():
                    shutil.rmtree(record)

    def _install(self, step: str) -> bool:
        if step == "venv":
            say(f"Making a virtual environment in {self.folder}.")
            shutil.rmtree(self._stamp(step).parent, ignore_errors=True)
            for link in self.folder.glob("bin/python*"):  # they may point to a Python that has gone
                link.unlink()
            return run([sys.executable, "-m", "venv", self.folder])
        if step == "torch":
            return self._install_torch(self.backend())
        if step == "llama":
            backend = self.backend()
            say(f"Installing llama-cpp-python for {backend.name}: {backend.reason}.")
            wheel = llama.cached_wheel(backend) or llama.build_wheel(self.python, backend)
            return self._pip("--force-reinstall", "--no-deps", wheel)
        say("Installing the test tools." if step == "test" else "Installing Pie Workbench and its libraries.")
        return self._pip("-e", f"{self.root}{'[test]' * (step == 'test')}")

    def _install_torch(self, backend: Backend) -> bool:
        say("Installing torch.")
        builds = torch_builds.builds(self._torch, backend)
        if any(self._pip(*arguments, optional=True) for arguments in builds.preferred):
            return True
        if builds.preferred:
            say(builds.drawback)
        return self._pip(builds.usual)

    def _pip(self, *arguments: object, optional: bool = False) -> bool:
        def on_line(line: str) -> None:
            if not (optional and line.startswith(("ERROR", "WARNING"))):
                show(line)

        command = [
            self.python,
            "-m",
            "pip",
            "install",
            "--disable-pip-version-check",
            "-c",
            self._constraints,
        ]
        return run([*command, *arguments], on_line)
