"""Loads adapters into the decoder's two banks: one for LoRA files, and one for trained adapters."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from engine.backend.adapters.adapter import AdapterWeights, Geometry, Lora, Target, fused, joints_of, paired
from engine.backend.layout import FILES, TRAINED
from engine.backend.native.decoder import Decoder
from engine.scheduler.work import BATCH_TOKENS

BANK_BYTES = 1 << 30
_FEWEST = 8  # The bank's slot count and its rank both start here, and double as needed.
_PARTS = {"attn_q": 1, "attn_k": 1, "attn_v": 1, "attn_qkv": 3}

Variant = tuple[AdapterWeights | Lora, int]  # an adapter, and the seed of its perturbation


def _doubled(count: int) -> int:
    return max(_FEWEST, 1 << (count - 1).bit_length())


class AdapterSlots:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._files: dict[int, int] = {}  # This maps a LoRA file's revision to its signed slot.
        self._rank = self._count = 0
        self._slots: OrderedDict[tuple[int, int], int] = OrderedDict()  # least recently used first

    @property
    def _geometry(self) -> Geometry:
        assert self._decoder.geometry
        return self._decoder.geometry

    def hold(self, files: Sequence[Lora]) -> None:
        """Loads the LoRA files into their bank, where they stay. Call this only once."""
        ranks: dict[Target, int] = {}
        for file in files:
            ranks |= {key: max(len(down), ranks.get(key, 0)) for key, (down, _) in file.matrices.items()}
        if files:
            self._decoder.open_bank(FILES, ranks, len(files) + 1)
        for slot, file in enumerate(files, 1):
            self._decoder.fill_bank(FILES, slot, file.matrices)
            self._files[file.revision] = FILES * slot

    def capacity(self, rank: int) -> int:
        """Returns how many perturbed adapters of at most this rank fit into the bank together."""
        slot_bytes = 4 * self._geometry.layers * self._geometry.size(self._bank_rank(rank))
        return min(max(BANK_BYTES // slot_bytes, 1), BATCH_TOKENS)

    def _bank_rank(self, rank: int) -> int:
        return max(_doubled(rank), self._rank, self._decoder.rank_step)

    def assign(self, variants: Sequence[Variant | None]) -> list[int]:
        used = filter(None, variants)
        trained = {(each.version, seed): each for each, seed in used if isinstance(each, AdapterWeights)}
        if trained:
            self._admit(trained)
        return [self._slot(*variant) if variant else 0 for variant in variants]

    def _slot(self, weights: AdapterWeights | Lora, seed: int) -> int:
        if isinstance(weights, Lora):
            return self._files[weights.revision]
        return self._slots[weights.version, seed]

    def _admit(self, wanted: dict[tuple[int, int], AdapterWeights]) -> None:
        rank = self._bank_rank(max(weights.settings.rank for weights in wanted.values()))
        if rank > self._rank or len(wanted) > self._count:
            count = min(max(_doubled(len(wanted)), self._count), self.capacity(rank))
            self._slots.clear()
            self._rank = self._count = 0  # The bank counts as empty if opening it runs out of memory.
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
        with np.errstate(all="ignore"):  # An overflow shows up in the pass, which then fails.
            for layer in range(geometry.layers):
                down, up = geometry.split(weights.perturbed(layer, seed))
                downs, up = np.hsplit(down, 3), up * (weights.settings.alpha / rank)
                for index, (low, high) in enumerate(borders):
                    own = up[:, low:high].T
                    own = paired(own, head) if head and index < 2 else own
                    matrices[layer, f"attn_{'qkv'[index]}"] = downs[index].T, own
        self._decoder.fill_bank(
            TRAINED, slot, fused(matrices, joints_of(self._decoder.shapes, geometry.widths))
        )
