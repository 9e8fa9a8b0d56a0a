"""`inferlet:adapter/common`, `inferlet:zo/evolve` and `inferlet:image/image`."""

from typing import Any

from engine.api.pie.forward import without_run
from engine.backend.adapters.adapter import AdapterSettings
from engine.runtime.queues import adapters
from engine.runtime.queues.forward_pass import ForwardPass
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.pollables import Blob
from engine.runtime.runs.pool_shortages import patiently
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay

_common = Interface("inferlet:adapter/common")
_evolve = Interface("inferlet:zo/evolve")
image = Interface("inferlet:image/image")  # without `embed-image`, which therefore traps
INTERFACES = [_common, _evolve, image]

_common.add(Replay.REPEAT, set_adapter=without_run(ForwardPass.set_adapter))
_common.add(Replay.SAVE, download_adapter=without_run(adapters.download))
_evolve.add(Replay.REPEAT, set_adapter_seed=without_run(ForwardPass.set_seed))
image.add(Replay.REPEAT, calculate_embed_size=lambda *_: 1024)  # As in Pie, the image makes no difference.


@_common.function(Replay.REPEAT)
async def upload_adapter(_: Run, queue: Queue, pointer: int, name: str, blob: Blob) -> None:
    await adapters.upload(queue, pointer, name, blob.data)


@_evolve.function(Replay.REPEAT)
def initialize_adapter(_: Run, queue: Queue, pointer: int, *settings: Any) -> None:
    adapters.initialize(queue, pointer, AdapterSettings(*settings))


@_evolve.function(Replay.REPEAT)
def update_adapter(run: Run, queue: Queue, *arguments: Any) -> Any:
    return patiently(run, lambda: adapters.update(queue, *arguments))
