"""`run`: loads the models, launches each setting, feeds it stdin and turns the ends into an exit status."""

import asyncio
import errno
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineDied, EngineError, NotConnected, with_advice
from engine.protocol.events import Event, Logged, RunEnded, RunStarted
from engine.protocol.home import names_beside
from engine.protocol.values import MAX_MESSAGE, Failure, Signature
from engine.protocol.wasm import is_wasm
from workbench.cli.array_file import arrays_beside
from workbench.cli.printer import Printer
from workbench.cli.row_writer import RowWriter
from workbench.client.connection import Connection
from workbench.client.environment import TOOL_SECONDS, RunEnvironment
from workbench.client.planning import PlannedRun, Unfit, describe, module_folder, plan, returned
from workbench.client.programs import find_program, find_tools, read_blob, read_program
from workbench.client.resume_file import ResumeFile
from workbench.client.run_handle import Input, Repeated, RunHandle
from workbench.client.settings import settings
from workbench.client.sweep import NOTHING_TO_RESUME, Sweep, Watch
from workbench.client.terminal import warn
from workbench.client.tools import Toolbox
from workbench.recordings.claims import Claimed, claim
from workbench.recordings.format import RecordingError
from workbench.recordings.recorder import Recorder
from workbench.remote.addresses import Target
from workbench.state.provenance import Provenance
from workbench.state.spelling import counted
from workbench.tables import check_target

FAILED, WRONG_CALL = 1, 2


def exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def run(options: Namespace, arguments: list[str], server: Target | None, loads: list[LoadModel]) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer(options.json, options.seed is None, options.save_blobs, show_rows=not options.output)
    try:
        # This redirects what tools print. The printer keeps the real stdout.
        with redirect_stdout(sys.stderr), _claimed(options.output):
            return _Job(options, printer, server, loads).run(arguments)
    except EngineError as error:
        printer.error(with_advice(error))
        return FAILED if isinstance(error, EngineDied) and not isinstance(error, NotConnected) else WRONG_CALL
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python complains again as it exits.
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # These follow `| head`. Windows gives EINVAL.
            printer.error(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
        return FAILED
    finally:
        printer.close()


@contextmanager
def _claimed(output: Path | None) -> Iterator[None]:
    """Keeps any other job from writing the same table."""
    with ExitStack() as stack:
        if output:
            check_target(output, overwrite=True)
            try:
                stack.enter_context(claim(output.resolve()))
            except Claimed:
                raise EngineError(f"Another job is writing {output}. Give another name.") from None
        yield


class _Job:
    def __init__(
        self, options: Namespace, printer: Printer, server: Target | None, loads: list[LoadModel]
    ) -> None:
        self._options, self._printer, self._loads, self._results = options, printer, loads, RowWriter()
        try:
            path = self._path = find_program(options.program)
            self._program = read_program(path)
            blobs = [read_blob(file) for file in options.blob]
            if options.save_blobs:
                options.save_blobs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            verb = "create" if error.filename == str(options.save_blobs) else "read"
            text = f"Cannot {verb} {error.filename or options.program}: {error.strerror}."
            raise EngineError(text if error.strerror else str(error)) from None
        self._check_targets()
        tools = Toolbox.from_file(find_tools(options.tools)) if options.tools else None
        self._environment = RunEnvironment(module_folder(path), tools, options.tool_timeout or TOOL_SECONDS)
        self._input = Input(Repeated(_lines()) if options.sweep else _lines(), blobs)
        self._recorded = options.record and self._recording()
        try:
            self._recorder = options.record and Recorder(
                warn, self._recorded, level=options.record_level or "full"
            )
        except RecordingError as error:
            raise EngineError(str(error)) from None
        self._sweep: Sweep | None = None
        self._lost_output: OSError | None = None
        self._last = self._over = False
        self._connection = Connection(server, self._take, self._lose_engine)

    def run(self, arguments: list[str]) -> int:
        try:
            return asyncio.run(self._run(arguments))
        except Unfit as error:
            self._printer.close()
            return self._status(error.failure)
        finally:
            self._connection.close()
            complete = bool(self._sweep and self._sweep.complete)
            if self._recorder:
                self._recorder.close(complete)
            self._close(complete)

    def _close(self, complete: bool) -> None:
        try:
            if outcome := self._results.close(complete):
                self._printer.say(outcome)
        except OSError:
            if self._sweep:
                self._sweep.finished = 0  # The table can be written again from what a resume keeps.
            raise
        finally:
            if self._sweep:
                if self._sweep.file and not self._sweep.complete:
                    self._sweep.file.note_table()
                self._sweep.close()
        for stale in ResumeFile.of(self._key()) if complete and self._options.output else ():
            stale.delete()
        if self._sweep and self._sweep.can_resume:
            self._printer.say(
                "To keep the finished settings and run the others, repeat the command with --resume."
            )

    def _check_targets(self) -> None:
        output, recording = self._options.output, self._options.record
        if output:
            if not self._options.resume:
                self._check_overwriting()
            if recording and recording.resolve() == output.resolve():
                raise EngineError("--output and --record need different files.")

    def _check_overwriting(self) -> None:
        table = self._options.output
        outputs = (table, arrays_beside(table)) if table and not self._options.overwrite else ()
        for output in filter(Path.exists, outputs):
            why = ", and no interrupted sweep with this seed has written it" * self._options.resume
            raise EngineError(f"{output} exists{why}. Give another name, or --overwrite to replace it.")

    def _recording(self) -> Path:
        """A resumed sweep leaves its first recording alone, since only that has the kept settings' tokens."""
        path: Path = self._options.record
        if self._options.resume and path.exists():
            path = next(each for each in names_beside(path, "resumed") if not each.exists())
        return path

    def _key(self, steps: Iterable[PlannedRun] = ()) -> str:
        """Names the sweep for a resume: by its output file, or else by its program and arguments."""
        if output := self._options.output:
            return str(output.resolve())
        return repr(["run", str(self._path.resolve()), [step.setting.arguments for step in steps]])

    async def _run(self, arguments: list[str]) -> int:
        program = self._program
        if arguments in (["--help"], ["-h"]) and not is_wasm(program.name, program.source):
            signature = (await describe(self._connection, program)).signature
            self._printer.say(_usage(program.name, signature), result=True)
            return 0
        # Both run at once, so that a typo or a wrong model is reported without waiting for the other step.
        steps, _ = await asyncio.gather(self._plan(arguments), self._load())
        options = self._options
        self._sweep = sweep = Sweep(steps, self, self._environment, self._input)
        if options.sweep:
            await sweep.find_earlier(self._key(steps), self._connection, options.resume, options.seed)
        if options.resume and not sweep.resumed:
            self._check_overwriting()
            warn(NOTHING_TO_RESUME)
        if self._recorded != options.record:
            self._printer.say(f"Recording to {self._recorded}")
        table = options.output and self._results.open(options.output, sweep.file)
        if options.sweep:
            sweep.keep_progress(self._key(steps), table)
        return await self._follow(sweep)

    async def _plan(self, arguments: list[str]) -> list[PlannedRun]:
        connection, program, axes = self._connection, self._program, self._options.sweep
        signature = (await describe(connection, program)).signature if axes else None
        chosen = settings(signature, axes, arguments, warn=warn)
        return await plan(connection, program, chosen, self._environment, self._options.seed)

    async def _load(self) -> None:
        for load in self._loads:
            await self._connection.request(load)

    async def _follow(self, sweep: Sweep) -> int:
        options, printer, results, statuses = self._options, self._printer, self._results, []
        try:
            async for _, end in sweep:
                results.end(end.status, returned(end), end.arrays)
                statuses.append(self._status(end.failure))
            self._over = True
        except asyncio.CancelledError:  # It comes from Ctrl+C or SIGTERM.
            self._last = True
            sweep.stop()
            while not await sweep.drain() and printer.abandon_stalled_stream():
                pass
            if not sweep.drained:
                warn("The engine has not confirmed the stop, so the run's last results may be missing.")
            raise
        except EngineError:
            if not options.sweep:
                results.end("failed", None)
            raise
        finally:
            printer.close()
            if options.sweep and results.tallies and not self._lost_output:
                printer.say("\n" + results.summary(), result=True)
        if self._lost_output:
            raise self._lost_output
        if not options.sweep:
            return statuses[0]
        if sweep.stopped:
            printer.error(f"The sweep was stopped at setting {len(statuses)} of {len(sweep.steps)}.")
        elif any(statuses):
            printer.error(f"{sum(map(bool, statuses))} of {counted(len(sweep.steps), 'setting')} failed.")
        return FAILED if sweep.stopped or any(statuses) else 0

    def begin(self, step: PlannedRun, kept: bool) -> None:
        index, count = step.place or (0, 1)
        if step.place:
            self._printer.say(f"[{index + 1}/{count}] {step.setting.label}" + ": kept" * kept)
        self._results.begin(step.setting)
        self._step, self._printer.swept = step, step.setting.values
        self._last = len(self._results.tallies) == count
        if not kept:
            self._printer.meter.begin(step.place)

    async def start(self, step: PlannedRun, watch: Watch) -> list[RunHandle]:
        handle = await self._connection.launch(step.launch, self._input, [watch])
        self._annotate(handle.run, False)
        return [handle]

    def restore(self, batch: list[Event]) -> None:
        self._keep(batch)
        for event in batch:
            if isinstance(event, RunStarted) and not event.parent:
                self._annotate(event.run or 0, True)

    async def renew(self) -> Connection:
        self._printer.say("Trying to get an engine for the remaining settings.")
        return await self._connection.renew(self._loads)

    def warn(self, text: str) -> None:
        warn(text)

    def _annotate(self, run: int, kept: bool) -> None:
        """Notes the run's place in the recording, so that the window shows the sweep as one table."""
        options, step = self._options, self._step
        if self._recorder and options.sweep:
            provenance = Provenance(
                path=str(self._path.absolute()),
                folder=str(Path.cwd()),
                tools=options.tools and str(find_tools(options.tools).absolute()),
                summary=options.record_level == "summary",
                series=str(self._environment.id),
                sweeps=options.sweep,
                setting=step.setting.values,
                columns=step.setting.columns,
                place=step.place,
                kept=kept,
            )
            self._recorder.annotate(run, provenance.encode())

    def _lose_engine(self, report: str) -> None:
        if self._recorder:
            self._recorder.lose_engine(RunEnded("failed", failure=Failure("trap", report)))

    def _keep(self, batch: list[Event]) -> None:
        if self._recorder:
            self._recorder.feed(batch)
        for event in batch:
            if isinstance(event, Logged):
                self._results.add(event.row, event.arrays)

    def _take(self, batch: list[Event]) -> None:
        if self._over:
            return
        self._keep(batch)  # The rows are written first, because printing can block or fail.
        try:
            self._printer.show(batch)
        except OSError as error:
            if not self._sweep:
                raise
            self._lost_output = error  # The job stops, and the rows that are on their way still get written.
            self._printer.close()
            self._sweep.stop()
        self._over = self._last and not self._printer.running and any(isinstance(e, RunEnded) for e in batch)

    def _status(self, failure: Failure | None) -> int:
        if failure is None:
            return 0
        self._printer.failure(failure, self._program.name)
        return WRONG_CALL if failure.kind == "arguments" else FAILED


def _lines() -> Iterator[str]:
    """Reads stdin lazily, so that an inferlet that never asks leaves the input to a shell loop."""
    # This opens its own file, because a daemon thread that blocks in sys.stdin upsets Python's exit.
    with suppress(OSError), open(0, encoding="utf-8-sig", errors="replace", closefd=False) as lines:
        for line in iter(lambda: lines.readline(MAX_MESSAGE + 2), ""):
            yield line.removesuffix("\n")


def _usage(name: str, signature: Signature | None) -> str:
    signature = signature or Signature()
    lines = [f"{name}: {signature.doc}".removesuffix(": "), ""]
    for parameter in signature.parameters:
        kind = "|".join(map(str, parameter.choices)) if parameter.choices else parameter.kind.upper()
        kind = {"JSON": "FILE|JSON", "ARRAY": "ARRAY_FILE|JSON"}.get(kind, kind)
        value = parameter.default_code or repr(parameter.default)
        default = "required" if parameter.required else f"default: {value}"
        lines.append(f"  {parameter.flag} {kind}{'...' if parameter.many else ''}  ({default})")
    return "\n".join(lines).rstrip()
