"""The owner's handle on one run: it sends the run's input, can stop the run, and waits for its end."""

import asyncio
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from engine.protocol import events
from engine.protocol.client import Client
from engine.protocol.commands import CloseInput, SendBlob, SendMessage, Stop
from engine.protocol.errors import EngineDied, EngineError
from workbench.client.router import Follower
from workbench.client.threads import in_thread

STOP_SECONDS = 3  # An interrupted owner waits this long for a run's last rows.


class Input(NamedTuple):
    """All the input of a run. A list is sent at once, and any other source is not read until the run asks."""

    texts: Iterable[str]
    blobs: Iterable[bytes]


class Repeated:
    """Input that each run of a sweep reads from its start. The source is read only as far as a run needs."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self.kept: list[Any] = []
        self._reading = threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self.kept):
                with self._reading:
                    if index == len(self.kept):
                        self.kept += itertools.islice(self._source, 1)
            if index == len(self.kept):
                return
            yield self.kept[index]


class RunHandle(Follower):
    """Without an `input`, the run's input stays open. The `watchers` are called on the client's reader thread."""

    def __init__(
        self, client: Client, input: Input | None, watchers: Iterable[Callable[[events.Event], None]]
    ) -> None:
        super().__init__()
        self.ended: Future[events.RunEnded] = Future()
        self.ended.set_running_or_notify_cancel()  # A cancelled waiter then cannot cancel it.
        self._client = client
        self._watchers = list(watchers)
        # The key tells whether the source holds blobs.
        self._unsent: dict[bool, Iterable[str | bytes]] = (
            {False: input.texts, True: input.blobs} if input else {}
        )

    async def wait(self) -> events.RunEnded:
        return await asyncio.wrap_future(self.ended)

    def stop(self) -> None:
        if self.run and not self.ended.done():
            self._client.request(Stop(self.run))

    def take(self, event: events.Event) -> None:
        for watch in self._watchers:
            watch(event)
        match event:
            case _ if event.run != self.run:
                pass
            case events.RunStarted():
                for blobs in [kind for kind, source in self._unsent.items() if isinstance(source, Sequence)]:
                    self._begin_input(blobs)
            case events.RunWaiting() | events.RunBlocked(on="blob"):
                self._begin_input(isinstance(event, events.RunBlocked))
            case events.RunEnded():
                self.ended.set_result(event)

    def fail(self, error: Exception) -> None:
        self.ended.set_exception(error)

    def _begin_input(self, blobs: bool) -> None:
        if (source := self._unsent.pop(blobs, None)) is not None:
            in_thread(partial(self._send_all, source, blobs), "input")

    def _send_all(self, source: Iterable[str | bytes], blobs: bool) -> None:
        for item in source:
            command = SendMessage(self.run, item) if isinstance(item, str) else SendBlob(self.run, item)
            try:
                self._client.request(command).result()
            except EngineError as error:
                if not (isinstance(error, EngineDied) or self.ended.done() or "not running" in str(error)):
                    print(f"pie-workbench: {error} No more input is read.", file=sys.stderr)
                break
        self._client.request(CloseInput(self.run, blobs))
