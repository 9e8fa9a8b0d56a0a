"""Turns the engine's exceptions into refusals, which the SDK raises as ordinary exceptions."""

import functools
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from engine.backend.arrays.requests import BadIndex, WrongType
from engine.backend.text.template import ChatError
from engine.resources.pool import Exhausted, Shortfall
from engine.runtime.runs.run import Run
from engine.sandbox.interface import HostFunction, Refusal

_PROBLEMS: dict[type[Exception], str] = {
    WrongType: "wrong-type",
    BadIndex: "index",
    ValueError: "value",
    ChatError: "chat",
    Shortfall: "shortfall",
    Exhausted: "exhausted",
}


def _refusal(run: Run, error: Exception) -> Refusal:
    if isinstance(error, Shortfall):
        run.resources.shortfall = error.with_traceback(None)
    return Refusal((next(name for kind, name in _PROBLEMS.items() if isinstance(error, kind)), str(error)))


def refusable(function: Callable[..., Any]) -> HostFunction:
    """For functions whose WIT type is `result<_, refusal>`. They may return a coroutine."""
    expected = tuple(_PROBLEMS)

    async def awaited(run: Run, outcome: Awaitable[Any]) -> Any:
        try:
            return await outcome
        except expected as error:
            raise _refusal(run, error) from None

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            outcome = function(*arguments)
        except expected as error:
            raise _refusal(arguments[0], error) from None
        return awaited(arguments[0], outcome) if type(outcome) is CoroutineType else outcome

    return call
