"""Builds llama-cpp-python for this machine, proves the build, and keeps the wheel outside the checkout."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
import tempfile
import venv
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bootstrap.backends import Backend
from bootstrap.progress import Step
from bootstrap.shell import Command, SetupError, clear_log

REQUIREMENT = "llama-cpp-python==0.3.38"
CMAKE_INCLUDE = f"CMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).resolve().with_suffix('.cmake').as_posix()}"


def cmake_arguments(backend: Backend) -> str:
    return f"{backend.cmake} -DGGML_RPC=ON -DLLAVA_BUILD=OFF {os.environ.get('CMAKE_ARGS', '')}".strip()


def processor() -> list[str]:
    """The build is tuned to these features."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text("utf-8") if cpuinfo.exists() else ""
    return [sys.platform, platform.machine(), *re.findall(r"^(?:flags|Features).*", text, re.MULTILINE)[:1]]


def build_key(backend: Backend) -> str:
    """pip's own cache would ignore the build options and the processor."""
    changes = re.sub(r"#.*", "", Path(__file__).with_suffix(".cmake").read_text("utf-8")).split()
    recipe = [REQUIREMENT, cmake_arguments(backend), changes, processor()]
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def _wheel_folder(backend: Backend) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(cache) / "pie-workbench" / "wheels" / build_key(backend)


def cached_wheel(backend: Backend) -> Path | None:
    return next(_wheel_folder(backend).glob("*.whl"), None)


class Compilation:
    """A context manager. It compiles in the background, so that the other libraries can download meanwhile."""

    def __init__(self, python: Path, backend: Backend, log: Path) -> None:
        self.backend = backend
        folder = _wheel_folder(backend)
        folder.mkdir(parents=True, exist_ok=True)
        clear_log(log)
        self._scratch = tempfile.TemporaryDirectory(dir=folder)
        bare = Path(self._scratch.name) / "venv"  # this pip must not read what the other is still installing
        venv.create(bare, symlinks=sys.platform != "win32")
        variables = {"CMAKE_ARGS": cmake_arguments(backend), "SKBUILD_CMAKE_DEFINE": CMAKE_INCLUDE}
        if backend.nvcc:
            variables["CUDACXX"] = backend.nvcc
        if backend.vulkan_sdk:
            variables["VULKAN_SDK"] = backend.vulkan_sdk
        pip = [python, "-m", "pip", "--python", bare, "--disable-pip-version-check"]
        options = ["-v", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python"]
        self._command = Command(
            [*pip, "wheel", *options, "-w", self._scratch.name, REQUIREMENT], log, variables
        )

    def __enter__(self) -> Compilation:
        return self

    def __exit__(self, *_: object) -> None:
        self._command.stop()
        self._scratch.cleanup()

    def wheel(self, step: Step) -> Path:
        """Waits for the compiler, and moves the wheel into the cache."""
        if not step.wait(self._command).succeeded:
            raise self._command.failure(f"llama.cpp did not compile for {self.backend.name}.")
        wheel = next(Path(self._scratch.name).glob("*.whl"))
        return wheel.replace(_wheel_folder(self.backend) / wheel.name)


@contextmanager
def unpacked(wheel: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:  # /tmp may forbid running code
        try:
            with zipfile.ZipFile(wheel) as packed:
                packed.extractall(scratch)
        except zipfile.BadZipFile:
            raise SetupError(f"{wheel} is damaged.") from None
        yield Path(scratch)


def prove(python: Path, step: Step, package_folder: Path | None = None) -> None:
    """Raises SetupError unless the build in `package_folder`, or else the installed one, computes correctly."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [python, "-P", "-X", "faulthandler", "-m", "engine.backend.kernel_check", scratch]
        command = step.run(words, {"PYTHONPATH": str(package_folder or "")})
    if not command.succeeded:
        raise command.failure(
            "This build of llama.cpp does not load, or fails to multiply quantized weights."
        )
