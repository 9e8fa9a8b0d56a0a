"""Calling the engine: refusals become exceptions, and dead contexts are given back first."""

import gc
from collections.abc import Callable

from componentize_py_types import Err
from wit_world.imports import contexts
from wit_world.imports.types import Problem


class ChatError(RuntimeError):
    """The model has no usable chat template, or its template refused the conversation."""

    __module__ = "inferlet"


class OutOfResources(RuntimeError):
    """The KV pool is full and no run can free it, or too many contexts are open. The context that asked is still valid."""

    __module__ = "inferlet"


class Shortfall(Exception):
    """Too few pages are free for now. Programs never see this: the SDK waits."""


_EXCEPTIONS = {
    Problem.VALUE: ValueError,
    Problem.CHAT: ChatError,
    Problem.SHORTFALL: Shortfall,
    Problem.EXHAUSTED: OutOfResources,
}

# A finalizer can run in the middle of anything, so it only leaves a note here.
dead_contexts: list[int] = []


def free_dead_contexts() -> None:
    if dead_contexts:
        dead = dead_contexts[:]
        del dead_contexts[: len(dead)]
        contexts.close(dead)


def call[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    collected = False
    while True:
        free_dead_contexts()
        try:
            return function(*arguments)
        except Err as error:
            refusal = error.value
        if refusal.problem not in (Problem.SHORTFALL, Problem.EXHAUSTED) or collected:
            raise _EXCEPTIONS[refusal.problem](refusal.message)
        gc.collect()  # contexts caught in reference cycles may hold what we need
        collected = True
