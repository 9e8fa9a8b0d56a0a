"""Waits that Ctrl+C can end. On Windows, Python notices it only between waits for a lock."""

import queue
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")

GLANCE_SECONDS = 0.2


def first_of(futures: list[Future[Any]]) -> None:
    while not wait(futures, GLANCE_SECONDS, FIRST_COMPLETED).done:
        pass


def result_of(future: Future[_T]) -> _T:
    first_of([future])
    return future.result()


def next_of(items: queue.SimpleQueue[_T]) -> _T:
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=GLANCE_SECONDS)
