"""Launches runs and sweeps for the window, and ties each run to what the window knows of it."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from engine.protocol.debugging import Breakpoints, Step
from engine.protocol.errors import EngineDied
from workbench.client import planning
from workbench.client.environment import RunEnvironment
from workbench.client.run_handle import RunHandle
from workbench.client.sweep import Sweep
from workbench.state.provenance import Provenance
from workbench.state.session.run_state import RunState
from workbench.ui.hub import Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.recordings import Recordings
from workbench.ui.services.source_links import Sources

_LISTED_FAILURES = 3


@dataclass
class Order:
    """What all the runs of one press of Run have in common."""

    provenance: Provenance
    environment: RunEnvironment
    on_start: Callable[[RunState], None]
    copies: int = 1
    breakpoints: Callable[[], Breakpoints | None] = lambda: None
    first_step: Step = "continue"
    series: str = field(default_factory=lambda: secrets.token_hex(8))
    shown: RunState | None = None  # This is the first run of the latest setting.


class Launches:
    def __init__(self, hub: Hub, link: EngineLink, recordings: Recordings, sources: Sources) -> None:
        self.sweeps: dict[str, Sweep] = {}  # These are under way. The key is their series.
        self._hub, self._link, self._recordings, self._sources = hub, link, recordings, sources
        link.switched.connect(self._abandon)

    async def start(self, order: Order, step: planning.PlannedRun) -> list[RunHandle]:
        """Launches the runs of one setting. The selection follows a sweep, unless the user has moved it."""
        hub, handles = self._hub, list[RunHandle]()
        following = not order.shown or hub.selection == (order.shown, None)
        for seed in range(first := step.launch.seed or 0, first + order.copies):
            values = {"seed": seed} | step.setting.values if order.copies > 1 else step.setting.values
            breakpoints, launch_id = order.breakpoints(), secrets.randbits(53)
            launch = replace(step.launch, seed=seed, debug=breakpoints, step=order.first_step, id=launch_id)
            series = order.series * bool(step.place or order.copies > 1)
            hub.session.expected[launch.id] = replace(
                order.provenance, series=series, setting=values, place=step.place
            )
            try:
                with self._sources.expecting():
                    handles.append(await self._link.connection.launch(launch))
            finally:
                del hub.session.expected[launch.id]
            if run := next((run for run in reversed(hub.session.runs) if run.id == handles[-1].run), None):
                run.environment = order.environment
                order.on_start(run)
                self._recordings.annotate(run)
                if seed == first:
                    order.shown = run
                    if following:
                        hub.select(run)
        return handles

    def sweep(self, order: Order, steps: list[planning.PlannedRun]) -> None:
        self._recordings.recorder.hold(True)
        self.sweeps[order.series] = sweep = Sweep(steps, partial(self.start, order))
        self._hub.spawn(self._follow(sweep, len(steps))).add_done_callback(lambda _: self._forget(order))

    async def _follow(self, sweep: Sweep, count: int) -> None:
        done, failures = 0, list[str]()
        try:
            async for step, end in sweep:
                done += 1
                if end.failure:
                    failures.append(f"{step.setting.label}: {end.failure.message}".partition("\n")[0][:160])
                    lines = [f"{len(failures)} of {count} settings failed.", *failures[-_LISTED_FAILURES:]]
                    self._hub.complain("sweep", "\n".join(lines))
        except EngineDied:
            self._hub.complain("sweep", f"The sweep has lost its engine, after {done} of {count} settings.")

    def _abandon(self) -> None:
        """Ends the sweeps when the window switches engines. Runs that are live on a server go on."""
        for sweep in self.sweeps.values():
            sweep.stopped = True

    def _forget(self, order: Order) -> None:
        del self.sweeps[order.series]
        if not self.sweeps:
            self._recordings.recorder.hold(False)
        self._hub.touch()
