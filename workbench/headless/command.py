"""Loads the models, launches the inferlet, feeds it stdin and turns its end into an exit status."""

import errno
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from engine.protocol.client import Client, EngineClient
from engine.protocol.commands import CloseInput, Command, Describe, Launch, LoadModel, SendBlob, SendMessage
from engine.protocol.errors import EngineDied, EngineError, NotConnected, with_advice
from engine.protocol.events import Event, RunEnded, RunStarted, RunWaiting
from engine.protocol.values import MAX_MESSAGE, Failure, Program, Signature
from engine.protocol.wasm import is_wasm
from workbench.headless.printer import Printer
from workbench.headless.waiting import first_of, result_of
from workbench.programs import find_program, read_blob, read_program
from workbench.recordings.format import unfit_target
from workbench.recordings.recorder import Recorder
from workbench.remote.places import Target

FAILED, WRONG_CALL = 1, 2
_PATIENCE_SECONDS = 300  # with a lost connection


def exit_on_signal(number: int, _: object) -> NoReturn:
    sys.exit(128 + number)


def _warn(text: str | None) -> None:
    if text:
        print(f"warning: {text}", file=sys.stderr)


def run(
    name: str,
    arguments: list[str],
    engine: list[LoadModel] | Target,
    seed: int | None,
    as_json: bool,
    blob_files: Sequence[Path] = (),
    blob_folder: Path | None = None,
    recording: Path | None = None,
) -> int:
    signal.signal(signal.SIGTERM, exit_on_signal)
    printer = Printer(as_json, show_seed=seed is None, blob_folder=blob_folder)
    try:
        program = read_program(find_program(name))
        blobs = [read_blob(file) for file in blob_files]
        if blob_folder:
            blob_folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        verb = "create" if error.filename == str(blob_folder) else "read"
        printer.error(
            f"Cannot {verb} {error.filename or name}: {error.strerror}." if error.strerror else str(error)
        )
        return WRONG_CALL
    if recording and (problem := unfit_target(recording)):
        printer.error(problem)
        return WRONG_CALL
    recorder = recording and Recorder(_warn, recording)
    ended: Future[RunEnded] = Future()
    listening = threading.Event()

    def on_events(events: list[Event]) -> None:
        if ended.done():
            return
        if recorder:
            recorder.feed(events)
        try:
            printer.show(events)
        except OSError as error:
            ended.set_exception(error)
            return
        for event in events:
            match event:
                case RunStarted(parent=int(), run=int(child)):  # the input is the first run's alone
                    for blobs in (False, True):
                        client.request(CloseInput(child, blobs))
                case RunWaiting() if printer.is_first(event):
                    listening.set()
                case RunEnded() if printer.is_first(event):
                    ended.set_result(event)

    def on_death(report: str) -> None:
        if not ended.done():
            ended.set_exception(EngineDied(report))

    client = _open(engine, on_events, on_death)
    loads = engine if isinstance(engine, list) else []
    try:
        if arguments in (["--help"], ["-h"]) and not is_wasm(program.name, program.source):
            return _describe(client, program, printer)
        launch = Launch(program, arguments, seed)
        if not (failure := _prepare(client, launch, loads)):
            number = result_of(client.request(launch))
            threading.Thread(
                target=_feed, args=(client, number, listening), name="stdin", daemon=True
            ).start()
            threading.Thread(
                target=_feed_blobs, args=(client, number, blobs), name="blobs", daemon=True
            ).start()
            failure = result_of(ended).failure
    except EngineError as error:
        printer.error(with_advice(error))
        return FAILED if isinstance(error, EngineDied) and not isinstance(error, NotConnected) else WRONG_CALL
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # as after `| head`; the second is Windows's
            printer.error(f"Cannot write {error.filename or 'the output'}: {error.strerror}.")
        return FAILED
    finally:
        client.close()
        if recorder:
            recorder.close()
        printer.close()
    return _status(failure, program, printer)


def _open(
    engine: list[LoadModel] | Target,
    on_events: Callable[[list[Event]], None],
    on_death: Callable[[str], None],
) -> Client:
    if isinstance(engine, list):
        return EngineClient(on_events, on_death)

    from workbench.remote.client import RemoteClient  # a local run does without its imports

    return RemoteClient(
        engine,
        on_events,
        on_death,
        lambda link: _warn(link.trouble),
        own_only=True,
        patience=_PATIENCE_SECONDS,
    )


def _prepare(client: Client, launch: Launch, loads: list[LoadModel]) -> Failure | None:
    """Check the program and load the models."""
    # Side by side, so that neither a typo nor a wrong model has to wait for the other's slow first start.
    checked = client.request(Describe(launch.program, launch.arguments))
    if not loads:
        return result_of(checked).failure
    first = client.request(loads[0])
    both: list[Future[Any]] = [checked, first]
    first_of(both)
    if first.done():
        first.result()
    if failure := result_of(checked).failure:
        return failure
    result_of(first)
    for load in loads[1:]:
        result_of(client.request(load))
    return None


def _feed(client: Client, run: int, listening: threading.Event) -> None:
    listening.wait()  # an inferlet that never asks must not eat the input of a shell loop around it
    # A file object of its own: a daemon thread blocked in sys.stdin would upset the interpreter's exit.
    with suppress(OSError), open(0, encoding="utf-8-sig", errors="replace", closefd=False) as lines:
        for line in iter(lambda: lines.readline(MAX_MESSAGE + 2), ""):
            message = SendMessage(run, line.removesuffix("\n"))
            try:
                _deliver(client, message)
            except EngineError as error:
                if len(message.text) > MAX_MESSAGE:
                    print(f"pie-workbench: {error} No more input is read.", file=sys.stderr)
                break
    client.request(CloseInput(run))


def _feed_blobs(client: Client, run: int, blobs: list[bytes]) -> None:
    with suppress(EngineError):  # the run has ended
        for blob in blobs:
            _deliver(client, SendBlob(run, blob))
    client.request(CloseInput(run, blobs=True))


def _deliver(client: Client, command: Command[bool]) -> None:
    while not client.request(command).result():
        time.sleep(0.05)  # its mailbox is full


def _status(failure: Failure | None, program: Program, printer: Printer) -> int:
    if failure is None:
        return 0
    printer.failure(failure, program.name)
    return WRONG_CALL if failure.kind == "arguments" else FAILED


def _describe(client: Client, program: Program, printer: Printer) -> int:
    description = result_of(client.request(Describe(program)))
    if description.signature:
        printer.close()
        print(_usage(program.name, description.signature))
    return _status(description.failure, program, printer)


def _usage(name: str, signature: Signature) -> str:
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
