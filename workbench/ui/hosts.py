"""The window as the host of its runs: their modules, and the user's tools."""

import asyncio
import threading
import weakref
from concurrent.futures import Future
from pathlib import Path

from PySide6.QtWidgets import QWidget

from engine.protocol import events
from engine.protocol.errors import EngineError
from workbench.hosting import Host, Send
from workbench.state.runs import RunState
from workbench.state.supply import Supply
from workbench.tools import Toolbox
from workbench.ui.files import choose_source
from workbench.ui.hub import Hub, Notice
from workbench.ui.widgets import confirm

PYTHON_FILES = "Python files (*.py);;All files (*)"


class Hosts:
    """Each lasts for as long as its runs are listed."""

    def __init__(self, hub: Hub, window: QWidget) -> None:
        self._hub, self._window = hub, window
        self._hosts: weakref.WeakValueDictionary[int, Host] = weakref.WeakValueDictionary()
        self._asked: weakref.WeakKeyDictionary[Host, int] = weakref.WeakKeyDictionary()

    def add(self, supply: Supply) -> Supply:
        self._hosts[supply.host.id] = supply.host
        return supply

    def answer(self, batch: list[events.Event], send: Send) -> None:
        """On the reader's thread. A new connection brings old events again, and no tool may run twice."""
        for event in batch:
            if isinstance(event, events.ModuleWanted | events.ToolCalled):
                host = self._hosts.get(event.host)
                if host and event.seq > self._asked.get(host, 0):
                    self._asked[host] = event.seq
                    host.answer([event], send)

    async def load_tools(self, path: Path) -> Toolbox:
        """It runs the file. One that never ends is left behind on its thread."""
        loaded: Future[Toolbox] = Future()

        def load() -> None:
            if loaded.set_running_or_notify_cancel():
                try:
                    loaded.set_result(Toolbox.from_file(path))
                except EngineError as error:
                    loaded.set_exception(error)
                except BaseException as error:
                    loaded.set_exception(EngineError(f"Cannot load the tools of {path}: {error!r}"))

        threading.Thread(target=load, name="tools", daemon=True).start()
        waiting = asyncio.wrap_future(loaded)
        try:
            if not (await asyncio.wait([waiting], timeout=0.5))[0]:
                self._hub.noticed.emit(Notice("tools", f"Loading {path.name}…", progress=(0, None)))
            return await waiting
        finally:
            waiting.cancel()
            self._hub.notice_ended.emit("tools")

    async def like(self, run: RunState) -> Supply:
        """The modules and tools that it had. A recording's folder is not read, and its tools need consent."""
        top = run.lineage()[-1]
        if old := top.supply:
            return self.add(Supply(old.folder, old.tools, old.tools_path, old.modules | top.modules))
        path = await self._consent(top) if top.tools else None
        return self.add(Supply(None, await self.load_tools(path) if path else None, path, top.modules))

    async def _consent(self, run: RunState) -> Path:
        name, listed = run.provenance.tools, ", ".join(run.tools)[:200]
        if not name:
            name = await choose_source(self._window, f"Choose the file with the tools {listed}", PYTHON_FILES)
        elif not await confirm(
            self._window,
            "Run the tools file?",
            f"Run #{run.number} had the tools {listed}, from\n{name}\n\n"
            "That file runs with your rights, outside the sandbox.",
            "Run it",
        ):
            name = None
        if not name:
            raise EngineError(f"Run #{run.number} cannot be repeated without its tools.")
        return Path(name)
