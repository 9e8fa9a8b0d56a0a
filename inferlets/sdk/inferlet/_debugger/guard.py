"""Runs code for the debugger, so that it cannot hang the run and, unless that is its purpose, cannot change it."""

import io
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import FunctionType
from typing import Any, Literal

from wit_world.imports import contexts, debugger, messages, models, queues, runtime, values

from inferlet import _loop
from inferlet._debugger import ticks

_HARMLESS = {"names", "find", "tokenize", "detokenize", "store_get", "store_keys", "exports"}
_HARMLESS |= {"make", "compute", "read", "tensors", "content"}
_WAITING = {"wait", "sample_again", "wait_for_room"}
_LEFT_ALONE = {"close", "free", "finish"}

shunned: set[str] = set()  # code that has been stuck where no budget could reach it
_mode: Literal["running", "looking", "changing"] = "running"


class Failed(Exception):
    """The text is for the user."""


def mode() -> str:
    """Returns "running" while the program's own course runs, and else what the debugger's code may do."""
    return _mode


def install(after_call: Callable[[], None]) -> None:
    """Put ourselves between the SDK and the engine."""
    for module in (contexts, messages, models, queues, runtime, values):
        for name, function in list(vars(module).items()):
            if (
                isinstance(function, FunctionType)
                and function.__module__ == module.__name__
                and name not in _LEFT_ALONE
            ):
                setattr(module, name, _guarded(name, function, after_call))


def _guarded(name: str, function: Callable[..., Any], after_call: Callable[[], None]) -> Callable[..., Any]:
    polls = name not in ("wait", "sample_again")  # the engine interrupts those

    def call(*arguments: Any) -> Any:
        if _mode == "running":
            try:
                return function(*arguments)
            finally:
                if polls and debugger.poll(True):
                    after_call()
        if name in _WAITING:
            raise RuntimeError("the run is paused, so nothing can be waited for")
        if _mode == "looking" and name not in _HARMLESS:
            raise RuntimeError("this would change the run, which only the console of a live run may do")
        return function(*arguments)

    return call


@contextmanager
def working(changing: bool = False) -> Iterator[io.StringIO]:
    """All that the debugger runs must run inside this. It gives what was printed."""
    global _mode
    _mode, printed, state = "changing" if changing else "looking", io.StringIO(), random.getstate()
    next_name = _loop.next_name
    if not changing:  # The program's later random streams follow from the names that have been taken.
        _loop.next_name = tuple
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            yield printed
    finally:
        _mode, _loop.next_name = "running", next_name
        if not changing:
            random.setstate(state)


def attempt(name: str, budget: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises Failed."""
    if name in shunned:
        raise Failed("It did not return, and could not be interrupted.")
    debugger.risk(name, ticks.count)
    try:
        return ticks.limited(budget, function, *arguments)
    except ticks.TooLong:
        raise Failed(f"It did not return within {budget:,} lines.") from None
    except BaseException as error:
        raise Failed(summary(error)) from None


def summary(error: BaseException) -> str:
    try:
        lines = ticks.limited(10_000, traceback.format_exception_only, error)
        return str(next(line for line in lines if not line.startswith(" "))).strip()[:1000]
    except BaseException:
        return type(error).__name__
