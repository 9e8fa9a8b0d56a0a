"""Stores and launches uploaded programs, which all users share. Each is kept unchanged, under its hash.

A name for a program belongs to the user who gave it.
"""

import asyncio
import re
from pathlib import Path

from blake3 import blake3

from engine.protocol.commands import Describe, Launch
from engine.protocol.errors import EngineDied, EngineError
from engine.protocol.home import data_dir, replacing
from engine.protocol.values import Program, Sender
from engine.protocol.wasm import MAGIC
from workbench.server.gateway import Gateway
from workbench.server.limits import Refused
from workbench.server.pie.messages import LaunchInstance
from workbench.server.pie.names import Hashes, Missing, Names, Release
from workbench.server.users import Identity


def _folder() -> Path:
    return data_dir() / "programs" / "v1"


def _names(who: Identity) -> Names:
    return Names(_folder().with_name("names"), who)


def _name(path: Path) -> str:
    return path.stem[:12] + path.suffix


def _read(path: Path, name: str) -> Program:
    return Program(name, path.read_bytes())


class ProgramStore:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._saving, self._compiling = asyncio.Lock(), asyncio.Lock()

    def find(self, digest: str) -> Path | None:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            return None
        paths = (_folder() / f"{digest}{suffix}" for suffix in (".wasm", ".py"))
        return next((path for path in paths if path.exists()), None)

    async def exists(self, record: str, who: Identity) -> bool:
        """`record` is a hash, or a name that `#PROGRAM_HASH` or `#PROGRAM_HASH+MANIFEST_HASH` may follow."""
        if self.find(record):
            return True
        name, _, expected = record.partition("#")
        try:
            found = await asyncio.to_thread(_names(who).find, Release.parse(name))
        except Missing:
            return False
        fits = expected in ("", found.program, f"{found.program}+{found.manifest}")
        return fits and bool(self.find(found.program))

    async def add(
        self, digest: str, data: bytes, manifest: str | None, who: Identity, sender: Sender
    ) -> None:
        """Checks and stores a component, or the source of a Python inferlet. A manifest also names it."""
        try:
            if manifest is None:
                return await self._keep(digest, data, sender)
            release = await asyncio.to_thread(Release.of_manifest, manifest)
            await self._keep(digest, data, sender)
            await asyncio.to_thread(self._check_room, 0)
            hashes = Hashes(digest, blake3(manifest.encode()).hexdigest())
            await asyncio.to_thread(_names(who).give, release, hashes, self._gateway.limits.versions)
        except OSError as error:
            raise Refused(f"The server cannot keep the program: {error.strerror}.") from None

    async def _keep(self, digest: str, data: bytes, sender: Sender) -> None:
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
        async with self._saving:
            await asyncio.to_thread(self._save, path, data)

    async def launch(self, asked: LaunchInstance, who: Identity, sender: Sender, launch_id: int) -> int:
        digest, title, arguments = asked.program_hash, "", asked.arguments
        if digest is None:
            if asked.inferlet is None:
                raise Refused("A launch needs a `program_hash`, or the name of an `inferlet`.")
            release = Release.parse(asked.inferlet)
            digest = (await asyncio.to_thread(_names(who).find, release)).program
            title = release.name.partition("/")[2]
        if not (path := self.find(digest)):
            raise Refused(f"No program with the hash {digest[:80]!r} has been uploaded.")
        name = title + path.suffix if title else _name(path)
        try:
            size = sum(map(len, arguments)) + (path.stat().st_size if path.suffix == ".py" else 0)
            with self._gateway.incoming.holding(sender.user, size):
                launch = Launch(
                    await self._ready(path, name, sender), arguments, id=launch_id, child_input=False
                )
                return await self._gateway.request(launch, sender)
        except OSError as error:
            raise Refused(f"The server cannot read the program: {error.strerror}.") from None

    async def _ready(self, path: Path, name: str, sender: Sender) -> Program:
        if path.suffix == ".py":
            return await asyncio.to_thread(_read, path, name)
        if not await self._is_compiled(program := Program(name, b"", path.stem), sender):
            # Without the lock, each of many launches would hold a copy of the file.
            async with self._compiling:
                if not await self._is_compiled(program, sender):
                    await self._gateway.request(Describe(await asyncio.to_thread(_read, path, name)), sender)
        return program

    async def _is_compiled(self, program: Program, sender: Sender) -> bool:
        try:
            return bool(await self._gateway.request(Describe(program), sender))
        except EngineError:
            return False

    def _save(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._check_room(len(data))
        with replacing(path) as draft:
            draft.write_bytes(data)

    def _check_room(self, size: int) -> None:
        """The files of names count too, because clients without a login can make up any number of users."""
        most = self._gateway.limits.programs
        if size + sum(file.stat().st_size for file in _folder().parent.glob("*/[!.]*")) > most:
            raise Refused(f"The server's programs would pass its limit of {most >> 20:,} MiB.")
