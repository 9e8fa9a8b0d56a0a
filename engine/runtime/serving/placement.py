"""Applies `fitting` to a model file and to this machine's devices. It loads llama.cpp, but not torch."""

import os
from collections import ChainMap
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from engine.backend.device_traits import REDUCED_ROWS, Traits
from engine.backend.native import devices
from engine.backend.native.ggml import tensor_sizes
from engine.models.cache_shape import cache_shape
from engine.models.file_checks import parts_of
from engine.models.header import GgufHeader
from engine.models.memory_estimate import activation_bytes, facts_from, header_and_size
from engine.models.mends import mends_for
from engine.models.ollama import ChatLayers
from engine.protocol.errors import EngineError
from engine.protocol.values import KvType, Mends, ModelFacts, ModelOptions, spelled_size
from engine.runtime.serving.fitting import Needs, Room, fit
from engine.scheduler.work import BATCH_TOKENS

_METAL_WORKGROUPS = 32  # Metal's attention keeps so many partial results of each token.


class Placement(NamedTuple):
    options: ModelOptions  # The model is loaded with these.
    warning: str | None  # It says what was reduced to make the model fit.
    needs: Needs | None  # It is None on the CPU.
    state_bytes: int  # This is the size of one recurrent state.
    mends: Mends


def _needs(path: Path, header: GgufHeader, facts: ModelFacts, kv_type: KvType, traits: Traits) -> Needs:
    cache, tokens = cache_shape(header, kv_type), traits.batches.tokens
    tensors = ChainMap(*(tensor_sizes(os.fsencode(part)) for part in parts_of(path)))
    layers = Needs.by_layer(tensors, len(cache.cells))
    layers[facts.layers : -1] = [0] * (len(cache.cells) - facts.layers)  # A draft head is not loaded.
    logits = 4 * (BATCH_TOKENS + 2 * REDUCED_ROWS) * facts.vocabulary
    working = facts.working + activation_bytes(header, tokens - BATCH_TOKENS)
    per_cell = 2 * tokens  # This is a column of the mask.
    if traits.copies_rows:
        # Metal sets aside two f16 copies of one layer's keys and values: of the pool's, and of the listed rows.
        per_cell += 2 * int(max(cache_shape(header, "f16").cells))
        working += 4 * _METAL_WORKGROUPS * tokens * header.number("embedding_length")
    return Needs(layers, cache, working, logits, facts.trained_context or 0, per_cell)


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
        needs = _needs(path, header, facts, options.kv_type, devices.traits_of(found))
        rooms = [Room(device.name, free) for device in found if (free := device.free_bytes()) is not None]
        if len(rooms) == len(found):
            options, warning = fit(name, needs, rooms, options, facts.pool_tokens)
    else:
        _check_host(facts)
        options = replace(options, kv_tokens=facts.pool_tokens)
    return Placement(options, warning, needs, facts.state_bytes, mends_for(header, chat))
