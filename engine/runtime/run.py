"""One instance of an inferlet, as its host functions see it."""

import asyncio
import codecs
import itertools
import os
import random
import uuid
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from engine.backend.adapter import FileAdapter
from engine.protocol import events
from engine.protocol.debugging import HeldMessage
from engine.protocol.events import Event, Notice, Output, Vocabulary
from engine.protocol.values import (
    MAX_BLOB,
    MAX_MESSAGE,
    Failure,
    ResourceKind,
    Sender,
    Signature,
    Site,
    Supplies,
)
from engine.resources.allowance import Allowance
from engine.resources.pool import Pool
from engine.runtime import tape
from engine.runtime.asks import Asks
from engine.runtime.clock import Clock
from engine.runtime.commons import Commons
from engine.runtime.held import Letter, Watcher
from engine.runtime.holdings import Holdings
from engine.runtime.mailbox import Mail, Mailbox
from engine.runtime.model import ServedModel
from engine.runtime.programs import Startable
from engine.runtime.tickets import Tickets
from engine.runtime.topics import Subscription
from engine.runtime.tracer import Tracer
from engine.sandbox.interface import Trap
from engine.sandbox.native.fiber import Fiber
from engine.sandbox.waiter import Waiter
from engine.sandbox.wasi import Stream
from engine.scheduler.work import EMBEDDED, Steering

if TYPE_CHECKING:
    from engine.runtime.context import Context
    from engine.runtime.queue import Queue

MEMORY_LIMIT = 512 << 20
OUTPUT_LIMIT = 32 << 20  # less than the journal's backlog, so that a slow pipe loses nothing of one run
SENT_BLOBS_LIMIT = 16 << 30
_TOLD_SECONDS = 0.004  # shorter turns of a guest are added up, or each token would need an event
_MAX_SITES = 100_000
_MAX_FILE_NAME = 1024
_T = TypeVar("_T")


class Report(Struct):
    """What the runner says as it ends."""

    value: str | None = None
    is_text: bool = True  # or else JSON
    signature: Signature | None = None
    failure: Failure | None = None
    files: list[str] = []


class Caller(NamedTuple):
    site: Site | None = None
    task: int | None = None


