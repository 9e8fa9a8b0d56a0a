"""Runs a guest's operations on arrays: small ones at once, and large ones on other threads."""

import asyncio
import importlib
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, TypeVar

import msgspec
import numpy as np

from engine.backend.arrays.plans import Plan
from engine.backend.arrays.requests import Request, Values
from engine.resources.memory_allowance import Charge
from engine.runtime.arrays import held
from engine.runtime.runs.run import Run

_AT_ONCE = 1 << 19  # So much work takes the event loop about half a millisecond.
_THREADS = 4
_SENT_ALONG = 8  # The guest gets so few values with their handle. They are then on the tape, too.

_T = TypeVar("_T")

_loaded = SimpleNamespace(operations=None)  # It imports torch, which takes seconds.


def _prepare_thread() -> Any:
    operations = importlib.import_module("engine.backend.arrays.operations")
    operations.stay_on_one_thread()
    return operations


_threads = ThreadPoolExecutor(_THREADS, "arrays", _prepare_thread)


async def aside(function: Callable[[], _T]) -> _T:
    """Runs a function on a thread that may use torch."""
    return await asyncio.wrap_future(_threads.submit(function))


def _number(text: str) -> Values:
    if text in ("True", "False"):
        return np.array(text == "True")
    if text.removeprefix("-").isdecimal() and -(2**63) <= int(text) < 2**63:
        return np.array(int(text), np.int64)
    number = float(text)
    return np.array(number if not abs(number) > 3.4028235e38 else number * math.inf, np.float32)


def answer(array: held.HeldArray) -> str:
    """Returns JSON: the array's description, and its values if they are few."""
    values = held.encoded(array.values) if array.values.size <= _SENT_ALONG else None
    return msgspec.json.encode((array.described, values)).decode()


def compute(run: Run, request: Request) -> str | Coroutine[Any, Any, str]:
    """Returns the result's `answer`. A refused operation takes no handle, since a what-if does not repeat it."""
    sources = [held.lookup(run, each) if isinstance(each, int) else None for each in request.operands]
    operands = [
        source.values if source else _number(str(each))
        for source, each in zip(sources, request.operands, strict=True)
    ]
    numbers = run.handle_numbers  # A debugger's call has numbers of its own, but only until this returns.
    result = held.HeldArray(0, Charge(run.allowance, held.OVERHEAD))

    def plan() -> tuple[Plan, Charge]:
        planned = _loaded.operations.plan(request.op, operands, request.options)
        result.charge.add(planned.size)
        if not planned.size and (viewed := sources[0]):
            result.base = viewed.base or viewed.charge
        return planned, Charge(run.allowance, planned.scratch)

    def finish(values: Values) -> str:
        result.handle, result.values = next(numbers), values
        run.handles[result.handle] = result
        return answer(result)

    async def later(ready: tuple[Plan, Charge] | None) -> str:
        if not _loaded.operations:
            await aside(lambda: None)
            _loaded.operations = _prepare_thread()
        planned, _scratch = ready or plan()
        return finish(await aside(lambda: _loaded.operations.result_of(planned)))

    if not _loaded.operations:
        return later(None)
    planned, _scratch = ready = plan()
    return later(ready) if planned.work > _AT_ONCE else finish(_loaded.operations.result_of(planned))
