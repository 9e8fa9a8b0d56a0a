"""Checks the installation, for `doctor`. Devices are asked in a job, since a bad build may crash its process."""

import asyncio
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec
import psutil

from engine.jobs import job_main, run_job
from engine.models import hub_cache
from engine.models.files import free_space
from engine.models.library import model_folders
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir, config_dir, data_dir
from engine.protocol.values import Check, spelled_size
from engine.protocol.versions import shell_command, versions

_BACKENDS = {"cuda": "CUDA", "metal": "Metal", "vulkan": "Vulkan", "hip": "HIP", "sycl": "SYCL"}
_LITTLE_SPACE = 2 * 10**9  # the starter, its conversion and the sandbox's Python


def _rebuild(backend: str | None = None) -> str:
    start = ["python" if sys.platform == "win32" else "python3", "start.py", "rebuild"]
    pip = ["pip", "install", "--force-reinstall", "--no-deps", "--no-cache-dir"]
    if backend:
        start.append(backend)
        pip += ["-C", f"cmake.args=-DGGML_{backend.upper()}=ON"]
    pinned = next(each for each in metadata.requires("pie-workbench") or () if each.startswith("llama-cpp"))
    return f"In a checkout, run {shell_command(*start)}; otherwise run {shell_command(*pip, pinned)}."


def _nvidia_cards() -> list[str]:
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, encoding="utf-8", errors="replace", timeout=20
        )
        return re.findall(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listing, re.MULTILINE)
    return []


def _built_for() -> list[str]:
    """Every build ships all the backends' headers, but only its own libraries."""
    files = {file.name for file in metadata.files("llama-cpp-python") or () if file.suffix != ".h"}
    return [name for key, name in _BACKENDS.items() if any(f"ggml-{key}." in file for file in files)]


def hardware() -> Iterator[Check]:
    from engine.backend.native import devices

    backends, gpus = _built_for(), [device.name for device in devices.find()]
    yield Check("Backend", f"llama.cpp, built for {' and '.join(backends) or 'the CPU'}")
    memory = psutil.virtual_memory()
    yield Check(
        "CPU",
        f"{platform.machine()}, {psutil.cpu_count(logical=False) or psutil.cpu_count()} cores, "
        f"{spelled_size(memory.available)} of {spelled_size(memory.total)} memory free",
    )
    if gpus:
        yield Check("GPU", ", ".join(gpus))
    elif backends:
        fix = "Check the GPU's driver and, for CUDA, `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        yield Check("GPU", f"the {backends[0]} build finds none, so models run on the CPU", fix)
    elif cards := _nvidia_cards():
        toolkit = "" if shutil.which("nvcc") else "Install the CUDA toolkit, with nvcc. "
        yield Check("GPU", f"this build cannot use {', '.join(cards)}", toolkit + _rebuild("cuda"))
    elif sys.platform == "darwin" and platform.machine() == "arm64":
        yield Check("GPU", "this build cannot use Apple's GPU", _rebuild("metal"))
    else:
        yield Check("GPU", "none")


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def _store(topic: str, folder: Path, variable: str, needed: int = 0) -> Check:
    elsewhere = f"or set {variable} to another folder."
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
        free = free_space(folder)
    except OSError as error:
        return Check(
            topic, f"{folder} cannot be written: {error.strerror}", f"Make it a writable folder, {elsewhere}"
        )
    text = f"{folder}: {spelled_size(_size(folder))} used, {spelled_size(free)} free"
    return Check(
        topic,
        text,
        f"Make room, as with `pie-workbench models remove M`, {elsewhere}" if free < needed else None,
    )


def storage() -> Iterator[Check]:
    yield _store("Settings", config_dir(), "PIE_WORKBENCH_HOME")
    yield _store("Data", data_dir(), "PIE_WORKBENCH_HOME")
    yield _store("Cache", cache_dir(), "PIE_WORKBENCH_HOME", _LITTLE_SPACE)
    yield _store("Downloads", hub_cache.root(), "HF_HUB_CACHE", _LITTLE_SPACE)
    try:
        folders = model_folders()
    except EngineError as error:
        yield Check("Model folders", "those that you added are not searched", str(error))
        return
    for folder in folders:
        if folder.problem:
            command = shell_command("pie-workbench", "models", "drop-folder", folder.path)
            drop = "" if folder.tool else f", or run {command}"
            yield Check("Model folder", f"{folder.path}: {folder.problem}", f"Make it readable{drop}.")
        elif folder.path != str(hub_cache.root()):
            yield Check("Model folder", f"{folder.path} ({folder.tool or 'added'})")


async def diagnose() -> list[Check]:
    """The engine's side."""
    try:
        found = await run_job("engine.diagnosis", [], lambda *_, **__: None)
        devices = msgspec.json.decode(found, type=list[Check])
    except EngineError as error:
        lines = str(error).splitlines()
        devices = [Check("Backend", f"llama.cpp does not load: {lines[-1]}", _rebuild())]
    return await asyncio.to_thread(lambda: [*versions(), *devices, *storage()])


if __name__ == "__main__":
    job_main(lambda _: msgspec.json.encode(list(hardware())).decode())
