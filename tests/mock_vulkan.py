"""A Vulkan loader that lists the devices of a test's choice, and the files that an SDK is known by."""

import shutil
import subprocess
import sys

import pytest

from tests.model_stores import put

needed = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")

# Each is a VkPhysicalDeviceType, the minor version of Vulkan, and a name.
RADEON, IRIS, LAVAPIPE = "2 3 Radeon RX 7800", "1 3 Iris Xe", "4 4 llvmpipe"
OLD_CARD, CRASHING = "2 1 Radeon HD 7750", "crash"

# The structures are declared as the Vulkan specification has them.
_LOADER = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { int type; void *next; char *name; uint32_t version; char *engine; uint32_t engineVersion, api; } Application;
typedef struct { int type; void *next; uint32_t flags; Application *application; uint32_t layers; char **layerNames;
                 uint32_t extensions; char **extensionNames; } Request;
typedef struct { uint32_t api, driver, vendor, device; int type; char name[256]; uint8_t rest[548]; } Properties;
static char *device(uint32_t index) { char name[20]; sprintf(name, "MOCK_DEVICE_%u", index); return getenv(name); }
int vkCreateInstance(Request *request, void *allocator, void **instance) {
    puts("A driver's chatter.");
    return request->type == 1 && !request->layers && !request->extensions && request->application->api >> 22 == 1 ? 0 : -9;
}
int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, char **devices) {
    for (*count = 0; *device(*count); ++*count) if (devices) devices[*count] = device(*count);
    return 0;
}
void vkGetPhysicalDeviceProperties(char *device, Properties *properties) {
    *properties = (Properties){0};
    if (sscanf(device, "%d %u %[^\n]", &properties->type, &properties->api, properties->name) < 3) abort();
    properties->api = 1 << 22 | properties->api << 12;
}
"""


def loader(folder, *devices):
    """Returns the variables under which new processes find these devices."""
    if not (library := folder / "libvulkan.so.1").exists():
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-o", library, put(folder / "loader.c", _LOADER)], check=True
        )
    listed = {f"MOCK_DEVICE_{index}": device for index, device in enumerate([*devices, ""])}
    return {"LD_LIBRARY_PATH": str(folder), **listed}


def sdk(folder):
    put(folder / "bin" / "glslc", "").chmod(0o755)
    put(folder / "include" / "vulkan" / "vulkan.hpp", "")
    put(folder / "include" / "vulkan" / "vulkan_core.h", "#define VK_EXT_layer_settings 1")
    put(folder / "include" / "spirv" / "unified1" / "spirv.hpp", "")
    return folder
