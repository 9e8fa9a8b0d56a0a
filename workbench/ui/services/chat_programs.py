"""Gets ready what a chat's answer needs: its model, its program and its tools."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from PySide6.QtWidgets import QWidget

from engine.protocol.errors import EngineError
from engine.protocol.values import ModelInfo, Program
from workbench.client.chat import default_program
from workbench.client.environment import RunEnvironment
from workbench.client.planning import module_folder
from workbench.client.programs import find_program, find_tools, read_program
from workbench.state.chat.setup import Responder, Setup
from workbench.state.provenance import Provenance
from workbench.ui.editor.editors import Editors
from workbench.ui.editor.tab import Tab
from workbench.ui.hub import Hub
from workbench.ui.services.environments import Environments
from workbench.ui.services.models import Models
from workbench.ui.widgets.basic import confirm


class Kit(NamedTuple):
    program: Program
    path: Path
    environment: RunEnvironment
    provenance: Provenance
    tab: Tab | None  # The program is open here.


class ChatPrograms:
    """Its methods raise EngineError, with a message for the user."""

    def __init__(
        self, hub: Hub, models: Models, editors: Editors, environments: Environments, window: QWidget
    ) -> None:
        self.models = models
        self.approved: set[str] = set()  # The user has chosen these tools files in this window, or agreed.
        self._hub, self._editors, self._environments, self._window = hub, editors, environments, window
        self._asking = asyncio.Lock()

    def loaded(self, responder: Responder) -> ModelInfo | None:
        models = self._hub.session.models
        if not responder.model:
            return next(iter(models.values()), None)
        alike = (model for model in models.values() if model.source == responder.source)
        return next(alike, models.get(responder.model))

    async def model(self, responder: Responder) -> ModelInfo:
        """Loads the responder's model beside the others, if the built-in engine lacks it."""
        async with self._asking:
            await self.models.ensure()
            if responder.model and responder.source and not (self.loaded(responder) or self._hub.remote):
                self.models.load_beside(responder.source, responder.model)
                await self.models.settled()
        if model := self.loaded(responder):
            return model
        if responder.model:
            raise EngineError(f"{responder.model} is not loaded. Choose another model under Chat settings.")
        raise EngineError("No model is loaded.")

    async def path(self, setup: Setup) -> Path:
        name = setup.program.strip()
        try:
            return await asyncio.to_thread(
                lambda: (find_program(name) if name else default_program()).resolve()
            )
        except (OSError, ValueError):
            raise EngineError(f"The chat's program, {name}, is not a file. See Chat settings.") from None

    async def kit(self, setup: Setup, debug: bool) -> Kit:
        """The user's own program and its modules run as the editor has them. To `debug` one opens it there."""
        path, tools_name = await self.path(setup), setup.tools.strip()
        tab = next((tab for tab in self._editors.tabs if tab.path == path), None)
        tab = tab or (await self._editors.open(path) if debug else None)
        try:
            own = tab and (setup.program.strip() or debug)
            program = await (tab.program() if tab and own else asyncio.to_thread(read_program, path))
        except (OSError, ValueError) as error:
            raise EngineError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        tools_path = (await asyncio.to_thread(find_tools, tools_name)).absolute() if tools_name else None
        if tools_path:
            await self._approve(tools_name, tools_path)
        tools = await self._environments.load_tools(tools_path) if tools_path else None
        folder = await asyncio.to_thread(module_folder, path)
        environment = RunEnvironment(folder, tools, texts=self._editors.texts)
        provenance = Provenance(str(path), str(path.parent), str(tools_path) if tools_path else None)
        return Kit(program, path, environment, provenance, tab)

    async def _approve(self, name: str, path: Path) -> None:
        text = f"This chat has kept a tools file from an earlier start:\n{path}\n\n"
        text += "That file runs with your rights, outside the sandbox, and the model can call its functions."
        async with self._asking:
            if not (
                name in self.approved or await confirm(self._window, "Run the tools file?", text, "Run it")
            ):
                raise EngineError(
                    "Nothing was run. To chat without tools, empty that field under Chat settings."
                )
            self.approved.add(name)
