"""Starts runs, and takes sweeps from one setting to the next."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from engine.protocol.commands import Describe, Launch
from engine.protocol.debugging import Breakpoints, Step
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import InputFile, Program
from workbench.hosting import read_files
from workbench.state.provenance import Provenance
from workbench.state.runs import RunState
from workbench.state.supply import Supply
from workbench.sweeps import Setting
from workbench.ui.hub import Hub
from workbench.ui.sources import Sources

_POLL_SECONDS = 0.03
_LISTED_FAILURES = 3


@dataclass
class Order:
    """What all the runs of one press of Run have in common."""

    program: Program
    seed: int
    provenance: Provenance
    supply: Supply
    on_start: Callable[[RunState], None]
    copies: int = 1
    breakpoints: Callable[[], Breakpoints | None] = lambda: None
    step: Step = "continue"
    files: list[InputFile] = field(default_factory=list)  # those that were read last
    series: str = field(default_factory=lambda: secrets.token_hex(8))


class Launches:
    def __init__(self, hub: Hub, sources: Sources) -> None:
        self.sweeps: dict[str, asyncio.Task[None]] = {}  # that have settings left, by their series
        self._hub = hub
        self._sources = sources

    async def read(self, order: Order, wanted: list[str], arguments: list[str]) -> None:
        """The settings of a sweep get the same bytes, even if a file changes meanwhile."""
        kept = [file for file in order.files if file.argument in wanted]
        new = [word for word in wanted if word not in {file.argument for file in kept}]
        if new:
            kept += await asyncio.to_thread(read_files, new, arguments, Path(order.provenance.folder))
        order.files = kept

    async def start(
        self, order: Order, setting: Setting, place: tuple[int, int] | None = None, select: bool = True
    ) -> list[RunState]:
        hub, host, runs = self._hub, order.supply.host, list[RunState]()
        supplies = await asyncio.to_thread(host.supplies, order.files)
        for seed in range(order.seed, order.seed + order.copies):
            values = {"seed": seed} | setting.values if order.copies > 1 else setting.values
            key = order.program.name, seed, tuple(setting.arguments)
            hub.session.expected[key] = facts = replace(
                order.provenance, series=order.series * bool(values), setting=values, place=place
            )
            launch = Launch(order.program, setting.arguments, seed, order.breakpoints(), order.step, supplies)
            try:
                with self._sources.expecting():
                    number = await hub.link.request(launch)
            finally:
                hub.session.expected.pop(key, None)
            if run := next((run for run in reversed(hub.session.runs) if run.id == number), None):
                run.provenance, run.supply = facts, order.supply
                order.on_start(run)
                hub.recordings.annotate(run)
                if select and not runs:
                    hub.select(run)
                runs.append(run)
        return runs

    def sweep(self, order: Order, settings: list[Setting]) -> None:
        def forget(_: object) -> None:
            del self.sweeps[order.series]
            if not self.sweeps:
                self._hub.recordings.recorder.hold(False)
            self._hub.touch()

        self._hub.recordings.recorder.hold(True)
        self.sweeps[order.series] = task = self._hub.spawn(self._sweep(order, settings))
        task.add_done_callback(forget)

    async def _sweep(self, order: Order, settings: list[Setting]) -> None:
        """The selection moves on with it, unless the user is looking at something else."""
        hub, runs, failures = self._hub, list[RunState](), list[str]()
        for index, setting in enumerate(settings):
            try:
                description = await hub.link.request(Describe(order.program, setting.arguments))
                if description.failure:
                    raise EngineError(description.failure.message)
                await self.read(order, description.files, setting.arguments)
                following = not runs or (hub.selection.run is runs[0] and not hub.selection.token)
                runs = await self.start(order, setting, (index, len(settings)), following)
            except EngineDied:
                hub.complain(
                    "sweep", f"The sweep has lost its engine, after {index} of {len(settings)} settings."
                )
                return
            except EngineError as error:
                failures.append(f"{setting.label}: {error}")
            else:
                while any(run.live for run in runs):
                    await asyncio.sleep(_POLL_SECONDS)
                if any(run.status in ("stopped", "disconnected") for run in runs):
                    return
                if not (failure := next((run.failure for run in runs if run.failure), None)):
                    continue
                failures.append(f"{setting.label}: {failure.message}")
            latest = [each.partition("\n")[0][:160] for each in failures[-_LISTED_FAILURES:]]
            hub.complain(
                "sweep", "\n".join([f"{len(failures)} of {len(settings)} settings failed.", *latest])
            )
