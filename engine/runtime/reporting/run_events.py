"""Reports what one run does: to the journal as events, to its tape, and to its debugger."""

import asyncio
import codecs
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

from engine.journal import Journal
from engine.protocol import events
from engine.protocol.values import Site
from engine.resources.pool import Exhausted
from engine.runtime.reporting import tape
from engine.runtime.reporting.clock import Clock
from engine.runtime.reporting.debug_hooks import DebugHooks, PendingMail
from engine.runtime.reporting.definitions import Definitions
from engine.runtime.serving.served_model import ServedModel
from engine.sandbox.wasi import Stream
from engine.scheduler.work import EMBEDDED

MAX_SPANS = 100_000  # So many can be open at once.
_REPORTED_SECONDS = 0.004  # Shorter turns of a guest are added up. Otherwise each token would need an event.


class Caller(NamedTuple):
    """The source line and the task from which a guest made a call."""

    site: Site | None = None
    task: int | None = None


class RunEvents:
    def __init__(self, journal: Journal, run: int, clock: Clock) -> None:
        """Run 0 emits nothing. It is a replay, or a guest that only reads its parameters."""
        self.run = run
        self.cause: int | None = None  # This is the number of the run's RunStarted event.
        self.debugger: DebugHooks | None = None
        self.tape = tape.Tape(journal, self.emit, clock)
        self.definitions = Definitions(self.emit)
        self.unread = False  # The run is waiting for its owner to read its events.
        self.is_awaited = False  # It has read a prompt, so its next message is sent at once.
        self.flush = journal.flush
        self._journal = journal
        self._known_tokens = defaultdict[int, set[int]](lambda: {EMBEDDED})  # The key is a model's number.
        self._spans: dict[int, tuple[str, Caller, int]] = {}
        self._warned: set[str] = set()
        self._unreported = self._unbroken = 0.0
        self._stream: Stream = "stdout"
        self._unsent: list[str] = []
        new_decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": new_decoder("replace"), "stderr": new_decoder("replace")}

    def emit(self, event: events.Event, caller: Caller | None = None, cause: int | None = None) -> int:
        if not self.run:
            return 0
        if self._unsent:
            self._send_output()
        event.run, event.task, event.cause = self.run, caller and caller.task, cause or self.cause
        seq = self._journal.emit(event)
        if self.debugger:
            self.debugger.observe(event)
        return seq

    def write(self, stream: Stream, data: bytes) -> None:
        """Reports the guest's output. Consecutive writes to one stream become one event."""
        if stream != self._stream:
            self._send_output()
            self._stream = stream
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send_output)
        self._unsent.append(self._decoders[stream].decode(data))

    def convey(self, mail: PendingMail) -> None:
        """Delivers a message to or from the run, as soon as the run's debugger allows it."""
        if self.debugger:
            self.debugger.offer(mail)
        else:
            mail.deliver(mail.text)

    def witness(self, kind: Literal["model", "export", "checkpoint", "LoRA"], name: str, digest: str) -> None:
        """Notes on the tape something that a replay must find unchanged."""
        self.tape.add(witness := tape.Witness(kind, name, digest))
        if self.debugger:
            self.debugger.witness(witness)

    def note_pass(self, caller: Caller) -> int:
        """Returns the index of the pass's entry on the tape."""
        self.tape.add(tape.Submitted(caller.task))
        return self.tape.length - 1

    def note_turn(self, seconds: float, preempted: bool) -> None:
        self._unreported += seconds
        self._unbroken += seconds
        if self._unreported >= (10 if preempted else 1) * _REPORTED_SECONDS:
            self.emit(events.GuestRan(self._unreported, self._unbroken))
            self._unreported = 0
        if not preempted:
            self._unbroken = 0

    def spell_out(self, model: ServedModel, tokens: Iterable[int]) -> None:
        """Sends the bytes of tokens. Call this before an event names them."""
        known, tokenizer = self._known_tokens[model.number], model.tokenizer
        if new := sorted(set(tokens) - known):
            known.update(new)
            pieces = [tokenizer.pieces[token] for token in new]
            self.emit(events.Vocabulary(model.name, new, pieces, sorted(tokenizer.special.intersection(new))))

    def open_span(self, handle: int, name: str, caller: Caller) -> int:
        if len(self._spans) >= MAX_SPANS:
            raise Exhausted(f"a run can have {MAX_SPANS:,} spans open at once")
        self._spans[handle] = name, caller, self.emit(events.SpanOpened(name, caller.site), caller)
        return handle

    def close_span(self, handle: int) -> None:
        if handle in self._spans:
            name, caller, opened = self._spans.pop(handle)
            self.emit(events.SpanClosed(name), caller, opened)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.emit(events.Notice(text))

    def warn_of_length(self, model: ServedModel, length: int) -> None:
        if length > (trained := model.info.trained_context):
            text = f"A context has {length:,} tokens, but {model.name} was trained on {trained:,}. Expect poor output."
            self.warn_once(f"length on {model.name}", text)

    def close(self) -> None:
        debugger, self.debugger = self.debugger, None
        if debugger:
            debugger.close()
        for handle in reversed(list(self._spans)):
            self.close_span(handle)

    def _send_output(self) -> None:
        text, self._unsent = "".join(self._unsent), []
        if text:
            self.emit(events.Output(self._stream, text))
