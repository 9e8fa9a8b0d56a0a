"""Carries out the commands "Run again" and "Copy as command"."""

import asyncio
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace
from PySide6.QtWidgets import QApplication, QWidget

from engine.protocol.commands import Launch
from engine.protocol.errors import EngineError
from workbench.client.planning import PlannedRun
from workbench.client.settings import Setting
from workbench.state.session.run_state import RunState
from workbench.state.workspace import reproduction
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.environments import Environments
from workbench.ui.services.launches import Launches, Order
from workbench.ui.services.models import Models
from workbench.ui.services.source_links import Sources
from workbench.ui.widgets.basic import confirm


def _launched(run: RunState) -> RunState:
    """Returns the run that the user started: this one, or its top-level ancestor."""
    top = run.top
    if top.origin:
        raise EngineError(f"Run #{top.number} is a what-if, which its arguments alone do not repeat.")
    return top


@dataclass(eq=False)
class Repeater:
    _hub: Hub
    _link: EngineLink
    _window: QWidget
    _models: Models
    _sources: Sources
    _launches: Launches
    _environments: Environments

    async def run_again(self, run: RunState, summary: bool) -> None:
        """Launches the run again, after asking if its files or models have changed. Raises EngineError."""
        hub, run = self._hub, _launched(run)
        files, changes, gone = await asyncio.to_thread(reproduction.files_of, run)
        if gone:
            raise EngineError(f"Run #{run.number} cannot be repeated without its files. {' '.join(gone)}")
        if not await self._models.ensure():
            return
        now = list(hub.session.models.values())
        if run.models and [each.digest for each in run.models] != [each.digest for each in now]:
            old, new = (" and ".join(each.description for each in models) for models in (run.models, now))
            changes.append(f"It ran on {old}, and the engine now has {new}.")
        if not await self._agreed(changes, "Run anyway"):
            return
        environment = await self._environments.like(run)
        tools = environment.tools.path and str(environment.tools.path)
        facts = replace(run.provenance, notes="", sweeps=[], tools=tools, summary=summary)
        supplies = await asyncio.to_thread(environment.supplies, files)
        launch = Launch(reproduction.program_of(run), run.arguments, run.seed, supplies=supplies)
        order = Order(facts, environment, partial(self._sources.share, original=run))
        await self._launches.start(order, PlannedRun(Setting(run.setting, run.arguments), launch))

    async def copy_command(self, whole_sweep: bool = False) -> None:
        hub = self._hub
        if not (run := hub.selection.run):
            return
        try:
            run = _launched(run)
            _, changes, gone = await asyncio.to_thread(reproduction.files_of, run)
            if not await self._agreed(changes + gone, "Copy anyway"):
                return
            program, copied = await asyncio.to_thread(reproduction.place_sources, run)
            server = self._server(run)
            command = await asyncio.to_thread(reproduction.command_for, run, program, server, whole_sweep)
        except (EngineError, OSError, ValueError) as error:
            hub.complain("run", str(error))
            return
        QApplication.clipboard().setText(command)
        text = f"Copied the command of #{run.number}" + "'s sweep" * whole_sweep + "."
        text += f" Its sources are not on disk as they were then, so it names a copy: {program}" * copied
        text += " Add --tools: its tools file is not known." * bool(run.tools and not run.provenance.tools)
        hub.noticed.emit(Alert("run", text))

    def _server(self, run: RunState) -> list[str]:
        if not (target := self._link.target) or not run.user or run.recording:
            return []
        named = {
            "--connect": target.url,
            "--user": target.user,
            "--key": target.key,
            "--ca": target.authority,
        }
        return [word for flag, value in named.items() if value for word in (flag, str(value))]

    async def _agreed(self, changes: list[str], verb: str) -> bool:
        text = "\n".join([*changes, "", "The results may differ."])
        return not changes or await confirm(self._window, "Not quite the same run", text, verb)
