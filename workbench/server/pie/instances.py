"""Follows the runs that Pie's clients have launched, and turns their events into Pie's messages."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from engine.protocol import events
from engine.protocol.commands import SendBlob, SendMessage
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE
from workbench.client.router import Follower, Router
from workbench.server import log
from workbench.server.gateway import Gateway
from workbench.server.limits import Refused
from workbench.server.peer import Peer
from workbench.server.pie.kept import KeptOutput
from workbench.server.pie.messages import LARGEST, Code, blob_messages, message

_CODES = {"limit": Code.OUT_OF_RESOURCES, "model": Code.SERVER_ERROR}
_TOO_LONG = "is too long for a message of Pie's protocol, so it came as a blob of UTF-8"


class Instance(Follower):
    def __init__(self, gateway: Gateway, on_end: Callable[["Instance"], None]) -> None:
        super().__init__()
        self.id = self.user = self.account = ""
        self.arguments: list[str] = []
        self._on_end = on_end
        self.peer: Peer | None = None
        self.streams = True  # Whether its client takes output. A client of dialect A does not.
        self.end: tuple[Code, str] | None = None
        self.unwanted = False  # A client has terminated it.
        self._early: list[events.Event] | None = []  # These events came before its client could listen.
        self._gateway = gateway
        self._verdict: str | None = None  # If the server stops the run, this says why.
        self._kept = KeptOutput(gateway.limits.kept_output)
        self._delivered = asyncio.Event()
        self._inboxes: dict[type, deque[str | bytes]] = {str: deque(), bytes: deque()}

    @property
    def status(self) -> str:
        return "Finished" if self.end else "Attached" if self.peer else "Detached"

    @property
    def waiting(self) -> int:
        """A detached instance never waits. It keeps only its latest output."""
        return self.peer.waiting if self.peer else 0

    def release(self) -> None:
        """Passes on the events that were held back since the launch."""
        early, self._early = self._early or [], None
        for event in early:
            self.take(event)

    def fail(self, error: Exception) -> None:
        self.finish(Code.SERVER_ERROR, str(error)[: LARGEST // 4])

    def attach(self, peer: Peer) -> None:
        self.peer = peer
        for stream, text in self._kept.take():
            self.write(stream, text)
        self._tell_end()

    def take(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(parent=None):
                self.id, self.user, self.arguments = event.instance, event.user or "", event.arguments
                self.account = event.account or ""
                if served := self._gateway.backlog.live.get(event.run):
                    served.reader = self
            case _ if self.end:
                pass
            case _ if self._early is not None:
                self._early.append(event)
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
            case events.RunEnded("stopped") if self._verdict:
                self.finish(Code.SERVER_ERROR, self._verdict)
            case events.RunEnded("stopped"):
                self.finish(Code.ABORTED, "Signal termination")
            case events.RunEnded(value=value):
                self.finish(Code.COMPLETED, value or "")

    def finish(self, code: Code, text: str) -> None:
        if not self.end:
            self.end = code, text
            self._tell_end()
            self._on_end(self)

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
        """Waits for room, and posts a text. A signal gets no answer, so losing one ends the run."""
        if self.end or self._verdict:
            return
        if len(self._inboxes[str]) >= self._gateway.limits.unread:
            self._delivered.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._delivered.wait(), self._gateway.limits.stall)
        try:
            self.post(text)
        except Refused as refusal:
            if not self._verdict:
                self._verdict = str(refusal)
                self._gateway.stop(self.run)

    def post(self, content: str | bytes) -> None:
        """Queues a text or a blob. It stays in this inbox while the run's mailbox is full."""
        inbox, most = self._inboxes[type(content)], self._gateway.limits.unread
        if isinstance(content, str) and len(content) > MAX_MESSAGE:
            raise Refused(f"A message can have at most {MAX_MESSAGE:,} characters.")
        if len(inbox) >= most:
            raise Refused(f"The instance has left {most:,} messages unread.")
        self._gateway.incoming.take(self.user, len(content))
        inbox.append(content)
        if len(inbox) == 1:
            self._gateway.spawn(self._deliver(inbox))

    async def _deliver(self, inbox: deque[str | bytes]) -> None:
        while inbox:
            item = inbox[0]
            command = SendMessage(self.run, item) if isinstance(item, str) else SendBlob(self.run, item)
            with suppress(EngineError):  # The run has ended.
                if not self.end:
                    await self._gateway.send(command)
            self._gateway.incoming.give(self.user, len(inbox.popleft()))
            if isinstance(item, str):
                self._delivered.set()

    def _tell_end(self) -> None:
        if self.end and not self._tell(*self.end):
            self._tell(Code.SERVER_ERROR, f"The run has completed, but its value {_TOO_LONG}.")

    def _tell(self, code: Code, text: str) -> bool:
        """Sends an event to the client. Returns False if the text was so long that it went as a blob."""
        if not self.peer:
            return True
        data = message("instance_event", instance_id=self.id, event=code, message=text)
        fits = len(data) <= LARGEST + 512
        self.peer.post([data] if fits else blob_messages(self.id, text.encode()), len(data))
        return fits


class Instances:
    def __init__(self, gateway: Gateway) -> None:
        self.by_id: dict[str, Instance] = {}
        self._gateway = gateway
        self._router = Router()

    async def launch(self, start: Callable[[int], Awaitable[object]]) -> Instance:
        """Calls `start` with the launch's id. The instance holds back its events until its `release`."""
        instance = Instance(self._gateway, self.settle)
        with self._router.expecting(instance) as launch_id:
            await start(launch_id)
        self.by_id[instance.id] = instance
        return instance

    def settle(self, instance: Instance) -> None:
        """Forgets an ended instance, unless a client may still attach to it to learn of its end."""
        if not (instance.end and self.by_id.pop(instance.id, None)) or instance.peer or instance.unwanted:
            return
        self.by_id[instance.id] = instance  # It goes last, so that the first to end are forgotten first.
        ended = [each for each in self.by_id.values() if each.end]
        own, most = (
            [each for each in ended if each.account == instance.account],
            self._gateway.limits.finished,
        )
        for old in (*own[:-most], *ended[: -4 * most]):
            self.by_id.pop(old.id, None)

    def take(self, batch: list[events.Event], _: object) -> None:
        self._router.take(batch)

    def remove(self, account: str) -> None:
        self.by_id = {key: each for key, each in self.by_id.items() if each.account != account}

    def lose_engine(self, report: str) -> None:
        self._router.fail(EngineError(report))
