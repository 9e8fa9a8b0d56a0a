"""From what the user typed to a backend, without blocking the loop."""

import asyncio
import os
import threading
from collections import ChainMap
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.jobs import Report
from engine.models.facts import facts_of
from engine.models.files import parts_of
from engine.models.manager import pull
from engine.models.sources import parse_source
from engine.protocol.errors import DoesNotFit, EngineError
from engine.protocol.values import MAX_GPU_LAYERS, ModelOptions
from engine.runtime.fitting import Needs, Room, fit, refusal
from engine.runtime.thread import ModelThread
from engine.scheduler.work import BATCH_TOKENS, cells_for, pages_for

if TYPE_CHECKING:
    from engine.backend.backend import Backend  # it imports torch, which only loading a model should do


class Loaded(NamedTuple):
    name: str
    backend: "Backend"
    thread: ModelThread

    def close(self) -> None:
        """The memory goes back after the batch in flight."""
        self.thread.post(self.backend.close)
        self.thread.end()


def _needs(name: str, path: Path, options: ModelOptions) -> Needs | None:
    from engine.backend.native.ggml import tensor_sizes

    try:
        facts = facts_of(name, path, options, False)
    except EngineError:  # the load will tell what is wrong with the file, if anything
        return None
    tensors = ChainMap(*(tensor_sizes(os.fsencode(part)) for part in parts_of(path)))
    cell = facts.pool / facts.layers / cells_for(pages_for(options.kv_tokens))
    return Needs(
        Needs.by_layer(tensors, facts.layers), cell, facts.working, 4 * BATCH_TOKENS * facts.vocabulary
    )


def _open(
    name: str, path: Path, options: ModelOptions, whole: bool, on_progress: Callable[[float], bool]
) -> "Backend":
    from engine.backend.backend import Backend
    from engine.backend.native import devices
    from engine.backend.native.weights import OutOfMemory

    found = devices.find_for(options)
    rooms = [Room(device.name, free) for device in found if (free := device.free_bytes()) is not None]
    needs, warning = _needs(name, path, options) if found else None, None
    if needs and len(rooms) == len(found):
        options, warning = fit(name, needs, rooms, options)
        if warning and whole:
            raise DoesNotFit(warning, [])
    try:
        backend = Backend(path, options, on_progress)
    except OutOfMemory as error:
        if not needs:
            raise
        layers = min(options.gpu_layers or MAX_GPU_LAYERS, len(needs.layers))
        raise refusal(f"{error}.", options, layers * 3 // 4, options.kv_tokens // 2) from None
    backend.warning = backend.warning or warning
    return backend


async def load_backend(text: str, options: ModelOptions, report: Report, whole: bool = False) -> Loaded:
    """With `whole`, nothing gives way to make it fit."""
    path = await pull(text, report)
    source = await asyncio.to_thread(parse_source, text)
    report(f"Loading {source.name}")
    thread = ModelThread(f"model {source.name}")
    abandoned = threading.Event()
    loading: Future[Backend] = Future()
    loading.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loading.set_result(_open(source.name, path, options, whole, lambda _: not abandoned.is_set()))
        except Exception as error:
            loading.set_exception(error)

    def discard() -> None:
        if not loading.exception():  # it was too late to give up
            loading.result().close()

    thread.post(load)
    try:
        return Loaded(source.name, await asyncio.wrap_future(loading), thread)
    except BaseException:
        abandoned.set()
        thread.post(discard)
        thread.end()
        raise
