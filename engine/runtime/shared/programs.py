"""Prepares the programs that runs start from: the Python runner, and users' compiled components."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from engine.jobs import Report, run_job
from engine.protocol.errors import EngineError
from engine.protocol.source import decode_source
from engine.protocol.values import ComponentInfo, Program, World
from engine.protocol.wasm import SUPPORTED, check_component, is_wasm
from engine.sandbox import compiler
from engine.sandbox.interface import Interface
from engine.sandbox.native.component import Component, UnusableComponent
from engine.sandbox.native.fiber import EntryPoint
from engine.sandbox.runner import load_runner, sources_digest

_KEPT = 16  # So many linked components are kept.
_WORLDS: dict[str, World] = {"inferlet:core/run": "0.2", "pie:inferlet/run": "0.1.1", "pie:nbi/run": "0.1.1"}

Job = Callable[[int | None, bool], AbstractContextManager[Report]]  # It takes a cause and `cancellable`.


class LinkedProgram(NamedTuple):
    component: Component
    entry: EntryPoint
    source: str = ""
    info: ComponentInfo | None = None  # It is None for a Python program.
    build: str = ""  # This is the digest of the runner's sources. Any build of them can replay a tape.

    @property
    def digest(self) -> str:
        return self.info.digest if self.info else blake3(self.source.encode()).hexdigest()


class Programs:
    def __init__(
        self, for_runner: Sequence[Interface], for_components: Sequence[Interface], job: Job
    ) -> None:
        self.linked: OrderedDict[str, LinkedProgram] = OrderedDict()  # This is an LRU cache by digest.
        self._for_runner = for_runner
        self._for_components = for_components
        self._job = job
        self._runner: asyncio.Task[LinkedProgram] | None = None
        self._compiling = asyncio.Lock()  # Only one compiler runs at a time, since it takes every core.

    @property
    def tasks(self) -> list[asyncio.Task[LinkedProgram]]:
        """The background work that belongs to no request."""
        return [self._runner] if self._runner else []

    async def prepare(self, program: Program, cause: int) -> LinkedProgram:
        if program.digest or is_wasm(program.name, program.source):
            return await self._component(program, cause)
        try:
            source = decode_source(program.source)[0]
        except ValueError as error:
            raise EngineError(f"Cannot read {program.name}: {error}.") from None
        # All callers share one build, and a failed one is tried again by the next.
        task = self._runner
        if task is None or (task.done() and task.exception()):
            task = self._runner = asyncio.create_task(self._load_runner())
        return (task.result() if task.done() else await asyncio.shield(task))._replace(source=source)

    async def _load_runner(self) -> LinkedProgram:
        with self._job(None, False) as report:
            runner = await load_runner(self._for_runner, report)
        build = await asyncio.to_thread(sources_digest)
        return LinkedProgram(runner, runner.entry(None, "()"), build=build)

    async def _component(self, program: Program, cause: int) -> LinkedProgram:
        digest = program.digest or await asyncio.to_thread(_checked_digest, program)
        if digest not in self.linked:
            async with self._compiling:
                if digest not in self.linked:
                    component = await self._load(program, compiler.compiled_path(digest), cause)
                    self.linked[digest] = _startable(program.name, component, digest)
        self.linked.move_to_end(digest)
        if len(self.linked) > _KEPT:
            self.linked.popitem(last=False)
        return self.linked[digest]

    async def _load(self, program: Program, path: Path, cause: int) -> Component:
        try:
            if component := await asyncio.to_thread(self._cached, path):
                return component
            if program.digest:
                raise EngineError(f"No component with the hash {program.digest} has been compiled.")
            staged = await asyncio.to_thread(compiler.stage, program.source, path)
            try:
                with self._job(cause, False) as report:
                    await run_job(compiler.__name__, [program.name, str(staged), str(path)], report)
            finally:
                staged.unlink(missing_ok=True)
            return await asyncio.to_thread(Component, path, self._for_components)
        except (OSError, UnusableComponent) as error:
            raise EngineError(f"Cannot compile {program.name}: {error}") from None

    def _cached(self, path: Path) -> Component | None:
        if not path.exists():
            return None
        try:
            component = Component(path, self._for_components)
        except UnusableComponent:  # The file is damaged, or was compiled for another processor.
            path.unlink(missing_ok=True)
            return None
        compiler.mark_used(path)
        return component


def _checked_digest(program: Program) -> str:
    try:
        check_component(program.source)
    except ValueError as error:
        raise EngineError(f"Cannot run {program.name}: {error}. {SUPPORTED}") from None
    return blake3(program.source).hexdigest()


def _startable(name: str, component: Component, digest: str) -> LinkedProgram:
    export = next((export for export in component.exports if export.split("@")[0] in _WORLDS), None)
    try:
        if export is None or _is_later_pie(component):
            raise UnusableComponent(_identity(component))
        entry = component.entry(export, "() -> result<_, string>")
    except UnusableComponent as error:
        raise EngineError(f"Cannot run {name}: {error}. {SUPPORTED}") from None
    info = ComponentInfo(_WORLDS[export.split("@")[0]], digest, component.imports)
    return LinkedProgram(component, entry, "", info)


def _is_later_pie(component: Component) -> bool:
    for name in (*component.imports, *component.exports):
        if name.startswith("pie:") and not name.startswith(("pie:inferlet/", "pie:nbi/")):
            return True
        if name.startswith("pie:inferlet/") and "@" in name and not name.split("@")[1].startswith("0.1"):
            return True
    return False


def _identity(component: Component) -> str:
    exports = [name for name in component.exports if name != "exports"]  # componentize-py adds that one.
    listed = f"it exports {', '.join(exports[:4]) or 'nothing'}"
    if _is_later_pie(component):
        return f"it is built for Pie 0.3 or later ({listed})"
    if any(name.startswith("wasi:http/incoming-handler") for name in exports):
        return f"it is an HTTP server ({listed})"
    if any(name.startswith("wasi:cli/run") for name in exports):
        return f"it is a WASI command-line program ({listed})"
    return f"it is a component of another world ({listed})"
