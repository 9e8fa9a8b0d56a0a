"""Passes work between threads."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")

GLANCE_SECONDS = 0.2  # On Windows, Python notices Ctrl+C only between waits for a lock.
_CALLS_AHEAD = 4


def result_of(future: Future[_T]) -> _T:
    """Waits in a way that Ctrl+C can end."""
    while not wait([future], GLANCE_SECONDS).done:
        pass
    return future.result()


def in_thread(work: Callable[[], _T], name: str) -> Future[_T]:
    """Runs `work` on a daemon thread. Unlike an executor's thread, it never keeps the process alive."""
    future: Future[_T] = Future()

    def attempt() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=attempt, name=name, daemon=True).start()
    return future


class Handoff:
    """Passes calls from a reader's thread to an event loop, in order.

    The reader waits while the loop is a few calls behind. The engine then keeps the events, and holds runs.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.closed = False
        self._loop = loop
        self._room = threading.Semaphore(_CALLS_AHEAD)

    def post(self, call: Callable[..., object], *arguments: object) -> None:
        def carry_out() -> None:
            self._room.release()
            if not self.closed:
                call(*arguments)

        if not self.closed and self._room.acquire():
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(carry_out)

    def close(self) -> None:
        """Drops the calls that are waiting, and all later ones."""
        self.closed = True
        self._room.release(_CALLS_AHEAD)
