"""Keeps the array files that clients have uploaded. A file is known only by its hash, within one space."""

import asyncio
import mmap
import weakref
from collections.abc import Iterable

from blake3 import blake3

from engine.protocol.array_files import KEPT_SECONDS, MAX_ARRAY_FILES
from engine.protocol.commands import UploadFile
from engine.protocol.errors import EngineError

MAX_KEPT = 4 * MAX_ARRAY_FILES  # One space may take half of this.
_LEAST_ROOM = 256 << 10  # A smaller file counts as this much, which bounds the number of files.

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
            self._drop(key)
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
                file.received = 0
                self._drop(key)
                raise EngineError(f"{part.name[:200]} has changed since it was read.")
        self.note_use([file])
        return file.received

    def find(self, space: str, digest: str) -> ArrayFile | None:
        file = self._files.get((space, digest))
        return file if file and file.received == file.size else None

    def note_use(self, files: Iterable[ArrayFile]) -> None:
        for file in files:
            if timer := self._recent.pop(file.key, None):
                timer.cancel()
            later = asyncio.get_running_loop().call_later
            self._recent[file.key] = later(KEPT_SECONDS, lambda kept: self._drop(kept.key), file)

    def _drop(self, key: _Key) -> None:
        if timer := self._recent.pop(key, None):
            timer.cancel()
        # No run has an unfinished file, but the traceback of a refused part may still refer to it.
        if (file := self._files.get(key)) and file.received < file.size:
            del self._files[key]
            file.data.release()

    def _make_room(self, space: str, size: int) -> None:
        """Forgets the files that no run uses, oldest first, until one of this size fits."""
        rooms = {key: max(file.size, _LEAST_ROOM) for key, file in self._files.items()}
        size = max(size, _LEAST_ROOM)
        excess = size + sum(rooms.values()) - MAX_KEPT
        own_excess = size + sum(room for key, room in rooms.items() if key[0] == space) - MAX_KEPT // 2
        for key in list(self._recent):
            if excess > 0 or (key[0] == space and own_excess > 0):
                self._drop(key)
                freed = 0 if key in self._files else rooms.get(key, 0)
                excess, own_excess = excess - freed, own_excess - freed * (key[0] == space)
        if excess > 0 or own_excess > 0:
            kept = f"it keeps {MAX_KEPT >> 20:,} MiB of them, and half of that for one user"
            raise EngineError(f"The engine has no room for another array file until a run ends: {kept}.")
