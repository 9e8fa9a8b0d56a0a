"""A model's own thread."""

import queue
import threading
from collections.abc import Callable


class ModelThread:
    """A backend must do all its work, loading included, on one thread.

    OpenMP keeps a team for each thread that has computed, and with more members than cores it stops
    spinning at barriers, which slows every decode. This is not an executor because making and resolving a
    future shows in the time per token.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def post(self, job: Callable[[], object]) -> None:
        """`job` must not raise."""
        self._jobs.put(job)

    def end(self) -> None:
        """After the jobs posted so far."""
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
