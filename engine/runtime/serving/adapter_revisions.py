"""Keeps the latest states of a model's adapters, so that a pass can run again after its adapter changed."""

from collections.abc import Iterable

from engine.backend.adapters.adapter import AdapterWeights, Lora
from engine.protocol.errors import EngineError

KEPT_BYTES = 128 << 20


def _size(weights: AdapterWeights) -> int:
    return sum(layer.mean.nbytes + layer.scale.nbytes for layer in weights.layers)


class Revisions:
    def __init__(self, files: Iterable[Lora]) -> None:
        self._files = {file.revision: file for file in files}
        self._kept: dict[int, AdapterWeights] = {}  # The oldest comes first.
        self._size = 0

    def __getitem__(self, revision: int) -> AdapterWeights | Lora:
        if revision in self._files:
            return self._files[revision]
        if revision not in self._kept:
            raise EngineError(
                "The adapter that this token was computed with is gone. "
                f"A model keeps the latest {KEPT_BYTES >> 20} MiB of adapters while it is loaded, and the LoRA files that it was loaded with."
            )
        return self._kept[revision]

    def keep(self, revision: int, weights: AdapterWeights) -> None:
        self._kept[revision] = weights
        self._size += _size(weights)
        while self._size > KEPT_BYTES and len(self._kept) > 1:
            self._size -= _size(self._kept.pop(next(iter(self._kept))))
