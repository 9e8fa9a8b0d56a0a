"""`workbench:runner/values`: arrays and logits that stay in the engine."""

from typing import Any

import msgspec
from msgspec.structs import replace

from engine.api.runner.contexts import RawCaller
from engine.api.runner.refusals import refusable
from engine.backend.arrays.requests import Request
from engine.backend.sampling.formulas import Formula
from engine.runtime.arrays import computing, held, loading
from engine.runtime.contexts import logit_queries
from engine.runtime.contexts.context import Context
from engine.runtime.runs.run import Run
from engine.sandbox.interface import Interface
from engine.sandbox.replay import Replay, Trait

_request = msgspec.json.Decoder(Request).decode

interface = Interface("workbench:runner/values")


@interface.function(Replay.FREE)
def free(run: Run, handles: list[int]) -> None:
    for handle in handles:
        if not isinstance(run.handles.get(handle), Context):
            run.handles.pop(handle, None)


@interface.function(Replay.REPEAT, Trait.HARMLESS)
@refusable
def make(run: Run, dtype: str, shape: list[int], data: str) -> str:
    return computing.answer(held.make(run, dtype, shape, data))


@interface.function(Replay.INEXACT, Trait.HARMLESS)
@refusable
def compute(run: Run, text: str) -> Any:
    return computing.compute(run, _request(text))


interface.add(Replay.INEXACT, Trait.HARMLESS, read=refusable(held.listed))
interface.add(Replay.REPEAT, load=refusable(loading.load))
interface.add(
    Replay.SKIP, Trait.HARMLESS, tensors=refusable(loading.tensors), content=refusable(loading.content)
)


@interface.function(Replay.REPEAT)
@refusable
def logits(run: Run, context: int, caller: RawCaller) -> int:
    return logit_queries.of_context(Context.of_handle(run, context), run.caller(caller))


@interface.function(Replay.REPEAT)
@refusable
def head(run: Run, model: str, vector: int) -> int:
    return logit_queries.of_vector(run, run.resources.model(model), vector)


@interface.function(Replay.REPEAT)
@refusable
def as_logits(run: Run, model: str, array: int) -> int:
    return logit_queries.of_array(run, run.resources.model(model), array)


@interface.function(Replay.REPEAT)
@refusable
def ask(run: Run, text: str, caller: RawCaller) -> int:
    formula = msgspec.json.decode(text, type=Formula)
    if formula.question == "sample" and formula.number == 1:
        raise ValueError("the draw is out of range")
    return logit_queries.LogitQuery(run, formula, run.caller(caller)).ticket


@interface.function(Replay.REPEAT)
@refusable
def evaluate(run: Run, text: str, caller: RawCaller) -> tuple[held.Described, int]:
    formula = replace(msgspec.json.decode(text, type=Formula), question="array")
    query = logit_queries.LogitQuery(run, formula, run.caller(caller))
    assert query.result
    return query.result.described, query.ticket
