"""Keeps the perturbed adapters that batches need in the decoder's bank."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from engine.backend.adapter import Geometry, Weights
from engine.backend.native.decoder import Decoder
from engine.scheduler.work import BATCH_TOKENS

BANK_BYTES = 1 << 30
_FEWEST = 8  # slots, and the lowest rank; the bank doubles from there as needed

Variant = tuple[Weights, int]  # an adapter, and the seed of its perturbation


def _doubled(count: int) -> int:
    return max(_FEWEST, 1 << (count - 1).bit_length())


class AdapterSlots:
    def __init__(self, decoder: Decoder, geometry: Geometry, paired_head: int | None) -> None:
        """`paired_head` is the head size if the graph rotates neighbours where Hugging Face rotates halves."""
        self._decoder = decoder
        self._geometry = geometry
        self._rank = self._count = 0
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # least recently used first
        self._columns = np.arange(sum(geometry.widths))
        if paired_head:
            rotated = self._columns[: sum(geometry.widths[:2])]
            rotated[:] = rotated.reshape(-1, 2, paired_head // 2).swapaxes(1, 2).flatten()

    def capacity(self, rank: int) -> int:
        """How many variants up to this rank fit into the bank together."""
        slot_bytes = 4 * self._geometry.layers * self._geometry.size(max(_doubled(rank), self._rank))
        return min(max(BANK_BYTES // slot_bytes, 1), BATCH_TOKENS)

    def assign(self, variants: Sequence[Variant | None]) -> list[int]:
        wanted = {(weights.version, seed): weights for weights, seed in filter(None, variants)}
        rank = max(_doubled(max(weights.settings.rank for weights in wanted.values())), self._rank)
        if rank > self._rank or len(wanted) > self._count:
            count = min(max(_doubled(len(wanted)), self._count), self.capacity(rank))
            self._slots.clear()
            self._rank = self._count = 0  # in case there is no memory for it
            self._decoder.open_bank(count + 1, rank)
            self._rank, self._count = rank, count
        for key in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(key)
        for key, weights in wanted.items():
            if key not in self._slots:
                full = len(self._slots) == self._count
                self._slots[key] = self._slots.popitem(last=False)[1] if full else len(self._slots) + 1
                self._fill(self._slots[key], weights, key[1])
        return [self._slots[variant[0].version, variant[1]] if variant else 0 for variant in variants]

    def _fill(self, slot: int, weights: Weights, seed: int) -> None:
        scale, split = weights.settings.alpha / weights.settings.rank, self._geometry.split
        with np.errstate(all="ignore"):  # an overflow shows in the pass, and fails it
            layers = [split(weights.perturbed(index, seed)) for index in range(self._geometry.layers)]
            self._decoder.fill_bank(slot, [(down, scale * up[:, self._columns]) for down, up in layers])
