"""Loads the model that the user named into a backend, without blocking the event loop."""

import asyncio
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from engine.backend.digest import sampled_digest
from engine.backend.options import check_options, pool_tokens
from engine.jobs import Report
from engine.models import ollama
from engine.models.manager import pull
from engine.models.sources import parse_source
from engine.protocol.crashes import activity
from engine.protocol.errors import DoesNotFit, EngineError, Mismatch
from engine.protocol.values import BASE_KV_TOKENS, MAX_GPU_LAYERS, ModelOptions
from engine.runtime.serving.fitting import refusal
from engine.runtime.serving.model_thread import ModelThread
from engine.runtime.serving.safe_mode import Record, SafeMode
from engine.runtime.serving.trial_load import find_mode, options_in

if TYPE_CHECKING:
    from engine.backend.backend import Backend  # It imports torch, which only loading a model should do.


class Loaded(NamedTuple):
    name: str
    backend: "Backend"
    thread: ModelThread

    def close(self) -> None:
        """Frees the model's memory once the batch in flight has ended."""
        self.thread.post(partial(activity(f"unloading {self.name}"), self.backend.close))
        self.thread.end()


def _open(
    name: str,
    path: Path,
    chat: ollama.ChatLayers,
    options: ModelOptions,
    mode: SafeMode,
    whole: bool,
    on_progress: Callable[[float], bool],
) -> "Backend":
    from engine.backend.backend import Backend
    from engine.backend.native.weights import OutOfMemory
    from engine.runtime.serving.placement import place

    default_pool = options.kv_tokens is None
    options, warning, needs, state_bytes, mends = place(name, path, options_in(mode, options), chat)
    if warning and whole:
        raise DoesNotFit(warning, [])
    backend = None
    load = partial(
        Backend,
        on_progress=on_progress,
        extra_buffers=mode.extra_buffers,
        state_bytes=state_bytes,
        mends=mends,
    )
    if default_pool and pool_tokens(options) > BASE_KV_TOKENS:
        with suppress(OutOfMemory):  # A device, or the system, may grant less than it calls free.
            backend = load(path, options)
        options = replace(options, kv_tokens=BASE_KV_TOKENS)
    try:
        backend = backend or load(path, options)
    except OutOfMemory as error:
        if not needs:
            raise
        layers = min(options.gpu_layers or MAX_GPU_LAYERS, len(needs.layers))
        offered = replace(options, kv_tokens=None) if default_pool else options
        raise refusal(f"{error}.", offered, layers * 3 // 4, pool_tokens(options) // 2) from None
    backend.warning = backend.warning or warning
    return backend


async def _open_on(thread: ModelThread, name: str, open_backend: Callable[..., "Backend"]) -> "Backend":
    """`open_backend` gets a function to report its progress to, which returns False to give up."""
    abandoned = threading.Event()
    loading: Future[Backend] = Future()
    loading.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loading.set_result(open_backend(lambda _: not abandoned.is_set()))
        except Exception as error:
            loading.set_exception(error)

    def discard() -> None:
        if not loading.exception():  # The load had finished before it could be abandoned.
            loading.result().close()

    thread.post(partial(activity(f"loading {name}"), load))
    try:
        return await asyncio.wrap_future(loading)
    except BaseException:
        abandoned.set()
        thread.post(discard)
        raise


def _import_torch() -> None:
    with suppress(Exception):  # The load imports it again, and reports the error.
        importlib.import_module("torch")


def _trial_key(path: Path, options: ModelOptions) -> str:
    """Returns a key that is the same for all trial loads of one file with the same kernels."""
    device = "workers" if options.workers else "cpu" if options.gpu_layers == 0 else "any"
    return f"{sampled_digest(path)[:16]}-{options.kv_type}-{device}"


async def load_backend(text: str, options: ModelOptions, report: Report, whole: bool = False) -> Loaded:
    """Loads a model. With `whole`, it fails rather than shrink the pool or move layers to the CPU."""
    check_options(options)
    path = await pull(text, report)
    name, chat, key, record = await asyncio.to_thread(
        lambda: (parse_source(text).name, ollama.chat_layers(text), _trial_key(path, options), Record())
    )
    report(f"Loading {name}")
    thread = ModelThread(name)
    try:
        if known := record.read(key):
            mode, notice = known, None
            record.forget(key)  # If this load crashes after all, the next one gets a trial again.
        else:
            # Importing torch takes longer than most trials, so it starts alongside the trial.
            thread.post(partial(activity(f"loading {name}"), _import_torch))
            mode, notice = await find_mode(name, path, options, record.mode, report)
        open_backend = partial(_open, name, path, chat, options, mode, whole)
        loaded = Loaded(name, await _open_on(thread, name, open_backend), thread)
    except BaseException as error:
        thread.end()
        if isinstance(error, Mismatch) and ollama.is_named(text):
            raise EngineError(f"{error}. {text} is {ollama.ONLY_OLLAMA}. {ollama.ADVICE}") from None
        raise
    record.write(key, mode)
    if notice:
        record.mode = mode
    elif options.gpu_layers and options_in(mode, options).gpu_layers == 0:
        notice = "GPU layers were asked for, but this build of llama.cpp has crashed on the GPU. "
        notice += mode.remedy
    loaded.backend.warning = " ".join(filter(None, [loaded.backend.warning, notice])) or None
    return loaded
