"""`workbench:runner/contexts`: token sequences on paged KV."""

import json
import math
from typing import Any

from engine.api.runner.refusals import refusable
from engine.backend.chat import Conversation, Edit
from engine.protocol.values import Sampler
from engine.resources.pool import Exhausted
from engine.runtime.context import Context
from engine.runtime.run import Run
from engine.runtime.shortages import Request
from engine.sandbox.interface import Interface

interface = Interface("workbench:runner/contexts")

RawCaller = tuple[int, int]


@interface.function
@refusable
def open(run: Run, model: str, template_arguments: str, caller: RawCaller) -> int:
    conversation = Conversation(dict(json.loads(template_arguments)))
    return Context.open(run, run.model(model), conversation, run.caller(caller)).id


@interface.function
@refusable
def fork(run: Run, context: int, caller: RawCaller) -> int:
    return run.context(context).fork(run.caller(caller)).id


@interface.function
def await_pages(run: Run, context: int) -> int:
    def answer(error: Exhausted | None) -> None:
        run.tickets.resolve(ticket, error and str(error))

    target, shortages = run.context(context), run.commons.shortages
    request = Request(run, target.model.pool, target.shortfall, answer)
    ticket = run.tickets.issue(lambda: shortages.withdraw(request))
    shortages.wait(request)
    return ticket


@interface.function
def wait_for_pages(run: Run, context: int) -> Any:
    target = run.context(context)
    run.commons.shortages.wait(
        Request(run, target.model.pool, target.shortfall, lambda error: run.waiter.wake(error and str(error)))
    )
    return run.waiter.sleep()


@interface.function
def close(run: Run, contexts: list[int]) -> None:
    for context in contexts:
        run.context(context).close()


@interface.function
@refusable
async def message(run: Run, context: int, role: str, text: str, caller: RawCaller) -> Edit:
    return await run.context(context).add_message(role, text, run.caller(caller))


@interface.function
@refusable
async def open_answer(run: Run, context: int, prefix: str | None, caller: RawCaller) -> Edit:
    return await run.context(context).open_answer(prefix, run.caller(caller))


@interface.function
@refusable
async def fill(run: Run, context: int, text: str, caller: RawCaller) -> Edit:
    return await run.context(context).fill(text, run.caller(caller))


@interface.function
@refusable
def append(run: Run, context: int, token: int, caller: RawCaller) -> None:
    run.context(context).append(token, run.caller(caller))


@interface.function
def unfinished_character(run: Run, context: int) -> bytes:
    return run.context(context).unfinished_character()


@interface.function
def tail(run: Run, context: int, start: int) -> list[int]:
    return run.context(context).tail(start)


@interface.function
def truncate(run: Run, context: int, length: int, caller: RawCaller) -> bool:
    target = run.context(context)
    target.truncate(length, run.caller(caller))
    return target.awaits_answer


@interface.function
@refusable
async def tokenize_next(run: Run, context: int, text: str) -> list[int]:
    return await run.context(context).tokenize_next(text)


@interface.function
@refusable
def sample(
    run: Run,
    context: int,
    settings: tuple[float, int, float, float],
    uniforms: list[float],
    caller: RawCaller,
) -> int:
    sampler = Sampler(*settings)
    # The SDK has checked all this, but a guest can go round the SDK.
    if not (0 <= sampler.temperature < math.inf and 0 <= sampler.top_p <= 1 and 0 <= sampler.min_p <= 1):
        raise ValueError(f"{sampler} is out of range")
    if not uniforms or not all(0 <= uniform < 1 for uniform in uniforms):
        raise ValueError("uniforms must be one or more numbers in [0, 1)")
    return run.context(context).sample(sampler, uniforms, run.caller(caller))


@interface.function
@refusable
def force(run: Run, context: int, token: int, caller: RawCaller) -> int:
    return run.context(context).force(token, run.caller(caller))


@interface.function
@refusable
def distribution(run: Run, context: int, top_k: int, caller: RawCaller) -> int:
    return run.context(context).distribution(top_k, run.caller(caller))
