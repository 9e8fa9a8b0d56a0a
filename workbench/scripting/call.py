"""Carries out one call of `Engine.start`, on a thread of its own, and fills in its `Run`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from engine.protocol import events
from engine.protocol.commands import Launch
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.values import MAX_SEED, Signature
from workbench.headless.connection import Connection, Follower, Repeated, warn
from workbench.headless.planning import Unfit, describe, module_folder, plan, returned
from workbench.headless.printer import spelled_failure
from workbench.headless.progress import Meter
from workbench.hosting import TOOL_SECONDS, Host
from workbench.options import MAX_TOOL_SECONDS
from workbench.programs import find_program, find_tools, read_program
from workbench.scripting.run import Run, RunFailed
from workbench.sweeps import as_arguments, cross, find_parameter, typed
from workbench.tables import row_of_value, with_setting
from workbench.tools import Toolbox

Arguments = Mapping[str, Any] | Sequence[str]


class Call:
    def __init__(self, connection: Connection, name: str, show_progress: bool) -> None:
        try:
            path = find_program(name)
            self._program, self._folder = read_program(path), module_folder(path)
        except OSError as error:
            raise EngineError(f"Cannot read {name}: {error.strerror}." if error.strerror else error) from None
        self.run = Run()
        self._connection = connection
        self._show_progress = show_progress
        self._texts: Iterable[Any] = iter(self.run._texts.get, None)
        self._blobs: Iterable[Any] = iter(self.run._blobs.get, None)
        self._meter = Meter()

    def work(self, arguments: Arguments, values: dict[str, Any], own: dict[str, Any]) -> None:
        """`own` are the keywords of `Engine.start` itself that were given."""
        try:
            self._work(arguments, values, own)
        except Unfit as unfit:
            text = spelled_failure(unfit.failure, self._program.name)
            error = EngineError(text) if unfit.failure.kind == "arguments" else RunFailed(text, self.run)
            self.run._end("failed", error=error)
        except Exception as error:
            self.run._end("failed", error=error)

    def _work(self, arguments: Arguments, values: dict[str, Any], own: dict[str, Any]) -> None:
        client, run = self._connection.client, self.run
        signature = describe(client, self._program).signature
        words = _words(signature, arguments, values, own)
        seed, seconds = own.get("seed"), own.get("tool_timeout", TOOL_SECONDS)
        if seed is not None and not _is_seed(seed):
            raise EngineError(f"seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
        if not (isinstance(seconds, Real) and 0 < float(seconds) <= MAX_TOOL_SECONDS):
            raise EngineError(f"tool_timeout must be above 0 and at most {MAX_TOOL_SECONDS:,} seconds.")
        self._host = Host(self._folder, _toolbox(own.get("tools", ())), float(seconds))
        settings = cross(signature, _swept(own.get("sweep", {})), words)
        launches = plan(client, self._program, settings, self._host, None if seed is None else int(seed))
        run.seed, self._meter = launches[0].seed, Meter(len(launches))
        if "sweep" not in own:
            self._follow(run, launches[0])
            return
        self._texts, self._blobs = Repeated(iter(self._texts)), Repeated(iter(self._blobs))
        for setting, launch in zip(settings, launches, strict=True):
            if run._stopping:
                break
            run.runs.append(part := Run(run, setting.values))
            if not self._follow(part, launch):
                break
        results = [part.value for part in run.runs]
        if failed := [part for part in run.runs if part.error]:
            text = f"{len(failed)} of {len(settings)} settings failed. With {failed[0].setting}:\n{failed[0].error}"
            run._end("failed", results, RunFailed(text, run))
        else:
            run._end("stopped" if run._stopping else "finished", results)

    def _follow(self, run: Run, launch: Launch) -> bool:
        """False if the engine has died."""

        def take(event: events.Event) -> None:
            match event:
                case events.Output("stdout", text):
                    run._add("output", text)
                case events.Output(_, text):
                    self._meter.clear()
                    sys.stderr.write(text)
                case events.MessageSent(text):
                    run._add("message", text)
                case events.BlobSent(data):
                    run._add("blob", data)
                case events.Logged(row):
                    run._add("row", with_setting(run.setting, row))
                case events.Notice(text):
                    self._meter.clear()
                    warn(text)
                case events.RunProgress() if self._show_progress and event.run == follower.run:
                    self._meter.note(event)
                    self._meter.show()

        follower = Follower(self._connection.client, self._host, self._texts, self._blobs, take)
        try:
            self._connection.launch(launch, follower)
            run._follower = self.run._follower = follower
            if run._stopping or self.run._stopping:
                follower.stop()
            if self._show_progress:
                self._meter.show()
            end = follower.ended.result()
        except EngineError as error:
            self._meter.clear()
            run._end("failed", error=RunFailed(str(error), run))
            return not isinstance(error, EngineDied)
        self._meter.clear()
        self._meter.end_setting()
        value = returned(end)
        if run is not self.run and end.status == "finished" and not run.rows:
            run._add("row", with_setting(run.setting, row_of_value(value)))
        failure = RunFailed(spelled_failure(end.failure, self._program.name), run) if end.failure else None
        run._end(end.status, value, failure)
        return True


def _is_seed(value: Any) -> bool:
    return isinstance(value, Integral) and 0 <= int(value) <= MAX_SEED


def _words(
    signature: Signature | None, arguments: Arguments, values: dict[str, Any], own: dict[str, Any]
) -> list[str]:
    """It takes from `own` what is meant for a parameter of the same name. A seed serves both."""
    if isinstance(arguments, Mapping):
        words, named = [], dict(arguments)
    elif isinstance(arguments, str | bytes) or not isinstance(arguments, Iterable):
        raise EngineError(
            "Give main's parameters as keywords or a dict, or a component's arguments as a list."
        )
    else:
        words, named = list(map(str, arguments)), {}
    if twice := named.keys() & values.keys():
        raise EngineError(f"{min(twice)} is given twice.")
    named |= values
    swept = own["sweep"] if isinstance(own.get("sweep"), Mapping) else {}
    for name in [each.name for each in signature.parameters] if signature else ():
        if name in own and name not in named and name not in swept:
            named[name] = own[name] if name == "seed" and _is_seed(own[name]) else own.pop(name)
    for name, value in named.items():
        parameter = find_parameter(signature, name)
        words += as_arguments(parameter, typed(parameter, value))
    return words


def _swept(sweep: Any) -> dict[str, list[Any]]:
    if not isinstance(sweep, Mapping) or not all(
        isinstance(each, Iterable) and not isinstance(each, str | bytes) for each in sweep.values()
    ):
        raise EngineError('sweep must give a list for each name, as in {"temperature": [0, 0.7]}.')
    return {name: list(values) for name, values in sweep.items()}


def _toolbox(tools: Any) -> Toolbox:
    if isinstance(tools, str | os.PathLike):
        return Toolbox.from_file(find_tools(os.fspath(tools)))
    return Toolbox(tools if isinstance(tools, Iterable) else [tools])
