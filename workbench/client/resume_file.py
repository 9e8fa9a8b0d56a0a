"""Keeps the results of a sweep's finished settings on disk, so that an interrupted sweep can go on.

The file has a JSON object on each line. A header comes first. Each finished setting follows, as its events and
then a `Finished`. A job that ends in order adds a `Closed`. Anything else at the end is ignored.
"""

import itertools
import os
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from blake3 import blake3
from filelock import FileLock, Timeout
from msgspec import Struct
from msgspec.structs import replace

from engine.protocol import events
from engine.protocol.errors import EngineError
from engine.protocol.home import data_dir

VERSION = 1
_KEPT_FILES = 100
_BATCH = 1000
_KEPT_NOTICE = "This setting had finished before the sweep was resumed, so its results were kept."

Result = (
    events.RunStarted
    | events.RunEnded
    | events.Output
    | events.Logged
    | events.Plotted
    | events.MessageSent
    | events.BlobSent
    | events.ModuleRead
)


class Header(Struct):
    seed: int
    conditions: dict[str, str]  # This has a digest of each thing that results depend on, by its description.
    table: str | None = None  # The job writes its rows to this file.
    version: int = VERSION


class Finished(Struct, tag="finished"):
    index: int
    shared: str = ""  # If the setting left something that later ones could see, this says what.
    input: list[
        tuple[int, str]
    ] = []  # These are the count and digest of the texts, and of the blobs, so far.


class Closed(Struct, tag="closed"):
    table: str  # This is the digest of the header's table, as the job left it.


_decode = msgspec.json.Decoder(Result | Finished | Closed).decode


def _folder() -> Path:
    return data_dir() / "sweeps"


def _stem(key: str) -> str:
    return blake3(os.fsencode(key)).hexdigest(12)


class ResumeFile:
    """It is locked while it is open. Several files can have one `key`, which names the sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = Header(0, {})
        self.finished: list[Finished] = []
        self.table_digest = ""  # It is empty if the job was killed.
        self.modules: dict[str, str] = {}  # These are the sources that the finished settings imported.
        self._lock = FileLock(path.with_suffix(".lock"), thread_local=False, blocking=False)
        self._file: BinaryIO | None = None
        self._bounds: list[int] = []  # These are the offsets after the header and each finished setting.

    @classmethod
    def create(cls, key: str, header: Header) -> "ResumeFile":
        """Raises OSError."""
        _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        for old in sorted(_folder().glob("*.jsonl"), key=lambda path: path.stem[-20:])[: 1 - _KEPT_FILES]:
            cls(old).delete()
        new = cls(_folder() / f"{_stem(key)}-{time.time_ns():020}.jsonl")
        new._lock.acquire()
        new.header, new._file = header, new.path.open("xb")
        new._bounds.append(new._file.write(msgspec.json.encode(header) + b"\n"))
        new._file.flush()
        return new

    @classmethod
    def of(cls, key: str) -> Iterator["ResumeFile"]:
        """Yields the files of a key, newest first. They have their headers, but are not open."""
        for path in sorted(_folder().glob(f"{_stem(key)}-*.jsonl"), reverse=True):
            with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
                (found := cls(path)).header = msgspec.json.decode(file.readline(), type=Header)
                yield found

    def open(self) -> None:
        """Reads which settings have finished. Raises EngineError."""
        if self.header.version > VERSION:
            raise EngineError("The sweep cannot be resumed: a newer release has begun it.")
        try:
            self._lock.acquire()
            self._file = file = self.path.open("rb+")
            self._bounds.append(offset := len(file.readline()))
            modules = {}
            with suppress(msgspec.DecodeError):  # A kill can leave half a line.
                for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                    entry, offset = _decode(line), offset + len(line)
                    if isinstance(entry, events.ModuleRead):
                        modules[entry.name] = entry.source
                    elif isinstance(entry, Closed):
                        self.table_digest = entry.table
                    elif isinstance(entry, Finished):
                        self.finished.append(entry)
                        self._bounds.append(offset)
                        self.modules |= modules
        except Timeout:
            raise EngineError("The sweep cannot be resumed: it is still running.") from None
        except OSError as error:
            self.close()
            raise EngineError(f"Cannot read {self.path}: {error.strerror}.") from None

    def results(self, number: int) -> Iterator[list[events.Event]]:
        """Yields the events of `finished[number]` in batches, with the present time and unused run ids."""
        base = (1 + secrets.randbits(16)) << 32
        with self.path.open("rb") as file:
            file.seek(self._bounds[number])
            entries = itertools.takewhile(lambda entry: type(entry) is not Finished, map(_decode, file))
            while batch := list(itertools.islice(entries, _BATCH)):
                yield list(_renewed((each for each in batch if isinstance(each, events.Event)), base))

    def begin_setting(self) -> None:
        """Drops the events of a setting that did not finish. This and the next two methods raise OSError."""
        assert self._file
        self._file.truncate(self._file.seek(self._bounds[-1]))

    def add(self, event: events.Event) -> None:
        if self._file and isinstance(event, Result):
            self._file.write(msgspec.json.encode(event) + b"\n")

    def finish_setting(self, finished: Finished) -> None:
        assert self._file
        self._file.write(msgspec.json.encode(finished) + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self.finished.append(finished)
        self._bounds.append(self._file.tell())

    def note_table(self) -> None:
        """Call this once the job has written its last row. A resume can then tell whether the table was edited."""
        with suppress(OSError):
            if self._file and (table := self.header.table):
                self.begin_setting()
                self._file.write(msgspec.json.encode(Closed(file_digest(Path(table)))) + b"\n")

    def close(self) -> None:
        file, self._file = self._file, None
        with suppress(OSError):
            if file:
                file.close()
        self._lock.release()

    def delete(self) -> None:
        """Leaves the file alone if another job has it open."""
        self.close()
        with suppress(OSError):  # A lock's `Timeout` is one too.
            with self._lock:
                self.path.unlink(missing_ok=True)
            self.path.with_suffix(".lock").unlink()


def file_digest(path: Path) -> str:
    return blake3().update_mmap(path).hexdigest(16)


def digest(items: Iterable[object]) -> str:
    return blake3(msgspec.msgpack.encode(list(items))).hexdigest(16)


def _renewed(batch: Iterable[events.Event], base: int) -> Iterator[events.Event]:
    for event in batch:
        event.run, event.time, event.seq, event.cause = base + (event.run or 0), time.time(), 0, None
        if isinstance(event, events.RunStarted):
            yield replace(event, parent=event.parent and base + event.parent, instance="", debugged=False)
            if not event.parent:
                yield events.Notice(_KEPT_NOTICE, run=event.run, time=event.time)
        else:
            yield event
