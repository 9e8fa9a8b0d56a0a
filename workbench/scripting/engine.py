"""Defines `Engine`, which starts an engine or connects to a server, and launches runs on it."""

import asyncio
import copy
import os
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from engine.protocol import events
from engine.protocol.commands import LoadModel, ReadStore
from engine.protocol.errors import DoesNotFit, EngineError, with_advice
from engine.protocol.values import (
    MAX_GPU_LAYERS,
    MAX_KV_TOKENS,
    MAX_THREADS,
    STARTER_MODEL,
    KvType,
    ModelOptions,
)
from workbench.client.connection import Connection
from workbench.client.terminal import Jobs, warn
from workbench.client.threads import in_thread
from workbench.client.tools import Function
from workbench.options import TOKEN_VARIABLE, aliased, named_lora, read_template
from workbench.remote.addresses import Target
from workbench.scripting.annotating import Given
from workbench.scripting.call import Arguments, StartCall
from workbench.scripting.run import Run
from workbench.scripting.sources import Runnable, source_of
from workbench.scripting.sweeps import Swept, known_values

if TYPE_CHECKING:
    from workbench.scripting.recorder import EngineRecorder

Place = str | os.PathLike[str]
Tools = Place | Iterable[Function] | Mapping[str, Function]

_DEFAULTS = ModelOptions()


