"""A sequence of tokens on a model. Tokens are run only when logits or a fork need them."""

import asyncio
import codecs
import sys
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.backend.chat import Conversation, Edit, Transcript
from engine.protocol import events
from engine.protocol.values import RECORDED, Choice, Distribution, Sampler
from engine.resources.page_table import PageTable
from engine.resources.pool import Exhausted, Pool, Shortfall
from engine.runtime.model import ServedModel
from engine.runtime.run import Caller, Run
from engine.scheduler.work import Chunk, Floats, LogitRow, Pass, Readout

MAX_TOKENS = 1 << 20
MAX_TEXT = 4 << 20
MAX_CONTEXTS = 4096


def check_text(text: str) -> None:
    if len(text) > MAX_TEXT:
        raise ValueError(f"the text has {len(text):,} characters; the limit is {MAX_TEXT:,}")


class _Earlier(NamedTuple):
    """The conversation as it was at `length` tokens, for rewinding. A linked list, which forks share."""

    length: int
    conversation: Conversation
    earlier: "_Earlier | None"


class Context:
    """Also a queue: its passes take effect in order."""

    def __init__(self, run: Run, model: ServedModel, conversation: Conversation, table: PageTable) -> None:
        self.id = next(run.commons.ids.contexts)
        self._run = run
        self.model = model
        self._conversation = conversation
        self._earlier: _Earlier | None = None
        self._table = table  # holds the first `table.length` tokens; the rest are pending
        self._tokens = array("i")
        self._picked = bytearray()
        self._last_event: int | None = None
        self.shortfall = 0  # the pages that its last pass lacked
        run.contexts[self.id] = self

    @classmethod
    def open(cls, run: Run, model: ServedModel, conversation: Conversation, caller: Caller) -> "Context":
        _check_room(run)
        context = cls(run, model, conversation, PageTable(model.pool))
        context._emit(events.ContextOpened(context.id, model.name, None, 0, caller.site), caller)
        return context

    @property
    def awaits_answer(self) -> bool:
        return self._conversation.awaits_answer

    def pages_in(self, pool: Pool) -> list[int]:
        return self._table.pages.tolist() if pool is self.model.pool else []

    def fork(self, caller: Caller) -> "Context":
        _check_room(self._run)
        if self._table.length < len(self._tokens):
            self._submit(caller)  # now, so that it is computed once for all forks
        twin = Context(self._run, self.model, self._conversation, self._table.fork())
        twin._tokens, twin._picked = self._tokens[:], self._picked[:]
        twin._earlier, twin._last_event = self._earlier, self._last_event
        twin._emit(
            events.ContextOpened(twin.id, self.model.name, self.id, len(self._tokens), caller.site), caller
        )
        return twin

    def close(self) -> None:
        del self._run.contexts[self.id]
        self._drop_slots(0, Caller())
        self._emit(events.ContextClosed(self.id), Caller())

    async def add_message(self, role: str, text: str, caller: Caller) -> Edit:
        check_text(text)
        return await self._converse(caller, self.model.backend.chat.add_message, role, text)

    async def open_answer(self, prefix: str | None, caller: Caller) -> Edit:
        if prefix is None and not self._conversation.answer_due(self._tokens):
            return Edit(len(self._tokens), [])
        check_text(prefix or "")
        return await self._converse(caller, self.model.backend.chat.open_answer, prefix or "")

    async def tokenize_next(self, text: str) -> list[int]:
        check_text(text)
        return await asyncio.to_thread(self.model.backend.chat.fill, self._tokens[-1:], text)

    async def fill(self, text: str, caller: Caller) -> Edit:
        tokens = await self.tokenize_next(text)
        edit = Edit(len(self._tokens), tokens)
        self._check_length(edit.length)
        self._add(tokens, "text", caller)
        return edit

    def append(self, token: int, caller: Caller) -> None:
        self.model.backend.check_tokens([token])
        self._check_length(len(self._tokens) + 1)
        self._add([token], "appended", caller)

    def truncate(self, length: int, caller: Caller) -> None:
        if length >= len(self._tokens):
            return
        while self._earlier and self._earlier.length >= length:
            _, self._conversation, self._earlier = self._earlier
        self._conversation = self._conversation.rewound(self._tokens, length)
        self._cut(length, caller)

    def unfinished_character(self) -> bytes:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(self.model.tokenizer.to_bytes(self._tokens[-3:]))
        return decoder.getstate()[0]

    def tail(self, start: int) -> list[int]:
        return self._tokens[start:].tolist()

    def sample(self, sampler: Sampler, uniforms: list[float], caller: Caller) -> int:
        sample = self.model.backend.sample
        return self._choose(
            [partial(sample, sampler=sampler, uniform=uniform) for uniform in uniforms], caller
        )

    def force(self, token: int, caller: Caller) -> int:
        self.model.backend.check_tokens([token])
        return self._choose([partial(self.model.backend.score, token=token)], caller)

    def distribution(self, top_k: int, caller: Caller) -> int:
        def accept(whole: Distribution, pass_id: int) -> None:
            recorded = Distribution(whole.ids[:RECORDED], whole.probs[:RECORDED], whole.entropy)
            self._run.spell_out(self.model, recorded.ids)
            self._emit(events.DistributionRead(self.id, recorded, pass_id, caller.site), caller)
            outcome = whole.ids[:top_k], whole.probs[:top_k], whole.entropy
            self._run.tickets.resolve(ticket, outcome)

        row, ticket = self._logits(caller), self._run.tickets.issue()
        self._read(row, partial(self.model.backend.describe, top_k=max(top_k, RECORDED)), accept, ticket)
        return ticket

    def _choose(self, steps: list[Callable[[Floats], Choice]], caller: Caller) -> int:
        """Add a token for each step. Doing several here spares the guest a turn for each."""
        tokenizer = self.model.tokenizer
        chosen: list[tuple[int, float, str]] = []

        def accept(choice: Choice, pass_id: int) -> None:
            piece = tokenizer.pieces[choice.token]
            self._tokens.append(choice.token)
            self._picked.append(True)
            self._run.spell_out(self.model, [choice.token, *choice.distribution.ids])
            text = piece.decode(errors="backslashreplace")
            self._emit(events.TokenChosen(self.id, text, choice, pass_id, caller.site), caller)
            logprob = max(choice.logprob, -sys.float_info.max)  # JSON has no infinity
            chosen.append((choice.token, logprob, piece.decode("latin-1")))
            if len(chosen) < len(steps) and choice.token not in tokenizer.stop_ids:
                with suppress(ValueError, Exhausted):  # the guest's next call is refused for the same reason
                    self._read(next_row(), steps[len(chosen)], accept, ticket)
                    return
            self._run.tickets.resolve(ticket, chosen)

        def next_row() -> LogitRow:
            self._check_length(len(self._tokens) + 1)
            return self._logits(caller)

        row, ticket = next_row(), self._run.tickets.issue()
        self._read(row, steps[0], accept, ticket)
        return ticket

    def _read(
        self, row: LogitRow, compute: Callable[[Floats], Any], accept: Callable[[Any, int], None], ticket: int
    ) -> None:
        def deliver(result: Any) -> None:
            if ticket in self._run.tickets and self.id in self._run.contexts:
                accept(result, row.pass_id)

        self.model.submit(Readout(self._run.id, row, compute, deliver))

    def _logits(self, caller: Caller) -> LogitRow:
        if not self._tokens:
            raise ValueError("the context is empty; add a message or fill in some text first")
        if self._table.length == len(self._tokens):
            write = self._table.last_write
            if write and (row := self.model.logits.get(write)):
                return row
            self._drop_slots(len(self._tokens) - 1, caller)
        return self._submit(caller)

    def _submit(self, caller: Caller) -> LogitRow:
        """Submit the pending tokens as one pass."""
        model, table, start, end = self.model, self._table, self._table.length, len(self._tokens)
        model.backend.check_position(end - 1)  # before anything changes, since the guest may go on
        after = table.last_write
        try:
            growth = table.grow(end - start)
        except Shortfall as shortfall:
            self.shortfall = shortfall.count
            raise
        if growth:
            self._run.note_holding(model.pool)
            if growth.copy:
                model.submit(model.copying(*growth.copy, self._run.id, self.id, "normal"))
            self._emit(
                events.PagesChanged(model.name, self.id, growth.keep, growth.added, model.pool.used), caller
            )
        self._run.warn_of_length(model, end)
        tokens, last = self._tokens[start:].tolist(), end - start - 1
        inputs = Chunk(
            table.pages,
            start,
            np.array(tokens, np.int32),
            np.arange(start, end, dtype=np.int32),
            None,
            (last,),
        )
        model.backend.check(inputs)
        row = LogitRow(next(self._run.commons.ids.passes))
        model.submit(Pass(row.pass_id, inputs, [row], owner=self._run.id, queue=self.id))
        model.pool.note_write(table.pages, start, inputs.tokens, inputs.positions, row.pass_id)
        model.logits.put((row.pass_id, last), row)
        self._emit(
            events.PassSubmitted(row.pass_id, model.name, self.id, tokens, start, after, caller.site, start),
            caller,
        )
        return row

    async def _converse(
        self, caller: Caller, step: Callable[..., tuple[Conversation, Edit]], *arguments: str
    ) -> Edit:
        transcript = Transcript(self._tokens[:], self._picked[:])
        conversation, edit = await asyncio.to_thread(step, self._conversation, transcript, *arguments)
        self._check_length(edit.length)
        # Without its text, which would take memory in proportion to the square of the chat's length.
        self._earlier = _Earlier(edit.keep, replace(self._conversation, rendered=None), self._earlier)
        self._conversation = conversation
        if edit.keep < len(self._tokens):
            self._cut(edit.keep, caller)
        self._add(edit.added, "template", caller)
        return edit

    def _add(self, tokens: list[int], origin: events.Origin, caller: Caller) -> None:
        if tokens:
            self._tokens.extend(tokens)
            self._picked += bytes([origin == "appended"]) * len(tokens)
            self._run.spell_out(self.model, tokens)
            self._emit(events.TokensAdded(self.id, tokens, origin, caller.site), caller)

    def _cut(self, length: int, caller: Caller) -> None:
        self._emit(events.Rewound(self.id, len(self._tokens) - length), caller)
        del self._tokens[length:], self._picked[length:]
        self._drop_slots(length, caller)

    def _drop_slots(self, length: int, caller: Caller) -> None:
        if self._table.truncate(length):
            model = self.model
            self._emit(
                events.PagesChanged(model.name, self.id, len(self._table.pages), [], model.pool.used), caller
            )

    def _emit(self, event: events.Event, caller: Caller) -> None:
        """Each event of a context is caused by the one before it."""
        self._last_event = self._run.emit(event, caller, self._last_event)

    @staticmethod
    def _check_length(length: int) -> None:
        if length > MAX_TOKENS:
            raise ValueError(f"the context would have {length:,} tokens; the limit is {MAX_TOKENS:,}")


def _check_room(run: Run) -> None:
    if len(run.contexts) >= MAX_CONTEXTS:
        raise Exhausted(f"a run can have {MAX_CONTEXTS:,} contexts open at once; close those that are done")
