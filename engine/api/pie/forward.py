"""`inferlet:core/forward`: passes."""

from collections.abc import Callable
from typing import Any

from engine.backend.questions import Top
from engine.runtime.forward import ForwardPass, sampler_of
from engine.runtime.holdings import patiently
from engine.runtime.outputs import Outputs
from engine.runtime.queue import Queue
from engine.runtime.run import Run
from engine.sandbox.interface import HostFunction, Interface
from engine.sandbox.wasi import Pollable

interface = Interface("inferlet:core/forward")
interface.getters("forward-pass-result", pollable=Pollable)


def on_pass(method: Callable[..., None]) -> HostFunction:
    return lambda _, *arguments: method(*arguments)


def _sampling(*filters: str) -> HostFunction:
    def want(_: Run, target: ForwardPass, indices: list[int], temperature: float, *values: Any) -> None:
        target.want_tokens(indices, sampler_of(temperature, **dict(zip(filters, values, strict=True))))

    return want


interface.functions |= {
    "input-tokens": on_pass(ForwardPass.add_tokens),
    "input-embeddings": on_pass(ForwardPass.add_embeddings),
    "kv-cache": on_pass(ForwardPass.set_pages),
    "attention-mask": on_pass(ForwardPass.set_mask),
    "sampling-mask": on_pass(ForwardPass.set_allowed),
    "output-embeddings": on_pass(ForwardPass.want_embeddings),
    "output-distributions": on_pass(ForwardPass.want_distributions),
    "output-tokens": _sampling(),
    "output-tokens-top-k": _sampling("top_k"),
    "output-tokens-top-p": _sampling("top_p"),
    "output-tokens-min-p": _sampling("min_p"),
    "output-tokens-top-k-top-p": _sampling("top_k", "top_p"),
}


@interface.function
def create_forward_pass(_: Run, queue: Queue) -> ForwardPass:
    return ForwardPass(queue)


@interface.method("forward-pass", "execute")
def _execute(run: Run, target: ForwardPass) -> Any:
    return patiently(run, lambda: outputs if (outputs := target.execute()).wanted else None)


@interface.method("forward-pass-result", "get-tokens")
def _take_tokens(_: Run, outputs: Outputs) -> list[int] | None:
    if not outputs.ready:
        return None
    tokens, outputs.tokens = outputs.tokens, []
    return tokens


@interface.method("forward-pass-result", "get-distributions")
def _take_distributions(_: Run, outputs: Outputs) -> list[Top] | None:
    if not outputs.ready:
        return None
    distributions, outputs.distributions = outputs.distributions, []
    return distributions
