"""`workbench:runner/queues`: the layer under contexts, which has all that Pie's worlds have."""

import asyncio
import base64
from dataclasses import astuple
from typing import Any

import msgspec
from msgspec import Struct

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.backend.adapters.adapter import AdapterSettings
from engine.backend.sampling.settings import RawSampler, checked_sampler
from engine.protocol.points import Edit
from engine.protocol.values import Priority, ResourceKind
from engine.runtime.arrays import held
from engine.runtime.contexts import activations, selection
from engine.runtime.pending_result import Result
from engine.runtime.queues import adapters
from engine.runtime.queues.forward_pass import ForwardPass
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.allocations_and_exports import Holdings
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait

interface = Interface("workbench:runner/queues")

RawPool = tuple[str, ResourceKind]  # a model's name, and which of its pools


class _Pass(Struct):
    inputs: list[tuple[str, list[int], list[int]]]  # "tokens", "embeddings" or "vectors"; ids; positions
    pages: list[int]
    last_length: int
    mask: list[list[int]]
    allowed: list[int]
    sample: list[int]
    sampler: RawSampler
    distributions: list[int]
    top: int
    hidden: tuple[list[int], list[int]]  # pointers, indices
    adapter: tuple[int, int] | str | None  # pointer and seed, or a LoRA's name
    steer: list[tuple[int, held.Operand]] = []
    patches: list[Edit] = []


def _holdings(run: Run, pool: RawPool) -> Holdings:
    return run.resources.holdings(run.resources.model(pool[0]), pool[1])


def _ticket(run: Run, result: Result[Any], outcome: Any = lambda: None) -> int:
    ticket = run.tickets.issue()
    result.then(lambda: run.tickets.resolve(ticket, outcome()) if ticket in run.tickets else None)
    return ticket


@interface.function(Replay.REPEAT)
@refusable
def allocate(run: Run, pool: RawPool, count: int) -> list[int]:
    return _holdings(run, pool).allocate(count)


@interface.function(Replay.FREE)
def free(run: Run, pool: RawPool, pointers: list[int]) -> None:
    holdings = _holdings(run, pool)
    holdings.deallocate([pointer for pointer in pointers if pointer in holdings.pointers.numbers])


@interface.function(Replay.EXPORT)
@refusable
def export_as(run: Run, pool: RawPool, pointers: list[int], name: str) -> None:
    _holdings(run, pool).share(pointers, name, persistent=True)


@interface.function(Replay.IMPORT)
@refusable
def from_export(run: Run, pool: RawPool, name: str) -> list[int]:
    holdings = _holdings(run, pool)
    if holdings.exported(name).state:
        raise ValueError(f"the export {name!r} is a context, which writing to its pages would spoil")
    return holdings.import_(name)


@interface.function(Replay.LIST_EXPORTS, Trait.HARMLESS)
def exports(run: Run, pool: RawPool) -> list[tuple[str, int]]:
    return _holdings(run, pool).listing()


@interface.function(Replay.RELEASE)
@refusable
def release(run: Run, pool: RawPool, name: str) -> None:
    _holdings(run, pool).withdraw(name)


@interface.function(Replay.REPEAT)
def open(run: Run, model: str) -> Queue:
    return Queue(run, run.resources.model(model))


@interface.function(Replay.REPEAT)
def set_priority(_: Run, queue: Queue, priority: Priority) -> None:
    queue.priority = priority


@interface.function(Replay.REPEAT)
def synchronize(run: Run, queue: Queue) -> int:
    return _ticket(run, queue.synchronize())


@interface.function(Replay.REPEAT)
@refusable
def copy(_: Run, queue: Queue, *pages_offsets_and_count: int) -> None:
    queue.copy_slots(*pages_offsets_and_count)


@interface.function(Replay.REPEAT)
@refusable
def forward(run: Run, queue: Queue, description: str, caller: RawCaller) -> int:
    wanted, work = msgspec.json.decode(description, type=_Pass), ForwardPass(queue)
    for kind, ids, positions in wanted.inputs:
        if kind == "vectors":
            work.add_vectors((held.model_vector(run, queue.model, (each, 1)) for each in ids), positions)
        else:
            (work.add_embeddings if kind == "embeddings" else work.add_tokens)(ids, positions)
    work.set_pages(wanted.pages, wanted.last_length)
    work.set_mask(wanted.mask)
    work.set_allowed(wanted.allowed)
    work.want_tokens(wanted.sample, checked_sampler(wanted.sampler))
    work.want_distributions(wanted.distributions, 1, wanted.top)
    if wanted.hidden[0]:
        work.want_embeddings(*wanted.hidden)
    if isinstance(wanted.adapter, str):
        work.set_lora(wanted.adapter)
    elif wanted.adapter:
        work.set_adapter(wanted.adapter[0])
        work.set_seed(wanted.adapter[1])
    for layer, vector in wanted.steer:
        work.steering = activations.steering(run, queue.model, work.steering, layer, vector)
    work.patches = [selection.patch_of(run, queue.model, each) for each in wanted.patches]
    outputs = work.execute(run.caller(caller))
    done = Result.of_all([outputs, queue.synchronize()])  # a debugger may hold the outputs
    return _ticket(run, done, lambda: (outputs.tokens, outputs.distributions, outputs.entropies))


@interface.function(Replay.REPEAT)
@refusable
def initialize_adapter(
    _: Run, queue: Queue, pointer: int, settings: tuple[int, float, int, float, float]
) -> None:
    adapters.initialize(queue, pointer, AdapterSettings(*settings))


@interface.function(Replay.REPEAT)
def adapter_settings(_: Run, queue: Queue, pointer: int) -> tuple[Any, ...] | None:
    (adapter,) = queue.holdings("adapters").items([pointer])
    return astuple(adapter.settings) if adapter.settings else None


@interface.function(Replay.REPEAT)
@refusable
def update_adapter(
    _: Run, queue: Queue, pointer: int, scores: list[float], seeds: list[int], max_sigma: float
) -> None:
    adapters.update(queue, pointer, scores, seeds, max_sigma)


@interface.function(Replay.SAVE)
@refusable
def save_adapter(run: Run, queue: Queue, pointer: int, name: str | None) -> int:
    result = adapters.download(queue, pointer, name)
    return _ticket(run, result, lambda: result.value and result.value.data)  # JSON makes it base64


@interface.function(Replay.REPEAT)
@refusable
async def load_adapter(_: Run, queue: Queue, pointer: int, name: str, data: str) -> None:
    await adapters.upload(queue, pointer, name, await asyncio.to_thread(base64.b64decode, data))