class Run:
    def __init__(
        self,
        commons: Commons,
        name: str,
        program: Startable,
        arguments: list[str] | None,
        seed: int,
        describe_only: bool = False,
    ) -> None:
        self.id = 0 if describe_only else next(commons.ids.runs)
        self.commons = commons
        self.name = name
        self.program = program
        self.arguments = arguments
        self.seed = seed
        self.describe_only = describe_only
        self.sender: Sender | None = None
        self.supplies = Supplies()
        self.asks = Asks(self)
        self.values: dict[int, object] = {}  # the logits and vectors that the guest holds, by handle
        self.root = self  # whose limits it counts against
        self.parent: Run | None = None
        self.children: dict[Run, None] = {}  # the live ones
        self.entry: tuple[str, str] | None = None  # for a child: its function, and the arguments as JSON
        self.ticket = 0  # the parent's, for its end
        self.shortfall: tuple[Pool, int] | None = None  # what its last refused call lacked
        self.spans: dict[int, tuple[str, Caller, int]] = {}  # the open ones, with their events
        self.report = Report()
        self.cause: int | None = None  # the RunStarted event
        self.fail: Callable[[str], None] = lambda _: None  # ends it from outside a host call
        self.contexts: dict[int, Context] = {}
        self.handles: dict[int, Context] = {}  # the same, as the guest knows them
        # Numbers that the guest or its tape gets count within the run, so that a replay has the same.
        self.handle_numbers = itertools.count(1)
        self.lanes = 0
        self.fiber: Fiber | None = None
        self.watcher: Watcher | None = None
        self.queues: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
        self.subscriptions: set[Subscription] = set()
        self.used_models: dict[ServedModel, set[int]] = {}  # with the tokens that events have spelled out
        self.holder_since: dict[Pool, int] = {}
        self.pending = 0  # commands in its queues
        self.queue_numbers = itertools.count()
        self.allowance = Allowance()
        self.unsaved: set[asyncio.Future[None]] = set()
        self.waiter = waiter = Waiter()
        self.clock = Clock(waiter)
        self.tape = tape.Tape(commons.journal, self.emit, self.clock)
        self.tickets = Tickets(waiter, self.clock)
        self.mailbox: Mailbox[str] = Mailbox(MAX_MESSAGE, waiter, lambda on: self.emit(events.RunWaiting(on)))
        self.blobs: Mailbox[bytes] = Mailbox(
            MAX_BLOB, waiter, lambda on: self.emit(events.RunBlocked("blob", on))
        )
        self._holdings: dict[Pool, Holdings] = {}
        self._tracers: dict[ServedModel, Tracer] = {}
        self._used_loras: set[FileAdapter] = set()
        self._steerings: set[int] = set()  # that viewers know
        self._blob_bytes = 0
        self._untold = self._unbroken = 0.0
        self._sites: list[Site | None] = [None]
        self._warned: set[str] = set()
        self._output_size = 0
        self._stream: Stream = "stdout"
        self._unsent: list[str] = []
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": new_decoder("replace"), "stderr": new_decoder("replace")}

    def adopt(self, parent: "Run", entry: tuple[str, str], ticket: int) -> None:
        """Become a child, before starting."""
        self.parent, self.entry, self.ticket = parent, entry, ticket
        self.root, self.allowance, self.sender = parent.root, parent.allowance, parent.sender
        self.supplies = replace(parent.supplies, files=[])

    def lineage(self) -> list["Run"]:
        """Itself, then the runs that it is under."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    @property
    def descendants(self) -> int:
        return sum(1 + child.descendants for child in self.children)

    @property
    def user(self) -> str | None:
        return self.sender.user if self.sender else None

    @cached_property
    def uuid(self) -> str:
        return str(uuid.uuid4())

    @cached_property
    def _random(self) -> random.Random:
        return random.Random(f"guest of {self.seed}")

    def random_bytes(self, count: int) -> bytes:
        """A component has no other way to learn the seed. The Python runner seeds `random` itself."""
        return self._random.randbytes(count) if self.program.info else os.urandom(count)

    @property
    def can_be_woken(self) -> bool:
        """By a timer, by its client or by the disk."""
        awaited = self.mailbox.awaited or self.blobs.awaited or self.asks.awaited
        return self.waiter.timed or awaited or bool(self.unsaved)

    def model(self, name: str | None) -> ServedModel:
        models = self.commons.models
        if not models:
            raise ValueError("no model is loaded")
        model = next(iter(models.values())) if name is None else models.get(name)
        if model is None:
            raise ValueError(f"no model is called {name!r}; loaded: {', '.join(models)}")
        if model not in self.used_models:
            self.used_models[model] = {EMBEDDED}
            self.witness("model", model.name, model.info.digest)
        return model

    def lora(self, model: ServedModel, name: str) -> FileAdapter:
        if not (lora := model.backend.loras.get(name)):
            loaded = ", ".join(model.backend.loras) or "none; --lora loads one"
            raise ValueError(f"{model.name} has no LoRA called {name[:200]!r}; it has {loaded}")
        if lora not in self._used_loras:
            self._used_loras.add(lora)
            self.witness("LoRA", name, f"{lora.revision:x}")
        return lora

    def witness(
        self, kind: Literal["model", "export", "checkpoint", "LoRA"], name: str, fingerprint: str
    ) -> None:
        """Note on the tape what a replay would need to find unchanged."""
        self.tape.add(witness := tape.Witness(kind, name, fingerprint))
        if self.watcher:
            self.watcher.witness(witness)

    def open_lane(self) -> int:
        """For the draws and distributions of one request."""
        self.lanes += 1
        return self.lanes

    def note_pass(self, caller: Caller) -> int:
        """Returns its moment."""
        self.tape.add(tape.Submitted(caller.task))
        return self.tape.length - 1

    def holdings_of(self, model: ServedModel, kind: ResourceKind) -> Holdings:
        pool = model.pools[kind]
        if pool not in self._holdings:
            self._holdings[pool] = Holdings(self, model, pool)
        return self._holdings[pool]

    def tracer_of(self, model: ServedModel) -> Tracer:
        if model not in self._tracers:
            self._tracers[model] = Tracer(self, model)
        return self._tracers[model]

    def note_holding(self, pool: Pool) -> None:
        if pool not in self.holder_since:
            self.holder_since[pool] = next(self.commons.ids.holders)

    def holds(self, pool: Pool) -> set[int]:
        if pool not in self.holder_since:
            return set()
        held = set(self._holdings[pool].pointers.numbers.values()) if pool in self._holdings else set()
        held.update(*(context.held_in(pool) for context in self.contexts.values()))
        held.update(*(export.numbers for export in pool.exports.values() if export.lasts_for == self.id))
        return held

    def keep_until(self, saved: asyncio.Future[None]) -> None:
        """The run's end is not reported before this, since its client may quit then."""
        self.unsaved.add(saved)
        saved.add_done_callback(self.unsaved.discard)

    def context(self, number: int) -> "Context":
        if number not in self.handles:
            raise Trap(f"the inferlet used context {number}, which it does not hold")
        return self.handles[number]

    def value(self, handle: int, kind: type[_T]) -> _T:
        if not isinstance(value := self.values.get(handle), kind):
            raise Trap(f"the inferlet used value {handle}, which it does not hold")
        return value

    def define_steering(self, steering: Steering) -> Steering:
        """Tell viewers of it, before a pass names it."""
        if steering.name not in self._steerings:
            data = b"".join(values.tobytes() for values in steering.layers.values())
            self.charge_output(len(data))
            self._steerings.add(steering.name)
            self.emit(events.SteeringDefined(steering.name, list(steering.layers), data))
        return steering

    def intern_site(self, file: str, line: int) -> int:
        if len(self._sites) > _MAX_SITES:
            return 0
        self._sites.append(Site(file[:_MAX_FILE_NAME], line))
        return len(self._sites) - 1

    def caller(self, raw: tuple[int, int]) -> Caller:
        site, task = raw
        return Caller(self._sites[site] if site < len(self._sites) else None, task or None)

    def emit(self, event: Event, caller: Caller | None = None, cause: int | None = None) -> int:
        if self.describe_only:
            return 0
        if self._unsent:
            self._send_output()
        event.run, event.task, event.cause = self.id, caller and caller.task, cause or self.cause
        seq = self.commons.journal.emit(event)
        if self.watcher:
            self.watcher.observe(event)
        return seq

    def spell_out(self, model: ServedModel, tokens: Iterable[int]) -> None:
        """Tell viewers the bytes of tokens, before an event names them."""
        known, tokenizer = self.used_models[model], model.tokenizer
        if new := sorted(set(tokens) - known):
            known.update(new)
            pieces = [tokenizer.pieces[token] for token in new]
            self.emit(Vocabulary(model.name, new, pieces, sorted(tokenizer.special.intersection(new))))

    def note_turn(self, seconds: float, preempted: bool) -> None:
        self._untold += seconds
        self._unbroken += seconds
        if self._untold >= (10 if preempted else 1) * _TOLD_SECONDS:
            self.emit(events.GuestRan(self._untold, self._unbroken))
            self._untold = 0
        if not preempted:
            self._unbroken = 0

    def post(self, content: str | bytes, cause: int) -> bool:
        """False while its mailbox is full."""
        blob = isinstance(content, bytes)
        if (self.blobs if blob else self.mailbox).full or (self.watcher and self.watcher.crowded):
            return False
        self._let_in(blob, content, cause)
        return True

    def close_input(self, blobs: bool) -> None:
        self._let_in(blobs, None, 0)

    def _let_in(self, blobs: bool, content: str | bytes | None, cause: int) -> None:
        def deliver(text: str) -> None:
            self.receive(blobs, text if message else content, cause)

        message = HeldMessage(True, None, content) if isinstance(content, str) else None
        self.convey(Letter(message, deliver, None, [tape.Arrived("blobs" if blobs else "texts", content)]))

    def receive(self, blobs: bool, content: str | bytes | None, cause: int) -> None:
        """No content ends the input."""
        mailbox: Mailbox[Any] = self.blobs if blobs else self.mailbox
        self.tape.add(tape.Arrived("blobs" if blobs else "texts", content))
        if content is None:
            mailbox.close()
        else:
            self.emit(events.MailPosted(blobs), cause=cause)
            mailbox.put(Mail(content, cause))

    def convey(self, letter: Letter) -> None:
        """Deliver a message to or from the run, as soon as its debugger lets it."""
        if self.watcher:
            self.watcher.offer(letter)
        else:
            letter.deliver(letter.text)

    def close_span(self, span: int) -> None:
        if span in self.spans:
            name, caller, opened = self.spans.pop(span)
            self.emit(events.SpanClosed(name), caller, opened)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.emit(Notice(text))

    def warn_of_length(self, model: ServedModel, length: int) -> None:
        if length > (trained := model.info.trained_context):
            self.warn_once(
                f"length on {model.name}",
                f"A context has {length:,} tokens, but {model.name} was trained on {trained:,}. Expect poor output.",
            )

    def send(self, text: str, caller: Caller | None = None) -> None:
        def deliver(text: str) -> None:
            self.emit(events.MessageSent(text), caller)

        self.charge_output(len(text) + 1)
        self.convey(Letter(HeldMessage(False, None, text), deliver, caller.task if caller else None))

    async def send_blob(self, data: bytes, caller: Caller | None = None) -> None:
        """Waits while the client has not read the last one."""
        self.charge_output(1)
        self.root._blob_bytes += len(data)
        if self.root._blob_bytes > SENT_BLOBS_LIMIT:
            raise Trap(
                f"the inferlet passed the limit of {SENT_BLOBS_LIMIT >> 30} GiB on the blobs that it sends"
            )
        await self.commons.journal.emit_bulk(lambda: self.emit(events.BlobSent(data), caller), len(data))

    def charge_output(self, size: int) -> None:
        self.root._output_size += size
        if self.root._output_size > OUTPUT_LIMIT:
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

    def release(self) -> None:
        """Give back all that the run holds."""
        if watcher := self.watcher:
            self.watcher = None
            watcher.close()
        self.commons.shortages.forget(self)
        for span in reversed(list(self.spans)):
            self.close_span(span)
        for context in list(self.contexts.values()):
            context.close()
        for holdings in self._holdings.values():
            holdings.close()
        for subscription in list(self.subscriptions):
            subscription.dropped()
        for model in self.used_models:
            model.abandon(self.id)
        if unread := len(self.mailbox.unread) + len(self.blobs.unread):
            self.emit(events.MessageDropped(None, unread, "unread"))
        for table in (
            self.used_models,
            self._holdings,
            self._tracers,
            self._used_loras,
            self.values,
            self.mailbox.unread,
            self.blobs.unread,
        ):
            table.clear()
        self.fiber = None
        self.tape.flush()
