"""Runs the settings of a job one after another."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.events import RunEnded
from engine.protocol.values import Failure
from workbench.client.planning import PlannedRun
from workbench.client.run_handle import STOP_SECONDS, RunHandle


class Sweep:
    """Iterate over it to run it, and to get each step with its end. A single run is a sweep of one step.

    The sweep goes on after a setting has failed or has been refused. It ends when one of its runs is stopped.
    It raises EngineDied if the engine is lost. `start` launches the runs of one step.
    """

    def __init__(
        self, steps: Sequence[PlannedRun], start: Callable[[PlannedRun], Awaitable[Sequence[RunHandle]]]
    ) -> None:
        self.stopped = False
        self._steps = steps
        self._start = start
        self._live: Sequence[RunHandle] = ()

    def stop(self) -> None:
        """Stops the runs of the present step, and starts no other. It is safe on any thread."""
        self.stopped = True
        for handle in self._live:
            handle.stop()

    async def stop_and_wait(self) -> None:
        """Also waits a short time for the last rows."""
        self.stop()
        with suppress(TimeoutError, EngineError, OSError):
            await asyncio.wait_for(asyncio.gather(*(handle.wait() for handle in self._live)), STOP_SECONDS)

    async def __aiter__(self) -> AsyncIterator[tuple[PlannedRun, RunEnded]]:
        for step in self._steps:
            if not self.stopped:
                yield step, await self._run(step)

    async def _run(self, step: PlannedRun) -> RunEnded:
        try:
            self._live = await self._start(step)
        except EngineError as error:
            if isinstance(error, EngineDied) or not step.place:
                raise
            return RunEnded("failed", failure=Failure("limit", str(error)))
        if self.stopped:
            self.stop()
        ends = [await handle.wait() for handle in self._live]
        self.stopped |= any(end.status == "stopped" for end in ends)
        return next((end for end in ends if end.failure), ends[0])
