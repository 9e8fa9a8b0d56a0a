"""The guest's side of an engine context: its handle, a mirror of its tokens, and whose turn it is."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

from wit_world.imports import contexts

from inferlet import _host, _loop
from inferlet._model import Model
from inferlet._random import Stream

Caller = tuple[int, int]


class Sequence:
    def __init__(self, handle: int, model: Model, random: Stream) -> None:
        self.handle = handle
        self.model = model
        self.random = random
        self.tokens: list[int] = []
        self.claims = 0  # lets a paused stream notice that someone else has used the context
        self._turn_may_be_due = False
        self._closed = False
        self._in_flight: int | None = None

    def __del__(self) -> None:
        if not self._closed:
            _host.dead_contexts.append(self.handle)

    def check_free(self) -> None:
        if self._closed:
            raise RuntimeError("this context is closed")
        if self._in_flight is not None:
            raise RuntimeError(
                "this context is busy with another call; to do two things at once, fork() it first "
                "and use one fork for each (if you have just cancelled that call, await its task first)"
            )

    def claim(self) -> Self:
        """Begin a call that may change the context."""
        self.check_free()
        self.claims += 1
        return self

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        contexts.close([self.handle])
        if self._in_flight is not None:
            _loop.fail(self._in_flight, RuntimeError("this context was closed in the middle of a call"))

    def fork(self, caller: Caller) -> "Sequence":
        self.check_free()
        while (handle := self.attempt(contexts.fork, caller)) is None:
            if reason := contexts.wait_for_pages(self.handle):
                raise _host.OutOfResources(reason)
        twin = Sequence(handle, self.model, self.random.branch(_loop.next_name()))
        twin.tokens, twin._turn_may_be_due = self.tokens[:], self._turn_may_be_due
        return twin

    def attempt(self, function: Callable[..., int], *arguments: Any) -> int | None:
        """A call that may need pages. None: too few are free."""
        try:
            return _host.call(function, self.handle, *arguments)
        except _host.Shortfall:
            return None

    async def ticket(self, function: Callable[..., int], *arguments: Any) -> int:
        """Like `attempt`, but waits for the pages."""
        while (ticket := self.attempt(function, *arguments)) is None:
            if reason := await self.result(contexts.await_pages(self.handle)):
                raise _host.OutOfResources(reason)
            self.check_free()
        return ticket

    def edit(self, function: Callable[..., tuple[int, list[int]]], *arguments: Any) -> bool:
        """Says whether that added tokens."""
        keep, added = _host.call(function, self.handle, *arguments)
        self.tokens[keep:] = added
        return bool(added)

    def message(self, role: str, text: str, caller: Caller) -> None:
        self.edit(contexts.message, role, text, caller)
        self._turn_may_be_due = role in ("user", "tool")

    def open_turn(self, caller: Caller) -> Self:
        if self._turn_may_be_due and self.edit(contexts.open_answer, None, caller):
            self._turn_may_be_due = False
        return self

    def append(self, token: int, caller: Caller) -> None:
        _host.call(contexts.append, self.handle, token, caller)
        self.tokens.append(token)

    def truncate(self, length: int, caller: Caller) -> None:
        self._turn_may_be_due |= contexts.truncate(self.handle, length, caller)
        del self.tokens[length:]

    async def result(self, ticket: int) -> Any:
        self._in_flight = ticket
        try:
            return await _loop.result(ticket)
        finally:
            self._in_flight = None

    async def choices(self, ticket: int, caller: Caller, keep_unseen: bool) -> list[tuple[int, float, str]]:
        """Wait for the engine to add tokens. If cancelled, `keep_unseen` keeps those finished meanwhile."""
        try:
            chosen: list[tuple[int, float, str]] = await self.result(ticket)
        except asyncio.CancelledError:
            if not self._closed:
                unseen = contexts.tail(self.handle, len(self.tokens)) if keep_unseen else []
                self.tokens += [token for token in unseen if token not in self.model._stop_ids]
                self.truncate(len(self.tokens), caller)
            raise
        self.tokens += [token for token, _, _ in chosen]
        return chosen
