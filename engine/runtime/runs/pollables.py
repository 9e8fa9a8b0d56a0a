"""Defines the blobs that a component holds, and its claims on the next message or blob."""

from typing import Any

from engine.protocol.events import BlobReceived, MessageDropped, MessageReceived
from engine.resources.memory_allowance import Allowance, Charge
from engine.runtime.pending_result import Result
from engine.runtime.reporting.run_events import RunEvents
from engine.runtime.runs.mailbox import Mailbox
from engine.sandbox.interface import Resource


class Blob:
    def __init__(self, allowance: Allowance, data: bytes, reserve: int = 0) -> None:
        """`reserve` is the size of data that is yet to come."""
        self.data = data
        self._charge = Charge(allowance, len(data) + reserve)


class Claim(Result[Any], Resource):
    """A claim on the next item of a mailbox."""

    def __init__(self, run: RunEvents, mailbox: Mailbox[Any], what: str) -> None:
        super().__init__()
        self._events, self._what = run, what
        self._mailbox = mailbox
        self._unread = False
        mailbox.listen(self._fill)

    def get(self) -> Any:
        self._unread = False
        return self.value

    def dropped(self) -> None:
        self._mailbox.forget(self._fill)
        self.hopeless = "a result that it has dropped"
        if self._unread:
            self._events.emit(MessageDropped(None, 1, "unread"))

    def _fill(self) -> None:
        if (mail := self._mailbox.take()) is None:
            self.hopeless = f"a {self._what}, since the input has ended"
            return
        content = mail.content
        event = MessageReceived(content) if isinstance(content, str) else BlobReceived(len(content))
        self._events.emit(event, cause=mail.cause)
        self._unread = True
        self.resolve(content)
