"""The virtual environment, installed in steps that are each recorded when done, so that set-up resumes."""

from __future__ import annotations

import hashlib
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bootstrap import llama
from bootstrap.shell import SetupError, run, say, show

_TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class Environment:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.python = self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        self._constraints = root / "constraints.txt"
        self._torch = re.findall(r"^torch==\S+", self._constraints.read_text(), re.MULTILINE)[0]
        project = str(root).encode() + (root / "pyproject.toml").read_bytes() + self._constraints.read_bytes()
        digest = hashlib.sha256(project).hexdigest()
        # A step is done again when what it was done for has changed.
        self._recipes = {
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

    def install(self, testing: bool, backend: llama.Backend) -> None:
        with self._locked():
            for step in self.pending(testing):  # another start may have done some while we waited
                self._forget_half_installed()
                self._install(step, backend)
                self._stamp(step).parent.mkdir(exist_ok=True)
                self._stamp(step).write_text(self._recipes[step])

    def _stamp(self, step: str) -> Path:
        return self.folder / "steps" / step

    def _is_done(self, step: str) -> bool:
        return self._stamp(step).exists() and self._stamp(step).read_text() == self._recipes[step]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            if sys.platform != "win32":
                import fcntl

                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    say("Waiting for another start.py to finish installing.")
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _forget_half_installed(self) -> None:
        """pip writes INSTALLER last, yet would take a package without it for installed."""
        for pattern in ("lib/*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
            for record in self.folder.glob(pattern):
                if not (record / "INSTALLER").exists():
                    shutil.rmtree(record)

    def _install(self, step: str, backend: llama.Backend) -> None:
        if step == "venv":
            say(f"Making a virtual environment in {self.folder}.")
            shutil.rmtree(self._stamp(step).parent, ignore_errors=True)
            for link in self.folder.glob("bin/python*"):  # they may point to a Python that has gone
                link.unlink()
            worked = run([sys.executable, "-m", "venv", self.folder])
        elif step == "torch":
            worked = self._install_torch(backend)
        elif step == "llama":
            say(f"Installing llama-cpp-python for {backend.name}: {backend.reason}.")
            wheel = llama.cached_wheel(backend) or llama.build_wheel(self.python, backend)
            worked = self._pip("--force-reinstall", "--no-deps", wheel)
        else:
            say(
                "Installing the test tools."
                if step == "test"
                else "Installing Pie Workbench and its libraries."
            )
            worked = self._pip("-e", f"{self.root}{'[test]' * (step == 'test')}")
        if not worked:
            raise SetupError("Installing failed; the cause is above. Starting again goes on from here.")

    def _install_torch(self, backend: llama.Backend) -> bool:
        say("Installing torch.")
        if sys.platform != "linux" or backend.name == "CUDA":
            return self._pip(self._torch)
        cpu_only = f"{self._torch}+cpu"
        if self._pip(cpu_only, optional=True):
            return True
        from_pytorch = "--no-deps", "--index-url", _TORCH_CPU_INDEX, "--timeout", "10", "--retries", "1"
        if self._pip(*from_pytorch, cpu_only, optional=True):
            return True
        say("No CPU-only build of torch is within reach. The usual one brings several GB of CUDA libraries.")
        return self._pip(self._torch)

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
