"""Turns the engine's exceptions into refusals, which the SDK raises as ordinary exceptions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from engine.backend.text.template import ChatError
from engine.resources.pool import Exhausted, Shortfall
from engine.runtime.runs.run import Run
from engine.sandbox.interface import HostFunction, Refusal

_PROBLEMS: dict[type[Exception], str] = {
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
    """For functions whose WIT type is `result<_, refusal>`."""
    expected = tuple(_PROBLEMS)

    def plain(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except expected as error:
            raise _refusal(arguments[0], error) from None

    async def blocking(*arguments: Any) -> Any:
        try:
            return await function(*arguments)
        except expected as error:
            raise _refusal(arguments[0], error) from None

    return functools.wraps(function)(blocking if inspect.iscoroutinefunction(function) else plain)
