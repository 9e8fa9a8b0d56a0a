"""Stores and launches uploaded programs, which all users share. Each is kept unchanged, under its hash."""

import asyncio
import re
from pathlib import Path

from engine.protocol.commands import Describe, Launch
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.home import data_dir, replacing
from engine.protocol.values import Program, Sender
from engine.protocol.wasm import MAGIC
from workbench.server.gateway import Gateway
from workbench.server.limits import Refused


def _folder() -> Path:
    return data_dir() / "programs" / "v1"


def _name(path: Path) -> str:
    return path.stem[:12] + path.suffix


def _read(path: Path) -> Program:
    return Program(_name(path), path.read_bytes())


class ProgramStore:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._saving, self._compiling = asyncio.Lock(), asyncio.Lock()

    def find(self, digest: str) -> Path | None:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            return None
        paths = (_folder() / f"{digest}{suffix}" for suffix in (".wasm", ".py"))
        return next((path for path in paths if path.exists()), None)

    async def add(self, digest: str, data: bytes, sender: Sender) -> None:
        """Checks and stores a component, or the source of a Python inferlet."""
        path = _folder() / f"{digest}{'.wasm' if data.startswith(MAGIC) else '.py'}"
        if self.find(digest):
            return
        try:
            failure = (await self._gateway.request(Describe(Program(_name(path), data)), sender)).failure
            problem = failure and failure.message
        except EngineError as error:
            if path.suffix == ".wasm" or isinstance(error, EngineDied) or not self._gateway.client:
                raise
            problem = str(error)
        if problem:
            raise Refused(f"It is neither a WebAssembly component nor a Python inferlet: {problem}")
        try:
            async with self._saving:
                await asyncio.to_thread(self._save, path, data)
        except OSError as error:
            raise Refused(f"The server cannot keep the program: {error.strerror}.") from None

    async def launch(self, digest: str, arguments: list[str], sender: Sender, launch_id: int) -> int:
        if not (path := self.find(digest)):
            raise Refused(f"No program with the hash {digest[:80]!r} has been uploaded.")
        try:
            size = sum(map(len, arguments)) + (path.stat().st_size if path.suffix == ".py" else 0)
            with self._gateway.incoming.holding(sender.user, size):
                launch = Launch(await self._ready(path, sender), arguments, id=launch_id, child_input=False)
                return await self._gateway.request(launch, sender)
        except OSError as error:
            raise Refused(f"The server cannot read the program: {error.strerror}.") from None

    async def _ready(self, path: Path, sender: Sender) -> Program:
        if path.suffix == ".py":
            return await asyncio.to_thread(_read, path)
        if not await self._is_compiled(program := Program(_name(path), b"", path.stem), sender):
            # Without the lock, each of many launches would hold a copy of the file.
            async with self._compiling:
                if not await self._is_compiled(program, sender):
                    await self._gateway.request(Describe(await asyncio.to_thread(_read, path)), sender)
        return program

    async def _is_compiled(self, program: Program, sender: Sender) -> bool:
        try:
            return bool(await self._gateway.request(Describe(program), sender))
        except EngineError:
            return False

    def _save(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        most = self._gateway.limits.programs
        if len(data) + sum(file.stat().st_size for file in path.parent.iterdir()) > most:
            raise Refused(f"The server's programs would pass its limit of {most >> 20:,} MiB.")
        with replacing(path) as draft:
            draft.write_bytes(data)
