"""The guest's side of an engine context: its handle, a mirror of its tokens, and whose turn it is."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, Self

from wit_world.imports import contexts, runtime

from inferlet import _checks, _host, _loop, _results
from inferlet._model import Model
from inferlet._random import Stream

Caller = tuple[int, int]
Chosen = list[tuple[int, float, str]]  # token, log-probability, its bytes as Latin-1
Odds = dict[str, Any]  # a token's `id`, its `logprob`, and those of the likeliest ids as `top`

VECTOR = -1  # Among a context's tokens, this stands for an appended vector.


class Sequence:
    def __init__(self, handle: int, model: Model, random: Stream) -> None:
        self.handle = handle
        self.model = model
        self.random = random
        self.tokens: list[int] = []
        self.odds: dict[int, Odds] = {}  # The tokens at these indices were added with `top_logprobs`.
        # The tokens at these indices spell what a stop string has left of these drawn ones.
        self.stands_for: dict[int, list[Odds]] = {}
        # If the latest call was a generation, one of these may have ended it.
        self.stop_string: str | None = None
        self.stop_odds: Odds | None = None
        self.claims = 0  # lets a paused stream notice that someone else has used the context
        self.turn_may_be_due = False
        self.closed = False
        self._in_flight: int | None = None

    def __del__(self) -> None:
        if not self.closed:
            _host.dead_contexts.append(self.handle)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this context is closed")

    def check_free(self) -> None:
        self.check_open()
        if self._in_flight is not None:
            raise RuntimeError(
                "this context is busy with another call; to do two things at once, fork() it first "
                "and use one fork for each (if you have just cancelled that call, await its task first)"
            )

    def claim(self) -> Self:
        """Begin a call that may change the context."""
        self.check_free()
        self.claims += 1
        self.stop_string = self.stop_odds = None
        _results.note_use(self.handle, len(self.tokens))
        return self

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        contexts.close([self.handle])
        if self._in_flight is not None:
            _loop.fail(self._in_flight, RuntimeError("this context was closed in the middle of a call"))

    def fork(self, caller: Caller) -> "Sequence":
        self.check_free()
        return self._twin(
            _host.patiently(contexts.fork, self.handle, caller), self.random.branch(_loop.next_name())
        )

    async def scratch(self, caller: Caller) -> "Sequence":
        """A fork that draws nothing. Other tasks go on while it waits for pages, and may use this context."""
        while True:
            self.check_free()
            try:
                return self._twin(_host.call(contexts.fork, self.handle, caller), self.random)
            except _host.Shortfall:
                room = runtime.await_room()
            if reason := await _loop.result(room):
                raise _host.OutOfResources(reason)

    def _twin(self, handle: int, random: Stream) -> "Sequence":
        twin = Sequence(handle, self.model, random)
        twin.tokens, twin.turn_may_be_due = self.tokens[:], self.turn_may_be_due
        twin.odds, twin.stop_string, twin.stop_odds = dict(self.odds), self.stop_string, self.stop_odds
        twin.stands_for = dict(self.stands_for)
        return twin

    async def ticket(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A call that may have to wait for pages."""
        while True:
            try:
                return _host.call(function, self.handle, *arguments)
            except _host.Shortfall:
                room = runtime.await_room()
            if reason := await self.result(room):
                raise _host.OutOfResources(reason)
            self.check_free()

    def edit(self, function: Callable[..., tuple[int, list[int]]], *arguments: Any) -> bool:
        """Says whether that added tokens."""
        keep, added = _host.call(function, self.handle, *arguments)
        self._forget(keep)
        self.tokens += added
        return bool(added)

    def add_messages(self, messages: list[dict[str, Any]], caller: Caller) -> None:
        self.edit(contexts.add_messages, _checks.as_json("messages", messages), caller)
        for role in (message["role"] for message in messages if message["role"] != "system"):
            self.turn_may_be_due = role != "assistant"

    def open_turn(self, caller: Caller) -> Self:
        if self.turn_may_be_due and self.edit(contexts.open_answer, None, "", caller):
            self.turn_may_be_due = False
        return self

    def append(self, tokens: list[int], caller: Caller) -> None:
        _host.call(contexts.append, self.handle, tokens, caller)
        self.tokens += tokens

    def append_vector(self, vector: tuple[int, float], caller: Caller) -> None:
        _host.call(contexts.append_vector, self.handle, vector, caller)
        self.tokens.append(VECTOR)

    def spelled(self, start: int = 0) -> list[int]:
        """Returns the tokens from `start` on, without the vectors among them."""
        tokens = self.tokens[start:]
        return [token for token in tokens if token != VECTOR] if VECTOR in tokens else tokens

    def truncate(self, length: int, caller: Caller) -> None:
        self.turn_may_be_due |= contexts.truncate(self.handle, length, caller)
        self._forget(length)

    def _forget(self, length: int) -> None:
        for index in range(length, len(self.tokens)) if self.odds or self.stands_for else ():
            self.odds.pop(index, None)
            self.stands_for.pop(index, None)
        del self.tokens[length:]

    def mirror(self, outcome: list[Any]) -> Chosen:
        """Notes the tokens that the engine has added. It takes the likeliest tokens off their entries."""
        if outcome and len(outcome[0]) > 3:
            for index, each in enumerate(outcome, len(self.tokens)):
                self.odds[index] = {"id": each[0], "logprob": each[1], "top": dict(each.pop())}
        self.tokens += [token for token, _, _ in outcome]
        return outcome

    def odds_from(self, start: int) -> list[Odds]:
        return [self.odds[index] for index in range(start, len(self.tokens)) if index in self.odds]

    def draws_from(self, start: int) -> list[Odds]:
        """Like `odds_from`, but a token that a stop string has cut is listed as it was drawn."""
        scored = (index for index in range(start, len(self.tokens)) if index in self.odds)
        return [each for index in scored for each in self.stands_for.get(index, [self.odds[index]])]

    def count_from(self, start: int) -> int:
        """Counts the tokens, in the way that `draws_from` lists them."""
        surplus = sum(1 - len(drawn) for index, drawn in self.stands_for.items() if index >= start)
        return max(len(self.tokens) - start - surplus, 0)

    async def result(self, ticket: int) -> Any:
        self._in_flight = ticket
        try:
            return await _loop.result(ticket)
        finally:
            self._in_flight = None

    async def growth(self, ticket: int, caller: Caller, keep_unseen: bool) -> Any:
        """Wait for the engine to add tokens. If cancelled, `keep_unseen` keeps those finished meanwhile."""
        try:
            outcome = await self.result(ticket)
        except asyncio.CancelledError:
            if not self.closed:
                unseen = contexts.tail(self.handle, len(self.tokens)) if keep_unseen else []
                self.tokens += [token for token in unseen if token not in self.model._stop_ids]
                self.truncate(len(self.tokens), caller)
            raise
        if isinstance(outcome, str):
            raise ValueError(outcome)
        return outcome

    async def force(self, tokens: list[int], caller: Caller) -> Chosen:
        """Add tokens, and score them."""
        return (await self.score(tokens, None, caller))[0]

    async def score(
        self, tokens: list[int], top_logprobs: int | None, caller: Caller
    ) -> tuple[Chosen, list[int]]:
        """Like `force`, with each token's rank. `odds` gets so many of the likeliest tokens at each place."""
        if top_logprobs is not None:
            _host.call(contexts.begin, self.handle, json.dumps({"top_logprobs": top_logprobs}))
        ticket = await self.ticket(contexts.force, tokens, caller)
        chosen, ranks = await self.growth(ticket, caller, keep_unseen=False)
        return self.mirror(chosen), ranks
