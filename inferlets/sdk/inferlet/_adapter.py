"""`Adapter`: a LoRA that an evolution strategy trains."""

import asyncio
import base64
from collections.abc import Iterable
from typing import Any, Self

from wit_world.imports import queues

from inferlet import _checks, _host, _loop
from inferlet._model import Model, checked_model
from inferlet._resources import Item, pool_of

_LARGEST = 1e30


def checked_seed(seed: Any) -> int:
    """Any 64 bits will do, with a sign or without."""
    return (_checks.integer("seed", seed, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63


def checked_lora(name: str, seed: Any) -> str:
    if checked_seed(seed):
        raise ValueError("a LoRA file has no perturbations, so it takes no seed")
    return _checks.text("adapter", name)


class Adapter(Item):
    """A LoRA on every layer's Q, K and V. A fresh one changes nothing.

    Each seed but 0 names a perturbation of it. Score `population` seeds, and `update` moves it towards the best
    `mu_fraction` of them. `sigma` is the size of the first perturbations.
    """

    __module__ = "inferlet"
    _kind = "adapters"

    def __init__(
        self,
        model: Model | None = None,
        *,
        rank: int = 8,
        alpha: float = 16.0,
        population: int = 16,
        mu_fraction: float = 0.5,
        sigma: float = 0.005,
    ) -> None:
        settings = (
            _checks.integer("rank", rank, 1, 64),
            _checks.real("alpha", alpha, -_LARGEST, _LARGEST),
            _checks.integer("population", population, 1, 65_536),
            _checks.real("mu_fraction", mu_fraction, 0, 1),
            _checks.real("sigma", sigma, 0, _LARGEST),
        )
        self._allocate(model)
        _host.call(queues.initialize_adapter, self._queue, self._own(), settings)

    @classmethod
    def load(cls, checkpoint: bytes | str, model: Model | None = None) -> Self:
        """From what `save` returned, or from the name that it was given."""
        name, data = "", ""
        if isinstance(checkpoint, str):
            name = _checks.text("checkpoint", checkpoint)
        elif not (data := base64.b64encode(_checks.blob("checkpoint", checkpoint)).decode()):
            raise ValueError("checkpoint is empty")
        adapter = object.__new__(cls)
        adapter._allocate(model)
        _host.call(queues.load_adapter, adapter._queue, adapter._own(), name, data)
        return adapter

    @classmethod
    def from_export(cls, name: str, model: Model | None = None) -> Self:
        """The very adapter that was exported: all its holders see each update."""
        if len(adapters := cls._import(name, model)) != 1:
            raise ValueError(f"the export {name!r} holds {len(adapters)} adapters, not one")
        adapters[0]._queue = queues.open(adapters[0].model.name)
        return adapters[0]

    @property
    def population(self) -> int:
        """How many seeds an update takes."""
        settings = queues.adapter_settings(self._queue, self._own())
        return settings[2] if settings else 0

    def update(self, seeds: Iterable[int], scores: Iterable[float], max_sigma: float | None = None) -> None:
        """One generation. Only the order of the scores matters, and higher is better."""
        seeds = [checked_seed(seed) for seed in _checks.items("seeds", seeds)]
        scores = [_checks.score("a score", score) for score in _checks.items("scores", scores)]
        limit = 0.0 if max_sigma is None else _checks.real("max_sigma", max_sigma)
        _host.patiently(queues.update_adapter, self._queue, self._own(), scores, seeds, limit)

    def save(self, name: str | None = None) -> asyncio.Future[bytes]:
        """Its whole state, as safetensors. With a name, that is also kept on disk for `load`."""
        name = None if name is None else _checks.text("name", name)
        return _loop.promise(
            lambda: _host.call(queues.save_adapter, self._queue, self._own(), name), base64.b64decode
        )

    def _allocate(self, model: Model | None) -> None:
        self.model = checked_model(model)
        self._queue = queues.open(self.model.name)
        (self._pointer,) = _host.patiently(queues.allocate, pool_of(self.model, self._kind), 1)

    def _own(self) -> int:
        return self._pointer_of("the adapter", self, self.model)
