"""Passes texts and blobs between one run and its client."""

import asyncio
from typing import Any

from engine.protocol import events
from engine.protocol.debugging import HeldMessage
from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_BLOB, MAX_MESSAGE, MAX_VALUE, check_text
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingMail
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.runtime.runs.mailbox import Mail, Mailbox
from engine.sandbox.waiter import Waiter

_RETRY_SECONDS = 0.01


class RunMail:
    def __init__(self, run: RunEvents, waiter: Waiter) -> None:
        self.texts = Mailbox[str](MAX_MESSAGE, waiter, lambda on: run.emit(events.RunWaiting(on)))
        self.blobs = Mailbox[bytes](MAX_BLOB, waiter, lambda on: run.emit(events.RunBlocked("blob", on)))
        self._events = run
        self._turns = asyncio.Lock(), asyncio.Lock()  # These keep waiting texts, and waiting blobs, in order.
        self._ended = False

    def mailbox(self, blobs: bool) -> Mailbox[Any]:
        return self.blobs if blobs else self.texts

    async def post_in_turn(self, blobs: bool, content: str | bytes | None, cause: int) -> None:
        """Posts for a client. It waits while the mailbox is full or the run's debugger holds too much."""
        if content and len(content) > (MAX_BLOB if blobs else MAX_MESSAGE):
            limit = f"{MAX_BLOB >> 20} MiB" if blobs else f"{MAX_MESSAGE:,} characters"
            raise EngineError(f"A {'blob' if blobs else 'message'} can have at most {limit}.")
        async with self._turns[blobs]:
            while not self._ended:
                debugger = self._events.debugger
                if content is None or not (self.mailbox(blobs).full or (debugger and debugger.crowded)):
                    return self.post(blobs, content, cause)
                await asyncio.sleep(_RETRY_SECONDS)
        raise EngineError(f"Run {self._events.run} is not running.")

    def post(self, blobs: bool, content: str | bytes | None, cause: int) -> None:
        """Passes a text or a blob to the run through its debugger. `None` ends that kind of input."""

        def deliver(text: str) -> None:
            self.receive(blobs, text if message else content, cause)

        message = HeldMessage(True, None, content) if isinstance(content, str) else None
        arrival = tape.Arrived("blobs" if blobs else "texts", content)
        self._events.convey(PendingMail(message, deliver, None, [arrival]))

    def receive(self, blobs: bool, content: str | bytes | None, cause: int) -> None:
        """Does what `post` does, but bypasses the debugger."""
        self._events.tape.add(tape.Arrived("blobs" if blobs else "texts", content))
        if content is None:
            self.mailbox(blobs).close()
        else:
            self._events.emit(events.MailPosted(blobs), cause=cause)
            self.mailbox(blobs).put(Mail(content, cause))

    def send(self, text: str, caller: Caller | None = None) -> None:
        def deliver(text: str) -> None:
            self._events.emit(events.MessageSent(text), caller)
            if self._events.is_awaited:
                self._events.is_awaited = False
                self._events.flush()

        check_text(text, "message", MAX_VALUE)
        task = caller.task if caller else None
        self._events.convey(PendingMail(HeldMessage(False, None, text), deliver, task))

    def send_blob(self, data: bytes, caller: Caller | None = None) -> None:
        self._events.emit(events.BlobSent(data), caller)
        self._events.flush()  # A large blob must count as unread before the guest can send another.

    def close(self) -> None:
        self._ended = True
        if unread := len(self.texts.unread) + len(self.blobs.unread):
            self._events.emit(events.MessageDropped(None, unread, "unread"))
        self.texts.unread.clear()
        self.blobs.unread.clear()
