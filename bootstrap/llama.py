"""Builds llama-cpp-python for this machine, once, and keeps the wheel outside the checkout."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import sys
import tempfile
import zipfile
from collections import deque
from pathlib import Path

from bootstrap.backends import Backend
from bootstrap.shell import SetupError, run, say

REQUIREMENT = "llama-cpp-python==0.3.38"


def cmake_arguments(backend: Backend) -> str:
    return f"{backend.cmake} -DGGML_RPC=ON -DLLAVA_BUILD=OFF {os.environ.get('CMAKE_ARGS', '')}".strip()


def build_key(backend: Backend) -> str:
    """pip's own cache ignores the build options, and the build is tuned to this processor."""
    cpuinfo = Path("/proc/cpuinfo")
    features = (
        re.findall(r"^(?:flags|Features).*", cpuinfo.read_text("utf-8"), re.MULTILINE)
        if cpuinfo.exists()
        else []
    )
    recipe = [REQUIREMENT, cmake_arguments(backend), sys.platform, platform.machine(), features[:1]]
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def _wheel_folder(backend: Backend) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(cache) / "pie-workbench" / "wheels" / build_key(backend)


def cached_wheel(backend: Backend) -> Path | None:
    return next(_wheel_folder(backend).glob("*.whl"), None)


def build_wheel(python: Path, backend: Backend) -> Path:
    say("Compiling llama.cpp. This takes some minutes, once.")
    folder = _wheel_folder(backend)
    folder.mkdir(parents=True, exist_ok=True)
    log: deque[str] = deque(maxlen=40)

    def on_line(line: str) -> None:
        log.append(line[:400])
        if step := re.match(r"\s*\[ *(\d+/\d+|\d+%)\]", line):
            print(
                f"  compiling {step[1]}",
                end="\r" if sys.stderr.isatty() else "\n",
                file=sys.stderr,
                flush=True,
            )

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        trim = Path(scratch) / "trim.cmake"
        trim.write_text("set(LLAMA_BUILD_COMMON OFF)\n")  # a third of the build, and only its tools use it
        environment = {"CMAKE_ARGS": cmake_arguments(backend)}
        environment["SKBUILD_CMAKE_DEFINE"] = f"CMAKE_PROJECT_llama.cpp_INCLUDE={trim.as_posix()}"
        if backend.nvcc:
            environment["CUDACXX"] = backend.nvcc
        options = ["-v", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python", "-w", scratch]
        if not run([python, "-m", "pip", "wheel", *options, REQUIREMENT], on_line, environment):
            raise SetupError("\n".join(["llama.cpp did not compile. The end of its log:", *log]))
        wheel = next(Path(scratch).glob("*.whl"))
        return wheel.replace(folder / wheel.name)


def _load_error(python: Path, wheel: Path) -> str | None:
    log = ["it crashed"]
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:  # /tmp may forbid running code
        try:
            with zipfile.ZipFile(wheel) as packed:
                packed.extractall(scratch)
        except zipfile.BadZipFile:
            return f"{wheel} is damaged"
        loads = run([python, "-P", "-c", "import llama_cpp"], log.append, {"PYTHONPATH": scratch})
    return None if loads else log[-1]


def proven_wheel(python: Path, backend: Backend) -> Path:
    """One that `python` can load. A cached one may be for a CUDA toolkit that has since been replaced."""
    if wheel := cached_wheel(backend):
        if not (error := _load_error(python, wheel)):
            return wheel
        say(f"The cached build does not load: {error}")
    wheel = build_wheel(python, backend)
    if error := _load_error(python, wheel):
        raise SetupError(f"llama.cpp compiled, but does not load: {error}")
    return wheel
