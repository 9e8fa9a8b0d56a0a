"""Checks the installation, for `doctor`. Devices are asked in a job, since a bad build may crash its process."""

import asyncio
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from engine.backend import cards
from engine.backend.build import gpu_backends, rebuild_command
from engine.backend.miniature import TYPES, miniature
from engine.jobs import JobDied, job_main, run_job
from engine.models import hf_cache
from engine.models.file_checks import free_space
from engine.models.library import model_folders
from engine.protocol.crashes import activity
from engine.protocol.errors import EngineError
from engine.protocol.home import cache_dir, config_dir, data_dir
from engine.protocol.values import Check, spelled_size
from engine.protocol.versions import shell_command, versions
from engine.runtime.serving.safe_mode import Record, kernels_folder

_LITTLE_SPACE = 2 * 10**9  # the starter, its conversion and the sandbox's Python
_DRIVER_FIXES = {
    "CUDA": "Check the GPU's driver, `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    "Vulkan": "Check that the GPU's driver has Vulkan 1.2, with `vulkaninfo --summary`, and check GGML_VK_VISIBLE_DEVICES.",
}


def _rebuild(backend: str | None = None) -> str:
    return f"Run {rebuild_command(backend)}."


def _unused_gpu() -> Check:
    """Describes the GPU, if there is one, to a build for the CPU."""
    if nvidia := cards.nvidia_cards():
        toolkit = "" if shutil.which("nvcc") else "Install the CUDA toolkit, with nvcc. "
        return Check("GPU", f"this build cannot use {', '.join(nvidia)}", toolkit + _rebuild("cuda"))
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return Check("GPU", "this build cannot use Apple's GPU", _rebuild("metal"))
    devices = cards.vulkan_devices()
    if discrete := cards.names(devices, "discrete"):
        return Check("GPU", f"this build cannot use {discrete}", _rebuild("vulkan"))
    if integrated := cards.names(devices, "integrated"):  # It is no fault, since the CPU may be faster.
        return Check(
            "GPU", f"{integrated} is integrated and unused; {rebuild_command('vulkan')} builds for it"
        )
    return Check("GPU", "none")


def _used_gpus(gpus: list[str], backends: list[str]) -> Check:
    listed = cards.vulkan_devices() if "Vulkan" in backends else []
    if software := cards.names([device for device in listed if device.name in gpus], "software"):
        text = f"{software} is a software rasterizer, which is much slower than the CPU's own kernels"
        return Check("GPU", text, "Unset GGML_VK_VISIBLE_DEVICES.")
    return Check("GPU", ", ".join(gpus))


def hardware() -> Iterator[Check]:
    from engine.backend.native import devices

    backends, gpus = gpu_backends(), [device.name for device in devices.find()]
    yield Check("Backend", f"llama.cpp, built for {' and '.join(backends) or 'the CPU'}")
    memory = psutil.virtual_memory()
    yield Check(
        "CPU",
        f"{platform.machine()}, {psutil.cpu_count(logical=False) or psutil.cpu_count()} cores, "
        f"{spelled_size(memory.available)} of {spelled_size(memory.total)} memory free",
    )
    if gpus:
        yield _used_gpus(gpus, backends)
    elif backends:
        fix = _DRIVER_FIXES.get(backends[0], "Check the GPU's driver.")
        yield Check("GPU", f"the {backends[0]} build finds none, so models run on the CPU", fix)
    else:
        yield _unused_gpu()


def kernels() -> Iterator[Check]:
    from engine.backend.kernel_check import check_kernels

    if (mode := Record().mode).given_up:
        yield Check("Kernels", f"since a crash, models load without {mode.given_up}", mode.remedy)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # the cache may be unusable
        passed = activity("multiplying quantized weights")(lambda: check_kernels(Path(scratch)))
    yield Check("Kernels", f"{', '.join(TYPES)} multiply correctly on {passed}")


def write_miniature() -> str:
    try:
        return str(miniature(kernels_folder()))
    except OSError as error:
        raise EngineError(f"Cannot write the built-in test model: {error}") from None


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
    yield _store("Downloads", hf_cache.root(), "HF_HUB_CACHE", _LITTLE_SPACE)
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
        elif folder.path != str(hf_cache.root()):
            yield Check("Model folder", f"{folder.path} ({folder.tool or 'added'})")


async def _in_job(part: str) -> list[Check]:
    return msgspec.json.decode(await run_job(__name__, [part], lambda *_, **__: None), type=list[Check])


async def _native() -> list[Check]:
    try:
        found = await _in_job("hardware")
    except EngineError as error:
        raised = (
            isinstance(error, JobDied) and not error.death.crashed
        )  # then the last line has the exception
        reason = str(error).splitlines()[-1 if raised else 0]
        return [Check("Backend", f"llama.cpp does not load: {reason}", _rebuild())]
    try:
        return found + await _in_job("kernels")
    except EngineError as error:
        text = error.death.report("llama.cpp") if isinstance(error, JobDied) else str(error)
        return [*found, Check("Kernels", " ".join(text.splitlines()), _rebuild())]


async def diagnose() -> list[Check]:
    """The engine's side."""
    native = await _native()
    return await asyncio.to_thread(lambda: [*versions(), *native, *storage()])


if __name__ == "__main__":
    _part = {"hardware": hardware, "kernels": kernels}[sys.argv[1]]
    job_main(lambda _: msgspec.json.encode(list(_part())).decode())
