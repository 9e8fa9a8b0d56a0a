"""`run`: loads the models, launches each setting, feeds it stdin and turns the ends into an exit status."""

import errno
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NoReturn

from engine.protocol.commands import Launch, LoadModel
from engine.protocol.errors import EngineDied, EngineError, NotConnected, with_advice
from engine.protocol.events import Event, Logged, RunEnded
from engine.protocol.values import MAX_MESSAGE, Failure, Signature
from engine.protocol.wasm import is_wasm
from workbench.headless.connection import STOP_SECONDS, Connection, Follower, Repeated, warn
from workbench.headless.planning import Unfit, describe, module_folder, plan, returned
from workbench.headless.printer import Printer
from workbench.headless.progress import Meter
from workbench.headless.results import Results
from workbench.headless.waiting import first_of, result_of
from workbench.hosting import TOOL_SECONDS, Host
from workbench.programs import find_program, find_tools, read_blob, read_program
from workbench.recordings.format import annotate, unfit_target
from workbench.recordings.recorder import Recorder
from workbench.remote.places import Target
from workbench.state.provenance import Provenance
from workbench.state.spelling import counted
from workbench.sweeps import Setting, settings
from workbench.tables import TableWriter, check_target, row_of_value
from workbench.tools import Toolbox

FAILED, WRONG_CALL = 1, 2


def exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def run(options: Namespace, arguments: list[str], server: Target | None, loads: list[LoadModel]) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer(options.json, options.seed is None, options.save_blobs, show_rows=not options.output)
    try:
        with redirect_stdout(sys.stderr):  # what tools print; the printer has the real one
            return _Job(options, printer, server).run(arguments, loads)
    except EngineError as error:
        printer.error(with_advice(error))
        return FAILED if isinstance(error, EngineDied) and not isinstance(error, NotConnected) else WRONG_CALL
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # as after `| head`; the second is Windows's
            printer.error(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
        return FAILED
    finally:
        printer.close()


class _Job:
    def __init__(self, options: Namespace, printer: Printer, server: Target | None) -> None:
        self._options, self._printer, self._results = options, printer, Results()
        try:
            path = self._path = find_program(options.program)
            self._program = read_program(path)
            self._blobs = [read_blob(file) for file in options.blob]
            if options.save_blobs:
                options.save_blobs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            verb = "create" if error.filename == str(options.save_blobs) else "read"
            text = f"Cannot {verb} {error.filename or options.program}: {error.strerror}."
            raise EngineError(text if error.strerror else str(error)) from None
        self._check_targets()
        tools = Toolbox.from_file(find_tools(options.tools)) if options.tools else None
        self._host = Host(module_folder(path), tools, options.tool_timeout or TOOL_SECONDS)
        self._texts = Repeated(_lines()) if options.sweep else _lines()
        self._recorder = options.record and Recorder(
            warn, options.record, level=options.record_level or "full"
        )
        self._last = self._over = False
        self._connection = Connection(server, self._take)

    def run(self, arguments: list[str], loads: list[LoadModel]) -> int:
        program, client = self._program, self._connection.client
        try:
            if arguments in (["--help"], ["-h"]) and not is_wasm(program.name, program.source):
                self._printer.say(_usage(program.name, describe(client, program).signature), result=True)
                return 0
            return self._sweep(self._prepare(arguments, loads))
        except Unfit as error:
            self._printer.close()
            return self._status(error.failure)
        finally:
            self._connection.close()
            self._results.close()
            if self._recorder:
                self._recorder.close()

    def _check_targets(self) -> None:
        output, recording = self._options.output, self._options.record
        if recording and (problem := unfit_target(recording)):
            raise EngineError(problem)
        if output:
            check_target(output, overwrite=True)
            if output.exists() and not self._options.overwrite:
                raise EngineError(f"{output} exists. Give another name, or --overwrite to replace it.")
            if recording and recording.resolve() == output.resolve():
                raise EngineError("--output and --record need different files.")

    def _prepare(self, arguments: list[str], loads: list[LoadModel]) -> list[tuple[Setting, Launch]]:
        """Check every setting and load the models."""
        client, program, sweeps = self._connection.client, self._program, self._options.sweep
        checked: Future[list[tuple[Setting, Launch]]] = Future()

        def check() -> None:
            try:
                chosen = settings(describe(client, program).signature if sweeps else None, sweeps, arguments)
                launches = plan(client, program, chosen, self._host, self._options.seed)
                checked.set_result(list(zip(chosen, launches, strict=True)))
            except Exception as error:
                checked.set_exception(error)

        # Side by side, so that neither a typo nor a wrong model has to wait for the other's slow first start.
        threading.Thread(target=check, name="check", daemon=True).start()
        for load in loads:
            loaded = client.request(load)
            both: list[Future[Any]] = [checked, loaded]
            first_of(both)
            if loaded.done():
                loaded.result()
            result_of(checked)
            result_of(loaded)
        return result_of(checked)

    def _sweep(self, planned: list[tuple[Setting, Launch]]) -> int:
        options, printer, results = self._options, self._printer, self._results
        table = results.table = options.output and TableWriter(options.output, options.overwrite)
        printer.meter = Meter(len(planned))
        if self._recorder:
            self._recorder.hold(True)
        statuses = []
        try:
            for number, (setting, launch) in enumerate(planned, 1):
                if options.sweep:
                    printer.say(f"[{number}/{len(planned)}] {setting.label}")
                self._last = number == len(planned)
                statuses.append(self._launch(setting, launch, (number - 1, len(planned))))
        finally:
            printer.close()
            if self._recorder and self._over:
                self._recorder.hold(False)
            if options.sweep and results.tallies:
                printer.say("\n" + results.summary(), result=True)
            if table:
                written = f"Wrote {counted(table.count, 'row')} to {table.path}"
                printer.say(written if table.count else f"There are no rows, and so there is no {table.path}")
        if options.sweep and (failed := sum(map(bool, statuses))):
            printer.error(f"{failed} of {counted(len(planned), 'setting')} failed.")
            return FAILED
        return statuses[0]

    def _launch(self, setting: Setting, launch: Launch, place: tuple[int, int]) -> int:
        self._printer.swept = setting.values
        self._results.begin(setting.values)
        tally = self._results.tallies[-1]
        follower = Follower(self._connection.client, self._host, self._texts, self._blobs)
        try:
            self._connection.launch(launch, follower)
            self._annotate(follower.run or 0, setting, place)
            end = result_of(follower.ended)
        except (KeyboardInterrupt, SystemExit):
            self._last = True
            follower.stop(STOP_SECONDS)
            raise
        except EngineError as error:
            tally.status = "failed"
            if isinstance(error, EngineDied) or not self._options.sweep:
                raise
            end = RunEnded("failed", failure=Failure("limit", str(error)))  # a server has refused it
            self._over = self._last
            self._printer.meter.end_setting()
        tally.status = end.status
        if end.status == "finished" and not tally.rows:
            self._results.add(row_of_value(returned(end)))
        return FAILED if self._options.sweep and end.status == "stopped" else self._status(end.failure)

    def _annotate(self, run: int, setting: Setting, place: tuple[int, int]) -> None:
        """So that the window shows a recorded sweep as one table."""
        options = self._options
        if self._recorder and options.sweep:
            provenance = Provenance(
                path=str(self._path.absolute()),
                folder=str(Path.cwd()),
                tools=options.tools and str(find_tools(options.tools).absolute()),
                summary=options.record_level == "summary",
                series=str(self._host.id),
                sweeps=options.sweep,
                setting=setting.values,
                place=place,
            )
            self._recorder.call(lambda: annotate(options.record, run, provenance.encode()))

    def _take(self, batch: list[Event]) -> None:
        if self._over:
            return
        if self._recorder:
            self._recorder.feed(batch)
        for event in batch:  # before anything is printed, which can block or fail
            if isinstance(event, Logged):
                self._results.add(event.row)
        self._printer.show(batch)
        self._over = self._last and any(isinstance(e, RunEnded) and self._printer.is_first(e) for e in batch)

    def _status(self, failure: Failure | None) -> int:
        if failure is None:
            return 0
        self._printer.failure(failure, self._program.name)
        return WRONG_CALL if failure.kind == "arguments" else FAILED


def _lines() -> Iterator[str]:
    """Of stdin. An inferlet that never asks must not eat the input of a shell loop around it."""
    # A file object of its own: a daemon thread blocked in sys.stdin would upset the interpreter's exit.
    with suppress(OSError), open(0, encoding="utf-8-sig", errors="replace", closefd=False) as lines:
        for line in iter(lambda: lines.readline(MAX_MESSAGE + 2), ""):
            yield line.removesuffix("\n")


def _usage(name: str, signature: Signature | None) -> str:
    signature = signature or Signature()
    lines = [f"{name}: {signature.doc}".removesuffix(": "), ""]
    for parameter in signature.parameters:
        kind = "|".join(map(str, parameter.choices)) if parameter.choices else parameter.kind.upper()
        default = (
            "required"
            if parameter.required
            else f"default: {parameter.default_code or repr(parameter.default)}"
        )
        lines.append(f"  {parameter.flag} {kind}{'...' if parameter.many else ''}  ({default})")
    return "\n".join(lines).rstrip()
