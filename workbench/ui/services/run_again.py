"""Carries out the commands "Run again", "Resume its sweep" and "Copy as command"."""

import asyncio
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtWidgets import QApplication

from engine.protocol.commands import Launch
from engine.protocol.errors import EngineError
from engine.protocol.values import InputFile
from workbench.client.planning import PlannedRun, describe, plan
from workbench.client.run_handle import Input
from workbench.client.settings import Axis, Setting, settings
from workbench.state.session.run_state import RunState
from workbench.state.workspace import reproduction
from workbench.ui.editor.editors import Editors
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


def _is_among(run: RunState, chosen: list[Setting]) -> bool:
    """Returns whether the run has the same place and the same arguments among these settings."""
    index, count = run.provenance.place or (0, 0)
    return count == len(chosen) and 0 <= index < count and chosen[index].arguments == run.arguments


@dataclass(eq=False)
class Repeater:
    _hub: Hub
    _link: EngineLink
    _editors: Editors
    _models: Models
    _sources: Sources
    _launches: Launches
    _environments: Environments

    async def run_again(self, run: RunState, summary: bool) -> None:
        """Launches the run again, after asking if its files or models have changed. Raises EngineError."""
        run = _launched(run)
        if run.request and run.input is None:
            raise EngineError(f"Run #{run.number} has not read its request, so the window cannot repeat it.")
        if (files := await self._confirmed([run])) is not None:
            order = await self._order(run, summary)
            order.provenance = replace(order.provenance, sweeps=[])
            order.input = None if run.input is None else Input([run.input], [])
            supplies = await asyncio.to_thread(order.environment.supplies, files)
            launch = Launch(reproduction.program_of(run), run.arguments, run.seed, supplies=supplies)
            await self._launches.start(
                order, PlannedRun(Setting(run.setting, run.arguments, run.provenance.columns), launch)
            )

    async def repeat_sweep(self, run: RunState, resume: bool) -> None:
        """Runs the run's whole sweep again, or only the settings that have not finished. Raises EngineError."""
        run, facts = _launched(run), run.top.provenance
        if resume and (changed := await self._edited_source(run)):
            raise EngineError(f"The sweep cannot be resumed: {changed} has changed. Run it from its start.")
        if not (await self._models.ensure() if resume else await self._confirmed(run.series) is not None):
            return
        order, seeds = await self._order(run, facts.summary), {each.seed for each in run.series}
        order.copies, connection, program = len(seeds), self._link.connection, reproduction.program_of(run)
        for each in run.series:
            order.environment.modules |= each.modules
        signature = (await describe(connection, program)).signature
        axes, fixed = [Axis(*each) for each in facts.sweeps], reproduction.fixed_arguments(run)
        chosen = await asyncio.to_thread(settings, signature, axes, fixed, Path(facts.folder))
        if facts.columns and not all(_is_among(each, chosen) for each in run.series):
            if resume:
                raise EngineError(
                    "The sweep cannot be resumed: its table has changed. Run it from its start."
                )
            if not await self._agreed(["The sweep's table has changed since it was read."], "Run anyway"):
                return
        steps = await plan(connection, program, chosen, order.environment, min(seeds), Path(facts.folder))
        await self._launches.sweep(order, steps, facts.series * resume)

    async def _confirmed(self, runs: list[RunState]) -> list[InputFile] | None:
        """Reads the runs' files again, and gets the models ready. It returns None if the user backs out."""
        files, changes, gone = await asyncio.to_thread(reproduction.files_of, runs)
        if gone:
            raise EngineError(f"Run #{runs[0].number} cannot be repeated without its files. {' '.join(gone)}")
        if not await self._models.ensure():
            return None
        then, now = runs[0].models, list(self._hub.session.models.values())
        if then and [each.digest for each in then] != [each.digest for each in now]:
            old, new = (" and ".join(each.description for each in models) for models in (then, now))
            changes.append(f"It ran on {old}, and the engine now has {new}.")
        return files if await self._agreed(changes, "Run anyway") else None

    async def _order(self, run: RunState, summary: bool) -> Order:
        environment = await self._environments.like(run)
        tools = environment.tools.path and str(environment.tools.path)
        facts = replace(run.provenance, notes="", tools=tools, summary=summary)
        return Order(facts, environment, partial(self._adopt, original=run))

    def _adopt(self, run: RunState, original: RunState) -> None:
        if original.input is not None:
            run.repeated_input, run.repeats = original.input, original.number
        self._sources.share(run, original)

    async def _edited_source(self, run: RunState) -> str | None:
        """Names the program or a module of a sweep, if its tab or else its file now has another text."""
        path, own = Path(run.provenance.path or run.program), self._sources.tab_of(run)
        modules = [module for each in run.series for module in each.modules.values()]
        sources = {path.parent / each.file: each.source for each in modules if each.file.endswith(".py")}
        texts = {tab.path: tab.text for tab in self._editors.tabs} | ({path: own.text} if own else {})
        for file, source in {path: run.source, **sources}.items():
            if file in texts:
                if texts[file] != source:
                    return file.name
            elif run.provenance.path and not await asyncio.to_thread(reproduction.holds, file, source):
                return file.name
        return None

    async def copy_command(self, whole_sweep: bool = False) -> None:
        hub = self._hub
        if not (run := hub.selection.run):
            return
        try:
            run = _launched(run)
            _, changes, gone = await asyncio.to_thread(reproduction.files_of, [run])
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
        if run.input is not None:
            text += " The run reads its request from stdin, as one line. Messages shows that line."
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
        return not changes or await confirm(self._editors, "Not quite the same run", text, verb)
