"""Applies `fitting` to a model file and to this machine's devices. It loads llama.cpp, but not torch."""

import os
from collections import ChainMap
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine.backend.native import devices
from engine.backend.native.ggml import tensor_sizes
from engine.models.cache_shape import CacheShape, cache_shape
from engine.models.file_checks import parts_of
from engine.models.memory_estimate import facts_from, header_and_size
from engine.protocol.errors import EngineError
from engine.protocol.values import ModelFacts, ModelOptions
from engine.runtime.serving.fitting import Needs, Room, fit
from engine.scheduler.work import BATCH_TOKENS


class Placement(NamedTuple):
    options: ModelOptions  # The model is loaded with these.
    warning: str | None  # It says what was reduced to make the model fit.
    needs: Needs | None  # It is None on the CPU, and if the file's header lacks the sizes.
    state_bytes: int = 0  # This is the size of one recurrent state.


def _needs(path: Path, facts: ModelFacts, cache: CacheShape) -> Needs:
    tensors = ChainMap(*(tensor_sizes(os.fsencode(part)) for part in parts_of(path)))
    layers, logits = Needs.by_layer(tensors, len(cache.cells)), 4 * BATCH_TOKENS * facts.vocabulary
    return Needs(layers, cache, facts.working, logits, facts.trained_context or 0, facts.short_rope)


def place(name: str, path: Path, options: ModelOptions) -> Placement:
    found = devices.find_for(options)
    try:
        header, size = header_and_size(path)
        facts = facts_from(name, header, size, options, False)
    except EngineError:  # The load will report what is wrong with the file, if anything is.
        return Placement(options, None, None)
    if not found:
        return Placement(replace(options, kv_tokens=facts.pool_tokens), None, None, facts.state_bytes)
    rooms = [Room(device.name, free) for device in found if (free := device.free_bytes()) is not None]
    needs = _needs(path, facts, cache_shape(header, options.kv_type))
    if len(rooms) < len(found):
        return Placement(options, None, needs, facts.state_bytes)
    return Placement(*fit(name, needs, rooms, options, facts.pool_tokens), needs, facts.state_bytes)
