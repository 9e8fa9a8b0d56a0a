"""`inferlet:core/common`: models, queues, blobs and resources."""

from typing import Any

from engine.protocol.values import Priority, ResourceKind
from engine.runtime.pending_result import Result
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.allocations_and_exports import Holdings
from engine.runtime.runs.pollables import Blob
from engine.runtime.runs.pool_shortages import patiently
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import ServedModel
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay
from engine.sandbox.wasi import Pollable
from engine.scheduler.work import PAGE_SIZE

TRAITS = ["input_text", "tokenize", "output_text"]
MAX_READ = 32 << 20  # on its way to the guest, each byte takes 72
_KINDS: tuple[ResourceKind, ...] = ("pages", "embeddings", "adapters")

queues = Interface("what both worlds have of models and queues")
queues.getters("synchronization-result", Replay.REPEAT, pollable=Pollable)
queues.getters("synchronization-result", Replay.FETCH, get=Result.get)
queues.getters("debug-query-result", Replay.REPEAT, pollable=Pollable)
queues.getters("debug-query-result", Replay.FETCH_INEXACT, get=Result.get)
queues.getters(
    "model",
    Replay.REPEAT,
    get_name=lambda model: model.name,
    get_description=lambda model: model.info.description,
    get_traits=lambda _: TRAITS,
)
queues.getters("model", Replay.SKIP, get_service_id=lambda model: model.number)
queues.getters("queue", Replay.SKIP, get_service_id=lambda queue: queue.model.number)
queues.getters("queue", Replay.REPEAT, synchronize=Queue.synchronize)
queues.method("model.create-queue", Replay.REPEAT)(Queue)


@queues.method("model.get-prompt-template", Replay.REPEAT)
def _prompt_template(run: Run, model: ServedModel) -> str:
    template, problem = model.prompt_template
    if problem:
        text = f"Prompts for {model.name} use plain role names: {problem}."
        run.events.warn_once(f"template of {model.name}", text)
    return template


@queues.method("queue.set-priority", Replay.REPEAT)
def _set_priority(_: Run, queue: Queue, priority: Priority) -> None:
    queue.priority = priority


@queues.method("queue.debug-query", Replay.REPEAT)
def _debug_query(_: Run, __: Queue, query: str) -> Result[str]:
    return Result("pong" if query == "ping" else "unknown query")


interface = Interface("inferlet:core/common", queues)
interface.function(Replay.REPEAT, names="[constructor]blob")(lambda run, data: Blob(run.allowance, data))
interface.getters("blob", Replay.REPEAT, size=lambda blob: len(blob.data))
interface.getters("blob-result", Replay.REPEAT, pollable=Pollable)
interface.getters(
    "model",
    Replay.REPEAT,
    get_kv_page_size=lambda _: PAGE_SIZE,
    get_stop_tokens=lambda model: [model.tokenizer.decode([token]) for token in model.tokenizer.stop_ids],
)


@interface.method("blob.read", Replay.INEXACT)
def _read(_: Run, blob: Blob, offset: int, count: int) -> bytes:
    if offset + count > (size := len(blob.data)):
        raise ValueError(f"{count:,} bytes from offset {offset:,} pass the end of a blob of {size:,}")
    if count > MAX_READ:
        raise ValueError(f"{count:,} bytes are more than the limit of {MAX_READ >> 20} MiB a call")
    return blob.data[offset : offset + count]


@interface.method("blob-result.get", Replay.FETCH)
def _take_blob(run: Run, result: Result[Blob | bytes]) -> Blob | None:
    return Blob(run.allowance, value) if isinstance(value := result.take(), bytes) else value


def _holdings(queue: Queue, resource_type: int) -> Holdings:
    if resource_type >= len(_KINDS):
        raise ValueError(
            f"there is no resource type {resource_type}: 0 is a KV page, 1 an embedding, 2 an adapter"
        )
    return queue.holdings(_KINDS[resource_type])


@interface.function(Replay.REPEAT)
def allocate_resources(run: Run, queue: Queue, resource_type: int, count: int) -> Any:
    holdings = _holdings(queue, resource_type)
    return patiently(run, lambda: holdings.allocate(count))


@interface.function(Replay.REPEAT)
def deallocate_resources(_: Run, queue: Queue, resource_type: int, pointers: list[int]) -> None:
    _holdings(queue, resource_type).deallocate(pointers)


@interface.function(Replay.EXPORT)
def export_resources(_: Run, queue: Queue, resource_type: int, pointers: list[int], name: str) -> None:
    _holdings(queue, resource_type).export(pointers, name)


@interface.function(Replay.IMPORT)
def import_resources(_: Run, queue: Queue, resource_type: int, name: str) -> list[int]:
    return _holdings(queue, resource_type).import_(name)


@interface.function(Replay.LIST_EXPORTS)
def get_all_exported_resources(_: Run, queue: Queue, resource_type: int) -> list[tuple[str, int]]:
    return _holdings(queue, resource_type).listing()


@interface.function(Replay.RELEASE)
def release_exported_resources(_: Run, queue: Queue, resource_type: int, name: str) -> None:
    _holdings(queue, resource_type).withdraw(name)
