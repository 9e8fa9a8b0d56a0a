"""Defines `Run`, a script's view of one run or of a whole sweep."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_BLOB, MAX_MESSAGE
from workbench.client.run_handle import STOP_SECONDS
from workbench.client.sweep import Sweep
from workbench.client.threads import GLANCE_SECONDS
from workbench.state.spelling import counted

Kind = Literal["output", "message", "blob", "row"]
Status = Literal["running", "finished", "failed", "stopped"]


class RunFailed(EngineError):
    """The inferlet failed, or its engine died. `run` has all the results up to then."""

    def __init__(self, text: str, run: "Run | None" = None) -> None:
        super().__init__(text)
        self.run = run


class Run:
    """`for` and `async for` give each `(kind, value)` as it comes. `await` and `wait` wait for the end."""

    def __init__(self, sweep: "Run | None" = None, setting: dict[str, Any] | None = None) -> None:
        self.status: Status = "running"
        self.value: Any = None
        self.error: Exception | None = None
        self.seed: int | None = sweep.seed if sweep else None
        self.rows: list[dict[str, Any]] = []
        self.messages: list[str | bytes] = []
        self.runs: list[Run] = []
        self.setting = setting or {}
        self._sweep = sweep
        self._news: list[tuple[Kind, Any]] = []
        self._read = 0
        self._changed = threading.Condition()
        self._wakers: set[Callable[[], object]] = set()
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._blobs: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._input_closed = self._stopping = False
        self._runner: Sweep | None = sweep._runner if sweep else None

    @property
    def output(self) -> str:
        """The text that the run has printed so far."""
        return "".join(text for kind, text in self._news if kind == "output")

    def send(self, message: str | bytes) -> None:
        """Sends a text for `receive()`, or bytes as a blob. It never blocks."""
        if not isinstance(message, str | bytes):
            raise TypeError(f"a message must be str or bytes, not {type(message).__name__}")
        if self._sweep:
            raise EngineError("Send to the sweep, and each of its runs gets the message.")
        if self._input_closed:
            raise EngineError("The run has ended, or its input has been closed.")
        if len(message) > (limit := MAX_MESSAGE if isinstance(message, str) else MAX_BLOB):
            raise EngineError(f"A message of that kind can have a length of {limit:,} at most.")
        if isinstance(message, str):
            message.encode()  # This refuses a lone surrogate, which would otherwise be lost on the way.
            self._texts.put(message)
        else:
            self._blobs.put(message)

    def close_input(self) -> None:
        """Ends the input. The inferlet gets EOFError once it has read what was sent."""
        self._input_closed = True
        self._texts.put(None)
        self._blobs.put(None)

    def stop(self) -> None:
        """Asks the run to end. It never blocks."""
        self._stopping = True
        if runner := self._runner:
            runner.stop()

    def wait(self, timeout: float | None = None) -> Self:
        """Waits for the run's end, and raises its `error`, if any. After a TimeoutError, the run goes on."""
        if not self._wait_for(self._ended, timeout):
            raise TimeoutError(f"The run has not ended within {timeout} s.")
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._await(self._ended).__await__()
        return self._outcome()

    def __iter__(self) -> Iterator[tuple[Kind, Any]]:
        while self._wait_for(self._readable) and (item := self._next()):
            yield item
        self._outcome()

    async def __aiter__(self) -> AsyncIterator[tuple[Kind, Any]]:
        while self._read < len(self._news) or not self._ended():
            await self._await(self._readable)
            if item := self._next():
                yield item
        self._outcome()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        with self._changed:
            self._changed.wait_for(self._ended, STOP_SECONDS)

    def __repr__(self) -> str:
        return f"<Run {self.status}, {counted(len(self.rows), 'row')}, seed {self.seed}, value {self.value!r:.80}>"

    def _ended(self) -> bool:
        return self.status != "running"

    def _readable(self) -> bool:
        return self._ended() or self._read < len(self._news)

    def _next(self) -> tuple[Kind, Any] | None:
        with self._changed:
            if self._read == len(self._news):
                return None
            self._read += 1
            return self._news[self._read - 1]

    def _outcome(self) -> Self:
        if self.error:
            raise self.error.with_traceback(None)
        return self

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            with self._changed:
                while not condition() and (left := deadline - time.monotonic()) > 0:
                    self._changed.wait(min(left, GLANCE_SECONDS))
                return condition()
        except KeyboardInterrupt:
            self.__exit__()
            raise

    async def _await(self, condition: Callable[[], bool]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(changed.set)

        self._wakers.add(wake)
        try:
            while not condition():
                await changed.wait()
                changed.clear()
        except asyncio.CancelledError:
            self.stop()
            raise
        finally:
            self._wakers.discard(wake)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()
        for wake in list(self._wakers):
            wake()

    def _add(self, kind: Kind, value: Any) -> None:
        with self._changing():
            self._news.append((kind, value))
            if kind == "row":
                self.rows.append(value)
            elif kind != "output":
                self.messages.append(value)
        if self._sweep:
            self._sweep._add(kind, value)

    def _end(self, status: Status, value: Any = None, error: Exception | None = None) -> None:
        self.close_input()
        with self._changing():
            self.value, self.error, self._runner = value, error, None
            self.status = status
