"""Launches runs and sweeps for the window, and ties each run to what the window knows of it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.debugging import Breakpoints, Step
from engine.protocol.errors import EngineDied, EngineError
from workbench.client.connection import Connection
from workbench.client.environment import RunEnvironment
from workbench.client.planning import PlannedRun
from workbench.client.run_handle import Input, RunHandle
from workbench.client.sweep import Sweep, Watch
from workbench.state.provenance import Provenance
from workbench.state.session.run_state import RunState
from workbench.ui.hub import Alert, Hub
from workbench.ui.services.engine_link import EngineLink
from workbench.ui.services.models import Models
from workbench.ui.services.recordings import Recordings
from workbench.ui.services.source_links import Sources

_LISTED_FAILURES = 3
_FOLLOW_SECONDS = 1.0


@dataclass
class Order:
    """What all the runs of one press of Run have in common."""

    provenance: Provenance
    environment: RunEnvironment
    on_start: Callable[[RunState], None]
    copies: int = 1
    breakpoints: Callable[[], Breakpoints | None] = lambda: None
    first_step: Step = "continue"
    input: Input | None = None  # Without it, the console feeds the run.
    series: str = field(default_factory=lambda: secrets.token_hex(8))
    shown: RunState | None = None  # This is the first run of the latest setting.
    shown_at: float = 0


class Launches:
    def __init__(
        self, hub: Hub, link: EngineLink, models: Models, recordings: Recordings, sources: Sources
    ) -> None:
        self.hub, self.link, self.models = hub, link, models
        self._recordings, self._sources = recordings, sources
        link.switched.connect(self._abandon)

    async def start(self, order: Order, step: PlannedRun, watchers: Iterable[Watch] = ()) -> list[RunHandle]:
        """Launches the runs of one setting."""
        handles = list[RunHandle]()
        for seed in range(first := step.launch.seed or 0, first + order.copies):
            breakpoints, launch_id = order.breakpoints(), secrets.randbits(53)
            launch = replace(step.launch, seed=seed, debug=breakpoints, step=order.first_step, id=launch_id)
            with self._expecting(order, step, seed, launch_id), self._sources.expecting():
                handles.append(await self.link.connection.launch(launch, order.input, watchers))
            self._adopt(order, handles[-1].run, seed == first)
        return handles

    def restore(self, order: Order, step: PlannedRun, batch: list[events.Event]) -> None:
        """Adds the results of a setting that had finished before its sweep was resumed."""
        tops = [each for each in batch if isinstance(each, events.RunStarted) and not each.parent]
        with ExitStack() as stack:
            for top in tops:
                stack.enter_context(self._expecting(order, step, top.seed, top.launch, kept=True))
            self.link.restore(batch)
        for top in tops:
            self._adopt(order, top.run, top.seed == step.launch.seed)

    @contextmanager
    def _expecting(
        self, order: Order, step: PlannedRun, seed: int, launch: int, kept: bool = False
    ) -> Iterator[None]:
        values, columns = step.setting.values, step.setting.columns
        if order.copies > 1:
            values = {"run seed" if "seed" in columns else "seed": seed} | values
        series, expected = order.series * bool(step.place or order.copies > 1), self.hub.session.expected
        expected[launch] = replace(
            order.provenance, series=series, setting=values, columns=columns, place=step.place, kept=kept
        )
        try:
            yield
        finally:
            del expected[launch]

    def _adopt(self, order: Order, run_id: int | None, leads: bool) -> None:
        """The selection follows a sweep, unless the user has moved it. It skips a long sweep's quick runs."""
        hub = self.hub
        if run := next((run for run in reversed(hub.session.runs) if run.id == run_id), None):
            run.environment = order.environment
            order.on_start(run)
            self._sources.launched.emit(run)
            self._recordings.annotate(run)
            hasty = hub.in_long_sweep and time.monotonic() - order.shown_at < _FOLLOW_SECONDS
            if leads and not hasty:
                order.shown_at = time.monotonic()
                following, order.shown = not order.shown or hub.selection == (order.shown, None), run
                if following:
                    hub.select(run)

    async def sweep(self, order: Order, steps: list[PlannedRun], earlier: str = "") -> None:
        """Starts a sweep, or resumes the one of the `earlier` series. Raises EngineError."""
        key = (earlier or order.series).partition("-")[0]
        sweep = Sweep(steps, _SweepFrontEnd(self, order), order.environment)
        await sweep.find_earlier(key, self.link.connection, bool(earlier), None)
        if earlier:
            if not sweep.resumed:
                raise EngineError("The sweep has been completed since, or was not run by this window.")
            order.series = f"{key}-{order.series}"
        sweep.keep_progress(key)
        self._recordings.recorder.hold(True)
        self.hub.sweeps[order.series] = sweep
        self.hub.spawn(self._follow(order, sweep)).add_done_callback(lambda _: self._forget(order))

    async def _follow(self, order: Order, sweep: Sweep) -> None:
        count, failures, lines = len(sweep.steps), list[str](), list[str]()
        try:
            async for step, end in sweep:
                if end.failure:
                    failures.append(f"{step.setting.label}: {end.failure.message}".partition("\n")[0][:160])
                    lines = [f"{len(failures)} of {count} settings failed.", *failures[-_LISTED_FAILURES:]]
                    self.hub.complain("sweep", "\n".join(lines))
        except EngineDied as error:
            lines.insert(0, str(error).partition("\n")[0])
        if not sweep.complete and (run := order.shown):
            text = (
                "\n".join(lines)
                or f"The sweep was stopped, with {sweep.finished} of {count} settings finished."
            )
            resume = "Resume", partial(self.hub.resume_requested.emit, run)
            self.hub.noticed.emit(Alert("sweep", text, bool(lines), resume))

    def _abandon(self) -> None:
        """Ends the sweeps when the window switches engines. Runs that are live on a server go on."""
        for sweep in self.hub.sweeps.values():
            sweep.stopped = True

    def _forget(self, order: Order) -> None:
        self.hub.sweeps.pop(order.series).close()
        if not self.hub.sweeps:
            self._recordings.recorder.hold(False)
        self.hub.touch()


class _SweepFrontEnd:
    def __init__(self, launches: Launches, order: Order) -> None:
        self._launches, self._order, self._loop = launches, order, asyncio.get_running_loop()
        self._models: list[str] = []

    def begin(self, step: PlannedRun, kept: bool) -> None:
        self._step = step
        with suppress(EngineDied):
            self._models = list(self._launches.link.connection.models)

    async def start(self, step: PlannedRun, watch: Watch) -> list[RunHandle]:
        return await self._launches.start(self._order, step, [watch])

    def restore(self, batch: list[events.Event]) -> None:
        self._launches.restore(self._order, self._step, batch)

    async def renew(self) -> Connection:
        link = self._launches.link
        link.start()
        if link.target:
            await link.connection.wait_for_models(self._models)
        elif not await self._launches.models.ensure():
            raise EngineError("Its model could not be loaded again.")
        return link.connection

    def warn(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._launches.hub.complain, "resume", text)
