"""The runs that Pie's clients have launched, and what of their events those clients get."""

import asyncio
from collections import Counter, deque
from collections.abc import Awaitable
from contextlib import suppress

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE
from workbench.server import log
from workbench.server.gateway import Gateway
from workbench.server.limits import Refused
from workbench.server.peer import Peer
from workbench.server.pie.kept import KeptOutput
from workbench.server.pie.messages import LARGEST, Code, blob_messages, message

_CODES = {"limit": Code.OUT_OF_RESOURCES, "model": Code.SERVER_ERROR}
_FULL_SECONDS = 0.02  # between tries at a full mailbox
_TOO_LONG = "is too long for a message of Pie's protocol, so it came as a blob of UTF-8"


class Instance:
    def __init__(self, gateway: Gateway, started: events.RunStarted) -> None:
        self.id, self.run, self.user = started.instance, started.run or 0, started.user or ""
        self.arguments = started.arguments
        self.peer: Peer | None = None
        self.streams = True  # its client takes output; dialect A's does not
        self.end: tuple[Code, str] | None = None
        self.unwanted = False  # it was terminated
        self.early: list[events.Event] | None = []  # what happens before its client can listen
        self._gateway = gateway
        self._verdict: str | None = None  # why the server stops it
        self._kept = KeptOutput(gateway.limits.kept_output)
        self._delivered = asyncio.Event()
        self._inboxes: dict[type, deque[str | bytes]] = {str: deque(), bytes: deque()}

    @property
    def status(self) -> str:
        return "Finished" if self.end else "Attached" if self.peer else "Detached"

    def attach(self, peer: Peer) -> None:
        self.peer = peer
        for stream, text in self._kept.take():
            self.write(stream, text)
        self._tell_end()

    def take(self, event: events.Event) -> None:
        match event:
            case _ if self.end:
                pass
            case events.Output(stream, text):
                self.write(stream, text)
            case events.Notice(text):
                self.write("stderr", f"warning: {text}\n")
            case _ if event.run != self.run:
                pass
            case events.MessageSent(text):
                if not self._tell(Code.MESSAGE, text):
                    self.write("stderr", f"warning: a text {_TOO_LONG}.\n")
            case events.BlobSent(data) if self.peer:
                self.peer.post(blob_messages(self.id, data), len(data))
            case events.RunEnded(failure=failure) if failure:
                details = failure.traceback[-LARGEST // 4 :] or failure.message[: LARGEST // 4]
                self.finish(_CODES.get(failure.kind, Code.EXCEPTION), details)
            case events.RunEnded("stopped"):
                self.finish(
                    Code.SERVER_ERROR if self._verdict else Code.ABORTED,
                    self._verdict or "Signal termination",
                )
            case events.RunEnded(value=value):
                self.finish(Code.COMPLETED, value or "")

    def finish(self, code: Code, text: str) -> None:
        if not self.end:
            self.end = code, text
            self._tell_end()

    def write(self, stream: str, text: str) -> None:
        if not self.streams:
            log.info("%s %s: %r", self.id, stream, text[:2000])
        elif self.peer:
            for start in range(0, len(text), LARGEST // 4):
                output = {stream.capitalize(): text[start : start + LARGEST // 4]}
                data = message("streaming_output", instance_id=self.id, output=output)
                self.peer.post([data], len(data))
        else:
            self._kept.add(stream, text)

    async def signal(self, text: str) -> None:
        """Holds up a client that is ahead of the run. It gets no answer, so a text that is lost ends the run."""
        if self.end or self._verdict:
            return
        if len(self._inboxes[str]) >= self._gateway.limits.unread:
            self._delivered.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._delivered.wait(), self._gateway.limits.stall)
        try:
            self.post(text)
        except Refused as refusal:
            self.condemn(str(refusal))

    def post(self, content: str | bytes) -> None:
        """It waits here while the run's mailbox is full."""
        inbox, most = self._inboxes[type(content)], self._gateway.limits.unread
        if isinstance(content, str) and len(content) > MAX_MESSAGE:
            raise Refused(f"A message can have at most {MAX_MESSAGE:,} characters.")
        if len(inbox) >= most:
            raise Refused(f"The instance has left {most:,} messages unread.")
        self._gateway.incoming.take(self.user, len(content))
        inbox.append(content)
        if len(inbox) == 1:
            self._gateway.spawn(self._deliver(inbox))

    def condemn(self, reason: str) -> None:
        if not self._verdict:
            self._verdict = reason
            self._gateway.stop(self.run)

    async def _deliver(self, inbox: deque[str | bytes]) -> None:
        while inbox:
            item = inbox[0]
            with suppress(EngineError):  # the run has ended
                command = (
                    commands.SendMessage(self.run, item)
                    if isinstance(item, str)
                    else commands.SendBlob(self.run, item)
                )
                while not self.end and not await self._gateway.send(command):
                    await asyncio.sleep(_FULL_SECONDS)
            self._gateway.incoming.give(self.user, len(inbox.popleft()))
            if isinstance(item, str):
                self._delivered.set()

    def _tell_end(self) -> None:
        if self.end and not self._tell(*self.end):
            self._tell(Code.SERVER_ERROR, f"The run has completed, but its value {_TOO_LONG}.")

    def _tell(self, code: Code, text: str) -> bool:
        """False if the text had to go as a blob."""
        if not self.peer:
            return True
        data = message("instance_event", instance_id=self.id, event=code, message=text)
        fits = len(data) <= LARGEST + 512
        self.peer.post([data] if fits else blob_messages(self.id, text.encode()), len(data))
        return fits


class Instances:
    positions: list[int] = []  # noqa: RUF012  # they take events as they come

    def __init__(self, gateway: Gateway) -> None:
        self.by_id: dict[str, Instance] = {}
        self._gateway = gateway
        self._by_run: dict[int | None, Instance] = {}  # also by the runs under them
        self._launching = Counter[int | None]()  # by connection
        self._unclaimed: dict[int, Instance] = {}

    async def launch(self, connection: int, launching: Awaitable[int]) -> Instance:
        """It keeps its events to itself until `release`."""
        self._launching[connection] += 1
        try:
            run = await launching
        finally:
            self._launching -= Counter([connection])
        if run not in self._unclaimed:
            self._gateway.stop(run)
            raise Refused("The server has lost track of the launch. Try again.")
        instance = self._unclaimed.pop(run)
        self.by_id[instance.id] = instance
        return instance

    def release(self, instance: Instance) -> None:
        early, instance.early = instance.early or [], None
        for event in early:
            instance.take(event)
        self.settle(instance)

    def settle(self, instance: Instance) -> None:
        """Forget it, if it has ended and nobody will ask."""
        if not (instance.end and self.by_id.pop(instance.id, None)) or instance.peer or instance.unwanted:
            return
        self.by_id[instance.id] = instance  # last, so that those that ended first are forgotten first
        ended = [each for each in self.by_id.values() if each.end]
        own, most = [each for each in ended if each.user == instance.user], self._gateway.limits.finished
        for old in (*own[:-most], *ended[: -4 * most]):
            self.by_id.pop(old.id, None)

    def take(self, batch: list[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.RunStarted):
                self._begin(event)
            elif isinstance(event, events.Gap):
                for each in set(self._by_run.values()):
                    each.condemn("The server fell behind its engine, and lost a part of this run's output.")
            elif instance := self._by_run.get(event.run):
                if isinstance(event, events.RunEnded):
                    del self._by_run[event.run]
                if instance.early is None:
                    instance.take(event)
                    self.settle(instance)
                else:
                    instance.early.append(event)

    def lose_engine(self, report: str) -> None:
        for instance in set(self._by_run.values()):
            instance.finish(Code.SERVER_ERROR, report[: LARGEST // 4])
            self.settle(instance)
        self._by_run.clear()
        self._unclaimed.clear()

    def _begin(self, event: events.RunStarted) -> None:
        run = event.run or 0
        if parent := self._by_run.get(event.parent):
            self._by_run[run] = parent
            for blobs in (False, True):  # the input is the first run's alone
                if self._gateway.client:
                    self._gateway.client.request(commands.CloseInput(run, blobs))
        elif event.parent is None and event.connection in self._launching:
            self._by_run[run] = self._unclaimed[run] = Instance(self._gateway, event)
        else:
            return
        if known := self._gateway.backlog.live.get(run):
            known.told = True  # its client hears of its end, and no window need
