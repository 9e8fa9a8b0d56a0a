"""Keeps the adapters that batches need in the decoder's banks: one for LoRA files, and one for perturbations."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from engine.backend.adapters.adapter import AdapterWeights, Geometry, Lora, Target, fused, paired
from engine.backend.layout import FILES, TRAINED
from engine.backend.native.decoder import Decoder
from engine.scheduler.work import BATCH_TOKENS

BANK_BYTES = 1 << 30
_FEWEST = 8  # slots, and the lowest rank; the bank doubles from there as needed
_PARTS = {"attn_q": 1, "attn_k": 1, "attn_v": 1, "attn_qkv": 3}

Variant = tuple[AdapterWeights | Lora, int]  # an adapter, and the seed of its perturbation


def _doubled(count: int) -> int:
    return max(_FEWEST, 1 << (count - 1).bit_length())


class AdapterSlots:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._files: dict[int, int] = {}  # by revision
        self._rank = self._count = 0
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # least recently used first

    @property
    def _geometry(self) -> Geometry:
        assert self._decoder.geometry
        return self._decoder.geometry

    def hold(self, files: Sequence[Lora]) -> None:
        """Call once. They stay for good."""
        ranks: dict[Target, int] = {}
        for file in files:
            ranks |= {key: max(len(down), ranks.get(key, 0)) for key, (down, _) in file.matrices.items()}
        if files:
            self._decoder.open_bank(FILES, ranks, len(files) + 1)
        for slot, file in enumerate(files, 1):
            self._decoder.fill_bank(FILES, slot, file.matrices)
            self._files[file.revision] = FILES * slot

    def capacity(self, rank: int) -> int:
        """How many perturbations up to this rank fit into their bank together."""
        slot_bytes = 4 * self._geometry.layers * self._geometry.size(max(_doubled(rank), self._rank))
        return min(max(BANK_BYTES // slot_bytes, 1), BATCH_TOKENS)

    def assign(self, variants: Sequence[Variant | None]) -> list[int]:
        trained = {
            (each.version, seed): each
            for each, seed in filter(None, variants)
            if isinstance(each, AdapterWeights)
        }
        if trained:
            self._admit(trained)
        return [self._slot(*variant) if variant else 0 for variant in variants]

    def _slot(self, weights: AdapterWeights | Lora, seed: int) -> int:
        return (
            self._files[weights.revision] if isinstance(weights, Lora) else self._slots[weights.version, seed]
        )

    def _admit(self, wanted: dict[tuple[int, int], AdapterWeights]) -> None:
        rank = max(_doubled(max(weights.settings.rank for weights in wanted.values())), self._rank)
        if rank > self._rank or len(wanted) > self._count:
            count = min(max(_doubled(len(wanted)), self._count), self.capacity(rank))
            self._slots.clear()
            self._rank = self._count = 0  # in case there is no memory for it
            ranks = {key: rank * _PARTS[key[1]] for key in self._decoder.shapes if key[1] in _PARTS}
            self._decoder.open_bank(TRAINED, ranks, count + 1)
            self._rank, self._count = rank, count
        for key in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(key)
        for key, weights in wanted.items():
            if key not in self._slots:
                full = len(self._slots) == self._count
                self._slots[key] = self._slots.popitem(last=False)[1] if full else len(self._slots) + 1
                self._fill(self._slots[key], weights, key[1])

    def _fill(self, slot: int, weights: AdapterWeights, seed: int) -> None:
        geometry, rank, head = self._geometry, weights.settings.rank, self._decoder.paired_head
        borders = list(itertools.pairwise(np.cumsum([0, *geometry.widths])))
        matrices = {}
        with np.errstate(all="ignore"):  # an overflow shows in the pass, and fails it
            for layer in range(geometry.layers):
                down, up = geometry.split(weights.perturbed(layer, seed))
                up = up * (weights.settings.alpha / rank)
                for index, (low, high) in enumerate(borders):
                    own = up[:, low:high].T
                    matrices[layer, f"attn_{'qkv'[index]}"] = (
                        down[:, index * rank : (index + 1) * rank].T,
                        paired(own, head) if head and index < 2 else own,
                    )
        self._decoder.fill_bank(TRAINED, slot, fused(matrices, self._decoder.shapes, geometry.widths))
