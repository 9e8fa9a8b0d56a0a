"""Runs the settings of a job one after another."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import Failure
from workbench.client import resuming
from workbench.client.connection import Connection
from workbench.client.environment import RunEnvironment
from workbench.client.planning import PlannedRun
from workbench.client.resume_file import Finished, Header, ResumeFile
from workbench.client.run_handle import STOP_SECONDS, Input, RunHandle
from workbench.client.threads import in_thread

NOTHING_TO_RESUME = "No interrupted sweep has these arguments and this seed, so this one runs from its start."

Watch = Callable[[events.Event], None]


class FrontEnd(Protocol):
    """What a sweep needs of the command line, a script or the window."""

    def begin(self, step: PlannedRun, kept: bool) -> None:
        """Makes ready for the events of a setting. A `kept` one had finished before the sweep was resumed."""

    async def start(self, step: PlannedRun, watch: Watch) -> Sequence[RunHandle]:
        """Launches the runs of a setting. `watch` must get all their events."""

    def restore(self, batch: list[events.Event]) -> None:
        """Takes the results of a kept setting."""

    async def renew(self) -> Connection:
        """Replaces a lost engine, and returns once its models are loaded. Raises EngineError."""

    def warn(self, text: str) -> None:
        """It may be called on any thread."""


class Sweep:
    """Iterate over it to run it, and to get each step with its end. A single run is a sweep of one step.

    The sweep goes on after a setting has failed, has been refused or has lost its engine. It ends when one of
    its runs is stopped. It raises EngineDied if it has lost its engine and cannot go on.
    """

    def __init__(
        self,
        steps: Sequence[PlannedRun],
        front: FrontEnd,
        environment: RunEnvironment,
        input: Input | None = None,
    ) -> None:
        self.steps = steps
        self.stopped = self.resumed = False
        self.finished = 0  # This counts the settings that have finished, with the kept ones.
        self.file: ResumeFile | None = None
        self._front, self._environment, self._input = front, environment, input
        self._conditions: dict[str, str] = {}
        self._superseded: list[ResumeFile] = []
        self._live: Sequence[RunHandle] = ()
        self._events = 0
        self._left: dict[object, str] = {}  # This is what the present setting has shared so far.
        self._shared = ""  # This is the first thing that a finished setting has left behind.

    @property
    def complete(self) -> bool:
        return self.finished == len(self.steps)

    @property
    def can_resume(self) -> bool:
        return bool(self.file and self.file.finished and not (self.complete or self._shared))

    @property
    def drained(self) -> bool:
        """Whether all the results of the present setting have arrived."""
        return all(handle.ended.done() and not handle.ended.exception() for handle in self._live)

    async def find_earlier(self, key: str, connection: Connection, resume: bool, seed: int | None) -> None:
        """With `resume`, adopts the last interrupted sweep of that key, if any. Raises EngineError.

        Call this and then `keep_progress` before the sweep runs. `seed` is the one that the user gave.
        """

        def find() -> None:
            models = list(connection.models.values())
            self._conditions = now = resuming.conditions_of(self.steps, self._environment, models)
            files = [each for each in ResumeFile.of(key) if seed in (None, each.header.seed)]
            same = [
                each for each in files if each.header.conditions.get(resuming.MODELS) == now[resuming.MODELS]
            ]
            self._superseded = same
            if resume and files:
                (file := (same or files)[0]).open()
                try:
                    resuming.check(file, now, self._environment, self._input)
                except BaseException:
                    file.close()
                    raise
                self.file, self.resumed = file, True
                self.steps = [
                    each._replace(launch=replace(each.launch, seed=file.header.seed)) for each in self.steps
                ]

        await asyncio.wrap_future(in_thread(find, "resume"))

    def keep_progress(self, key: str, table: str | None = None) -> None:
        if not self.file:
            with self._writing():
                self.file = ResumeFile.create(
                    key, Header(self.steps[0].launch.seed or 0, self._conditions, table)
                )

    def close(self) -> None:
        """A complete sweep leaves nothing to resume."""
        if self.file:
            self.file.close()
        for file in filter(None, [self.file, *self._superseded]) if self.complete else ():
            file.delete()

    def stop(self) -> None:
        """Stops the runs of the present step, and starts no other. It is safe on any thread."""
        self.stopped = True
        for handle in self._live:
            handle.stop()

    async def drain(self) -> bool:
        """Waits for the last results of stopped runs, as long as some keep coming. Returns whether all came."""
        seen, waited = -1, 0.0
        while waited < STOP_SECONDS and not all(handle.ended.done() for handle in self._live):
            await asyncio.sleep(0.02)
            seen, waited = self._events, (waited + 0.02) * (seen == self._events)
        return self.drained

    async def __aiter__(self) -> AsyncIterator[tuple[PlannedRun, events.RunEnded]]:
        kept = [each.index for each in self.file.finished] if self.file else []
        for number, index in enumerate(kept):
            yield self.steps[index], await self._restore(number, self.steps[index])
        death, done = None, set(kept)
        for index, step in enumerate(self.steps):
            if index in done or self.stopped:
                continue
            if death:
                await self._renew(death)
            try:
                death, end = None, await self._run(index, step)
            except EngineDied as error:
                if not step.place:
                    raise
                death, end = error, events.RunEnded("failed", failure=Failure("trap", str(error)))
            yield step, end

    async def _restore(self, number: int, step: PlannedRun) -> events.RunEnded:
        assert self.file
        self._front.begin(step, True)
        for batch in self.file.results(number):
            self._front.restore(batch)
            await asyncio.sleep(0)
        end = batch[-1]
        assert isinstance(end, events.RunEnded)
        self.finished += 1
        return end

    async def _renew(self, death: EngineDied) -> None:
        lost = "The sweep cannot go on."
        if self._shared:
            raise EngineDied(
                f"{lost} Its engine is lost. A finished setting {self._shared}, which a new engine would lack."
            ) from death
        try:
            models = (await self._front.renew()).models.values()
        except EngineError as error:
            raise EngineDied(f"{lost} {error}") from death
        if resuming.models_digest(list(models)) != self._conditions[resuming.MODELS]:
            raise EngineDied(f"{lost} The new engine has another model.")
        self._environment.forget_engine()

    async def _run(self, index: int, step: PlannedRun) -> events.RunEnded:
        self._left, self._live = {}, ()
        self._front.begin(step, False)
        with self._writing():
            if self.file:
                self.file.begin_setting()
        try:
            self._live = await self._front.start(step, self._watch)
        except EngineError as error:
            if isinstance(error, EngineDied) or not step.place:
                raise
            return events.RunEnded("failed", failure=Failure("limit", str(error)))
        if self.stopped:
            self.stop()
        ends = [await handle.wait() for handle in self._live]
        self.stopped |= any(end.status == "stopped" for end in ends)
        if all(end.status == "finished" for end in ends):
            shared = next(iter(self._left.values()), "")
            self.finished, self._shared = self.finished + 1, self._shared or shared
            with self._writing():
                if self.file:
                    finished = Finished(index, shared, resuming.input_so_far(self._input))
                    await asyncio.to_thread(self.file.finish_setting, finished)
        return next((end for end in ends if end.status != "finished"), ends[0])

    def _watch(self, event: events.Event) -> None:
        self._events += 1
        match event:
            case events.StoreChanged(key, None) if key in self._left:
                del self._left[key]
            case events.StoreChanged(key):
                self._left[key] = f"wrote {key[:60]!r} to the store"
            case events.ResourcesChanged(model, kind, "exported", _, str(name)):
                self._left[model, kind, name] = f"made the export {name[:60]!r}"
            case events.ResourcesChanged(model, kind, "released", _, name):
                self._left.pop((model, kind, name), None)
            case _ if file := self.file:
                with self._writing():
                    file.add(event)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk does not end the sweep. The settings that were kept before stay in the file."""
        try:
            yield
        except OSError as error:
            file, self.file = self.file, None
            if file:
                file.close()
                self._superseded.append(file)
            self._front.warn(f"The sweep goes on, but a resume would repeat it from here: {error.strerror}.")
