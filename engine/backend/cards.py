"""Lists this machine's graphics cards by asking their drivers, whatever llama.cpp was built for.

start.py uses this before anything is installed, so it has no dependencies.
"""

from __future__ import annotations

import ctypes
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_PATIENCE_SECONDS = 20
_VULKAN_1_2 = 1 << 22 | 2 << 12  # llama.cpp needs this version.
_KINDS = {1: "integrated", 2: "discrete", 4: "software"}  # These are values of VkPhysicalDeviceType.
_PROPERTIES_BYTES = 1024  # VkPhysicalDeviceProperties has 824.


class VulkanDevice(NamedTuple):
    kind: str  # This is "discrete", "integrated", "software" or "other".
    name: str


def _listing(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    return ""


def nvidia_cards() -> list[str]:
    return re.findall(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", _listing("nvidia-smi", "-L"), re.MULTILINE)


def vulkan_devices() -> list[VulkanDevice]:
    """Returns those with Vulkan 1.2 or newer. A child process asks, because a faulty driver may crash or hang."""
    listing = _listing(sys.executable, "-I", "-S", "-X", "utf8", __file__)
    return [VulkanDevice(*found) for found in re.findall(r"^device (\w+) (.+)$", listing, re.MULTILINE)]


def names(devices: list[VulkanDevice], kind: str) -> str:
    return ", ".join(device.name for device in devices if device.kind == kind)


def _ask_vulkan() -> Iterator[VulkanDevice]:
    loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    # These are a VkApplicationInfo and a VkInstanceCreateInfo. All else in them is zero.
    application = ctypes.create_string_buffer(struct.pack("iPPIPII", 0, 0, 0, 0, 0, 0, _VULKAN_1_2))
    request = struct.pack("iPIPIPIP", 1, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32()
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
    handles = (ctypes.c_void_p * count.value)()
    loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    for handle in handles[: count.value]:
        properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
        loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
        version, kind, name = struct.unpack_from("I12xI256s", properties)
        if version >= _VULKAN_1_2:
            yield VulkanDevice(_KINDS.get(kind, "other"), name.partition(b"\0")[0].decode(errors="replace"))


if __name__ == "__main__":
    for _device in _ask_vulkan():
        print("device", *_device)
