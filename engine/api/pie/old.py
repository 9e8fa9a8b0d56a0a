"""`pie:inferlet`, the world of Pie 0.1.1: the guest chooses its ids, and samples for itself."""

from functools import partial
from typing import Any

from engine.api.pie import adapters, common, messages, runtime, tokenizer
from engine.api.pie.forward import without_run
from engine.backend.sampling.questions import Top
from engine.protocol.values import ResourceKind
from engine.runtime.pending_result import Result
from engine.runtime.queues.forward_pass import ForwardPass
from engine.runtime.queues.outputs import Outputs
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.pool_shortages import patiently
from engine.runtime.runs.run import Run
from engine.runtime.serving.served_model import Embed
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay
from engine.sandbox.wasi import Pollable
from engine.scheduler.work import PAGE_SIZE

_core = Interface("pie:inferlet/core", common.queues, runtime.facts, runtime.store, messages.texts)
_allocate = Interface("pie:inferlet/allocate")
_input_text = Interface("pie:inferlet/input-text")
_input_image = Interface("pie:inferlet/input-image", adapters.image)
_forward = Interface("pie:inferlet/forward")
_forward_text = Interface("pie:inferlet/forward-text")
_output_text = Interface("pie:inferlet/output-text")
_tokenize = Interface("pie:inferlet/tokenize", tokenizer.methods)
INTERFACES = [_core, _allocate, _input_text, _input_image, _forward, _forward_text, _output_text, _tokenize]


def _distributions(outputs: Outputs) -> list[Top] | None:
    return outputs.distributions if outputs.ready else None


_core.getters(
    "model",
    Replay.REPEAT,
    get_version=lambda model: model.backend.version,
    get_license=lambda model: model.backend.license,
)
_core.add(Replay.REPEAT, get_version=lambda _: "0.1.1")
_tokenize.add(Replay.REPEAT, get_tokenizer=lambda _, queue: queue.model)
_allocate.add(Replay.REPEAT, get_kv_page_size=lambda *_: PAGE_SIZE)
_allocate.add(Replay.REPEAT, copy_kv_page=without_run(Queue.copy_slots))
_forward_text.getters("distribution-result", Replay.REPEAT, pollable=Pollable)
_forward_text.getters("distribution-result", Replay.FETCH_INEXACT, get=_distributions)
_output_text.getters("distribution-result", Replay.REPEAT, pollable=Pollable)
_output_text.getters("distribution-result", Replay.FETCH_INEXACT, get=Result.get)


def _deallocate(kind: ResourceKind, _: Run, queue: Queue, ids: list[int]) -> None:
    holdings = queue.holdings(kind)
    holdings.deallocate([each for each in dict.fromkeys(ids) if each in holdings.pointers.numbers])


_allocate.add(Replay.REPEAT, deallocate_kv_pages=partial(_deallocate, "pages"))
_allocate.add(Replay.REPEAT, deallocate_embeds=partial(_deallocate, "embeds"))


@_allocate.function(Replay.REPEAT)
def allocate_kv_pages(run: Run, queue: Queue, ids: list[int]) -> Any:
    return patiently(run, lambda: queue.holdings("pages").allocate(len(ids), ids))


@_allocate.function(Replay.REPEAT)
def allocate_embeds(run: Run, queue: Queue, ids: list[int]) -> Any:
    ids = list(dict.fromkeys(ids))
    _deallocate("embeds", run, queue, ids)  # a live id is bound anew
    return patiently(run, lambda: queue.holdings("embeds").allocate(len(ids), ids))


@_allocate.function(Replay.EXPORT)
def export_kv_pages(_: Run, queue: Queue, ids: list[int], name: str, persistent: bool) -> None:
    queue.holdings("pages").share(ids, name, persistent)


@_allocate.function(Replay.RELEASE)
def unexport_kv_pages(run: Run, queue: Queue, name: str) -> None:
    if (owner := queue.holdings("pages").exported(name).lasts_for) not in (None, run.id):
        raise ValueError(f"the export {name!r} is not persistent, and belongs to run {owner}")
    queue.holdings("pages").withdraw(name)


@_allocate.function(Replay.IMPORT)
def import_kv_pages(_: Run, queue: Queue, ids: list[int], name: str) -> None:
    queue.holdings("pages").import_(name, ids)


