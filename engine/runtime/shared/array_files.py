"""Keeps the array files that clients have uploaded. A file is known only by its hash, within one space."""

import asyncio
import mmap
import weakref
from collections.abc import Iterable

from blake3 import blake3

from engine.protocol.array_files import MAX_ARRAY_FILES
from engine.protocol.commands import UploadFile
from engine.protocol.errors import EngineError

MAX_KEPT = 4 * MAX_ARRAY_FILES  # One space may take half of this.
_IDLE_SECONDS = 60  # A file outlives its last use by so long, so that a sweep sends it only once.

_Key = tuple[str, str]  # This is a space and a digest.


class ArrayFile:
    def __init__(self, key: _Key, size: int) -> None:
        self.key, self.size, self.received = key, size, 0
        self.data = memoryview(mmap.mmap(-1, size))  # It takes memory only as it is filled.
        self.hash = blake3()


class ArrayFiles:
    def __init__(self) -> None:
        self._files: weakref.WeakValueDictionary[_Key, ArrayFile] = weakref.WeakValueDictionary()
        # Runs keep their files alive. These timers keep the files that were used lately, oldest first.
        self._recent: dict[_Key, asyncio.TimerHandle] = {}

    def upload(self, space: str, part: UploadFile) -> int:
        """Returns how many of the file's bytes are here. A part that does not follow those is ignored."""
        if not 0 < part.size <= MAX_ARRAY_FILES or len(part.digest) > 64:
            raise EngineError(f"An array file can have {MAX_ARRAY_FILES >> 20:,} MiB.")
        file = self._files.get(key := (space, part.digest))
        if not file or (file.size != part.size and file.received < file.size):
            self._make_room(space, part.size)
            file = self._files[key] = ArrayFile(key, part.size)
        end = part.offset + len(part.data)
        if file.size != part.size or end > file.size:
            raise EngineError("The upload does not fit the file's size.")
        if part.offset == file.received < end:
            file.data[part.offset : end] = part.data
            file.hash.update(part.data)
            file.received = end
            if end == file.size and file.hash.hexdigest() != part.digest:
                del self._files[key]
                self._drop(key)
                raise EngineError(f"{part.name[:200]} has changed since it was read.")
        self.note_use([file])
        return file.received

    def find(self, space: str, digest: str) -> ArrayFile | None:
        file = self._files.get((space, digest))
        return file if file and file.received == file.size else None

    def note_use(self, files: Iterable[ArrayFile]) -> None:
        for file in files:
            self._drop(file.key)
            later = asyncio.get_running_loop().call_later
            self._recent[file.key] = later(_IDLE_SECONDS, lambda kept: self._drop(kept.key), file)

    def _drop(self, key: _Key) -> None:
        if timer := self._recent.pop(key, None):
            timer.cancel()

    def _make_room(self, space: str, size: int) -> None:
        def taken(only: str | None) -> int:
            return size + sum(file.size for file in self._files.values() if only in (None, file.key[0]))

        for key in list(self._recent):
            if taken(None) > MAX_KEPT or (key[0] == space and taken(space) > MAX_KEPT // 2):
                self._drop(key)
        if taken(None) > MAX_KEPT or taken(space) > MAX_KEPT // 2:
            kept = f"it keeps {MAX_KEPT >> 20:,} MiB of them, and half of that for one user"
            raise EngineError(f"The engine has no room for another array file until a run ends: {kept}.")
