"""The virtual environment, installed in steps that are each recorded when done, so that set-up resumes."""

from __future__ import annotations

import hashlib
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from bootstrap import backends, llama, stamps
from bootstrap.backends import Backend
from bootstrap.installer import Installer
from bootstrap.progress import spelled_time
from bootstrap.shell import START, SetupError, say

_PROOF_VERSION = (
    1  # raise it when the kernel check learns of a new fault, and every installation is checked again
)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Environment:
    def __init__(self, root: Path) -> None:
        self._installer = installer = Installer(root)
        self.root, self.folder, self.python = root, installer.folder, installer.python
        self._choice = self.folder / "backend"

    def pending(self, testing: bool) -> list[str]:
        recipes = {step: recipe for step, recipe in self._recipes().items() if testing or step != "test"}
        due = [step for step, recipe in recipes.items() if stamps.read(self._stamp(step)) != recipe]
        return due if self.python.exists() and "venv" not in due else list(recipes)

    def backend(self) -> Backend:
        """The one that `rebuild` was given, or else the best."""
        return backends.choose(self._chosen())

    def install(self, testing: bool) -> None:
        """If the installed llama.cpp turns out to be faulty, this returns early and leaves its step pending."""
        with stamps.locked(self.folder):
            self._do(self.pending(testing))  # another start may have done some while we waited

    def rebuild(self, choice: str | None, backend: Backend) -> None:
        """Nothing changes until the new build is proven. If interrupted after that, the next start goes on."""
        with stamps.locked(self.folder):
            changes = {self._choice: choice, self._stamp("torch"): None, self._stamp("llama"): None}
            before = {path: stamps.read(path) for path in changes}
            working = "venv" not in self.pending(False) and self._stamp("app").exists()
            try:
                if working and "app" in self.pending(False):
                    self._do(["app"])  # the proof needs today's libraries
                wheel = self._installer.proven_wheel(backend) if working else None
                for path, text in changes.items():
                    stamps.write(path, text)
                if wheel:
                    self._do(["torch"])
                    self._install_llama(wheel)
            except SetupError as error:  # pip takes back an install that fails
                for path, text in before.items():
                    stamps.write(path, text)
                raise SetupError(f"{error}\nThe installation keeps its former backend.") from None
            self._do(self.pending(False), may_fall_back=False)

    def _recipes(self) -> dict[str, str]:
        """The steps, in order. A step is done again when its recipe has changed."""
        files = (self.root / "pyproject.toml", self._installer.constraints)
        project = hashlib.sha256(str(self.root).encode() + b"".join(file.read_bytes() for file in files))
        libraries = [
            file for site in self._installer.site_packages() for file in site.glob("llama_cpp/lib/*")
        ]
        installed = sorted((file.name, file.stat().st_mtime_ns) for file in libraries)
        return {
            "venv": "1",
            "torch": self._installer.torch,
            "app": project.hexdigest(),
            "llama": llama.REQUIREMENT,
            "proof": _digest(_PROOF_VERSION, llama.processor(), installed),
            "test": project.hexdigest(),
        }

    def _chosen(self) -> str | None:
        choice = stamps.read(self._choice)
        return choice if choice in backends.CHOICES else None

    def _stamp(self, step: str) -> Path:
        return self.folder / "steps" / step

    def _finish(self, step: str) -> None:
        stamps.write(self._stamp(step), self._recipes()[step])

    def _do(self, steps: list[str], may_fall_back: bool = True) -> None:
        installer, started, compilation = self._installer, time.monotonic(), None
        if "llama" in steps:
            backend = self.backend()
            say(f"Setting up for {backend.name}: {backend.reason}.")
        if "venv" in steps:
            shutil.rmtree(self._stamp("venv").parent, ignore_errors=True)
            installer.make_venv()
            self._finish("venv")
        with ExitStack() as stack:
            if "llama" in steps and not llama.cached_wheel(backend):
                say("llama.cpp compiles in the background. That takes some minutes, once.")
                compilation = stack.enter_context(installer.start_compiling(backend))
            if "torch" in steps:
                installer.install_torch(self.backend())
                self._finish("torch")
            if "app" in steps:
                installer.install_app()
                self._finish("app")
            if "llama" in steps:
                self._install_llama(self._wheel(backend, compilation, may_fall_back and not self._chosen()))
            elif "proof" in steps and not self._installed_build_works():
                return
        if "test" in steps:
            installer.install_test_tools()
            self._finish("test")
        if "llama" in steps:
            say(f"The set-up took {spelled_time(time.monotonic() - started)}.")

    def _wheel(self, backend: Backend, compilation: llama.Compilation | None, may_fall_back: bool) -> Path:
        try:
            return self._installer.proven_wheel(backend, compilation)
        except SetupError as error:
            if backend.key == "cpu" or not may_fall_back:
                raise
            say(str(error))
        say(f"Going on with the CPU. To try {backend.name} again, run `{START} rebuild {backend.key}`.")
        return self._installer.proven_wheel(backends.choose("cpu"))

    def _install_llama(self, proven_wheel: Path) -> None:
        self._installer.install_wheel(proven_wheel)
        self._finish("proof")
        self._finish("llama")

    def _installed_build_works(self) -> bool:
        try:
            self._installer.prove_installed()
        except SetupError as error:
            say(f"{error}\nIt will be replaced by a new build.")
            stamps.write(self._stamp("llama"), None)
            return False
        self._finish("proof")
        return True
