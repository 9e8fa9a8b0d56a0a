"""Defines `Run`, a script's view of one run or of a whole sweep."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, Self

from engine.protocol import events
from engine.protocol.arrays import with_arrays
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_BLOB, MAX_MESSAGE, Failure
from workbench.client.planning import returned
from workbench.client.run_handle import STOP_SECONDS
from workbench.client.sweep import Sweep
from workbench.client.terminal import spelled_failure
from workbench.client.threads import GLANCE_SECONDS
from workbench.state.spelling import counted
from workbench.tables import row_of_value, with_setting

if TYPE_CHECKING:
    from workbench.state.session.run_state import RunState

Kind = Literal["output", "message", "blob", "row"]
Status = Literal["running", "finished", "failed", "stopped", "unfinished"]
Trees = Callable[[events.RunStarted], "RunState | None"]


class RunFailed(EngineError):
    """The inferlet failed, or its engine died. `run` has all the results up to then."""

    def __init__(self, text: str, run: "Run | None" = None) -> None:
        super().__init__(text)
        self.run = run


class Run:
    """`for` and `async for` give each `(kind, value)` as it comes. `await` and `wait` wait for the end."""

    def __init__(self, sweep: "Run | None" = None, setting: dict[str, Any] | None = None) -> None:
        self.program: str = sweep.program if sweep else ""
        self.arguments: list[str] = []
        self.status: Status = "running"
        self.value: Any = None
        self.error: Exception | None = None
        self.seed: int | None = sweep.seed if sweep else None
        self.rows: list[dict[str, Any]] = []
        self.messages: list[str | bytes] = []
        self.runs: list[Run] = []
        self.parent: Run | None = None
        self.children: list[Run] = []
        self.setting = setting or {}
        self._above = sweep  # This is its sweep, or the run that launched it.
        self._trees: Trees | None = sweep._trees if sweep else None  # Only a recorded run has these.
        self._started: events.RunStarted | None = None
        self._under: dict[int | None, Run] = {}  # These are the live runs under a recorded run.
        self._tokens: list[dict[str, Any]] | None = None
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

    @property
    def tokens(self) -> list[dict[str, Any]]:
        """The dicts of the JSON export. A sweep's begin with the swept values. The run must be recorded."""
        from workbench.state.analysis.exports import token_dicts  # Most scripts start sooner without it.

        if not self._trees:
            raise EngineError('Only a recorded run has tokens. Use Engine(..., record="NAME.pierec").')
        if (tokens := self._tokens) is None:
            ended, state = self._ended(), self._state()
            tokens = token_dicts(state) if state else []
            tokens += [with_setting(run.setting, token) for run in self.runs for token in run.tokens]
            self._tokens = tokens if ended else None
        return tokens

    def send(self, message: str | bytes) -> None:
        """Sends a text for `receive()`, or bytes as a blob. It never blocks."""
        if not isinstance(message, str | bytes):
            raise TypeError(f"a message must be str or bytes, not {type(message).__name__}")
        if self._above and not self._input_closed:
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

    def _repr_html_(self) -> str | None:
        return shown(self.runs or [self])

    def _state(self) -> "RunState | None":
        return self._trees(self._started) if self._trees and self._started else None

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
        if self._above:
            self._above._add(kind, value)

    def _take(self, event: events.Event) -> None:
        """Takes an event of this run or of one under it. Its own end goes to `_conclude` instead."""
        run = self._under.get(event.run, self)
        match event:
            case events.RunStarted() if not self._started:
                self._begin(event)
            case events.RunStarted() if self._trees:
                parent = self._under.get(event.parent, self)
                self._under[event.run] = child = Run(parent, self.setting)
                child._begin(event)
                parent._adopt(child)
            case events.RunEnded() if run is not self:
                del self._under[event.run]
                run._conclude(event)
            case events.Output("stdout", text):
                run._add("output", text)
            case events.MessageSent(text):
                run._add("message", text)
            case events.BlobSent(data):
                run._add("blob", data)
            case events.Logged(row):
                run._add(
                    "row", with_setting(self.setting, with_arrays(row, event.arrays) if event.arrays else row)
                )

    def _begin(self, event: events.RunStarted) -> None:
        self._started = event
        self.program, self.arguments, self.seed = event.program, event.arguments, event.seed

    def _adopt(self, child: "Run") -> None:
        child.parent, child._runner = self, None
        child.close_input()
        self.children.append(child)

    def _family(self) -> Iterator["Run"]:
        yield self
        for child in self.children:
            yield from child._family()

    def _conclude(self, end: events.RunEnded, explain: Callable[[Failure], str] | None = None) -> None:
        value = with_arrays(returned(end), end.arrays) if end.arrays else returned(end)
        is_setting = self.setting and not self.parent
        if is_setting and end.status == "finished" and not any(run.rows for run in self._family()):
            self._add("row", with_setting(self.setting, row_of_value(value)))
        error = None
        if end.failure:
            error = RunFailed(
                explain(end.failure) if explain else spelled_failure(end.failure, self.program), self
            )
        self._end(end.status, value, error)

    def _end(self, status: Status, value: Any = None, error: Exception | None = None) -> None:
        self.close_input()
        while self._under:
            self._under.popitem()[1]._end("unfinished" if status == "unfinished" else "stopped")
        with self._changing():
            self.value, self.error, self._runner = value, error, None
            self.status = status


def shown(runs: list[Run]) -> str | None:
    """Returns HTML with the tokens of these runs and of those under them, or None if they have none."""
    if not any(run._trees for run in runs):
        return None

    from workbench.state.analysis.token_html import fragment

    titled = []
    for run in (each for top in runs for each in top._family()):
        if (state := run._state()) and state.tree.branches:
            name = run.program if state.entry == "main" else f"{state.entry}() of {run.program}"
            setting = [f"{key}={value!r:.40}" for key, value in run.setting.items()]
            value = [f"value {run.value!r:.120}"] * (run.value is not None)
            titled.append((" · ".join([name, *setting, f"seed {run.seed}", run.status, *value]), state))
    return fragment(titled) if titled else None
