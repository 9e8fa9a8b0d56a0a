"""Waits that Ctrl+C can end. On Windows, Python notices it only between waits for a lock."""

import queue
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")

_GLANCE_SECONDS = 0.2


def result_of(future: Future[_T]) -> _T:
    while not future.done():
        wait([future], _GLANCE_SECONDS)
    return future.result()


def next_of(items: queue.SimpleQueue[_T]) -> _T:
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=_GLANCE_SECONDS)
