"""Loads a model in a process of its own first, so that a kernel that crashes takes no run with it.

If that process crashes, the next one tries a safer mode. A model is tried once for each build of llama.cpp.
"""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from engine.backend.build import rebuild_command
from engine.jobs import JobDied, Report, job_main, run_job
from engine.models.ollama import ChatLayers
from engine.protocol.crashes import Death, activity, spelled_exit
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelOptions
from engine.runtime.serving.safe_mode import SafeMode, kernels_folder

_PAGES = 2
_SURVIVED, _NO_GPU_TO_GIVE_UP = "survived", "no GPU"
_STARTING = "starting llama.cpp"


class Verdict(NamedTuple):
    mode: SafeMode
    notice: str | None = None  # It tells the user what the trial had to give up.


def options_in(mode: SafeMode, options: ModelOptions) -> ModelOptions:
    """Returns the options as the mode allows them. Giving up the local GPU does not affect remote workers."""
    return options if mode.gpu or options.workers else replace(options, gpu_layers=0)


async def find_mode(name: str, path: Path, options: ModelOptions, first: SafeMode, report: Report) -> Verdict:
    """Returns the fastest mode, from `first` on, that loads without a crash. Raises EngineError if none."""
    crash: Death | None = None
    for mode in first.and_safer():
        gives_up_gpu = mode.gpu != first.gpu
        if gives_up_gpu and (options.gpu_layers == 0 or options.workers):
            break
        task = msgspec.json.encode([name, replace(options, chat_template=None, loras=()), mode, gives_up_gpu])
        try:
            if await run_job(__name__, [str(path), task.decode()], report) == _NO_GPU_TO_GIVE_UP:
                break
        except JobDied as error:
            _refuse_if_out_of_memory(name, error.death)
            if error.death.activity == _STARTING:  # No mode can help with that.
                raise EngineError(f"{error.death.report('A trial load')}\nRun {rebuild_command()}.") from None
            if error.death.crashed:
                crash = crash or error.death
                continue
            return Verdict(first)  # It was a Python exception, which the real load will raise too.
        return Verdict(mode, _notice(mode, crash) if crash else None)
    assert crash
    raise EngineError(
        f"{crash.report('llama.cpp')}\nIt also crashes in every safer mode. "
        "Either the model's file or the build of llama.cpp is damaged. The `doctor` command checks the build."
    )


def _refuse_if_out_of_memory(name: str, death: Death) -> None:
    """A lack of memory is no fault of the build, and must not be remembered as one."""
    if (death.code < 0 and not death.crashed) or any("out of memory" in line for line in death.last_words):
        raise EngineError(
            f"{death.report('A trial load')}\n{name} probably needs more memory than is free. "
            "Try a smaller model, or fewer GPU layers."
        )


def _notice(mode: SafeMode, crash: Death) -> str:
    log = f" The crash's stacks are in {crash.log}" if crash.log else ""
    return (
        f"llama.cpp crashed in a trial load ({spelled_exit(crash.code)}). From now on, models load without "
        f"{mode.given_up}, and run more slowly. {mode.remedy}{log}"
    )


def _try(
    path: Path, report: Report, name: str, options: ModelOptions, mode: SafeMode, needs_gpu: bool
) -> str:
    activity(_STARTING)(lambda: import_module("engine.backend.native"))
    from engine.backend.kernel_check import multiply
    from engine.backend.miniature import miniature
    from engine.backend.native import devices
    from engine.backend.native.decoder import Decoder
    from engine.backend.native.weights import Weights
    from engine.backend.options import thread_count
    from engine.runtime.serving.placement import place

    if needs_gpu and not devices.find():
        return _NO_GPU_TO_GIVE_UP
    if mode.given_up:
        report(f"Loading {name} without {mode.given_up}")
    # The model may be wholly on a device today, and need the CPU's kernels when less memory is free.
    with suppress(EngineError, OSError):
        multiply(miniature(kernels_folder()), [], mode.extra_buffers)
    if not options.workers:  # A worker serves one process at a time, and that may be the engine.
        with suppress(EngineError, OSError):  # The real load reports these.
            options, *_, mends = place(name, path, options_in(mode, options), ChatLayers())
            places = devices.find_for(options)
            weights = Weights(
                path, options.gpu_layers, places=places, extra_buffers=mode.extra_buffers, mends=mends
            )
            Decoder(weights, _PAGES, options.kv_type, thread_count(options))  # It decodes, as a self-check.
    return _SURVIVED


if __name__ == "__main__":
    _task = msgspec.json.decode(sys.argv[2], type=tuple[str, ModelOptions, SafeMode, bool])
    job_main(lambda report: activity(f"loading {_task[0]}")(lambda: _try(Path(sys.argv[1]), report, *_task)))
