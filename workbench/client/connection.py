"""Connects to an engine, which is either a child process or a server's."""

import asyncio
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import Command, Launch, LoadModel, ReadStore, Result
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.events import Event, ModelLoaded, ModelUnloaded
from engine.protocol.values import ModelInfo
from workbench.client.environment import answer_calls
from workbench.client.router import Router
from workbench.client.run_handle import Input, RunHandle
from workbench.client.terminal import warn
from workbench.client.threads import result_of
from workbench.client.uploads import uploaded
from workbench.remote.addresses import Link, Target

_PATIENCE_SECONDS = 300  # A launcher without a window gives up a lost connection after this time.


class Connection:
    """The callbacks run on the client's reader thread. The async methods work on any event loop.

    `on_events` sees each batch first, and may block. If it raises OSError or EngineDied, all handles fail. A
    window passes `on_link`. It then sees all its user's runs on a server, and they outlive the connection.
    """

    def __init__(
        self,
        server: Target | None,
        on_events: Callable[[list[Event]], None],
        on_death: Callable[[str], None] = lambda _: None,
        on_link: Callable[[Link], None] | None = None,
        any_versions: bool = False,
    ) -> None:
        self.models: dict[str, ModelInfo] = {}
        self._server, self._any_versions = server, any_versions
        self._on_events, self._on_death, self._on_link = on_events, on_death, on_link
        self._router = Router()
        self._error: Exception | None = None
        self._renewing = asyncio.Lock()
        self._cut = False  # The user has been told that the connection is lost.
        self.client = self._connect()

    def _connect(self) -> Client:
        if self._server is None:
            return EngineClient(self._take, self._died, self._any_versions)

        from workbench.remote.client import RemoteClient  # A local run starts sooner without its imports.

        if self._on_link:
            return RemoteClient(self._server, self._take, self._died, self._on_link)
        return RemoteClient(self._server, self._take, self._died, self._tell, True, _PATIENCE_SECONDS)

    async def renew(self, loads: Iterable[LoadModel]) -> "Connection":
        """Replaces a lost engine, unless another caller has. It waits for the models. Raises EngineError."""
        async with self._renewing:
            if self.client.closing.is_set():
                raise EngineDied("The engine was closed.")
            if self._error:
                wanted, self.models, self._error = self.models.keys(), {}, None
                self.client = self._connect()
                for load in loads:
                    await self.request(load)
                await self.wait_for_models(wanted)
        return self

    async def wait_for_models(self, names: Collection[str]) -> None:
        """A server that has lost its engine loads its models again by itself."""
        for _ in range(_PATIENCE_SECONDS):
            with suppress(EngineError):
                await self.request(ReadStore(""))  # The models' events come before any reply.
            if self._error:
                raise self._error
            if self.models.keys() >= set(names):
                return
            await asyncio.sleep(1)

    def ask(self, command: Command[Result]) -> Result:
        """Sends a command and blocks until its reply. It is for a thread without an event loop."""
        return result_of(self.client.request(command))

    async def request(self, command: Command[Result]) -> Result:
        return await asyncio.wrap_future(self.client.request(command))

    async def launch(
        self, launch: Launch, input: Input | None = None, watchers: Iterable[Callable[[Event], None]] = ()
    ) -> RunHandle:
        """Returns once the run has started. The runs under it get no `input`."""
        supplies = await uploaded(launch.supplies, self.request)
        handle = RunHandle(self.client, input, watchers)
        handle.launch_id = launch.id or handle.launch_id
        with self._router.expecting(handle) as launch_id:
            await self.request(replace(launch, id=launch_id, supplies=supplies, child_input=input is None))
        if not handle.run:
            raise self._error or EngineDied("The engine was closed.")
        return handle

    def close(self) -> None:
        self.client.close()
        self._fail(EngineDied("The engine was closed."))

    def _take(self, batch: list[Event]) -> None:
        try:
            if not self._error:
                self._note_models(batch)
                self._on_events(batch)
                answer_calls(batch, lambda answer: self.client.request(answer))
                self._router.take(batch)
        except Exception as error:
            self._fail(error)
            if not isinstance(error, OSError | EngineDied):
                raise

    def _note_models(self, batch: list[Event]) -> None:
        for event in batch:
            if type(event) is ModelLoaded:
                self.models[event.model.name] = event.model
            elif type(event) is ModelUnloaded:
                self.models.pop(event.name, None)

    def _tell(self, link: Link) -> None:
        if link.trouble:
            warn(f"{link.trouble} Trying again for {_PATIENCE_SECONDS // 60} minutes.")
        elif self._cut:
            print("The connection is back.", file=sys.stderr)
        self._cut = bool(link.trouble)

    def _died(self, report: str) -> None:
        self._on_death(report)
        self._fail(EngineDied(report))

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._router.fail(error)
