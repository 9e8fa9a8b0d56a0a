"""Keeps the latest states of a model's adapters, so that a pass can run again after its adapter changed."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from engine.backend.adapters.adapter import Adapter, AdapterWeights, Lora
from engine.protocol.errors import EngineError

KEPT_BYTES = 128 << 20


def _size(weights: AdapterWeights) -> int:
    return sum(layer.mean.nbytes + layer.scale.nbytes for layer in weights.layers)


class Revisions:
    def __init__(self, files: Iterable[Lora]) -> None:
        self._files = {file.revision: file for file in files}
        self._kept: dict[int, AdapterWeights] = {}  # The oldest comes first.
        self._size = 0
        self._holders = WeakKeyDictionary[Adapter, set[str]]()  # Runs of these spaces have held the adapter.
        self._readers: dict[int, set[str]] = {}  # Each kept revision shares its adapter's set.

    def __getitem__(self, revision: int) -> AdapterWeights | Lora:
        if revision in self._files:
            return self._files[revision]
        if revision not in self._kept:
            raise EngineError(
                "The adapter that this token was computed with is gone. "
                f"A model keeps the latest {KEPT_BYTES >> 20} MiB of adapters while it is loaded, and the LoRA files that it was loaded with."
            )
        return self._kept[revision]

    def admit(self, adapter: Adapter, space: str) -> None:
        self._holders.setdefault(adapter, set()).add(space)

    def check_reader(self, revision: int, space: str) -> None:
        if revision in self._readers and space not in self._readers[revision]:
            raise EngineError("The adapter that this token was computed with belongs to another user.")

    def keep(self, adapter: Adapter, revision: int, weights: AdapterWeights) -> None:
        self._kept[revision], self._readers[revision] = weights, self._holders[adapter]
        self._size += _size(weights)
        while self._size > KEPT_BYTES and len(self._kept) > 1:
            self._size -= _size(self._kept.pop(oldest := next(iter(self._kept))))
            del self._readers[oldest]
