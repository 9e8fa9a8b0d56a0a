"""Organising work: other runs, bounded concurrency, and marks for the window."""

import asyncio
import inspect
import json
import math
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, TypeVar

from wit_world.imports import runtime

from inferlet import _checks, _host, _loop, _random, _results, _sites

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_points: Counter[str] = Counter()


class RunFailed(RuntimeError):
    """A run that this one launched has failed, or was stopped from outside."""

    __module__ = "inferlet"


def launch(program: Callable[..., Any] | str, /, **arguments: Any) -> asyncio.Future[Any]:
    """Start another run: of a top-level function of this program, or of the `main` in some source text.

    Its arguments and result are JSON values. Await the future for the result, or cancel it to stop the run.
    The run counts against this one's limits, and ends with it at the latest.
    """
    source, name = None, getattr(program, "__name__", "")
    if isinstance(program, str):
        source, name = _checks.text("program", program), "main"
    elif getattr(sys.modules["__inferlet__"], name, None) is not program or not callable(program):
        raise TypeError("program must be source text, or a function at the top level of this program")
    else:
        try:
            inspect.signature(program).bind(**arguments)
        except TypeError as error:
            raise TypeError(f"the arguments do not fit {name}(): {error}") from None
    encoded = _checks.as_json("arguments", arguments)
    seed = int(_random.run_stream.branch(_loop.next_name()).peek(1)[0] * 10**9)

    def value(outcome: Any) -> Any:
        reason, text, is_text = outcome
        if reason is not None:
            raise RunFailed(f"the run of {name}() did not finish: {reason}")
        return text if is_text else json.loads(text)

    return _loop.promise(lambda: _host.call(runtime.start_run, source, name, encoded, seed), value)


async def map(
    function: Callable[[_Item], Awaitable[_Result]], items: Iterable[_Item], limit: int = 8
) -> list[_Result]:
    """Await `function(item)` for each item, at most `limit` at a time. The results are in the items' order.

    The first exception cancels the rest. The outermost `map` reports the run's progress.
    """
    if not callable(function):
        raise TypeError(f"function must be an async function, not {type(function).__name__}")
    if not isinstance(items, Iterable):
        raise TypeError(f"items must be iterable, not {type(items).__name__}")
    limit = _checks.integer("limit", limit, 1)

    async def one(item: _Item) -> _Result:
        if not inspect.isawaitable(call := function(item)):
            raise TypeError(f"function must be an async function, but it returned a {type(call).__name__}")
        result = await call
        count()
        return result

    # A task for each item, made in order, so that its random numbers do not depend on what finished first.
    tasks: list[asyncio.Task[_Result]] = []
    running: set[asyncio.Task[_Result]] = set()
    with _results.counting(len(items) if isinstance(items, Sized) else None) as count:
        try:
            for item in items:
                tasks.append(asyncio.create_task(one(item)))
                running.add(tasks[-1])
                if len(running) == limit:
                    done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
            return await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise


def plot(name: str, value: float, step: float | None = None) -> None:
    """Add a point to the curve `name` in the window. `step` defaults to the number of points before it."""
    name, y = _checks.text("name", name), _checks.real("value", value, -math.inf)
    x = float(_points[name]) if step is None else _checks.real("step", step, -math.inf)
    _host.call(runtime.plot, name, x, y, _sites.caller())
    _points[name] += 1


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name the work inside a `with` block in the event stream."""
    opened = _host.call(runtime.open_span, _checks.text("name", name), _sites.caller())
    try:
        yield
    finally:
        runtime.close_span(opened)
