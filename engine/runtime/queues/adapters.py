"""Checks and queues the commands that create, train, save and restore adapters."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from blake3 import blake3

from engine.backend.adapters import checkpoint
from engine.backend.adapters.adapter import Adapter, AdapterSettings, AdapterWeights, Geometry
from engine.protocol.values import MAX_BLOB
from engine.resources.memory_allowance import Charge
from engine.runtime.pending_result import Result
from engine.runtime.queues.queue import Queue
from engine.runtime.reporting.run_events import Caller
from engine.runtime.runs.pollables import Blob
from engine.runtime.shared.checkpoints import checkpoint_path

_CHECKPOINT_BYTES_PER_ENTRY = 20  # A checkpoint has five arrays of F32.


def _find(queue: Queue, pointer: int) -> tuple[Adapter, Geometry]:
    (adapter,) = queue.holdings("adapters").items([pointer])
    queue.model.require("adapters")
    geometry = queue.model.backend.geometry
    assert geometry
    queue.check_room(geometry.layers)
    return adapter, geometry


def _checkpoint_size(geometry: Geometry, settings: AdapterSettings) -> int:
    return geometry.layers * geometry.size(settings.rank) * _CHECKPOINT_BYTES_PER_ENTRY


def _settings(adapter: Adapter) -> AdapterSettings:
    if adapter.settings is None:
        raise ValueError("the adapter has not been initialized")
    return adapter.settings


def _weights(adapter: Adapter) -> AdapterWeights:
    if adapter.weights is None:
        raise RuntimeError("the command that was to initialize an adapter has failed")
    return adapter.weights


def _replace(
    queue: Queue, adapter: Adapter, settings: AdapterSettings, make: Callable[[], AdapterWeights], size: int
) -> None:
    def compute() -> AdapterWeights:
        adapter.weights = make()
        return adapter.weights.snapshot()

    charge = Charge(queue.run.allowance, size)
    keep = partial(queue.model.revisions.keep, adapter, adapter.revise())
    task = queue.task(compute, deliver=keep, name="set an adapter", writes=[adapter])
    task.on_end.append(lambda: charge)  # This keeps the run paying until the command ends.
    adapter.settings = settings
    queue.submit(task, [])


def initialize(queue: Queue, pointer: int, settings: AdapterSettings) -> None:
    adapter, geometry = _find(queue, pointer)
    if (size := _checkpoint_size(geometry, settings)) > MAX_BLOB:
        raise ValueError(
            f"an adapter of rank {settings.rank} for this model takes {size >> 20} MiB; the limit is {MAX_BLOB >> 20}"
        )
    make = partial(AdapterWeights.initial, geometry, settings, queue.random.getrandbits(64))
    _replace(queue, adapter, settings, make, 0)


def update(queue: Queue, pointer: int, scores: list[float], seeds: list[int], max_sigma: float) -> None:
    adapter, geometry = _find(queue, pointer)
    parents = _settings(adapter).parents(scores, seeds)
    if math.isnan(max_sigma):
        raise ValueError("max-sigma is not a number")
    for (
        run
    ) in queue.run.manager.live.values():  # Tokens that were added earlier must get the present weights.
        for context in run.resources.contexts.values():
            context.settle(adapter, Caller())
    charge = Charge(queue.run.allowance, 64 * len(parents))
    keep, last = partial(queue.model.revisions.keep, adapter, adapter.revise()), geometry.layers - 1

    def evolve(layer: int) -> AdapterWeights | None:
        _weights(adapter).evolve(layer, parents, max_sigma)
        return _weights(adapter).snapshot() if layer == last else None

    for layer in range(geometry.layers):  # Each layer is a command, so other runs' passes can run in between.
        task = queue.task(partial(evolve, layer), name="update an adapter", writes=[adapter])
        queue.submit(task, [])
        task.on_end.append(lambda: charge)
    task.deliver = keep


async def upload(queue: Queue, pointer: int, name: str, data: bytes) -> None:
    """Restores the checkpoint `data`. If that is empty, it restores the one that is saved as `name`."""
    adapter, geometry = _find(queue, pointer)
    if not data:
        data = await queue.run.engine.checkpoints.load(name, queue.run.space)
        digest = await asyncio.to_thread(lambda: blake3(data).hexdigest(8))
        queue.run.events.witness("checkpoint", name, digest)
    weights = await asyncio.to_thread(checkpoint.decode, data, geometry)
    _replace(queue, adapter, weights.settings, lambda: weights, len(data))


def download(queue: Queue, pointer: int, name: str | None) -> Result[Blob]:
    """Returns a checkpoint. With a name, it is ready once it is on disk, and a failed save fails the run."""
    (adapter, geometry), run = _find(queue, pointer), queue.run
    path = None if name is None else checkpoint_path(name, run.space)
    blob = Blob(run.allowance, b"", _checkpoint_size(geometry, _settings(adapter)))
    result: Result[Blob] = Result()
    saved = run.engine.checkpoints.promise(path) if path else None
    if saved:
        run.unsaved.add(saved)
        saved.add_done_callback(run.unsaved.discard)

    def encoded(data: bytes) -> None:
        blob.data = data

    def ended() -> None:
        if path and blob.data:
            write = run.engine.checkpoints.save(path, blob.data)
            write.add_done_callback(lambda _: over(write.exception()))
        else:
            over(None)

    def over(error: BaseException | None) -> None:
        if error:
            run.fail(f"cannot save the checkpoint {path}: {getattr(error, 'strerror', None) or error}")
        if saved:
            saved.set_result(None)
        if blob.data:  # Without data, the command has failed, and so has the run.
            result.resolve(blob)
            run.waiter.notify()

    def encode() -> bytes:
        return checkpoint.encode(_weights(adapter), geometry)

    task = queue.task(encode, name="save an adapter", deliver=encoded, reads=[adapter], lasting=bool(path))
    task.on_end.append(ended)
    queue.submit(task, [])
    return result
