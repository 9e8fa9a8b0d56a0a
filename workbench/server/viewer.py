"""A remote window or `run --connect`. It outlasts its connections, and goes on where the last one broke off."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct

from engine.protocol import commands, events, wire
from engine.protocol.debugging import Visit
from engine.protocol.errors import EngineError
from engine.protocol.values import Sender
from workbench.remote import frames
from workbench.server import access
from workbench.server.backlog import Entry, Run
from workbench.server.gateway import Gateway
from workbench.server.limits import MALFORMED, MAX_TRANSFER, Refused
from workbench.server.peer import Peer
from workbench.server.users import Identity

_KEPT_ANSWERS, _KEPT_ANSWER_BYTES = 512, 16 << 20


def post(peer: Peer, frame: Struct | bytes) -> None:
    data = frame if isinstance(frame, bytes) else wire.encode(frame)
    peer.post(frames.pieces(data), len(data))


class Viewer:
    def __init__(self, gateway: Gateway, who: Identity, number: int, own_only: bool) -> None:
        self.key = secrets.token_urlsafe(24)
        self.who = who
        self.peer: Peer | None = None
        self.position = 0  # the next that it needs
        self.news = asyncio.Event()
        self._gateway = gateway
        self._backlog = backlog = gateway.backlog
        self._sender = Sender(who.name, number)
        self._own_only = own_only
        self._joined = backlog.end
        # Of the runs from before its time: those that are live, and its own whose end no window has shown.
        earlier = (run for run in backlog.runs if run.live or (run.user == who.name and not run.told))
        self._earlier = {run.start for run in earlier if self._may_see(run)}
        self._first = min(self._earlier, default=self._joined)
        self._visits: set[int] = set()
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._answers: OrderedDict[int, bytes] = OrderedDict()
        self._unsent: list[bytes] = []
        self._newest = 0  # request
        self._absence: asyncio.TimerHandle | None = None

    async def serve(self, peer: Peer, position: int) -> None:
        if self.peer:
            self.peer.drop()
        if self._absence:
            self._absence.cancel()
        self.peer, self.position, self._unsent = peer, position, []
        post(peer, frames.Welcome(self.key, self.who.name, self.who.admin, time.time()))
        writer = asyncio.create_task(self._write(peer))
        try:
            await self._read(peer)
        finally:
            writer.cancel()
            if self.peer is peer:
                self.peer = None
                self._absence = asyncio.get_running_loop().call_later(
                    self._gateway.limits.absence, self.leave
                )

    def leave(self) -> None:
        """Give back what only it could use."""
        own = [n for n, run in self._backlog.live.items() if self._own_only and n and self._may_see(run)]
        if self._backlog is self._gateway.backlog:
            for number in (*self._visits, *own):
                self._gateway.stop(number)
        for task in self._requests.values():
            task.cancel()
        self._visits.clear()
        self._answers.clear()
        if self._absence:
            self._absence.cancel()

    async def _read(self, peer: Peer) -> None:
        joiner, budget, held = frames.Joiner(), self._gateway.incoming, 0
        try:
            while True:
                if joiner.size:
                    piece = await asyncio.wait_for(peer.receive(), self._gateway.limits.upload_pause)
                else:
                    piece = await peer.receive()
                if not isinstance(piece, bytes) or joiner.size + len(piece) > MAX_TRANSFER:
                    raise Refused("A request was not binary, or too large.")
                budget.take(self.who.name, len(piece))
                held += len(piece)
                if (frame := joiner.add(piece)) is not None:
                    budget.give(self.who.name, held)
                    held = 0
                    self._take(wire.decode_request(frame))
        except MALFORMED:
            raise Refused("A request was malformed.") from None
        except TimeoutError:
            peer.drop("it stopped in the middle of a request")
        finally:
            budget.give(self.who.name, held)

    def _take(self, request: wire.Request) -> None:
        number = request.id
        if number > self._newest:
            self._newest = number
            crowded = len(self._requests) >= self._gateway.limits.requests
            self._requests[number] = task = asyncio.create_task(self._execute(request.command, crowded))
            task.add_done_callback(lambda _: self._answer(wire.reply_of(number, self._requests.pop(number))))
        elif number in self._answers:
            self._send(self._answers[number])
        elif number not in self._requests:
            self._answer(wire.failed(number, EngineError("The answer was lost with the connection.")))

    async def _execute(self, data: Raw, crowded: bool) -> Any:
        try:
            command = wire.decode_command(data)
        except MALFORMED as error:
            raise EngineError(f"The command is malformed: {str(error)[:200]}") from None
        if isinstance(command, commands.Cancel):
            if task := self._requests.get(command.request):
                task.cancel()
            return None
        if not access.permits(command, self.who, self._owns):
            return None
        most, budget = self._gateway.limits.requests, self._gateway.incoming
        if crowded:
            raise EngineError(f"A connection can have {most} requests under way.")
        try:
            with budget.holding(self.who.name, len(data)):
                result = await self._gateway.request(command, self._sender)
        except Refused as refusal:
            raise EngineError(str(refusal)) from None
        if isinstance(command, commands.Stop):
            self._visits.discard(command.run)
        elif isinstance(result, Visit):
            self._visits.add(result.number)
        return result

    def _owns(self, number: int) -> bool:
        run = self._backlog.live.get(number)
        return number in self._visits or bool(run and run.user == self.who.name)

    def _answer(self, reply: wire.Reply) -> None:
        self._answers[reply.id] = data = wire.encode(reply)
        while len(self._answers) > _KEPT_ANSWERS or (
            len(self._answers) > 1 and sum(map(len, self._answers.values())) > _KEPT_ANSWER_BYTES
        ):
            self._answers.popitem(last=False)
        self._send(data)

    def _send(self, reply: bytes) -> None:
        if self.peer:
            self._unsent.append(reply)
            self.news.set()
            if len(self._unsent) > 4 * self._gateway.limits.requests:
                self.peer.drop("it does not read its answers")

    async def _write(self, peer: Peer) -> None:
        """A batch at a time, so that what a slow reader has yet to get stays in the backlog that all share."""
        while peer.open:
            self.news.clear()
            replies, self._unsent, end = self._unsent, [], self._backlog.end
            while self.position < end and peer.open:
                self._post_events(peer)
                await peer.drained()
            for reply in replies:
                post(peer, reply)
            await peer.drained()
            await self.news.wait()

    def _post_events(self, peer: Peer) -> None:
        backlog = self._backlog
        wanted = max(self.position, self._first)
        if self.position < (start := max(wanted, backlog.start)):
            marks = self._visible(backlog.landmarks(self.position, start))
            # Runs that began in the gap come before it, so that they are marked with it, and those that ended after.
            data = [entry.data for entry in marks if not entry.ends]
            if wanted < start:
                gap = events.Gap(
                    wanted, start - 1, seq=start - 1, time=marks[-1].time if marks else time.time()
                )
                data.append(Raw(wire.encode(gap)))
            data += [entry.data for entry in marks if entry.ends]
            self.position = start
        else:
            batch = next(backlog.since(start))
            data, self.position = [entry.data for entry in self._visible(batch)], batch[-1].position + 1
        if data:
            post(peer, wire.EventBatch(Raw(wire.encode(data)), self.position))

    def _visible(self, entries: Iterable[Entry]) -> list[Entry]:
        visible = [entry for entry in entries if self._sees(entry)]
        for entry in visible:
            if entry.ends and entry.run and entry.run.user == self.who.name:
                entry.run.told = True
        return visible

    def _sees(self, entry: Entry) -> bool:
        run = entry.run
        if entry.scope == "engine" or entry.subject == self._sender.connection:
            return True
        if run and self._may_see(run) and (run.start >= self._joined or run.start in self._earlier):
            return True
        if self._own_only:
            return False
        if entry.scope == "topic":
            return self.who.admin or (self.who.name, entry.subject) in self._backlog.listeners
        return entry.scope == "shared" or (self.who.admin and not run)

    def _may_see(self, run: Run) -> bool:
        if self._own_only:
            return run.connection == self._sender.connection
        return self.who.admin or run.user == self.who.name
