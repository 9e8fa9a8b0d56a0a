"""Checks logins and API keys."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from blake3 import blake3

from engine.protocol.errors import EngineError
from workbench.server import log, users
from workbench.server.limits import Refused
from workbench.server.users import Identity

_OWNER = Identity(users.INTERNAL, True, users.INTERNAL)
_GUEST = "guest:"  # No listed user's name has a colon.
_TOKEN = re.compile(r"[\w=-]+\.[\w=-]+\.[\w=-]+", re.ASCII)
_REMEMBERED = 1024
_T = TypeVar("_T")


def guest(name: str, claim: str) -> Identity:
    """Returns a client that has not logged in. Its runs belong to whoever presents the same secret `claim`."""
    account = _GUEST + blake3((claim or secrets.token_urlsafe()).encode()).hexdigest(16)
    return Identity(name[:64] if name and name != users.INTERNAL else "anonymous", False, account)


def is_guest(account: str) -> bool:
    return account.startswith(_GUEST)


class Auth:
    """Without authentication, anybody gets in under any name, but only the secret makes an administrator."""

    def __init__(self, locked: bool) -> None:
        self.locked = locked
        self.secret = secrets.token_urlsafe(48)
        # Each accepted token has its identity, its expiry, and the edition of the list that accepted it.
        self._accepted: dict[str, tuple[Identity, float, object]] = {}

    def is_secret(self, text: str) -> bool:
        return text.isascii() and secrets.compare_digest(text, self.secret)

    async def by_secret(self, text: str) -> Identity:
        if self.is_secret(text):
            return _OWNER
        await asyncio.sleep(1 + secrets.randbelow(2000) / 1000)
        raise Refused("That is not this server's secret.")

    async def by_token(self, text: str) -> Identity | None:
        """Returns None for a bad token if the server needs no login. Otherwise a bad token raises Refused."""
        if self.is_secret(text):
            return _OWNER
        try:
            if _TOKEN.fullmatch(text) and (identity := await self._check_token(text)):
                return identity
            raise Refused("The token is wrong or has expired, or its user has been removed.")
        except Refused:
            if self.locked:
                raise
            return None

    async def _check_token(self, text: str) -> Identity | None:
        """Each HTTP request brings its token again, so the answer is kept until the list of users changes."""
        edition = users.edition()
        if (known := self._accepted.get(text)) and time.time() < known[1] and known[2] == edition:
            return known[0]
        if identity := await _looking(lambda: users.by_token(text)):
            if len(self._accepted) >= _REMEMBERED:
                self._accepted.clear()
            self._accepted[text] = identity, users.expiry(text), edition
        return identity

    async def challenge(self, name: str) -> bytes:
        if name not in await _looking(users.read):
            raise Refused(f"There is no user {name[:64]!r}.")
        return secrets.token_bytes(48)

    async def by_signature(self, name: str, signature: bytes, data: bytes) -> Identity:
        if identity := await _looking(lambda: users.by_signature(name, signature, data)):
            return identity
        raise Refused(f"The signature fits none of the keys of {name!r}.")


async def _looking(look: Callable[[], _T]) -> _T:
    try:
        return await asyncio.to_thread(look)
    except EngineError as error:
        log.error("%s", error)
        raise Refused("The server cannot read its list of users.") from None
