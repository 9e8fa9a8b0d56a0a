"""Writes and reads `.pierec` files."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path, PurePath
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from engine.protocol import events, wire
from workbench.state.levels import Level, in_summary
from workbench.state.provenance import Provenance

SUFFIX = ".pierec"
FORMAT_VERSION = 3  # All have the same tables. 2 added the debugger's events, and 3 patches and arrays.
APPLICATION_ID = int.from_bytes(b"PIER")

_PATIENCE_SECONDS = 120  # A write waits while the file is being copied, which can take long.
_MOST_BATCH_BYTES = 400 << 20  # above the largest blob
_TABLES = {
    "facts": "key TEXT PRIMARY KEY, value TEXT",
    "models": "digest TEXT PRIMARY KEY, name TEXT, source TEXT, description TEXT",
    "runs": "run INTEGER PRIMARY KEY, parent INTEGER, program TEXT, source TEXT, arguments TEXT, seed INTEGER, "
    "started REAL, status TEXT, name TEXT NOT NULL DEFAULT '', pinned INTEGER NOT NULL DEFAULT 0",
    "batches": "number INTEGER PRIMARY KEY, start REAL, end REAL, total INTEGER, events BLOB",
}


class RecordingError(Exception):
    """The message names the file."""


class RecordedRun(NamedTuple):
    run: int
    parent: int | None
    program: str
    started: float
    status: str | None
    name: str
    pinned: int


class Contents(NamedTuple):
    path: Path
    size: int
    whole: bool
    start: float
    end: float
    events: int
    runs: list[RecordedRun]
    level: Level = "full"
    annotations: Mapping[int, str] = {}  # by run
    reducing: bool = False  # It is a summary, but some of its token detail is still in the file.
    request: str = ""  # The recording of a request has its route, client and first words here.

    @property
    def kept(self) -> bool:
        return any(run.name or run.pinned for run in self.runs)


class Writer:
    """Replaces any file at `path`. Each batch is a transaction, so a kill or a full disk loses only the last.

    Raises OSError and sqlite3.Error.
    """

    def __init__(self, path: Path, level: Level = "full") -> None:
        for old in (path, _journal(path)):
            old.unlink(missing_ok=True)
        path.touch(0o600)
        self.level = level
        self._file = sqlite3.connect(path, _PATIENCE_SECONDS, check_same_thread=False)
        tables = "".join(f"CREATE TABLE {name} ({columns});" for name, columns in _TABLES.items())
        try:
            self._file.executescript(
                f"PRAGMA synchronous = OFF; BEGIN; PRAGMA application_id = {APPLICATION_ID};"
                f"PRAGMA user_version = {FORMAT_VERSION}; {tables} COMMIT;"
            )
            self.note("written by", metadata.version("pie-workbench"))
            self.note("level", level)
        except sqlite3.Error:
            self._file.close()
            path.unlink()
            raise

    def add(self, batch: list[events.Event]) -> None:
        if not (batch := batch if self.level == "full" else list(filter(in_summary, batch))):
            return
        data = zlib.compress(wire.encode(batch), 1)
        with self._file as file:
            (total,) = file.execute("SELECT total FROM batches ORDER BY number DESC LIMIT 1").fetchone() or (
                0,
            )
            row = batch[0].time, batch[-1].time, total + len(batch), data
            file.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?)", row)
            for event in batch:
                if isinstance(event, events.RunStarted):
                    arguments = msgspec.json.encode(event.arguments).decode()
                    launch = event.program, event.source, arguments, event.seed
                    values = event.run, event.parent, *launch, event.time
                    file.execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, NULL, '', 0)", values)
                elif isinstance(event, events.RunEnded):
                    file.execute("UPDATE runs SET status = ? WHERE run = ?", (event.status, event.run))
                elif isinstance(event, events.ModelLoaded):
                    model = event.model.digest, event.model.name, event.model.source, event.model.description
                    file.execute("REPLACE INTO models VALUES (?, ?, ?, ?)", model)

    def close(self, whole: bool, durable: bool = True) -> None:
        """With `durable`, it waits until a whole recording would outlast a power cut."""
        with closing(self._file):
            if whole:
                self._file.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
                self.note("whole", "yes")

    def note(self, key: str, value: str) -> None:
        with self._file as file:
            file.execute("REPLACE INTO facts VALUES (?, ?)", (key, value))


def renumbered(event: events.Event, offset: int) -> events.Event:
    """Adds `offset` to the ids of runs. Each engine counts from 1, but the runs of a recording must differ."""
    if not (offset and event.run):
        return event
    if isinstance(event, events.RunStarted) and event.parent:
        return replace(event, run=event.run + offset, parent=event.parent + offset)
    return replace(event, run=event.run + offset)


def settle_journal(path: Path) -> None:
    """Call this before replacing a recording. SQLite would apply a leftover journal to the new file."""
    if _journal(path).exists():
        with suppress(RecordingError):
            read_contents(path)  # This takes back the write that the journal belongs to.
        _journal(path).unlink(missing_ok=True)


def _journal(path: Path) -> Path:
    return path.with_name(path.name + "-journal")


def sqlite_uri(path: PurePath) -> str:
    """`as_uri` makes a network share's server the URI's host, which SQLite refuses."""
    return "file:///" + quote(os.fsencode(path.as_posix().removeprefix("/")), safe="/:")


@contextmanager
def opened(path: Path, writing: bool = False) -> Iterator[sqlite3.Connection]:
    """SQLite sees only files whose header is ours, and runs none of their views or triggers."""
    try:
        with path.open("rb") as file:
            version = int.from_bytes(file.read(64)[60:])
        if not is_recording(path):
            raise RecordingError(f"{path} is not a Pie Workbench recording.")
        if not 1 <= version <= FORMAT_VERSION:
            raise RecordingError(
                f"{path} is in format {version}, and this release reads formats 1 to {FORMAT_VERSION}."
            )
        # A kill in the middle of a batch leaves a journal, and only a writer can take that batch back.
        mode = "rw" if writing or (_journal(path).exists() and os.access(path, os.W_OK)) else "ro"
        uri = f"{sqlite_uri(path.absolute())}?mode={mode}"
        with closing(sqlite3.connect(uri, _PATIENCE_SECONDS, uri=True, check_same_thread=False)) as database:
            database.execute("PRAGMA trusted_schema = OFF")
            rows = database.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")
            schema = {sql for (sql,) in rows}
            if schema != {f"CREATE TABLE {name} ({columns})" for name, columns in _TABLES.items()}:
                raise sqlite3.DatabaseError("its tables are not a recording's")
            yield database
    except OSError as error:
        raise RecordingError(f"Cannot read {path}: {error.strerror}.") from None
    except sqlite3.OperationalError as error:
        raise RecordingError(f"Cannot use {path}: {error}.") from None
    except (sqlite3.Error, zlib.error, msgspec.DecodeError, ValueError, TypeError) as error:
        raise RecordingError(f"{path} is damaged: {error}.") from None


def is_recording(path: Path) -> bool:
    """By its header, whatever its version."""
    with suppress(OSError), path.open("rb") as file:
        header = file.read(72)
        return header.startswith(b"SQLite format 3\0") and header[68:] == APPLICATION_ID.to_bytes(4)
    return False


def read_contents(path: Path) -> Contents:
    """It takes no longer for more events."""
    with opened(path) as file:
        facts = dict(file.execute("SELECT key, value FROM facts"))
        runs = file.execute(f"SELECT {', '.join(RecordedRun._fields)} FROM runs").fetchall()
        last = file.execute("SELECT end, total FROM batches ORDER BY number DESC LIMIT 1").fetchone()
        listed = msgspec.convert(runs, list[RecordedRun])
        end, total = msgspec.convert(last or (0.0, 0), tuple[float, int])
        notes = {int(key[4:]): str(text) for key, text in facts.items() if str(key).startswith("run ")}
        tops = (Provenance.decode(notes.get(run.run, "{}")) for run in listed if not run.parent)
        summary = facts.get("level") == "summary" or (listed and all(top.summary for top in tops))
        return Contents(
            path,
            path.stat().st_size,
            "whole" in facts,
            min((run.started for run in listed), default=end),
            end,
            total,
            listed,
            "summary" if summary else "full",
            notes,
            "reducing" in facts,
            str(facts.get("request", "")),
        )


def read_batch(path: Path, number: int) -> list[events.Event] | None:
    """They count from 1. None is past the last."""
    with opened(path) as file:
        if not (row := file.execute("SELECT events FROM batches WHERE number = ?", (number,)).fetchone()):
            return None
    return decode_batch(path, row[0])


def read_packed(path: Path) -> list[bytes]:
    """Returns all batches as they are stored."""
    with opened(path) as file:
        return [packed for (packed,) in file.execute("SELECT events FROM batches ORDER BY number")]


def decode_batch(path: Path, packed: bytes) -> list[events.Event]:
    try:
        batch: list[events.Event] = wire.decode_events(unpack(packed))
    except (zlib.error, msgspec.DecodeError, ValueError, TypeError) as error:
        raise RecordingError(f"{path} is damaged: {error}.") from None
    return batch


def read_batches(path: Path) -> Iterator[list[events.Event]]:
    number = 1
    while (batch := read_batch(path, number)) is not None:
        yield batch
        number += 1


def unpack(packed: bytes) -> bytes:
    """Decompresses a batch. Raises zlib.error and ValueError."""
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(packed, _MOST_BATCH_BYTES)
    if not unpacker.eof:
        raise ValueError("a batch is cut short or too large")
    return data


def mark(path: Path, run: int, name: str, pinned: bool) -> None:
    with opened(path, writing=True) as file, file:
        file.execute("UPDATE runs SET name = ?, pinned = ? WHERE run = ?", (name, pinned, run))


def annotate(path: Path, run: int, text: str) -> None:
    """Keep what the window knows of a run beyond its events."""
    with opened(path, writing=True) as file, file:
        file.execute("REPLACE INTO facts VALUES (?, ?)", (f"run {run}", text))


def copy(path: Path, target: Path) -> None:
    """Copies a recording to a new file, even while it is being written. Erased text is not copied."""
    target.touch(0o600)
    with opened(path) as file:
        file.execute("VACUUM INTO ?", (sqlite_uri(target.absolute()),))
