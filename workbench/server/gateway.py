"""Shares one engine among a server's connections. It limits launches, and holds runs for slow readers."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

from engine.protocol import commands, events
from engine.protocol.client import Client
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import MAX_UNREAD, Sender
from workbench.server.backlog import Backlog, Entry
from workbench.server.limits import Budget, Limits
from workbench.server.onlookers import Onlookers

Send = Callable[[Command[Any], Sender | None], Awaitable[Any]]

_REVIEW_SECONDS = 0.05


class Crowded(EngineError):
    """A launch is refused for now. `own` says whether its user has used up their share."""

    def __init__(self, text: str, own: bool) -> None:
        super().__init__(text)
        self.own = own


class Clients(Protocol):
    """The clients of one protocol."""

    def take(self, batch: list[events.Event], entries: list[Entry], /) -> None: ...
    def lose_engine(self, report: str) -> None: ...
    def remove(self, account: str) -> None: ...


class Gateway:
    """Use it only on the server's event loop."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.incoming = Budget(limits.incoming, "uploads and unread messages")
        self.backlog = Backlog(limits.backlog)
        self.onlookers = Onlookers(self.post)
        self.followers: list[Clients] = [self.onlookers]
        self.unread_of: Callable[[str | None], int] = lambda _: 0
        self._review: asyncio.TimerHandle | None = None
        self.client: Client | None = None
        self.trouble: str | None = None  # It is set while nothing can be launched, and says why.
        self.wake_engine: Callable[[], object] = lambda: None  # A window restarts its engine only on demand.
        self.manage_models: Send = self.send
        self.spaces: set[str] = set()  # Users with these spaces may have left something on this server.
        self._launching = Counter[str]()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def feed(self, batch: list[events.Event]) -> None:
        entries = [self.backlog.add(event) for event in batch]
        for clients in self.followers:
            clients.take(batch, entries)
        self.backlog.trim()
        self._hold_runs()

    def lose_engine(self, report: str) -> None:
        lost, self.backlog.death = self.backlog, report
        self.client, self.backlog = None, Backlog(self.limits.backlog)
        for follower in self.followers:
            follower.lose_engine(report)
        lost.trim()

    async def send(self, command: Command[Result], sender: Sender | None = None) -> Result:
        if not self.client:
            raise EngineDied("The server's engine is not running.")
        return await asyncio.wrap_future(self.client.request(command, sender))

    async def request(self, command: Command[Result], sender: Sender) -> Result:
        """Carries out a client's command. The caller has checked that the client may send it."""
        if isinstance(command, commands.LoadModel | commands.UnloadModel):
            return await self.manage_models(command, sender)  # type: ignore[no-any-return]
        if type(command) not in (commands.Launch, commands.StartWhatIf):
            return await self.send(command, sender)
        self._check_room(sender.user)
        self._launching[sender.user] += 1
        try:
            return await self.send(command, sender)
        finally:
            self._launching -= Counter([sender.user])
            self.spaces.add(sender.space)  # The user may have been removed while the launch was under way.

    def post(self, command: Command[Any], sender: Sender | None = None) -> None:
        """Sends a command whose reply nobody needs."""
        if self.client:
            self.client.request(command, sender)

    def stop(self, run: int, hung_up: bool = False, reason: str = "") -> None:
        self.post(commands.Stop(run, hung_up, reason))

    def remove_user(self, space: str) -> None:
        """Ends a listed user's runs, and drops their exports, keys and unread results."""
        self.spaces.discard(space)
        for clients in self.followers:
            clients.remove(space)  # A listed user's space is also their account.
        if self.client:
            self.client.request(commands.ClearSpace(space))

    def _check_room(self, user: str) -> None:
        if self.trouble:
            raise EngineError(self.trouble)
        live, most = self.backlog.live.values(), self.limits.runs
        own = sum(run.user == user for run in live) + self._launching[user]
        share = max(most // 2, 1)
        if own >= share or len(live) + self._launching.total() >= most:
            allowed = f"{most} at once, and {share} of them to one user"
            raise Crowded(f"Too many runs: this server allows {allowed}.", own >= share)
        hoards = self.unread_of(user) > self.limits.outgoing // 2
        if hoards or self.unread_of(None) > self.limits.outgoing:
            text = "The server keeps too many results that nobody has read. Connect a window to read them."
            raise Crowded(text, hoards)

    def _hold_runs(self) -> None:
        """Holds each run whose reader is far behind, and lets it go on once half of that has been read."""
        if self._review:
            self._review.cancel()
        for run in self.backlog.live.values():
            held = bool(run.reader and run.reader.waiting > MAX_UNREAD // (2 if run.held else 1))
            if held != run.held and self.client:
                run.held = held
                self.client.request(commands.HoldRun(run.id, held))
        if any(run.held for run in self.backlog.live.values()):
            self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._hold_runs)
