"""The engine as a server's connections share it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from engine.protocol import commands, events
from engine.protocol.client import Client
from engine.protocol.commands import Command, Result
from engine.protocol.errors import EngineError
from engine.protocol.values import Failure, Sender
from workbench.server import log
from workbench.server.backlog import Backlog
from workbench.server.limits import Budget, Limits

Send = Callable[[Command[Any], Sender | None], Awaitable[Any]]


class Follower(Protocol):
    @property
    def positions(self) -> list[int]:
        """Where in the backlog it is reading."""

    def take(self, batch: list[events.Event]) -> None: ...

    def lose_engine(self, report: str) -> None: ...


class Gateway:
    """Use it on the server's loop."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.incoming = Budget(limits.incoming, "uploads and unread messages")
        self.backlog = Backlog(limits.backlog)
        self.followers: list[Follower] = []
        self.client: Client | None = None
        self.trouble: str | None = None  # why nothing can be launched
        self.manage_models: Send = self.send
        self._launching = Counter[str]()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def feed(self, batch: list[events.Event]) -> None:
        self.backlog.add(batch, [at for follower in self.followers for at in follower.positions])
        for follower in self.followers:
            follower.take(batch)
        if batch and isinstance(batch[0], events.Gap):
            self.spawn(self._end_the_missed())

    def lose_engine(self, report: str) -> None:
        self.client, self.backlog = None, Backlog(self.limits.backlog)
        for follower in self.followers:
            follower.lose_engine(report)

    async def send(self, command: Command[Result], sender: Sender | None = None) -> Result:
        if not self.client:
            raise EngineError("The server's engine is not running.")
        return await asyncio.wrap_future(self.client.request(command, sender))

    async def request(self, command: Command[Result], sender: Sender) -> Result:
        """For a client, who is allowed to."""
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

    def stop(self, run: int) -> None:
        if self.client:
            self.client.request(commands.Stop(run))

    def _check_room(self, user: str) -> None:
        if self.trouble:
            raise EngineError(self.trouble)
        live, most = self.backlog.live.values(), self.limits.runs
        own = sum(run.user == user for run in live) + self._launching[user]
        if own >= max(most // 2, 1) or len(live) + self._launching.total() >= most:
            raise EngineError(
                f"Too many runs: this server allows {most} at once, and {max(most // 2, 1)} of them to one user."
            )

    async def _end_the_missed(self) -> None:
        log.warning("The server fell behind its engine, and missed some events.")
        known = list(self.backlog.live)
        with suppress(EngineError):
            live = set((await self.send(commands.ReadStatus())).runs)
            failure = Failure("model", "the server fell behind its engine, and missed the end of this run")
            self.feed(
                [
                    events.RunEnded("failed", failure=failure, run=run, time=time.time())
                    for run in known
                    if run not in live and run in self.backlog.live
                ]
            )
