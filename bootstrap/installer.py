"""Carries out the steps of the set-up. `environment` decides which are due."""

from __future__ import annotations

import re
import shutil
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

from bootstrap import llama, torch_builds
from bootstrap.backends import Backend
from bootstrap.progress import Step
from bootstrap.shell import Command, SetupError, say


def _requirements(folders: list[Path], package: str) -> list[str]:
    """Those of a package that is installed or unpacked in one of the folders, without its extras."""
    found = metadata.distributions(name=package, path=[str(folder) for folder in folders])
    return [each for each in next(iter(found)).requires or () if not re.search(r"\bextra ==", each)]


class Installer:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".venv"
        self.python = self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        self.constraints = root / "constraints.txt"
        self.torch = re.findall(r"^torch==\S+", self.constraints.read_text("utf-8"), re.MULTILINE)[0]

    def site_packages(self) -> list[Path]:
        return list(
            self.folder.glob("Lib/site-packages" if sys.platform == "win32" else "lib/*/site-packages")
        )

    def make_venv(self) -> None:
        with self._step("venv", "Making the virtual environment .venv") as step:
            for link in self.folder.glob("bin/python*"):  # they may point to a Python that has gone
                link.unlink()
            if not (command := step.run([sys.executable, "-m", "venv", self.folder])).succeeded:
                raise command.failure("The virtual environment could not be made.")

    def install_torch(self, backend: Backend) -> None:
        builds = torch_builds.builds(self.torch, backend)
        if builds.preferred:
            with self._step("torch", "Installing torch") as step:
                if any(self._try_pip(step, *arguments).succeeded for arguments in builds.preferred):
                    return
            say(builds.drawback)
        with self._step("torch", f"Installing {'the usual ' * bool(builds.preferred)}torch") as step:
            self._pip(step, builds.usual)

    def install_app(self) -> None:
        """All but llama-cpp-python, which pip would compile with its own options."""
        with self._step("app", "Installing the other libraries") as step:
            self._pip(step, "--no-deps", "-e", self.root)
            needed = _requirements(self.site_packages(), "pie_workbench")
            self._pip(step, *(each for each in needed if each != llama.REQUIREMENT))

    def install_test_tools(self) -> None:
        with self._step("test", "Installing the test tools") as step:
            self._pip(step, "-e", f"{self.root}[test]")

    def start_compiling(self, backend: Backend) -> llama.Compilation:
        return llama.Compilation(self.python, backend, self._log(f"compile-{backend.key}"))

    def proven_wheel(self, backend: Backend, compilation: llama.Compilation | None = None) -> Path:
        """A cached wheel is proven again: it may be for a CUDA toolkit that has since been replaced."""
        if not compilation and (wheel := llama.cached_wheel(backend)):
            try:
                return self._prove_wheel(wheel, backend)
            except SetupError:
                say("The cached build does not work here, so llama.cpp is compiled again.")
        with ExitStack() as stack:
            compilation = compilation or stack.enter_context(self.start_compiling(backend))
            with Step(f"Compiling llama.cpp for {backend.name}") as step:
                wheel = compilation.wheel(step)
        return self._prove_wheel(wheel, backend)

    def install_wheel(self, wheel: Path) -> None:
        with self._step("llama", "Installing llama-cpp-python") as step:
            self._pip(step, "--force-reinstall", "--no-deps", wheel)

    def prove_installed(self) -> None:
        with self._step("check-installed", "Checking the installed build of llama.cpp") as step:
            llama.prove(self.python, step)

    def _prove_wheel(self, wheel: Path, backend: Backend) -> Path:
        label = f"Checking the build for {backend.name}"
        with self._step(f"check-{backend.key}", label) as step, llama.unpacked(wheel) as folder:
            self._pip(step, *_requirements([folder], "llama_cpp_python"))
            llama.prove(self.python, step, folder)
        return wheel

    def _log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def _step(self, log: str, label: str) -> Step:
        return Step(label, self._log(log))

    def _try_pip(self, step: Step, *arguments: object) -> Command:
        for folder in self.site_packages():
            for record in folder.glob("*.dist-info"):
                # pip writes INSTALLER last, yet would take a package without it for installed.
                if not (record / "INSTALLER").exists():
                    shutil.rmtree(record)
        pip = [self.python, "-m", "pip", "install", "--disable-pip-version-check", "-c", self.constraints]
        return step.run([*pip, *arguments])

    def _pip(self, step: Step, *arguments: object) -> None:
        if not (command := self._try_pip(step, *arguments)).succeeded:
            raise command.failure("Installing failed. The same command goes on from here.")
