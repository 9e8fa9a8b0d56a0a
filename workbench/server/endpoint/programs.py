"""Reads the chat programs. A user's own is read again once its file has changed."""

import asyncio
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from engine.protocol.commands import Describe
from engine.protocol.errors import EngineError
from engine.protocol.values import Program, Supplies
from workbench.client.chat import default_program
from workbench.client.environment import RunEnvironment
from workbench.client.planning import module_folder
from workbench.client.programs import read_program
from workbench.server.endpoint.errors import program_failed
from workbench.server.gateway import Gateway


class Launchable(NamedTuple):
    program: Program
    supplies: Supplies = Supplies()
    environment: RunEnvironment | None = None


async def check_programs(gateway: Gateway, programs: Mapping[str, Path]) -> None:
    """Raises EngineError for a program that cannot start. The sandbox's Python reads it, and runs none of it."""
    for name, path in programs.items():
        try:
            program = await asyncio.to_thread(read_program, path)
            failure = (await gateway.send(Describe(program, []))).failure
        except (OSError, EngineError) as error:
            raise EngineError(f"Cannot use the program {name}: {error}") from None
        if failure:
            place = f"{path}, line {failure.site.line}" if failure.site else path
            rule = "a chat program gets no arguments, but " * (failure.kind == "arguments")
            raise EngineError(f"Cannot use the program {name}: {place}: {rule}{failure.message}")


class Programs:
    def __init__(self) -> None:
        self._read: dict[Path, tuple[object, Program]] = {}

    async def get(self, path: Path | None) -> Launchable:
        """Each request has an environment of its own, so it gets the program's modules as they are now."""
        return await asyncio.to_thread(self._own, path) if path else self._default

    @cached_property
    def _default(self) -> Launchable:
        return Launchable(read_program(default_program()))

    def _own(self, path: Path) -> Launchable:
        try:
            status = path.stat()
            version = status.st_mtime_ns, status.st_size, status.st_ino
            if path not in self._read or self._read[path][0] != version:
                self._read[path] = version, read_program(path)
        except OSError as error:
            raise program_failed(path.name, f"the server cannot read it: {error.strerror}.") from None
        environment = RunEnvironment(module_folder(path), private=True)
        return Launchable(self._read[path][1], environment.supplies(), environment)
