"""`workbench:runner/values`: logits and hidden states that stay in the engine, attention, and steering."""

import base64

import msgspec
import numpy as np

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.backend.sampling.formulas import Formula
from engine.runtime.contexts import logit_queries, vectors
from engine.runtime.contexts.context import Context
from engine.runtime.contexts.vectors import Terms
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait

interface = Interface("workbench:runner/values")


@interface.function(Replay.FREE)
def free(run: Run, handles: list[int]) -> None:
    for handle in handles:
        if not isinstance(run.handles.get(handle), Context):
            run.handles.pop(handle, None)


@interface.function(Replay.REPEAT)
@refusable
def logits(run: Run, context: int, caller: RawCaller) -> int:
    return logit_queries.of_context(Context.of_handle(run, context), run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def head(run: Run, model: str, terms: Terms) -> int:
    return logit_queries.of_vector(run, run.resources.model(model), terms)


@interface.function(Replay.REPEAT)
@refusable
def ask(run: Run, text: str, caller: RawCaller) -> int:
    formula = msgspec.json.decode(text, type=Formula)
    if formula.question == "sample" and formula.number == 1:
        raise ValueError("the draw is out of range")
    return logit_queries.LogitQuery(run, formula, run.caller(caller)).ticket


@interface.function(Replay.REPEAT)
@refusable
def hidden(run: Run, context: int, layer: int, caller: RawCaller) -> int:
    return vectors.hidden(Context.of_handle(run, context), layer, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def attention(run: Run, context: int, layer: int | None, head: int | None, caller: RawCaller) -> int:
    return vectors.attention(Context.of_handle(run, context), layer, head, run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def make_vector(run: Run, model: str, data: str) -> int:
    return vectors.make(run, run.resources.model(model), base64.b64decode(data))


@interface.function(Replay.INEXACT, Trait.HARMLESS)
@refusable
def read_vector(run: Run, terms: Terms) -> str:
    return vectors.encoded(vectors.summed(run, terms))


@interface.function(Replay.INEXACT, Trait.HARMLESS)
@refusable
def dot(run: Run, left: Terms, right: Terms) -> float:
    one, other = (vectors.summed(run, terms).astype(np.float64) for terms in (left, right))
    if len(one) != len(other):
        raise ValueError(f"vectors of {len(one)} and {len(other)} values do not go together")
    return float(one @ other)


@interface.function(Replay.REPEAT)
@refusable
def steer(run: Run, context: int, layer: int, terms: Terms, caller: RawCaller) -> None:
    target = Context.of_handle(run, context)
    steering = vectors.steering(run, target.model, target.steering, layer, terms)
    target.set_steering(steering, run.caller(caller))
