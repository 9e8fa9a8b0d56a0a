"""Sends array files to the engine, straight from the disk. The engine says which parts it lacks."""

import asyncio
import os
import stat
import time
from collections.abc import Awaitable, Callable
from io import BufferedReader
from pathlib import Path

from blake3 import blake3
from msgspec.structs import replace

from engine.protocol.array_files import KEPT_SECONDS, MAX_ARRAY_FILES, UPLOAD_CHUNK, holds_arrays
from engine.protocol.commands import UploadFile
from engine.protocol.errors import EngineError
from engine.protocol.values import InputFile, Supplies


class DiskFile(InputFile, frozen=True):
    """An array file that has been hashed. Its path stays with the client."""

    path: str = ""


def array_file(word: str, path: Path, file: BufferedReader) -> DiskFile | None:
    """Hashes an open file if it holds arrays. Otherwise it reads nothing. Raises OSError or ValueError."""
    status = os.fstat(file.fileno())
    if not (stat.S_ISREG(status.st_mode) and holds_arrays(file.peek(16))):  # A pipe can be read only once.
        return None
    if status.st_size > MAX_ARRAY_FILES:
        raise ValueError(f"a run's array files can have {MAX_ARRAY_FILES >> 20:,} MiB together")
    digest = blake3()
    while chunk := file.read(UPLOAD_CHUNK):
        digest.update(chunk)
    return DiskFile(word, path.name, b"", digest.hexdigest(), file.tell(), str(path.absolute()))


def _part(file: DiskFile, offset: int) -> bytes:
    with Path(file.path).open("rb") as opened:
        opened.seek(offset)
        if os.fstat(opened.fileno()).st_size != file.size or not (data := opened.read(UPLOAD_CHUNK)):
            raise EngineError(f"{file.argument} has changed since it was read.")
        return data


async def uploaded(supplies: Supplies, request: Callable[[UploadFile], Awaitable[int]]) -> Supplies:
    """Uploads what the engine lacks, and returns the supplies for the command. Raises EngineError."""
    sent: list[UploadFile] = []
    reminded = time.monotonic()
    for file in (each for each in supplies.files if isinstance(each, DiskFile)):
        offset = await request(asking := UploadFile(file.name, file.digest, file.size))
        while offset < file.size:
            try:
                data = await asyncio.to_thread(_part, file, offset)
            except OSError as error:
                raise EngineError(f"Cannot read {file.argument}: {error.strerror or error}.") from None
            offset = await request(replace(asking, offset=offset, data=data))
            if time.monotonic() - reminded > KEPT_SECONDS / 4:  # The engine would forget the earlier files.
                reminded = time.monotonic()
                for earlier in sent:
                    await request(earlier)
        sent.append(asking)
    files = [
        InputFile(each.argument, each.name, each.data, each.digest, each.size) for each in supplies.files
    ]
    return replace(supplies, files=files)
