"""Turns a recording into a summary, in place and in short steps.

Each step is an SQLite transaction, and the file itself notes how far the steps have come. So a kill, a full
disk or a second process loses nothing, and any process can do the next step. Batches keep their numbers,
because a window may be reading them.
"""

import sqlite3
import zlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from engine.protocol import wire
from workbench.recordings.format import opened, unpack
from workbench.state.levels import DETAIL_TYPES

_STEP_BYTES = 4 << 20


class _Typed(Struct, gc=False):
    type: str


def reduce_step(path: Path) -> Literal["kept", "begun", "done"]:
    """Returns how far the recording is now. A named or pinned one is kept whole.

    Raises RecordingError.
    """
    with opened(path, writing=True) as file:
        file.execute(
            "PRAGMA secure_delete = OFF"
        )  # With it, the journal would hold every page that is freed.
        with file:
            file.execute("BEGIN IMMEDIATE")
            if row := file.execute("SELECT value FROM facts WHERE key = 'reducing'").fetchone():
                done = int(row[0])
            elif file.execute("SELECT 1 FROM runs WHERE name != '' OR pinned").fetchone():
                return "kept"
            else:
                done = 0
            reached, more = _reduce_batches(file, done)
            facts = ("level", "summary"), ("reducing", reached)
            file.executemany("REPLACE INTO facts VALUES (?, ?)", facts)
        if not more:
            file.execute("VACUUM")
            with file:
                file.execute("DELETE FROM facts WHERE key = 'reducing'")
        return "begun" if more else "done"


def _reduce_batches(file: sqlite3.Connection, done: int) -> tuple[int, bool]:
    """Reduces some batches after number `done`. Returns the last one's number, and whether more may follow."""
    (total,) = file.execute("SELECT total FROM batches WHERE number = ?", (done,)).fetchone() or (0,)
    following, size = "SELECT number, events FROM batches WHERE number > ? ORDER BY number LIMIT 1", 0
    while size < _STEP_BYTES and (row := file.execute(following, (done,)).fetchone()):
        done, packed = row
        size += len(packed)
        try:
            data = unpack(packed)
            types = msgspec.msgpack.decode(data, type=list[_Typed])
        except (zlib.error, ValueError, msgspec.DecodeError):
            continue  # A damaged batch stays as it is.
        events = zip(msgspec.msgpack.decode(data, type=list[Raw]), types, strict=True)
        kept = [event for event, typed in events if typed.type not in DETAIL_TYPES]
        total += len(kept)
        values = zlib.compress(wire.encode(kept), 1), total, done
        file.execute("UPDATE batches SET events = ?, total = ? WHERE number = ?", values)
    return done, size >= _STEP_BYTES
