"""Calling the engine: refusals become exceptions, and dead objects are given back first."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from componentize_py_types import Err
from wit_world.imports import contexts, queues, runtime, values
from wit_world.imports.types import Problem

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class ChatError(RuntimeError):
    """The model has no usable chat template, or its template refused the conversation."""

    __module__ = "inferlet"


class OutOfResources(RuntimeError):
    """A pool is full and waiting cannot help, or a limit has been reached. Whatever asked is still valid."""

    __module__ = "inferlet"


class Shortfall(Exception):
    """Too little of a pool is free for now. Programs never see this: the SDK waits."""


_EXCEPTIONS = {
    Problem.VALUE: ValueError,
    Problem.WRONG_TYPE: TypeError,
    Problem.INDEX: IndexError,
    Problem.CHAT: ChatError,
    Problem.SHORTFALL: Shortfall,
    Problem.EXHAUSTED: OutOfResources,
}

# A finalizer can run in the middle of anything, so it only leaves a note here.
dead_contexts: list[int] = []
dead_values: list[int] = []
dead_items: list[tuple[tuple[str, queues.Kind], int]] = []  # pool and pointer


def free_dead() -> None:
    if dead_contexts:
        dead = dead_contexts[:]
        del dead_contexts[: len(dead)]
        contexts.close(dead)
    if dead_values:
        dead = dead_values[:]
        del dead_values[: len(dead)]
        values.free(dead)
    while dead_items:
        pool, pointer = dead_items.pop()
        queues.free(pool, [pointer])


def call(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    collected = False
    while True:
        free_dead()
        try:
            return function(*arguments)
        except Err as error:
            refusal = error.value
        if refusal.problem not in (Problem.SHORTFALL, Problem.EXHAUSTED) or collected:
            raise _EXCEPTIONS[refusal.problem](refusal.message)
        gc.collect()  # objects caught in reference cycles may hold what we need
        collected = True


def patiently(function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """For a call that takes from a pool and cannot await. All tasks stand still while it waits."""
    while True:
        with suppress(Shortfall):
            return call(function, *arguments)
        if reason := runtime.wait_for_room():
            raise OutOfResources(reason)
