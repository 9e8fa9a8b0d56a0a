"""Carries out the Server menu's commands: connecting to a server, and accepting clients."""

import asyncio
from contextlib import suppress

from PySide6.QtCore import QObject
from PySide6.QtWidgets import QWidget

from engine.protocol.errors import EngineError
from workbench.remote.addresses import Address, Target
from workbench.state.spelling import counted
from workbench.state.workspace.settings import SavedServer
from workbench.ui.hub import Alert, Hub
from workbench.ui.servers.dialogs import ConnectDialog, ListenDialog
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.widgets.basic import answer, confirm

_RECENT = 8


async def _try_login(target: Target) -> None:
    """Logs in and leaves again, so that a mistake in the form does not end any run. Raises EngineError."""
    from workbench.remote.client import RemoteClient

    loop, reports = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def tell(report: str | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(reports.put_nowait, report)

    client = RemoteClient(target, lambda _: None, tell, lambda _: tell(None), own_only=True)
    try:
        if (report := await reports.get()) is not None:
            raise EngineError(report)
    finally:
        await asyncio.to_thread(client.close)


class Servers(QObject):
    def __init__(self, hub: Hub, link: EngineLink, window: QWidget) -> None:
        super().__init__(hub)
        self._hub, self._link, self._window = hub, link, window
        self._remembered: Target | None = None
        link.server_wanted.connect(lambda: hub.spawn(self.choose()))
        hub.changed.connect(self._remember)

    async def choose(self) -> None:
        dialog = ConnectDialog(self._hub, self._window, _try_login)
        if (target := self._link.target) and not self._link.login:
            dialog.show_server(SavedServer.of(target))
        if not await answer(dialog):
            return
        target = dialog.target
        if await self._may_leave():
            self._link.switch(target)

    async def accept_clients(self) -> None:
        self._hub.notice_ended.emit("listen")
        await answer(ListenDialog(self._hub, self._window, self._link.listener))

    async def listen(self, address: Address) -> None:
        """Accepts clients at an address from the command line. A failure is shown in a banner."""
        try:
            await self._link.listener.listen(address)
        except EngineError as error:
            action = "Accept clients…", lambda: self._hub.spawn(self.accept_clients())
            self._hub.noticed.emit(Alert("listen", str(error), True, action))

    async def _may_leave(self) -> bool:
        link, live = self._link, len(self._hub.session.live)
        if link.target or not (live or link.listener.url):
            return True
        losses = [f"stops its {counted(live, 'live run')}"] * bool(live)
        losses += ["disconnects its clients"] * bool(link.listener.url)
        text = f"Connecting ends the built-in engine, which {' and '.join(losses)}."
        return await confirm(self._window, "Connect to a server", text, "Connect")

    def _remember(self) -> None:
        link, recent = self._link, self._hub.settings.servers
        if link.login and (target := link.target) and target is not self._remembered:
            self._remembered = target
            others = [each for each in recent if each.url != target.url]
            recent[:] = [SavedServer.of(target), *others][:_RECENT]
