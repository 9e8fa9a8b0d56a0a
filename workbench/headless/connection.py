"""An engine, local or a server's, for a launcher without a window: it follows each launch to its end."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

from engine.protocol import events
from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import CloseInput, Launch, SendBlob, SendMessage, Stop
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import MAX_MESSAGE
from workbench.headless.waiting import result_of
from workbench.hosting import Host
from workbench.remote.places import Target

STOP_SECONDS = 3  # for which an interrupted launcher waits for a run's last rows
_PATIENCE_SECONDS = 300  # with a lost connection


def warn(text: str | None) -> None:
    if text:
        print(f"warning: {text}", file=sys.stderr)


class Repeated:
    """Input that each run of a sweep reads from its start. The source is read only as far as a run needs."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._kept: list[Any] = []
        self._reading = threading.Lock()

    def __iter__(self) -> Iterator[Any]:
        for index in itertools.count():
            if index == len(self._kept):
                with self._reading:
                    if index == len(self._kept):
                        self._kept += itertools.islice(self._source, 1)
            if index == len(self._kept):
                return
            yield self._kept[index]


class Follower:
    """Serves one run and those under it. The input is the first run's alone.

    A list of `texts` or `blobs` is sent at once, and any other source is not read until the run asks.
    """

    def __init__(
        self,
        client: Client,
        host: Host,
        texts: Iterable[str],
        blobs: Iterable[bytes],
        on_event: Callable[[events.Event], None] = lambda _: None,
    ) -> None:
        self.run: int | None = None
        self.ended: Future[events.RunEnded] = Future()
        self._client = client
        self._host = host
        self._unsent: dict[bool, Iterable[str | bytes]] = {False: texts, True: blobs}
        self._on_event = on_event

    def take(self, event: events.Event) -> None:
        self._host.answer([event], self._client.request)
        self._on_event(event)
        match event:
            case events.RunStarted(parent=int(), run=int(child)):
                for blobs in (False, True):
                    self._client.request(CloseInput(child, blobs))
            case _ if event.run != self.run:
                pass
            case events.RunStarted():
                for blobs in [kind for kind, source in self._unsent.items() if isinstance(source, Sequence)]:
                    self._begin_input(blobs)
            case events.RunWaiting() | events.RunBlocked(on="blob"):
                self._begin_input(isinstance(event, events.RunBlocked))
            case events.RunEnded():
                self.ended.set_result(event)

    def stop(self, patience: float = 0) -> None:
        if self.run is not None and not self.ended.done():
            self._client.request(Stop(self.run))
            wait([self.ended], patience)

    def _begin_input(self, blobs: bool) -> None:
        if (source := self._unsent.pop(blobs, None)) is not None:
            threading.Thread(target=self._feed, args=(source, blobs), name="input", daemon=True).start()

    def _feed(self, source: Iterable[str | bytes], blobs: bool) -> None:
        run = self.run or 0
        for item in source:
            command = SendMessage(run, item) if isinstance(item, str) else SendBlob(run, item)
            try:
                while not self._client.request(command).result():
                    time.sleep(0.05)  # its mailbox is full
            except EngineError as error:  # else the run has ended
                if not blobs and len(item) > MAX_MESSAGE:
                    print(f"pie-workbench: {error} No more input is read.", file=sys.stderr)
                break
        self._client.request(CloseInput(run, blobs))


class Connection:
    """`on_events` sees each batch before the followers do. An OSError from either ends them, as the engine's death does."""

    def __init__(self, server: Target | None, on_events: Callable[[list[events.Event]], None]) -> None:
        self._on_events = on_events
        self._followers: dict[int | None, Follower] = {}
        self._starting: Follower | None = None
        self._launching, self._lock = threading.Lock(), threading.RLock()
        self._error: Exception | None = None
        self.client = self._open(server)

    def launch(self, launch: Launch, follower: Follower) -> None:
        # One at a time: a run's first events come before the reply that has its number.
        with self._launching:
            self._starting = follower
            number = result_of(self.client.request(launch))
            with self._lock:
                if self._error:
                    raise self._error
                if self._starting:  # its start fell into a gap
                    self._adopt(number)

    def close(self) -> None:
        self.client.close()
        self._fail(EngineDied("The engine was closed."))

    def _open(self, server: Target | None) -> Client:
        def on_death(report: str) -> None:
            self._fail(EngineDied(report))

        if server is None:
            return EngineClient(self._take, on_death)

        from workbench.remote.client import RemoteClient  # a local run does without its imports

        return RemoteClient(
            server,
            self._take,
            on_death,
            lambda link: warn(link.trouble),
            own_only=True,
            patience=_PATIENCE_SECONDS,
        )

    def _adopt(self, run: int | None) -> None:
        if follower := self._starting:
            follower.run, self._followers[run], self._starting = run, follower, None

    def _take(self, batch: list[events.Event]) -> None:
        try:
            if not self._error:
                self._on_events(batch)
                self._route(batch)
        except OSError as error:
            self._fail(error)

    def _route(self, batch: list[events.Event]) -> None:
        with self._lock:
            for event in batch:
                if isinstance(event, events.RunStarted):
                    if event.parent is None:
                        self._adopt(event.run)
                    elif above := self._followers.get(event.parent):
                        self._followers[event.run] = above
                if follower := self._followers.get(event.run):
                    follower.take(event)
                    if isinstance(event, events.RunEnded):
                        self._followers.pop(event.run, None)

    def _fail(self, error: Exception) -> None:
        with self._lock:
            self._error = self._error or error
            while self._followers:
                if not (ended := self._followers.popitem()[1].ended).done():
                    ended.set_exception(error)
