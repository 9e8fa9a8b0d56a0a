"""Decides how many layers, and how large a pool, go into the devices' free memory."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from engine.backend.options import pool_tokens
from engine.models.cache_shape import CacheShape
from engine.models.default_pool import default_tokens
from engine.protocol.errors import DoesNotFit
from engine.protocol.values import BASE_KV_TOKENS, ModelOptions, Offer, spelled_size

_SMALLEST_POOL, _SMALLEST_OFFER = 4096, 256  # These count tokens. The first is the least chosen unasked.
_MOST_SPARED = 1 << 30  # A tenth of a device's free memory, up to this, is left to its driver and to probes.


class Room(NamedTuple):
    device: str
    free: int


class Needs(NamedTuple):
    """A model's memory needs in bytes. As in llama.cpp, the output is the last layer. It has no KV cells."""

    layers: list[int]
    cache: CacheShape
    working: int  # Each device needs this much working memory.
    logits: int
    trained_context: int = 0
    working_per_cell: int = 0  # Each device needs this much more for each cell of the pool.

    @staticmethod
    def by_layer(tensors: Mapping[str, int], blocks: int) -> list[int]:
        """Returns each layer's size. Input embeddings stay on the host, unless the output shares them."""
        layers, tied = [0] * (blocks + 1), "output.weight" not in tensors
        for name, size in tensors.items():
            if (block := re.match(r"blk\.(\d+)\.", name)) and int(block[1]) < blocks:
                layers[int(block[1])] += size
            elif name.startswith("output") or (tied and name == "token_embd.weight"):
                layers[-1] += size
        return layers

    def on(self, rooms: Sequence[Room], count: int, kv_tokens: int) -> list[int]:
        """Returns the bytes on each device. llama.cpp splits the last `count` layers by free memory."""
        extras = [*self.cache.by_layer(kv_tokens), self.logits]
        sizes = [size + extra for size, extra in zip(self.layers, extras, strict=True)][-count:]
        borders = list(itertools.accumulate(max(room.free, 1) for room in rooms))
        shares = [0] * len(rooms)
        for index, size in enumerate(sizes):
            shares[bisect_right(borders, borders[-1] * index / count)] += size
        working = self.working + self.working_per_cell * self.cache.pool_cells(kv_tokens)
        return [share and share + working for share in shares]


def fit(
    name: str, needs: Needs, rooms: Sequence[Room], options: ModelOptions, host_pool: int = BASE_KV_TOKENS
) -> tuple[ModelOptions, str | None]:
    """Returns the options to load with, and a warning of what was reduced. Only defaults are reduced.

    `host_pool` is the size of a default pool on the CPU. It is the most if some layers stay there.
    """

    def shortage(count: int, kv_tokens: int) -> str | None:
        for room, size in zip(rooms, needs.on(rooms, count, kv_tokens), strict=True):
            if size and (size := size + min(room.free // 10, _MOST_SPARED)) > room.free:
                return f"{name} needs {spelled_size(size)} on {room.device}, which has {spelled_size(room.free)} free."
        return None

    total, tokens = len(needs.layers), pool_tokens(options)
    asked = min(options.gpu_layers or total, total)
    if not (reason := shortage(asked, tokens)):
        if options.kv_tokens is None:
            free = (
                sum(room.free for room in rooms)
                - sum(needs.layers[-asked:])
                - needs.logits
                - needs.working * len(rooms)
            )
            tokens = default_tokens(needs.trained_context, needs.cache.total, free)
            tokens = tokens if asked == total else min(tokens, host_pool)
            while shortage(asked, tokens):  # One of several devices may have less than its share.
                tokens = max(tokens // 2, BASE_KV_TOKENS)
        return replace(options, kv_tokens=tokens), None
    halves = [tokens >> shift for shift in range(1, (tokens // _SMALLEST_OFFER).bit_length())]
    pool = next((size for size in halves if not shortage(asked, size)), 0)
    layers = next((count for count in range(asked - 1, 1, -1) if not shortage(count, tokens)), 0)
    if options.gpu_layers is None:
        if options.kv_tokens is None and pool >= _SMALLEST_POOL:
            return replace(options, kv_tokens=pool), f"{reason} So its KV pool holds only {pool:,} tokens."
        if layers:
            warning = f"{reason} So {total - layers} of its {total} layers run on the CPU, which is slower."
            return replace(options, kv_tokens=tokens, gpu_layers=layers), warning
    raise refusal(reason, options, layers, pool)


def refusal(reason: str, options: ModelOptions, layers: int, pool: int) -> DoesNotFit:
    """Returns an error that offers `layers` GPU layers and a pool of `pool` tokens, each unless it is 0."""
    offers = [
        Offer(f"a pool of {pool:,} tokens", f"--kv-tokens {pool}", replace(options, kv_tokens=pool)),
        Offer(f"{layers} GPU layers", f"--gpu-layers {layers}", replace(options, gpu_layers=layers)),
        Offer("the CPU alone", "--gpu-layers 0", replace(options, gpu_layers=0)),
    ]
    return DoesNotFit(reason, list(itertools.compress(offers, [pool, layers, True])))
