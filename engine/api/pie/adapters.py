"""`inferlet:adapter/common`, `inferlet:zo/evolve` and `inferlet:image/image`."""

from typing import Any

from engine.api.pie.forward import on_pass
from engine.backend.adapters.adapter import AdapterSettings
from engine.runtime.pending_result import Result
from engine.runtime.queues import adapters
from engine.runtime.queues.forward_pass import ForwardPass
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.pollables import Blob
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay

_common = Interface("inferlet:adapter/common")
_evolve = Interface("inferlet:zo/evolve")
image = Interface("inferlet:image/image")  # without `embed-image`, which therefore traps
INTERFACES = [_common, _evolve, image]

_common.add(Replay.REPEAT, set_adapter=on_pass(ForwardPass.set_adapter))
_evolve.add(Replay.REPEAT, set_adapter_seed=on_pass(ForwardPass.set_seed))


@_common.function(Replay.REPEAT)
async def upload_adapter(_: Run, queue: Queue, pointer: int, name: str, blob: Blob) -> None:
    await adapters.upload(queue, pointer, name, blob.data)


@_common.function(Replay.SAVE)
def download_adapter(_: Run, queue: Queue, pointer: int, name: str) -> Result[Blob]:
    return adapters.download(queue, pointer, name)


@_evolve.function(Replay.REPEAT)
def initialize_adapter(_: Run, queue: Queue, pointer: int, *settings: Any) -> None:
    adapters.initialize(queue, pointer, AdapterSettings(*settings))


@_evolve.function(Replay.REPEAT)
def update_adapter(
    _: Run, queue: Queue, pointer: int, scores: list[float], seeds: list[int], max_sigma: float
) -> None:
    adapters.update(queue, pointer, scores, seeds, max_sigma)


@image.function(Replay.REPEAT)
def calculate_embed_size(*_: Any) -> int:
    return 1024  # as in Pie, whatever the image
