"""Says how the engine adapts its work to each of ggml's backends. docs/devices.md has the reasons."""

from collections.abc import Set
from typing import NamedTuple

from engine.scheduler.work import CPU_BATCHES, GPU_BATCHES, BatchSizes

# These are ggml's names. A worker does not tell which backend it has, so it counts as each.
_CUDA, _METAL = {"CUDA", "RPC"}, {"MTL", "RPC"}
# For other ranks, CUDA has no kernel that picks an F32 matrix for each row. It then sorts the rows on the host,
# which stalls the GPU twice for each product, and rules out CUDA graphs.
_CUDA_RANK_STEP = 32
REDUCED_ROWS = 64  # A device reduces so many rows of logits at once, in twice as many rows of working memory.


class Traits(NamedTuple):
    batches: BatchSizes = CPU_BATCHES
    rank_step: int = 1  # An adapter's rank is padded to a multiple of this.
    copies_rows: bool = False  # Attention first copies the keys and values of each row list.


def traits_for(backends: Set[str]) -> Traits:
    """`backends` names those of a model's devices. A model on the CPU has none."""
    if not backends:
        return Traits()
    return Traits(GPU_BATCHES, _CUDA_RANK_STEP if backends & _CUDA else 1, bool(backends & _METAL))
