"""asyncio's own event loop, waiting on the engine in place of sockets."""

import asyncio
import itertools
import json
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from wit_world.imports import debugger, runtime

from inferlet import _host

_scan = json.JSONDecoder().scan_once  # type: ignore[attr-defined]  # the C parser, without its wrappers
_Result = TypeVar("_Result")
_future_numbers = itertools.count(1)


class hooks:
    """The debugger sets these."""

    attend: Callable[[], None]
    on_task: Callable[["Task"], None] | None = None


class Task(asyncio.Task[Any]):
    """Hashes by creation number, so that sets of tasks iterate the same way in every run."""

    line: int | None = None  # that made it; known only to a debugger

    def __init__(self, coroutine: Coroutine[Any, Any, Any], *, loop: "Loop", **options: Any) -> None:
        self.number = next(loop.task_numbers)
        # Unlike the number, the path does not depend on which task happened to run first.
        self.path: tuple[int, ...] = next_name()
        self.names = itertools.count()
        self.used: dict[
            int, int
        ] = {}  # contexts that it or its tasks have used since a row was logged, and from where
        self.parent = weakref.ref(parent) if (parent := current_task()) else None
        if hooks.on_task:
            hooks.on_task(self)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self) -> int:
        return self.number


class _Future(asyncio.Future[Any]):
    def __init__(self, *, loop: "Loop") -> None:
        self._number = next(_future_numbers)
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._number


class _Promise(_Future):
    """For a ticket whose outcome nobody need ever await."""

    def __init__(self, loop: "Loop", ticket: int, convert: Callable[[Any], Any]) -> None:
        super().__init__(loop=loop)
        self._ticket, self._convert = ticket, convert
        loop.waiting[ticket] = self
        self._waiting = loop.waiting

    def set_result(self, outcome: Any) -> None:
        try:
            super().set_result(self._convert(outcome))
        except Exception as error:
            self.set_exception(error)

    def cancel(self, msg: Any = None) -> bool:
        if self._waiting.pop(self._ticket, None):
            runtime.cancel(self._ticket)
        return super().cancel(msg)


class Loop(asyncio.BaseEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._selector = self
        self._clock: float | None = None
        self.task_numbers = itertools.count(1)
        self.waiting: dict[int, asyncio.Future[Any]] = {}
        self.set_task_factory(lambda loop, coroutine, **options: Task(coroutine, loop=self, **options))

    def create_future(self) -> asyncio.Future[Any]:
        return _Future(loop=self)

    def time(self) -> float:
        # The loop reads the time right after each wait, which has brought it along.
        clock, self._clock = self._clock, None
        return time.monotonic() if clock is None else clock

    def is_idle(self) -> bool:
        task = asyncio.current_task(self)
        busy = self._ready or self._scheduled or self.waiting  # type: ignore[attr-defined]
        return not busy and task is not None and not task.cancelling()

    def select(self, timeout: float | None) -> list[tuple[int, Any]]:
        self._clock, outcomes = _wait(None if timeout is None else float(timeout))
        return outcomes

    def _process_events(self, outcomes: list[tuple[int, Any]]) -> None:
        for ticket, outcome in outcomes:
            if (future := self.waiting.pop(ticket, None)) and not future.done():
                future.set_result(outcome)

    def _write_to_self(self) -> None:
        """There are no other threads to be woken by."""

    def run_in_executor(self, *_: Any) -> Any:  # type: ignore[override]
        raise RuntimeError("the sandbox has no threads; call the function directly")


def _wait(seconds: float | None) -> tuple[float, list[tuple[int, Any]]]:
    _host.free_dead()
    turn: tuple[float, list[tuple[int, Any]]] = _scan(runtime.wait(seconds) or _resumed(), 0)[0]
    return turn


def _resumed() -> str:
    """The debugger has interrupted a call."""
    while True:
        hooks.attend()
        if text := debugger.resume():
            return text


def current_task() -> Task | None:
    loop = asyncio._get_running_loop()
    task = asyncio.current_task(loop) if loop else None
    return task if isinstance(task, Task) else None


_top_level_names = itertools.count()


def next_name() -> tuple[int, ...]:
    """A name for something that the current task creates, which no scheduling can change."""
    task = current_task()
    return (*task.path, next(task.names)) if task else (next(_top_level_names),)


def task_number() -> int:
    return task.number if (task := current_task()) else 0


def directly(function: Callable[..., str], *arguments: Any) -> Any:
    """Make a host call that waits and returns JSON, if no other task could run meanwhile. If not, None."""
    loop = asyncio._get_running_loop()
    if not (isinstance(loop, Loop) and loop.is_idle()):
        return None
    _host.free_dead()
    return _scan(function(*arguments) or _resumed(), 0)[0]


async def result(ticket: int) -> Any:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, Loop)
    if loop.is_idle():
        # No other task can run before something arrives, so wait here and save a turn of the loop.
        outcomes = _wait(None)[1]
        if len(outcomes) == 1 and outcomes[0][0] == ticket:
            return outcomes[0][1]
        loop.call_soon(loop._process_events, outcomes)
    future = loop.waiting[ticket] = loop.create_future()
    try:
        return await future
    except BaseException:
        loop.waiting.pop(ticket, None)
        runtime.cancel(ticket)
        raise


def promise(start: Callable[[], int], convert: Callable[[Any], _Result]) -> asyncio.Future[_Result]:
    """`start` makes a host call, and returns its ticket."""
    loop = asyncio._get_running_loop()
    if not isinstance(loop, Loop):
        raise RuntimeError("this call works only inside `async def main`")
    return _Promise(loop, start(), convert)


def fail(ticket: int, error: Exception) -> None:
    """Wake whoever waits for `ticket` with an exception."""
    loop = asyncio._get_running_loop()
    if isinstance(loop, Loop) and (future := loop.waiting.get(ticket)) and not future.done():
        future.set_exception(error)
