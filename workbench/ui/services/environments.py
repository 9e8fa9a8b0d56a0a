"""Builds the environment of a run that the window launches: its modules, and the user's tools."""

import asyncio
from pathlib import Path

from PySide6.QtWidgets import QWidget

from engine.protocol.errors import EngineError
from workbench.client.environment import RunEnvironment, load_tools
from workbench.client.tools import Toolbox
from workbench.state.session.run_state import RunState
from workbench.ui.hub import Alert, Hub
from workbench.ui.widgets.basic import confirm
from workbench.ui.widgets.files import choose_source

PYTHON_FILES = "Python files (*.py);;All files (*)"


class Environments:
    def __init__(self, hub: Hub, window: QWidget) -> None:
        self._hub, self._window = hub, window

    async def load_tools(self, path: Path) -> Toolbox:
        waiting = asyncio.ensure_future(load_tools(path))
        try:
            if not (await asyncio.wait([waiting], timeout=0.5))[0]:
                self._hub.noticed.emit(Alert("tools", f"Loading {path.name}…", progress=(0, None)))
            return await waiting
        finally:
            waiting.cancel()
            self._hub.notice_ended.emit("tools")

    async def like(self, run: RunState) -> RunEnvironment:
        """Returns the modules and tools that a run had.

        For a recorded run, the program's folder is not read, and the tools load only if the user agrees.
        """
        top = run.top
        if old := top.environment:
            return RunEnvironment(old.folder, old.tools, modules=old.modules | top.modules, texts=old.texts)
        tools = await self.load_tools(await self._consent(top)) if top.tools else None
        return RunEnvironment(None, tools, modules=top.modules)

    async def _consent(self, run: RunState) -> Path:
        name, listed = run.provenance.tools, ", ".join(run.tools)[:200]
        text = f"Run #{run.number} had the tools {listed}, from\n{name}\n\n"
        text += "That file runs with your rights, outside the sandbox."
        if not name:
            name = await choose_source(self._window, f"Choose the file with the tools {listed}", PYTHON_FILES)
        elif not await confirm(self._window, "Run the tools file?", text, "Run it"):
            name = None
        if not name:
            raise EngineError(f"Run #{run.number} cannot be repeated without its tools.")
        return Path(name)
