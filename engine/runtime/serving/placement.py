"""Applies `fitting` to a model file and to this machine's devices. It loads llama.cpp, but not torch."""

import os
from collections import ChainMap
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from engine.backend.native import devices
from engine.backend.native.ggml import tensor_sizes
from engine.models.cache_shape import CacheShape, cache_shape
from engine.models.file_checks import parts_of
from engine.models.memory_estimate import facts_from, header_and_size
from engine.models.mends import mends_for
from engine.models.ollama import ChatLayers
from engine.protocol.errors import EngineError
from engine.protocol.values import Mends, ModelFacts, ModelOptions, spelled_size
from engine.runtime.serving.fitting import Needs, Room, fit
from engine.scheduler.work import BATCH_TOKENS


class Placement(NamedTuple):
    options: ModelOptions  # The model is loaded with these.
    warning: str | None  # It says what was reduced to make the model fit.
    needs: Needs | None  # It is None on the CPU.
    state_bytes: int  # This is the size of one recurrent state.
    mends: Mends


def _needs(path: Path, facts: ModelFacts, cache: CacheShape) -> Needs:
    tensors = ChainMap(*(tensor_sizes(os.fsencode(part)) for part in parts_of(path)))
    layers, logits = Needs.by_layer(tensors, len(cache.cells)), 4 * BATCH_TOKENS * facts.vocabulary
    layers[facts.layers : -1] = [0] * (len(cache.cells) - facts.layers)  # A draft head is not loaded.
    return Needs(layers, cache, facts.working, logits, facts.trained_context or 0)


def _check_host(facts: ModelFacts) -> None:
    """The host grants any pool at first, since memory is taken only as it is written."""
    if (needed := facts.pool + facts.state_memory) > (memory := psutil.virtual_memory().total):
        raise EngineError(
            f"A KV pool of that size needs {spelled_size(needed)}, and this machine has {spelled_size(memory)}. "
            "Lower --kv-tokens."
        )


def place(name: str, path: Path, options: ModelOptions, chat: ChatLayers) -> Placement:
    found = devices.find_for(options)
    header, size = header_and_size(path)
    facts = facts_from(name, header, size, options, False)
    needs, warning = None, None
    if found:
        needs = _needs(path, facts, cache_shape(header, options.kv_type))
        rooms = [Room(device.name, free) for device in found if (free := device.free_bytes()) is not None]
        if len(rooms) == len(found):
            options, warning = fit(name, needs, rooms, options, facts.pool_tokens)
    else:
        _check_host(facts)
        options = replace(options, kv_tokens=facts.pool_tokens)
    return Placement(options, warning, needs, facts.state_bytes, mends_for(header, chat))
