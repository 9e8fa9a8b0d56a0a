"""Connects to an engine, which is either a child process or a server's."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import Command, Launch, Result
from engine.protocol.errors import EngineDied
from engine.protocol.events import Event
from workbench.client.environment import answer_calls
from workbench.client.router import Router
from workbench.client.run_handle import Input, RunHandle
from workbench.client.terminal import warn
from workbench.client.threads import result_of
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
        def died(report: str) -> None:
            on_death(report)
            self._fail(EngineDied(report))

        self._on_events = on_events
        self._router = Router()
        self._error: Exception | None = None
        self.client: Client
        if server is None:
            self.client = EngineClient(self._take, died, any_versions)
            return

        from workbench.remote.client import RemoteClient  # A local run starts sooner without its imports.

        tell, patience = on_link or (lambda link: warn(link.trouble)), None if on_link else _PATIENCE_SECONDS
        self.client = RemoteClient(server, self._take, died, tell, not on_link, patience)

    def ask(self, command: Command[Result]) -> Result:
        """Sends a command and blocks until its reply. It is for a thread without an event loop."""
        return result_of(self.client.request(command))

    async def request(self, command: Command[Result]) -> Result:
        return await asyncio.wrap_future(self.client.request(command))

    async def launch(
        self, launch: Launch, input: Input | None = None, on_event: Callable[[Event], None] | None = None
    ) -> RunHandle:
        """Returns once the run has started. The runs under it get no `input`."""
        handle = RunHandle(self.client, input, on_event)
        handle.launch_id = launch.id or handle.launch_id
        with self._router.expecting(handle) as launch_id:
            await self.request(replace(launch, id=launch_id, child_input=input is None))
        if not handle.run:
            raise self._error or EngineDied("The engine was closed.")
        return handle

    def close(self) -> None:
        self.client.close()
        self._fail(EngineDied("The engine was closed."))

    def _take(self, batch: list[Event]) -> None:
        try:
            if not self._error:
                self._on_events(batch)
                answer_calls(batch, lambda answer: self.client.request(answer))
                self._router.take(batch)
        except Exception as error:
            self._fail(error)
            if not isinstance(error, OSError | EngineDied):
                raise

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._router.fail(error)