@_allocate.function(Replay.LIST_EXPORTS)
def get_all_exported_kv_pages(_: Run, queue: Queue) -> list[tuple[str, int]]:
    return queue.holdings("pages").listing()


@_input_text.function(Replay.REPEAT)
def embed_text(_: Run, queue: Queue, ids: list[int], tokens: list[int], positions: list[int]) -> None:
    if not len(ids) == len(tokens) == len(positions):
        raise ValueError(
            f"there are {len(tokens)} tokens and {len(positions)} positions for {len(ids)} embeds"
        )
    queue.model.backend.check_tokens(tokens)
    for embed, token, position in zip(queue.holdings("embeds").items(ids), tokens, positions, strict=True):
        embed.input = token, position


@_forward.function(Replay.REPEAT)
def forward(
    run: Run,
    queue: Queue,
    last_length: int,
    pages: list[int],
    inputs: list[int],
    outputs: list[int],
    *,
    lora: str | None = None,
) -> Any:
    sources: list[Embed] = queue.holdings("embeds").items(inputs)
    targets: list[Embed] = queue.holdings("embeds").items(outputs)
    pairs = [embed.input for embed in sources if embed.input]
    if len(pairs) < len(sources):
        blank = next(number for number, embed in zip(inputs, sources, strict=True) if not embed.input)
        raise ValueError(f"embed {blank} holds no token; fill it with embed-text first")
    if len(targets) > len(sources):
        raise ValueError(f"there are {len(targets)} output embeds for {len(sources)} inputs")
    if not 1 <= last_length <= PAGE_SIZE:
        raise ValueError(f"the last page's length must be from 1 to {PAGE_SIZE}, not {last_length}")
    work = ForwardPass(queue, by_position=True)
    if lora is not None:
        work.set_lora(lora)
    work.set_pages(pages, last_length)
    work.add_tokens([token for token, _ in pairs], [position for _, position in pairs])
    work.want_distributions(list(range(len(sources) - len(targets), len(sources))), 1, None)

    def submit() -> None:
        computed = work.execute()
        results: list[Result[Top]] = [Result() for _ in targets]
        for embed, result in zip(targets, results, strict=True):
            embed.output = result

        def publish() -> None:
            for result, distribution in zip(results, computed.distributions, strict=True):
                result.resolve(distribution)

        computed.then(publish)

    return patiently(run, submit)


@_forward.function(Replay.REPEAT)
def forward_with_adapter(run: Run, queue: Queue, name: str, last_length: int, *ids: list[int]) -> Any:
    return forward(run, queue, last_length, *ids, lora=name)


@_forward.function(Replay.REPEAT)
def get_all_adapters(_: Run, queue: Queue) -> list[str]:
    return list(queue.model.backend.loras)


@_forward.function(Replay.REPEAT)
def mask_kv_page(_: Run, queue: Queue, page: int, flags: list[bool]) -> None:
    (number,) = queue.holdings("pages").pointers.resolve([page])
    if len(flags) > PAGE_SIZE:
        raise ValueError(f"there are {len(flags)} flags for a page of {PAGE_SIZE}")
    queue.model.pool.note_visible(number, flags)  # earlier passes have taken their masks already


@_forward_text.function(Replay.REPEAT, names="forward-text forward-text-no-output")
def forward_text(
    run: Run,
    queue: Queue,
    last_length: int,
    pages: list[int],
    tokens: list[int],
    positions: list[int],
    mask: list[list[int]],
    indices: list[int] | None = None,
) -> Outputs | Any:
    work = ForwardPass(queue)
    work.set_pages(pages, last_length)
    work.add_tokens(tokens, positions)
    work.set_mask(mask)
    work.want_distributions(indices or [], 1, None)
    return patiently(run, work.execute)


@_output_text.function(Replay.REPEAT)
def get_next_token_distribution(_: Run, queue: Queue, ids: list[int]) -> Result[list[Top]]:
    embeds: list[Embed] = queue.holdings("embeds").items(ids)
    if blank := [number for number, embed in zip(ids, embeds, strict=True) if not embed.output]:
        raise ValueError(f"embed {blank[0]} holds no distribution; make it an output of forward first")
    return Result.of_all([embed.output for embed in embeds if embed.output])