class Engine:
    """Loads models in a process of its own. Each is `[ALIAS=]M`, as for `--model`.

    `chat_template` is a file, and `loras` are for the first model. `record` is a file that gets all runs.
    `last_run` is the latest run, whose rows can still be read after Ctrl+C.
    """

    def __init__(
        self,
        *models: Place,
        kv_tokens: int | None = None,
        kv_type: KvType = _DEFAULTS.kv_type,
        threads: int | None = None,
        gpu_layers: int | None = None,
        chat_template: Place | None = None,
        loras: Iterable[Place] = (),
        progress: bool = True,
        record: Place | None = None,
    ) -> None:
        if kv_type not in get_args(KvType):
            raise EngineError(f"kv_type must be one of {', '.join(get_args(KvType))}, not {kv_type!r}.")
        options = partial(
            ModelOptions,
            None if kv_tokens is None else _whole("kv_tokens", kv_tokens, 1, MAX_KV_TOKENS),
            kv_type,
            None if threads is None else _whole("threads", threads, 1, MAX_THREADS),
            None if gpu_layers is None else _whole("gpu_layers", gpu_layers, 0, MAX_GPU_LAYERS),
            None if chat_template is None else read_template(chat_template),
        )
        places = [loras] if isinstance(loras, str | os.PathLike) else loras
        files = tuple(named_lora(*_named(place)) for place in places)
        named = enumerate(map(_named, models or [STARTER_MODEL]))
        loads = [LoadModel(source, options(loras=() if n else files), alias) for n, (alias, source) in named]
        self._open(None, loads, progress, record)

    @classmethod
    def connect(
        cls,
        url: str,
        *,
        user: str | None = None,
        key: Place | None = None,
        token: str | None = None,
        ca: Place | None = None,
        progress: bool = True,
        record: Place | None = None,
    ) -> Self:
        """Uses a server's engine and models. Files, modules and tools still come from this machine."""
        token = token or (None if key else os.environ.get(TOKEN_VARIABLE, "").strip() or None)
        engine = cls.__new__(cls)
        server = Target(url, user, Path(key) if key else None, token, Path(ca) if ca else None)
        engine._open(server, [], progress, record)
        return engine

    def _open(
        self, server: Target | None, loads: list[LoadModel], progress: bool, record: Place | None
    ) -> None:
        self.last_run: Run | None = None
        self._loads = loads
        self._progress, jobs = progress, Jobs()
        self._recorder = recorder = None if record is None else _recorder(Path(record))
        try:
            report = partial(_report, jobs if progress else None, recorder)
            self._connection = Connection(
                server, report, recorder.lose_engine if recorder else lambda _: None
            )
        except BaseException:
            if recorder:
                recorder.close()
            raise
        self._loop = loop = asyncio.SelectorEventLoop()
        in_thread(self._loop.run_forever, "engine calls").add_done_callback(lambda _: loop.close())
        self._close = weakref.finalize(self, _close, self._connection, self._loop, recorder)
        try:
            for load in loads:
                self._connection.ask(load)
            self._connection.ask(ReadStore(""))  # Any reply shows that a login has worked.
        except BaseException as error:
            self.close()
            if isinstance(error, DoesNotFit):
                raise EngineError(with_advice(error)) from None
            raise
        finally:
            jobs.close()

    def run(
        self,
        program: Runnable,
        arguments: Arguments = (),
        /,
        *,
        seed: int | None = None,
        sweep: Swept | None = None,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
        resume: bool | None = None,
        **values: Any,
    ) -> Run:
        """Starts a run without input, as `start` does, and waits for it. Raises RunFailed and EngineError."""
        own: Any = {
            "seed": seed,
            "sweep": sweep,
            "tools": tools,
            "tool_timeout": tool_timeout,
            "resume": resume,
        }
        with self.start(program, arguments, **own, **values) as run:
            run.close_input()
            return run.wait()

    def start(
        self,
        program: Runnable,
        arguments: Arguments = (),
        /,
        *,
        seed: int | None = None,
        sweep: Swept | None = None,
        tools: Tools | None = None,
        tool_timeout: float | None = None,
        resume: bool | None = None,
        **values: Any,
    ) -> Run:
        """Starts a function, source text, a file or an example, and returns at once. `values` are its parameters.

        `arguments` is a dict of more such values, or a list of words for a component.
        """
        if not self._close.alive:
            raise EngineError("The engine was closed.")
        own = {"seed": seed, "sweep": sweep, "tools": tools, "tool_timeout": tool_timeout, "resume": resume}
        given = {name: value for name, value in own.items() if value is not None}
        source = source_of(program, _by_name(arguments, values, seed, sweep))
        call = StartCall(self._connection, self._loads, source, self._progress, self._recorder)
        given |= {"sweep": _copied(sweep)} if sweep is not None else {}
        work = call.work(_copied(arguments), _copied(values), given)
        # The callback keeps this engine from being collected while the run is live.
        asyncio.run_coroutine_threadsafe(work, self._loop).add_done_callback(lambda _: self)
        self.last_run = call.run
        return call.run

    def close(self) -> None:
        """Ends the engine, or leaves the server. Live runs fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _by_name(arguments: Arguments, values: dict[str, Any], seed: Any, sweep: Any) -> Given:
    """Returns the values that each parameter gets. It uses up no iterator."""
    named = {} if seed is None else {"seed": seed}
    named |= {**arguments, **values} if isinstance(arguments, Mapping) else values
    given: dict[str, Iterable[Any]] = {name: [value] for name, value in named.items()}
    return given | known_values(sweep)


def _copied(values: Any) -> Any:
    """The call reads its parameters later, on another thread. By then the script may have changed them."""
    if isinstance(values, Mapping):
        return {name: _copied(value) for name, value in values.items()}
    if hasattr(type(values), "requires_grad"):  # torch cannot copy a tensor that is part of a graph.
        values = values.detach()
    with suppress(Exception):  # A generator, for one, cannot be copied.
        return copy.deepcopy(values)
    return values


def _recorder(path: Path) -> "EngineRecorder":
    from workbench.scripting.recorder import EngineRecorder  # Most scripts start sooner without its imports.

    return EngineRecorder(path)


def _close(
    connection: Connection, loop: asyncio.AbstractEventLoop, recorder: "EngineRecorder | None"
) -> None:
    async def stop() -> None:
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        loop.stop()

    connection.close()
    if recorder:
        recorder.close()
    asyncio.run_coroutine_threadsafe(stop(), loop)


def _report(jobs: Jobs | None, recorder: "EngineRecorder | None", batch: list[events.Event]) -> None:
    if recorder:
        recorder.feed(batch)
    for event in batch:
        match event:
            case events.Progress() if jobs:
                jobs.update(event)
            case events.JobEnded() if jobs:
                jobs.end(event.cause)
            case events.ModelLoaded():
                warn(event.model.warning)


def _whole(name: str, value: Any, low: int, high: int) -> int:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise EngineError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    return int(value)


def _named(place: Place) -> tuple[str | None, str]:
    return aliased(place) if isinstance(place, str) else (None, os.fspath(place))
