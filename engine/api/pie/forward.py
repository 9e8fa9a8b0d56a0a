"""`inferlet:core/forward`: passes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from engine.backend.sampling.questions import Top
from engine.protocol.values import Sampler
from engine.runtime.queues.forward_pass import ForwardPass, sampler_of
from engine.runtime.queues.outputs import Outputs
from engine.runtime.queues.queue import Queue
from engine.runtime.runs.pool_shortages import patiently
from engine.runtime.runs.run import Run
from engine.sandbox.interface import HostFunction, Interface
from engine.sandbox.replay import Replay
from engine.sandbox.wasi import Pollable

interface = Interface("inferlet:core/forward")
interface.getters("forward-pass-result", Replay.REPEAT, pollable=Pollable)


def without_run(function: Callable[..., Any]) -> HostFunction:
    return lambda _, *arguments: function(*arguments)


def _sampling(*filters: str) -> HostFunction:
    @lru_cache(256)
    def sampler(temperature: float, *values: Any) -> Sampler:
        return sampler_of(temperature, **dict(zip(filters, values, strict=True)))

    def want(_: Run, target: ForwardPass, indices: list[int], *settings: Any) -> None:
        target.want_tokens(indices, sampler(*settings))

    return want


interface.add(
    Replay.REPEAT,
    input_tokens=lambda _, target, tokens, positions: target.add_tokens(tokens, positions),
    input_embeddings=without_run(ForwardPass.add_embeddings),
    kv_cache=lambda _, target, pointers, last_length: target.set_pages(pointers, last_length),
    attention_mask=lambda _, target, rows: target.set_mask(rows),
    sampling_mask=without_run(ForwardPass.set_allowed),
    output_embeddings=without_run(ForwardPass.want_embeddings),
    output_distributions=without_run(ForwardPass.want_distributions),
    output_tokens=_sampling(),
    output_tokens_top_k=_sampling("top_k"),
    output_tokens_top_p=_sampling("top_p"),
    output_tokens_min_p=_sampling("min_p"),
    output_tokens_top_k_top_p=_sampling("top_k", "top_p"),
)


@interface.function(Replay.REPEAT)
def create_forward_pass(_: Run, queue: Queue) -> ForwardPass:
    return ForwardPass(queue)


@interface.method("forward-pass.execute", Replay.REPEAT)
def _execute(run: Run, target: ForwardPass) -> Any:
    return patiently(run, lambda: outputs if (outputs := target.execute()).wanted else None)


@interface.method("forward-pass-result.get-tokens", Replay.FETCH)
def _take_tokens(_: Run, outputs: Outputs) -> list[int] | None:
    if not outputs.ready:
        return None
    tokens, outputs.tokens = outputs.tokens, []
    return tokens


@interface.method("forward-pass-result.get-distributions", Replay.FETCH_INEXACT)
def _take_distributions(_: Run, outputs: Outputs) -> list[Top] | None:
    if not outputs.ready:
        return None
    distributions, outputs.distributions = outputs.distributions, []
    return distributions
