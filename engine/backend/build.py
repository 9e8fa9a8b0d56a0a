"""Finds facts about the installed build of llama.cpp without loading it."""

import os
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from blake3 import blake3

from engine.protocol.versions import shell_command

_BACKENDS = {"cuda": "CUDA", "metal": "Metal", "vulkan": "Vulkan", "hip": "HIP", "sycl": "SYCL"}
_SOUND_AMX = "-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse"  # bootstrap/llama.cmake says why AMX needs this.
# Variables that begin with these change which native code runs.
_VARIABLES = ("LD_PRELOAD", "GGML_", "CUDA_VISIBLE_DEVICES", "VK_")


def _libraries() -> list[Path]:
    spec = find_spec("llama_cpp")
    return sorted(Path(spec.origin).with_name("lib").glob("*ggml*")) if spec and spec.origin else []


def _cpu_features() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"^(?:flags|Features).*", info.read_text("utf-8"), re.MULTILINE)
    return found[0] if found else ""


def build_id() -> str:
    """Returns an id that changes when llama.cpp is installed again, and differs between kinds of CPU."""
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in _libraries()]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    return blake3(repr([files, _cpu_features(), variables]).encode()).hexdigest(8)


def gpu_backends() -> list[str]:
    return [name for key, name in _BACKENDS.items() if any(f"ggml-{key}." in f.name for f in _libraries())]


def rebuild_command(backend: str | None = None) -> str:
    """Returns the command that builds llama.cpp again, by default for the GPU backend that it has."""
    backend = (backend or next(iter(gpu_backends()), "")).lower()
    start = Path(sys.prefix).with_name("start.py")
    if start.exists() and Path(sys.prefix, "steps").exists() and backend in ("", "cuda", "metal", "vulkan"):
        python = "python" if sys.platform == "win32" else "python3"
        return shell_command(python, str(start), "rebuild", *[backend] * bool(backend))
    options = ["-DGGML_RPC=ON", f"-DGGML_{backend.upper()}=ON"] if backend else ["-DGGML_RPC=ON"]
    if "amx_int8" in _cpu_features():
        options.append(_SOUND_AMX)
    pinned = next(each for each in metadata.requires("pie-workbench") or () if each.startswith("llama-cpp"))
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    return shell_command(*pip, "-C", f"cmake.args={';'.join(options)}", pinned)
