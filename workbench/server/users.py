"""Keeps the list of users who may log in. Its file is read at each login, so changes need no restart."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import jwt
import msgspec
from blake3 import blake3
from filelock import FileLock
from msgspec import Struct

from engine.protocol.errors import EngineError
from engine.protocol.spaces import OWNER, space_of
from engine.protocol.values import Sender
from workbench.remote import keys, secret_files

VERSION = 1
INTERNAL = "internal"  # This is the name of whoever knows the running server's secret.
_NAME = re.compile(r"[\w.@-]{1,64}")


class User(Struct):
    admin: bool
    keys: list[str]  # These are public keys in OpenSSH's format.
    secret: str  # It signs this user's tokens, so removing the user revokes them.


class _File(Struct):
    version: int
    users: dict[str, User] = {}


class _Version(Struct):
    version: int


class Identity(NamedTuple):
    name: str
    admin: bool
    account: str  # Runs and unread results belong to this, and never to the name.
    space: str = OWNER  # Only a listed user has another.

    def sender(self, connection: int) -> Sender:
        return Sender(self.name, connection, self.account, self.space, self.admin)


def space(name: str, user: User) -> str:
    """A user who is removed and added again has a new secret, and so a new space."""
    return space_of(name, blake3(user.secret.encode(), derive_key_context="pie-workbench space").hexdigest(8))


def _identity(name: str, user: User, admin: bool) -> Identity:
    return Identity(name, admin, space(name, user), space(name, user))


def path() -> Path:
    return secret_files.folder() / "users.json"


def edition() -> tuple[int, ...] | None:
    """Returns a value that changes whenever the list does."""
    try:
        status = path().stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read() -> dict[str, User]:
    try:
        data = path().read_bytes()
        if (version := msgspec.json.decode(data, type=_Version).version) != VERSION:
            raise EngineError(f"{path()} is in format {version}, which needs a later release.")
        return msgspec.json.decode(data, type=_File).users
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise EngineError(f"Cannot read {path()}: {error}") from None


@contextmanager
def _editing() -> Iterator[dict[str, User]]:
    try:
        secret_files.folder().mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path().with_suffix(".lock")):
            yield (users := read())
            secret_files.write(path(), msgspec.json.format(msgspec.json.encode(_File(VERSION, users))))
    except OSError as error:
        raise EngineError(f"Cannot write {path()}: {error.strerror}.") from None


def _find(users: dict[str, User], name: str) -> User:
    if name not in users:
        raise EngineError(f"There is no user {name!r}.")
    return users[name]


def add(name: str, key_files: list[Path], admin: bool) -> User:
    """Adds a user. An existing user gains the keys, and with `admin` the rights."""
    if not _NAME.fullmatch(name) or name == INTERNAL:
        raise EngineError(f"A user's name has up to 64 letters, digits and ._@-, and is not {INTERNAL!r}.")
    lines = [keys.read_public(file) for file in key_files]
    with _editing() as users:
        user = users.setdefault(name, User(False, [], secrets.token_urlsafe(48)))
        user.admin, user.keys = user.admin or admin, list(dict.fromkeys([*user.keys, *lines]))
    return user


def remove(name: str) -> None:
    with _editing() as users:
        _find(users, name)
        del users[name]


def token(name: str, days: float) -> str:
    user = _find(read(), name)
    claims = {"sub": name, "role": "Admin" if user.admin else "User", "exp": int(time.time() + days * 86400)}
    return jwt.encode(claims, user.secret, "HS256")


def by_token(text: str) -> Identity | None:
    try:
        name = jwt.decode(text, options={"verify_signature": False}).get("sub")
        if not (isinstance(name, str) and (user := read().get(name))):
            return None
        claims = jwt.decode(text, user.secret, ["HS256"], options={"require": ["exp", "role"]})
    except (jwt.PyJWTError, RecursionError):
        return None
    return _identity(name, user, user.admin and claims["role"] == "Admin")


def expiry(token: str) -> float:
    """Call this only for a token that `by_token` has accepted."""
    return float(jwt.decode(token, options={"verify_signature": False})["exp"])


def by_signature(name: str, signature: bytes, data: bytes) -> Identity | None:
    user = read().get(name)
    if user and any(keys.verifies(line, signature, data) for line in user.keys):
        return _identity(name, user, user.admin)
    return None
