"""Stores all chats in one SQLite file, which several windows can share. docs/chat.md gives the format."""

import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from engine.protocol.home import data_dir, replacing
from workbench.state.chat.tree import Chat, Head, Turn

FORMAT_VERSION = 1
_SCHEMA = (
    "CREATE TABLE chats (id TEXT PRIMARY KEY, title TEXT NOT NULL, changed REAL NOT NULL, head TEXT NOT NULL)",
    "CREATE TABLE turns (id TEXT PRIMARY KEY, chat TEXT NOT NULL, parent TEXT NOT NULL,"
    " text TEXT NOT NULL, body TEXT NOT NULL, picks BLOB NOT NULL)",
    "CREATE INDEX turns_of_chat ON turns (chat, parent)",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_TYPES = {"chats": (str, str, float, str), "turns": (str, str, str, str, str, bytes)}
# Unlike REPLACE, this keeps the row's number. The numbers stay dense, so a repair can try each.
_WRITE_TURN = (
    "INSERT INTO turns VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
    " SET text = excluded.text, body = excluded.body, picks = excluded.picks"
)
_LOCK_SECONDS = 5
_BEFORE_MATCH, _EXCERPT = 12, 120
_MOST_UNREADABLE = 20_000  # A repair gives a table up after so many unreadable rows in a row.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_DAMAGED_TURN = "This turn was damaged on disk, so only its text is left."


class StoreError(Exception):
    """The file cannot be read or written. The message is for the user."""


class Damaged(StoreError):
    """The file needs `ChatStore.repair`."""


class Entry(NamedTuple):
    """A chat in the list. A search also gives the turn that matches, and some of its text."""

    id: str
    title: str
    changed: float
    turn: str = ""
    excerpt: str = ""


class Change(NamedTuple):
    """What one save writes. It shares nothing mutable with its chat, so another thread can write it."""

    before: Head
    head: Head
    turns: dict[str, Turn]
    written: set[str]
    removed: list[str]

    @classmethod
    def take(cls, chat: Chat) -> "Change":
        change = cls(chat.stored, chat.head.copy(), chat.turns.copy(), chat.written, chat.removed)
        chat.stored, chat.written, chat.removed = change.head, set(), []
        return change

    def give_back(self, chat: Chat) -> None:
        """Leaves a change that could not be written to the chat's next save."""
        chat.stored = self.before
        chat.written |= self.written & chat.turns.keys()
        chat.removed[:0] = self.removed


class ChatStore:
    """Each call is one transaction, so a kill leaves all of it or none. All raise StoreError."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or data_dir() / "chats.sqlite"

    def write(self, change: Change) -> None:
        """Writes only what has changed, so that the changes of another window stay."""
        chat = change.head.id
        with self._transaction(writing=True) as db:
            old = _read_head(db, chat)
            head = replace(old, **change.head.changes_from(change.before)) if old else change.head
            db.execute(
                "INSERT INTO chats VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
                " SET title = excluded.title, changed = excluded.changed, head = excluded.head",
                (chat, head.title, head.changed, msgspec.json.encode(head).decode()),
            )
            for gone in change.removed:  # A turn stays if another window has gone on from it.
                db.execute(
                    "DELETE FROM turns WHERE id = ?1"
                    " AND NOT EXISTS (SELECT 1 FROM turns WHERE chat = ?2 AND parent = ?1)",
                    (gone, chat),
                )
            stored = {each for (each,) in db.execute("SELECT id FROM turns WHERE chat = ?", (chat,))}
            for each in change.written if old else change.turns:
                turn = change.turns.get(each)
                while turn:  # Another window may have deleted the turns that this one follows.
                    body = msgspec.json.encode(replace(turn, picks=b"")).decode()
                    text = "\n".join(filter(None, (turn.content, turn.reasoning)))
                    db.execute(_WRITE_TURN, (turn.id, chat, turn.parent, text, body, turn.picks))
                    stored.add(turn.id)
                    turn = None if turn.parent in stored else change.turns.get(turn.parent)

    def read(self, chat: str) -> Chat | None:
        """Returns None if there is no such chat."""
        with self._transaction() as db:
            if not (head := _read_head(db, chat)):
                return None
            rows = db.execute("SELECT id, parent, text, body, picks FROM turns WHERE chat = ?", (chat,))
            return Chat(head, [_turn(*row) for row in rows])

    def delete(self, chat: str) -> None:
        with self._transaction(writing=True) as db:
            db.execute("DELETE FROM turns WHERE chat = ?", (chat,))
            db.execute("DELETE FROM chats WHERE id = ?", (chat,))

    def entries(self, query: str = "") -> list[Entry]:
        """Lists the chats, newest first. With a query, only those whose title or any turn holds it."""
        wanted = re.compile(re.escape(query.strip()), re.IGNORECASE)
        with self._transaction() as db:
            rows = db.execute("SELECT id, title, changed FROM chats ORDER BY changed DESC")
            entries = [Entry(*row) for row in rows]
            if not query.strip():
                return entries
            turns = db.execute("SELECT chat, id, text FROM turns")
            found = {chat: (turn, match) for chat, turn, text in turns if (match := wanted.search(text))}
        matches = []
        for entry in entries:
            if entry.id in found:
                turn, match = found[entry.id]
                start = max(match.start() - _BEFORE_MATCH, 0)
                excerpt = "…" * bool(start) + " ".join(match.string[start : start + _EXCERPT].split())
                matches.append(entry._replace(turn=turn, excerpt=excerpt))
            elif wanted.search(entry.title):
                matches.append(entry)
        return matches

    def repair(self) -> Path | None:
        """Replaces a damaged file with one that has all its readable rows. Returns where the old one is kept.

        It returns None if the file is sound, which it is after another window's repair.
        """
        kept = self.path.with_name(f"chats-damaged-{time.strftime('%Y%m%d-%H%M%S')}.sqlite")
        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                with suppress(Damaged), self._transaction() as db:
                    if db.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",):
                        return None
                kept.touch(0o600)
                kept.write_bytes(self.path.read_bytes())
                with replacing(self.path) as draft, ChatStore(draft)._transaction(writing=True) as db:
                    for table, types in _TYPES.items():
                        marks = ", ".join("?" * len(types))
                        db.executemany(f"REPLACE INTO {table} VALUES ({marks})", _readable_rows(kept, table))
                    lost = "INSERT OR IGNORE INTO chats SELECT chat, 'Recovered chat', ?, '' FROM turns"
                    db.execute(lost, (time.time(),))
        except OSError as error:
            raise StoreError(f"{self.path} is damaged, and cannot be repaired: {error}.") from None
        return kept

    @contextmanager
    def _transaction(self, writing: bool = False) -> Iterator[sqlite3.Connection]:
        """Reading creates no file."""
        try:
            if writing:
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self.path.touch(0o600)
            place = self.path if self.path.exists() and (writing or self.path.stat().st_size) else ":memory:"
            with closing(_connect(place)) as db:
                db.execute("PRAGMA secure_delete = ON")  # A deleted chat leaves no text in the file.
                db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version not in (0, FORMAT_VERSION):
                    raise StoreError(f"{self.path} is in format {version}, which this release does not know.")
                for statement in () if version else _SCHEMA:
                    db.execute(statement)
                yield db
                db.execute("COMMIT")
        except (OSError, sqlite3.Error) as error:
            kind = Damaged if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE else StoreError
            raise kind(f"{self.path}: {getattr(error, 'strerror', None) or error}.") from None


def _connect(place: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(place, _LOCK_SECONDS, isolation_level=None)
    db.text_factory = lambda data: data.decode(errors="replace")
    return db


def _read_head(db: sqlite3.Connection, chat: str) -> Head | None:
    if not (found := db.execute("SELECT title, changed, head FROM chats WHERE id = ?", (chat,)).fetchone()):
        return None
    try:
        return replace(msgspec.json.decode(found[2], type=Head), id=chat)
    except msgspec.DecodeError:
        return Head(chat, found[0], found[1])


def _turn(key: str, parent: str, text: str, body: str, picks: bytes) -> Turn:
    try:
        return replace(msgspec.json.decode(body, type=Turn), id=key, parent=parent, picks=picks)
    except msgspec.DecodeError:
        role: Any = "assistant" if picks or '"assistant"' in body else "user"
        return Turn(id=key, parent=parent, created=0, role=role, content=text, note=_DAMAGED_TURN)


def _readable_rows(path: Path, table: str) -> Iterator[tuple[Any, ...]]:
    """Reads one row at a time, so that it can go on behind a damaged page."""
    number = failures = 0
    with closing(_connect(path)) as db:
        with suppress(sqlite3.Error):
            db.execute("PRAGMA writable_schema = ON")  # SQLite then also reads a file that was cut short.
        while failures < _MOST_UNREADABLE:
            try:
                query = f"SELECT rowid, * FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
                if not (row := db.execute(query, (number,)).fetchone()):
                    return
            except sqlite3.Error:
                number, failures = number + 1, failures + 1
                continue
            number, failures = max(row[0], number) + 1, 0
            if tuple(map(type, row[1:])) == _TYPES[table]:
                yield row[1:]
