"""Finds the tools and headers that llama.cpp's Vulkan backend is compiled with."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

_SYSTEM_PREFIXES = ("/usr/local", "/usr")
_OLDEST_HEADERS = "1.3.272"
_NEEDED_EXTENSION = b"VK_EXT_layer_settings"  # It came with that version, and llama.cpp always uses it.
_PACKAGES = {
    "dnf": "dnf install vulkan-headers vulkan-loader-devel glslc spirv-headers-devel",
    "pacman": "pacman -S --needed vulkan-headers vulkan-icd-loader shaderc spirv-headers",
    "apt-get": "apt-get install libvulkan-dev glslc spirv-headers",
}
_DOWNLOAD = "the Vulkan SDK from vulkan.lunarg.com, and set VULKAN_SDK to its folder"


class Sdk(NamedTuple):
    prefix: str  # This folder holds Vulkan's headers.
    lacks: str  # This is empty if the backend can be compiled.
    remedy: str


def _install_hint() -> str:
    if sys.platform == "win32":
        return "Run `winget install KhronosGroup.VulkanSDK`, and open a new terminal."
    manager = next(filter(shutil.which, _PACKAGES), "apt-get")
    return f"Run `sudo {_PACKAGES[manager]}`, or install {_DOWNLOAD}."


def find() -> Sdk:
    """Looks in VULKAN_SDK, then beside the shader compiler, as in a conda environment, and then in the system."""
    chosen = os.environ.get("VULKAN_SDK")
    glslc = (chosen and shutil.which("glslc", path=str(Path(chosen, "bin")))) or shutil.which("glslc")
    prefixes = [
        Path(each) for each in (chosen, glslc and Path(glslc).parent.parent, *_SYSTEM_PREFIXES) if each
    ]

    def holding(header: str) -> Path | None:
        return next((prefix for prefix in prefixes if (prefix / "include" / header).exists()), None)

    prefix = holding("vulkan/vulkan.hpp")
    core = prefix and prefix / "include" / "vulkan" / "vulkan_core.h"
    if core and core.exists() and _NEEDED_EXTENSION not in core.read_bytes():
        lacks = f"Vulkan's headers of version {_OLDEST_HEADERS} or newer (those in {prefix} are older)"
        return Sdk(str(prefix), lacks, f"Install {_DOWNLOAD}.")
    parts = {
        "the shader compiler glslc": glslc,
        "Vulkan's C++ headers": prefix,
        "the SPIR-V headers": holding("spirv/unified1/spirv.hpp") or holding("spirv-headers/spirv.hpp"),
    }
    lacks = " and ".join(name for name, found in parts.items() if not found)
    return Sdk(str(prefix or ""), lacks, _install_hint())
