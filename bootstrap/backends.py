"""The devices that llama.cpp can be built for, and which of them this machine has."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bootstrap.shell import START, SetupError, output_of

CHOICES = ("cpu", "cuda", "metal")


class Backend(NamedTuple):
    key: str  # one of CHOICES
    name: str
    reason: str
    cmake: str
    nvcc: str = ""


def _cpu(reason: str) -> Backend:
    return Backend("cpu", "the CPU", reason, "-DPIE_METAL=OFF")  # llama.cmake reads it


def _cuda(reason: str, nvcc: str) -> Backend:
    return Backend("cuda", "CUDA", reason, "-DGGML_CUDA=ON", nvcc)


def _metal(reason: str) -> Backend:
    return Backend("metal", "Metal", reason, "-DGGML_METAL=ON")


def _has_nvidia_gpu() -> bool:
    return "GPU " in (output_of(["nvidia-smi", "-L"]) or "")


def _nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=str(toolkit / "bin"))


def cuda_release(backend: Backend) -> tuple[int, int] | None:
    found = re.search(r"release (\d+)\.(\d+)", output_of([backend.nvcc, "--version"]) or "")
    return (int(found[1]), int(found[2])) if found else None


def detect() -> Backend:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return _metal("this is Apple silicon")
    if not _has_nvidia_gpu():
        return _cpu("no NVIDIA GPU was found")
    if not (nvcc := _nvcc()):
        return _cpu("there is an NVIDIA GPU, but no CUDA toolkit (nvcc)")
    return _cuda("an NVIDIA GPU and its toolkit were found", nvcc)


def choose(choice: str | None) -> Backend:
    """One of `CHOICES`, or None for the best. Raises SetupError if it cannot work here."""
    reason, on_mac = "it was chosen with `rebuild`", platform.system() == "Darwin"
    instead = f"`{START} rebuild` takes the best backend that works here."
    if choice is None:
        return detect()
    if choice == "cpu":
        return _cpu(reason)
    if choice == "metal":
        if not on_mac:
            raise SetupError(f"Metal exists only on macOS. {instead}")
        return _metal(reason)
    if on_mac:
        raise SetupError(f"CUDA does not exist on macOS. {instead}")
    if not (nvcc := _nvcc()):
        raise SetupError(
            "CUDA needs its toolkit, and nvcc was not found. Install the CUDA toolkit, "
            f"or set CUDA_HOME to its folder. {instead}"
        )
    if not _has_nvidia_gpu():
        raise SetupError(
            f"CUDA needs an NVIDIA GPU, and `nvidia-smi -L` lists none. "
            f"If you have one, install NVIDIA's driver. {instead}"
        )
    return _cuda(reason, nvcc)
