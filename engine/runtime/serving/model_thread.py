"""Runs all of one model's work on a thread of its own."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from engine.protocol.crashes import activity
from engine.protocol.errors import EngineError

_T = TypeVar("_T")


class ModelThread:
    """A backend must do all its work, loading included, on one thread.

    OpenMP keeps a team for each thread that has computed, and with more members than cores it stops
    spinning at barriers, which slows every decode. This is not an executor because making and resolving a
    future shows in the time per token.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._ended = False
        self._decoding = activity(f"decoding with {name}")  # A job that does other work names that itself.
        self._thread = threading.Thread(target=self._work, name=f"model {name}", daemon=True)
        self._thread.start()

    @property
    def has_jobs(self) -> bool:
        return not self._jobs.empty()

    def post(self, job: Callable[[], object]) -> None:
        """Queues a job, which must not raise."""
        self._jobs.put(job)

    async def call(self, job: Callable[[], _T]) -> _T:
        """Runs a job between two batches, and returns its result."""
        if self._ended:
            raise EngineError("The model has been unloaded.")
        future: Future[_T] = Future()

        def attempt() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

        self.post(attempt)
        return await asyncio.wrap_future(future)

    def end(self) -> None:
        """Ends the thread after the jobs that have been posted so far."""
        self._ended = True
        self._jobs.put(None)

    async def wait_ended(self) -> None:
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._decoding(job)
