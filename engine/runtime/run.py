"""One instance of an inferlet, as its host functions see it."""

import asyncio
import codecs
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from engine.journal import Journal
from engine.protocol.events import Event, Notice, Output, RunWaiting, Vocabulary
from engine.protocol.values import Failure, Signature, Site
from engine.runtime.ids import Ids
from engine.runtime.mailbox import Mailbox
from engine.runtime.model import ServedModel
from engine.runtime.tickets import Tickets
from engine.sandbox.interface import Trap
from engine.sandbox.wasi import Stream

if TYPE_CHECKING:
    from engine.runtime.context import Context

MEMORY_LIMIT = 512 << 20
OUTPUT_LIMIT = 32 << 20  # less than the journal's backlog, so that a slow pipe loses nothing of one run
_MAX_SITES = 100_000
_MAX_FILE_NAME = 1024


class Report(Struct):
    """What the runner says as it ends."""

    value: str | None = None
    signature: Signature | None = None
    failure: Failure | None = None


class Caller(NamedTuple):
    site: Site | None = None
    task: int | None = None


class Run:
    def __init__(
        self,
        program: str,
        source: str,
        arguments: list[str] | None,
        seed: int,
        models: Mapping[str, ServedModel],
        journal: Journal,
        ids: Ids,
        describe_only: bool = False,
    ) -> None:
        self.id = 0 if describe_only else next(ids.runs)
        self.program = program
        self.source = source
        self.arguments = arguments
        self.seed = seed
        self.describe_only = describe_only
        self.ids = ids
        self.report = Report()
        self.cause: int | None = None  # the RunStarted event
        self.contexts: dict[int, Context] = {}
        self.used_models: dict[ServedModel, set[int]] = {}  # with the tokens that events have spelled out
        self.tickets = Tickets(self.clock)
        self.mailbox = Mailbox(self.tickets, self._set_waiting)
        self._models = models
        self._journal = journal
        self._born = time.monotonic_ns()
        self._sites: list[Site | None] = [None]
        self._warned: set[str] = set()
        self._output_size = 0
        self._stream: Stream = "stdout"
        self._unsent: list[str] = []
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": new_decoder("replace"), "stderr": new_decoder("replace")}

    def clock(self) -> int:
        return time.monotonic_ns() - self._born

    def model(self, name: str | None) -> ServedModel:
        if not self._models:
            raise ValueError("no model is loaded")
        model = next(iter(self._models.values())) if name is None else self._models.get(name)
        if model is None:
            raise ValueError(f"no model is called {name!r}; loaded: {', '.join(self._models)}")
        self.used_models.setdefault(model, set())
        return model

    def context(self, number: int) -> "Context":
        if number not in self.contexts:
            raise Trap(f"the inferlet used context {number}, which it does not hold")
        return self.contexts[number]

    def intern_site(self, file: str, line: int) -> int:
        if len(self._sites) > _MAX_SITES:
            return 0
        self._sites.append(Site(file[:_MAX_FILE_NAME], line))
        return len(self._sites) - 1

    def caller(self, raw: tuple[int, int]) -> Caller:
        site, task = raw
        return Caller(self._sites[site] if site < len(self._sites) else None, task or None)

    def cancel(self, ticket: int) -> None:
        self.tickets.cancel(ticket)
        self.mailbox.unwatch(ticket)

    def emit(self, event: Event, caller: Caller | None = None, cause: int | None = None) -> int:
        if self.describe_only:
            return 0
        if self._unsent:
            self._send_output()
        event.run, event.task, event.cause = self.id, caller and caller.task, cause or self.cause
        return self._journal.emit(event)

    def spell_out(self, model: ServedModel, tokens: Iterable[int]) -> None:
        """Tell viewers the bytes of tokens, before an event names them."""
        known, tokenizer = self.used_models[model], model.tokenizer
        if new := sorted(set(tokens) - known):
            known.update(new)
            pieces = [tokenizer.pieces[token] for token in new]
            self.emit(Vocabulary(model.name, new, pieces, sorted(tokenizer.special.intersection(new))))

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.emit(Notice(text))

    def charge_output(self, size: int) -> None:
        self._output_size += size
        if self._output_size > OUTPUT_LIMIT:
            raise Trap(f"the inferlet passed the limit of {OUTPUT_LIMIT >> 20} MiB on output and messages")

    def write(self, stream: Stream, data: bytes) -> None:
        """Writes that follow one another become one event."""
        self.charge_output(len(data))
        if stream != self._stream:
            self._send_output()
            self._stream = stream
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_output)
        self._unsent.append(self._decoders[stream].decode(data))

    def _send_output(self) -> None:
        text, self._unsent = "".join(self._unsent), []
        if text:
            self.emit(Output(self._stream, text))

    def _set_waiting(self, waiting: bool) -> None:
        self.emit(RunWaiting(waiting))

    def release(self) -> None:
        """Give back all that the run holds."""
        for context in list(self.contexts.values()):
            context.close()
        for model in self.used_models:
            model.drop(self.id)
        self.used_models.clear()
