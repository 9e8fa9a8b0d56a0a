"""The devices that llama.cpp can be built for, and which of them this machine has."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from bootstrap import vulkan_sdk
from bootstrap.shell import START, SetupError, output_of
from engine.backend import cards

CHOICES = ("cpu", "cuda", "metal", "vulkan")
_INSTEAD = f"`{START} rebuild` takes the best backend that works here."


class Backend(NamedTuple):
    key: str  # one of CHOICES
    name: str
    reason: str
    cmake: str
    nvcc: str = ""
    vulkan_sdk: str = ""


def _cpu(reason: str) -> Backend:
    return Backend("cpu", "the CPU", reason, "-DPIE_METAL=OFF")  # llama.cmake reads it


def _cuda(reason: str, nvcc: str) -> Backend:
    return Backend("cuda", "CUDA", reason, "-DGGML_CUDA=ON", nvcc)


def _metal(reason: str) -> Backend:
    return Backend("metal", "Metal", reason, "-DGGML_METAL=ON")


def _vulkan(reason: str, sdk: vulkan_sdk.Sdk) -> Backend:
    return Backend("vulkan", "Vulkan", reason, "-DGGML_VULKAN=ON", vulkan_sdk=sdk.prefix)


def _nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which("nvcc", path=str(toolkit / "bin"))


def cuda_release(backend: Backend) -> tuple[int, int] | None:
    found = re.search(r"release (\d+)\.(\d+)", output_of([backend.nvcc, "--version"]) or "")
    return (int(found[1]), int(found[2])) if found else None


def detect() -> Backend:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return _metal("this is Apple silicon")
    nvidia = cards.nvidia_cards()
    if nvidia and (nvcc := _nvcc()):
        return _cuda("an NVIDIA GPU and its toolkit were found", nvcc)
    devices, sdk = cards.vulkan_devices(), vulkan_sdk.find()
    discrete = cards.names(devices, "discrete")
    if discrete and not sdk.lacks:
        return _vulkan(f"{discrete} and Vulkan's SDK were found", sdk)
    if nvidia:
        return _cpu("there is an NVIDIA GPU, but no CUDA toolkit (nvcc)")
    how = f"`{START} rebuild vulkan`"
    if discrete:
        return _cpu(f"there is a GPU ({discrete}), but Vulkan needs {sdk.lacks}. {how} says what to install")
    if integrated := cards.names(devices, "integrated"):  # Many of these are slower than the CPU.
        return _cpu(f"the only GPU is an integrated one ({integrated}). {how} builds for it")
    return _cpu("no GPU was found")


def _chosen_cuda(reason: str) -> Backend:
    if not (nvcc := _nvcc()):
        raise SetupError(
            "CUDA needs its toolkit, and nvcc was not found. Install the CUDA toolkit, "
            f"or set CUDA_HOME to its folder. {_INSTEAD}"
        )
    if not cards.nvidia_cards():
        raise SetupError(
            f"CUDA needs an NVIDIA GPU, and `nvidia-smi -L` lists none. "
            f"If you have one, install NVIDIA's driver. {_INSTEAD}"
        )
    return _cuda(reason, nvcc)


def _chosen_vulkan(reason: str) -> Backend:
    devices = cards.vulkan_devices()
    # llama.cpp uses a software rasterizer only if this variable names it, which is of use for tests.
    if not any(device.kind != "software" or os.environ.get("GGML_VK_VISIBLE_DEVICES") for device in devices):
        found = f"there is only the software rasterizer {devices[0].name}" if devices else "none was found"
        raise SetupError(
            f"Vulkan needs a GPU whose driver has Vulkan 1.2 or newer, and {found}. "
            f"If you have a GPU, install its Vulkan driver. {_INSTEAD}"
        )
    if (sdk := vulkan_sdk.find()).lacks:
        raise SetupError(f"Compiling for Vulkan needs {sdk.lacks}. {sdk.remedy} {_INSTEAD}")
    return _vulkan(reason, sdk)


def choose(choice: str | None) -> Backend:
    """One of `CHOICES`, or None for the best. Raises SetupError if it cannot work here."""
    reason, on_mac = "it was chosen with `rebuild`", platform.system() == "Darwin"
    if choice is None:
        return detect()
    if choice == "cpu":
        return _cpu(reason)
    if choice == "metal":
        if not on_mac:
            raise SetupError(f"Metal exists only on macOS. {_INSTEAD}")
        return _metal(reason)
    if on_mac:
        raise SetupError(f"On macOS, the backend for the GPU is Metal. {_INSTEAD}")
    return _chosen_cuda(reason) if choice == "cuda" else _chosen_vulkan(reason)
