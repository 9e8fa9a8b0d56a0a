"""Carries out one call of `Engine.start`, and fills in its `Run`."""

import asyncio
import os
import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.protocol import events
from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_SEED, Signature
from workbench.client.arguments import as_arguments, find_parameter, typed
from workbench.client.connection import Connection
from workbench.client.environment import TOOL_SECONDS, RunEnvironment, load_tools
from workbench.client.plain_values import is_frame
from workbench.client.planning import PlannedRun, Unfit, describe, plan
from workbench.client.programs import find_tools
from workbench.client.run_handle import Input, Repeated, RunHandle
from workbench.client.settings import cross
from workbench.client.sweep import NOTHING_TO_RESUME, Sweep, Watch
from workbench.client.terminal import Meter, warn
from workbench.client.tools import Toolbox
from workbench.options import MAX_TOOL_SECONDS
from workbench.scripting.attachments import Attachments
from workbench.scripting.run import Run, RunFailed
from workbench.scripting.sources import Source
from workbench.scripting.sweeps import axes_of
from workbench.state.provenance import Provenance

if TYPE_CHECKING:
    from workbench.scripting.recorder import EngineRecorder

Arguments = Mapping[str, Any] | Sequence[str]


class StartCall:
    def __init__(
        self,
        connection: Connection,
        loads: list[LoadModel],
        source: Source,
        show_progress: bool,
        recorder: "EngineRecorder | None",
    ) -> None:
        self.run = Run()
        self.run.program, self.run._trees = source.program.name, recorder.find if recorder else None
        self._connection, self._loads, self._recorder = connection, loads, recorder
        self._source, self._program, self._attachments = source, source.program, Attachments()
        self._show_progress = show_progress
        self._input = Input(iter(self.run._texts.get, None), iter(self.run._blobs.get, None))
        self._meter = Meter()
        self._sweeping = self._kept = False
        self._folder, self._series = str(Path.cwd()), secrets.token_hex(8)
        self._top: int | None = None
        self._columns: tuple[str, ...] = ()
        self._places: dict[Run, tuple[int, int]] = {}

    async def work(self, arguments: Arguments, values: dict[str, Any], own: dict[str, Any]) -> None:
        """Runs the call to its end. `own` has those of `Engine.start`'s own keywords that were given."""
        try:
            await self._work(arguments, values, own)
        except Unfit as unfit:
            text = self._source.explain(unfit.failure)
            error = EngineError(text) if unfit.failure.kind == "arguments" else RunFailed(text, self.run)
            self.run._end("failed", error=error)
        except Exception as error:
            self.run._end("failed", error=error)
        finally:
            self._attachments.close()

    async def _work(self, arguments: Arguments, values: dict[str, Any], own: dict[str, Any]) -> None:
        connection, run = self._connection, self.run
        signature = (await describe(connection, self._program)).signature
        words = _words(signature, arguments, values, own, self._attachments)
        seed, seconds = own.get("seed"), own.get("tool_timeout", TOOL_SECONDS)
        if seed is not None and not _is_seed(seed):
            raise EngineError(f"seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
        if not (isinstance(seconds, Real) and 0 < float(seconds) <= MAX_TOOL_SECONDS):
            raise EngineError(f"tool_timeout must be above 0 and at most {MAX_TOOL_SECONDS:,} seconds.")
        if own.get("resume") and "sweep" not in own:
            raise EngineError("Only a sweep can be resumed.")
        environment = RunEnvironment(
            self._source.folder, await _toolbox(own.get("tools", ())), float(seconds)
        )
        settings = cross(signature, axes_of(signature, own.get("sweep", {}), self._attachments), words, warn)
        self._columns = settings[0].columns
        seed = None if seed is None else int(seed)
        steps = await plan(
            connection, self._program, settings, environment, seed, elsewhere=self._attachments.folders
        )
        self._sweeping = "sweep" in own
        if self._sweeping:
            self._input = Input(*(Repeated(iter(source)) for source in self._input))
        sweep = Sweep(steps, self, environment, self._input)
        if steps[0].place:
            key = repr([self._source.key, [each.arguments for each in settings]])
            await sweep.find_earlier(key, connection, bool(own.get("resume")), seed)
            if own.get("resume") and not sweep.resumed:
                warn(NOTHING_TO_RESUME)
            sweep.keep_progress(key)
        run.seed, run._runner = sweep.steps[0].launch.seed, sweep
        sweep.stopped |= run._stopping
        try:
            async for _, end in sweep:
                self._meter.clear()
                await self._flush()
                self._current._conclude(end, self._source.explain)
        except EngineError as error:
            self._meter.clear()
            await self._flush()
            run._end("failed", self._values(), RunFailed(str(error), run))
            return
        finally:
            sweep.close()
        if run.status != "running":
            return
        results = self._values()
        if failed := [part for part in run.runs if part.error]:
            first = settings[self._places[failed[0]][0]]
            which = first.label if first.rows else first.values
            text = f"{len(failed)} of {len(settings)} settings failed. With {which}:\n{failed[0].error}"
            run._end("failed", results, RunFailed(text, run))
        else:
            run._end("stopped" if sweep.stopped else "finished", results)

    @property
    def _current(self) -> Run:
        return self.run.runs[-1] if self._sweeping else self.run

    def _values(self) -> list[Any] | None:
        """Also puts a sweep's runs in the order of their settings, which a resume can have changed."""
        self.run.runs.sort(key=self._places.__getitem__)
        return [part.value for part in self.run.runs] if self._sweeping else None

    def begin(self, step: PlannedRun, kept: bool) -> None:
        if self._sweeping:
            self.run.runs.append(part := Run(self.run, step.setting.values))
            self._places[part] = step.place or (0, 1)
        self._kept = kept
        if not kept:
            self._meter.begin(step.place)

    async def start(self, step: PlannedRun, watch: Watch) -> list[RunHandle]:
        return [await self._connection.launch(step.launch, self._input, [watch, self._take])]

    def restore(self, batch: list[events.Event]) -> None:
        if self._recorder:
            self._recorder.feed(batch)
        for event in batch:
            if not isinstance(event, events.Notice):
                self._take(event)

    async def renew(self) -> Connection:
        return await self._connection.renew(self._loads)

    def warn(self, text: str) -> None:
        self._meter.clear()
        warn(text)

    def _take(self, event: events.Event) -> None:
        self._current._take(event)
        match event:
            case events.RunStarted(parent=None):
                self._top = event.run
                self._annotate(event)
            case events.Output("stderr", text):
                self._meter.clear()
                sys.stderr.write(text)
            case events.Notice(text):
                self.warn(text)
        shown = events.RunStarted, events.RunProgress, events.RunEnded
        if self._show_progress and isinstance(event, shown) and event.run == self._top:
            self._meter.note(event)
            self._meter.show()

    def _annotate(self, event: events.RunStarted) -> None:
        """Notes the run's place in the recording, so that its readers see a sweep as one table."""
        if self._recorder:
            provenance = Provenance(
                path=self._source.path,
                folder=self._folder,
                series=self._series * self._sweeping,
                setting=self._current.setting,
                columns=self._columns,
                place=self._places.get(self._current),
                kept=self._kept,
            )
            self._recorder.annotate(event.run or 0, provenance.encode())

    async def _flush(self) -> None:
        """A run that has ended can be read from the recording."""
        if self._recorder:
            await asyncio.wrap_future(self._recorder.flush())


def _is_seed(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) <= MAX_SEED


def _words(
    signature: Signature | None,
    arguments: Arguments,
    values: dict[str, Any],
    own: dict[str, Any],
    attachments: Attachments,
) -> list[str]:
    """Returns the run's arguments.

    A keyword moves from `own` to a parameter of `main` that has its name. A seed serves both purposes.
    """
    if isinstance(arguments, Mapping):
        words, named = [], dict(arguments)
    else:
        words, named = _listed(signature, arguments), {}
    if twice := named.keys() & values.keys():
        raise EngineError(f"{min(twice)} is given twice.")
    named |= values
    swept = own["sweep"] if isinstance(own.get("sweep"), Mapping) else {}
    for name in [each.name for each in signature.parameters] if signature else ():
        if name in own and name not in named and name not in swept:
            named[name] = own[name] if name == "seed" and _is_seed(own[name]) else own.pop(name)
    for name, value in named.items():
        parameter = find_parameter(signature, name)
        words += as_arguments(parameter, typed(parameter, attachments.attach(parameter, value)))
    return words


def _listed(signature: Signature | None, arguments: Any) -> list[str]:
    """Returns the words of a command line. Raises EngineError for data that was meant for a parameter."""
    if isinstance(arguments, Iterable) and not isinstance(arguments, str | bytes):
        words = list(map(str, arguments))
        if not signature or not (is_frame(arguments) or (words and not words[0].startswith("-"))):
            return words
    first = signature.parameters[0].name if signature and signature.parameters else "name"
    raise EngineError(
        f"Give main's parameters as keywords or a dict, as in engine.run(program, {first}=...), "
        "or a component's arguments as a list."
    )


async def _toolbox(tools: Any) -> Toolbox:
    if isinstance(tools, str | os.PathLike):
        return await load_tools(find_tools(os.fspath(tools)))
    return Toolbox(tools if isinstance(tools, Iterable) else [tools])
