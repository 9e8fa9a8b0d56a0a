"""`run`: loads the models, launches each setting, feeds it stdin and turns the ends into an exit status."""

import asyncio
import errno
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NoReturn

from engine.protocol.commands import LoadModel
from engine.protocol.errors import EngineDied, EngineError, NotConnected, with_advice
from engine.protocol.events import Event, Logged, RunEnded
from engine.protocol.values import MAX_MESSAGE, Failure, Signature
from engine.protocol.wasm import is_wasm
from workbench.cli.printer import Printer
from workbench.cli.row_writer import RowWriter
from workbench.client.connection import Connection
from workbench.client.environment import TOOL_SECONDS, RunEnvironment
from workbench.client.planning import PlannedRun, Unfit, describe, module_folder, plan, returned
from workbench.client.programs import find_program, find_tools, read_blob, read_program
from workbench.client.run_handle import Input, Repeated, RunHandle
from workbench.client.settings import settings
from workbench.client.sweep import Sweep
from workbench.client.terminal import warn
from workbench.client.tools import Toolbox
from workbench.recordings.format import RecordingError
from workbench.recordings.recorder import Recorder
from workbench.remote.addresses import Target
from workbench.state.provenance import Provenance
from workbench.state.spelling import counted
from workbench.tables import TableWriter, check_target

FAILED, WRONG_CALL = 1, 2


def exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def run(options: Namespace, arguments: list[str], server: Target | None, loads: list[LoadModel]) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer(options.json, options.seed is None, options.save_blobs, show_rows=not options.output)
    try:
        # This redirects what tools print. The printer keeps the real stdout.
        with redirect_stdout(sys.stderr):
            return _Job(options, printer, server).run(arguments, loads)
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


class _Job:
    def __init__(self, options: Namespace, printer: Printer, server: Target | None) -> None:
        self._options, self._printer, self._results = options, printer, RowWriter()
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
        try:
            level = options.record_level or "full"
            self._recorder = options.record and Recorder(warn, options.record, level=level)
        except RecordingError as error:
            raise EngineError(str(error)) from None
        self._complete = False  # It is set once every run has finished.
        self._last = self._over = False
        self._connection = Connection(server, self._take)

    def run(self, arguments: list[str], loads: list[LoadModel]) -> int:
        try:
            return asyncio.run(self._run(arguments, loads))
        except Unfit as error:
            self._printer.close()
            return self._status(error.failure)
        finally:
            self._connection.close()
            self._results.close()
            if self._recorder:
                self._recorder.close(self._complete)

    def _check_targets(self) -> None:
        output, recording = self._options.output, self._options.record
        if output:
            check_target(output, overwrite=True)
            if output.exists() and not self._options.overwrite:
                raise EngineError(f"{output} exists. Give another name, or --overwrite to replace it.")
            if recording and recording.resolve() == output.resolve():
                raise EngineError("--output and --record need different files.")

    async def _run(self, arguments: list[str], loads: list[LoadModel]) -> int:
        program = self._program
        if arguments in (["--help"], ["-h"]) and not is_wasm(program.name, program.source):
            signature = (await describe(self._connection, program)).signature
            self._printer.say(_usage(program.name, signature), result=True)
            return 0
        # Both run at once, so that a typo or a wrong model is reported without waiting for the other step.
        steps, _ = await asyncio.gather(self._plan(arguments), self._load(loads))
        return await self._sweep(steps)

    async def _plan(self, arguments: list[str]) -> list[PlannedRun]:
        connection, program, axes = self._connection, self._program, self._options.sweep
        chosen = settings((await describe(connection, program)).signature if axes else None, axes, arguments)
        return await plan(connection, program, chosen, self._environment, self._options.seed)

    async def _load(self, loads: list[LoadModel]) -> None:
        for load in loads:
            await self._connection.request(load)

    async def _sweep(self, steps: list[PlannedRun]) -> int:
        options, printer, results = self._options, self._printer, self._results
        table = results.table = options.output and TableWriter(options.output, options.overwrite)
        sweep, statuses = Sweep(steps, self._start), []
        try:
            async for _, end in sweep:
                results.end(end.status, returned(end))
                statuses.append(self._status(end.failure))
            self._over, self._complete = True, not (sweep.stopped or any(statuses))
        except asyncio.CancelledError:  # It comes from Ctrl+C or SIGTERM.
            self._last = True
            await sweep.stop_and_wait()
            raise
        except EngineError:
            results.end("failed", None)
            raise
        finally:
            printer.close()
            if options.sweep and results.tallies:
                printer.say("\n" + results.summary(), result=True)
            if table:
                written = f"Wrote {counted(table.count, 'row')} to {table.path}"
                printer.say(written if table.count else f"There are no rows, and so there is no {table.path}")
        if not options.sweep:
            return statuses[0]
        if sweep.stopped:
            printer.error(f"The sweep was stopped at setting {len(statuses)} of {len(steps)}.")
        elif any(statuses):
            printer.error(f"{sum(map(bool, statuses))} of {counted(len(steps), 'setting')} failed.")
        return FAILED if sweep.stopped or any(statuses) else 0

    async def _start(self, step: PlannedRun) -> list[RunHandle]:
        index, count = step.place or (0, 1)
        if step.place:
            self._printer.say(f"[{index + 1}/{count}] {step.setting.label}")
        self._last, self._printer.swept = index + 1 == count, step.setting.values
        self._printer.meter.begin(step.place)
        self._results.begin(step.setting.values)
        handle = await self._connection.launch(step.launch, self._input)
        self._annotate(handle.run, step)
        return [handle]

    def _annotate(self, run: int, step: PlannedRun) -> None:
        """Notes the run's place in the recording, so that the window shows the sweep as one table."""
        options = self._options
        if self._recorder and options.sweep:
            provenance = Provenance(
                path=str(self._path.absolute()),
                folder=str(Path.cwd()),
                tools=options.tools and str(find_tools(options.tools).absolute()),
                summary=options.record_level == "summary",
                series=str(self._environment.id),
                sweeps=options.sweep,
                setting=step.setting.values,
                place=step.place,
            )
            self._recorder.annotate(run, provenance.encode())

    def _take(self, batch: list[Event]) -> None:
        if self._over:
            return
        if self._recorder:
            self._recorder.feed(batch)
        for event in batch:  # The rows are written first, because printing can block or fail.
            if isinstance(event, Logged):
                self._results.add(event.row)
        self._printer.show(batch)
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
        value = parameter.default_code or repr(parameter.default)
        default = "required" if parameter.required else f"default: {value}"
        lines.append(f"  {parameter.flag} {kind}{'...' if parameter.many else ''}  ({default})")
    return "\n".join(lines).rstrip()
