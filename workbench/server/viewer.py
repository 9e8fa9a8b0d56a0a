"""Serves one remote window or script. Its session outlasts a connection, and resumes on the next one."""

import asyncio
import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from engine.protocol import commands, wire
from engine.protocol.debugging import Visit
from engine.protocol.errors import EngineError
from workbench.remote import frames
from workbench.server import access
from workbench.server.auth import is_guest
from workbench.server.backlog import Backlog
from workbench.server.feeds import OwnFeed, WindowFeed
from workbench.server.gateway import Gateway
from workbench.server.limits import MALFORMED, MAX_TRANSFER, Refused
from workbench.server.peer import Peer
from workbench.server.users import Identity

_KEPT_ANSWERS, _KEPT_ANSWER_BYTES = 512, 16 << 20
_BYTES_AHEAD = 4 << 20  # No more events are sent while the client has yet to confirm this much.


def post(peer: Peer, frame: Struct | bytes) -> None:
    data = frame if isinstance(frame, bytes) else wire.encode(frame)
    peer.post(frames.pieces(data), len(data))


class Viewer:
    """`on_change` is called when the client has confirmed more events, and when it has left."""

    def __init__(
        self,
        gateway: Gateway,
        backlog: Backlog,
        who: Identity,
        number: int,
        feed: OwnFeed | WindowFeed,
        on_change: Callable[["Viewer"], None],
    ) -> None:
        self.key = secrets.token_urlsafe(24)
        self.who, self.number, self.feed = who, number, feed
        self.peer: Peer | None = None
        self.confirmed = 0  # The client has taken in all the events before this position.
        self.left = False  # It has said goodbye, or has been without a connection for too long.
        self._gateway = gateway
        self.backlog = backlog
        self._sender = who.sender(number)
        self._on_change = on_change
        self._position = 0
        self._unconfirmed: deque[tuple[int, int]] = deque()  # Each batch has its end position and its size.
        self._visits: set[int] = set()
        self._requests: dict[int, asyncio.Task[Any]] = {}
        self._answers: OrderedDict[int, bytes] = OrderedDict()
        self._unsent: deque[tuple[int, bytes]] = deque()  # Each reply waits for the events before a position.
        self._newest = 0  # This is the highest id of a request so far.
        self._told: Peer | None = None  # This connection has been sent the farewell.
        self._absence: asyncio.TimerHandle | None = None
        self._wish: commands.DebugRequests | None = None  # It holds only while there is a connection.

    async def serve(self, peer: Peer, position: int, locked: bool) -> None:
        if self.peer:
            self.peer.drop()
        if self._absence:
            self._absence.cancel()
        self.peer, self._position, self._unsent, self._unconfirmed = peer, position, deque(), deque()
        self.left = False
        post(peer, frames.Welcome(self.key, self.who.name, self.who.admin, time.time(), locked))
        self._confirm(position)
        self._attend(self._wish)
        try:
            await self._read(peer)
        finally:
            if self.peer is peer:
                self.peer = None
                self._gateway.onlookers.leave(self.number)
                patience = self._gateway.limits.absence
                self._absence = asyncio.get_running_loop().call_later(patience, self.leave)

    def leave(self) -> None:
        """Stops the client's visits and requests. A script's runs are stopped too, but not a window's."""
        tied = self.backlog.live.values() if isinstance(self.feed, OwnFeed) else ()
        own = [run.id for run in tied if run.connection == self.number]
        if not self.backlog.death:
            for number in (*self._visits, *own):
                self._gateway.stop(number)
        for task in self._requests.values():
            task.cancel()
        self._gateway.onlookers.leave(self.number)
        self._visits.clear()
        self._answers.clear()
        self.left = True
        self._on_change(self)
        if self._absence:
            self._absence.cancel()

    def _attend(self, wish: commands.DebugRequests | None) -> None:
        if self.peer and isinstance(self.feed, WindowFeed) and not (self.left or self.backlog.death):
            self._gateway.onlookers.attend(self.number, self.who, wish)
        self._wish = wish

    async def _read(self, peer: Peer) -> None:
        joiner, budget, held = frames.Joiner(), self._gateway.incoming, 0
        try:
            while True:
                patience = self._gateway.limits.upload_pause if joiner.size else None
                piece = await asyncio.wait_for(peer.receive(), patience)
                if not isinstance(piece, bytes) or joiner.size + len(piece) > MAX_TRANSFER:
                    raise Refused("A request was not binary, or too large.")
                budget.take(self.who.name, len(piece))
                held += len(piece)
                if (frame := joiner.add(piece)) is not None:
                    budget.give(self.who.name, held)
                    held = 0
                    self._take(wire.decode_from_client(frame))
        except MALFORMED:
            raise Refused("A request was malformed.") from None
        except TimeoutError:
            peer.drop("it stopped in the middle of a request")
        finally:
            budget.give(self.who.name, held)

    def _take(self, request: wire.Request | wire.Received) -> None:
        if isinstance(request, wire.Received):
            self._confirm(request.position)
        elif self.backlog.death:
            pass  # The request's run numbers would name runs of the next engine.
        elif (number := request.id) > self._newest:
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
        if isinstance(command, commands.DebugRequests):
            if is_guest(self.who.account):
                raise EngineError(
                    "Without a login, a window sees no requests. Connect with a key or a token."
                )
            self._attend(command)
            return None
        most, budget = self._gateway.limits.requests, self._gateway.incoming
        # Refusing an answer or a stop would leave a run hanging, and the engine replies to them at once.
        if crowded and not isinstance(command, commands.AnswerTool | commands.AnswerModule | commands.Stop):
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
        run = self.backlog.live.get(number)
        return number in self._visits or bool(run and run.account == self.who.account)

    def _answer(self, reply: wire.Reply) -> None:
        self._answers[reply.id] = data = wire.encode(reply)
        while len(self._answers) > _KEPT_ANSWERS or (
            len(self._answers) > 1 and sum(map(len, self._answers.values())) > _KEPT_ANSWER_BYTES
        ):
            self._answers.popitem(last=False)
        self._send(data)

    def _send(self, reply: bytes) -> None:
        if self.peer:
            self._unsent.append((self.backlog.end, reply))
            self.pump()
            if len(self._unsent) > 4 * self._gateway.limits.requests:
                self.peer.drop("it does not read its answers")

    def _confirm(self, position: int) -> None:
        while self._unconfirmed and self._unconfirmed[0][0] <= position:
            self._unconfirmed.popleft()
        self.confirmed = min(position, self._position)
        self._on_change(self)
        self.pump()
        if self.backlog.death and not self._unconfirmed and self._told is self.peer:
            self.leave()

    def pump(self) -> None:
        """Sends what is due, as far as the client keeps up."""
        while (peer := self.peer) and peer.open:
            if self._unsent and self._unsent[0][0] <= self._position:
                post(peer, self._unsent.popleft()[1])
            elif self._position >= self.backlog.end:
                if self.backlog.death and self._told is not peer:
                    post(peer, frames.Farewell(self.backlog.death))  # The client then closes the connection.
                    self._told = peer
                return
            elif sum(size for _, size in self._unconfirmed) > _BYTES_AHEAD:
                return
            else:
                entries, self._position = self.feed.read(self._position)
                if entries:
                    data = wire.encode([entry.data for entry in entries])
                    self._unconfirmed.append((self._position, len(data) + _BYTES_AHEAD // 1000))
                    post(peer, wire.EventBatch(Raw(data), self._position))
