"""Joins an upload's chunks. A failure is reported after the last one, because a client listens only then."""

import asyncio
from collections.abc import Callable

from blake3 import blake3

from engine.protocol.values import MAX_BLOB
from workbench.server.limits import Budget, Refused
from workbench.server.pie.messages import CHUNK, UploadBlob, UploadProgram

_AFTER_FAILURE_SECONDS = 2  # A failed upload waits this long for its next chunk.


class Upload:
    """Its bytes count against its user until `discard`."""

    def __init__(
        self, total: int, digest: str, user: str, budget: Budget, pause: float, on_abandon: Callable[[], None]
    ) -> None:
        self.failure: str | None = None
        self._total, self._digest = total, digest
        self._user, self._budget = user, budget
        self._pause, self._on_abandon = pause, on_abandon
        self._chunks: list[bytes] = []
        self._size = 0
        self._hash = blake3()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, chunk: UploadProgram | UploadBlob) -> bytes | None:
        """Takes a chunk. After the last one, it returns the whole upload or raises Refused."""
        if self._timer:
            self._timer.cancel()
        if not self.failure:
            try:
                self._keep(chunk)
            except Refused as refusal:
                self.failure = str(refusal)
                self.discard()
        if chunk.chunk_index + 1 < chunk.total_chunks:
            pause = min(self._pause, _AFTER_FAILURE_SECONDS) if self.failure else self._pause
            self._timer = asyncio.get_running_loop().call_later(pause, self._on_abandon)
            return None
        if not self.failure and (found := self._hash.hexdigest()) != self._digest:
            self.failure = f"The hash is wrong: the BLAKE3 hash of what came is {found}."
        if self.failure:
            raise Refused(self.failure)
        data, self._chunks = b"".join(self._chunks), []
        return data

    def discard(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._budget.give(self._user, self._size)
        self._chunks, self._size = [], 0

    def _keep(self, chunk: UploadProgram | UploadBlob) -> None:
        size = len(chunk.chunk_data)
        if not 1 <= self._total <= MAX_BLOB // CHUNK:
            raise Refused(f"An upload has from 1 to {MAX_BLOB // CHUNK} chunks, or {MAX_BLOB >> 20} MiB.")
        if chunk.total_chunks != self._total:
            raise Refused(f"The number of chunks changed from {self._total} to {chunk.total_chunks}.")
        if chunk.chunk_index != len(self._chunks):
            raise Refused(f"Chunk {chunk.chunk_index} came in place of chunk {len(self._chunks)}.")
        if size > CHUNK:
            raise Refused(f"A chunk has {size:,} bytes; the limit is {CHUNK:,}.")
        self._budget.take(self._user, size)
        self._size += size
        self._chunks.append(chunk.chunk_data)
        self._hash.update(chunk.chunk_data)
