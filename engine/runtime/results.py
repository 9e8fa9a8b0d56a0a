"""Values that a guest polls for: results of commands, claims on its mailboxes, and blobs."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from engine.protocol.events import BlobReceived, MessageDropped, MessageReceived
from engine.resources.allowance import Charge
from engine.runtime.mailbox import Mailbox
from engine.sandbox.interface import Resource

if TYPE_CHECKING:
    from engine.runtime.run import Run

_T = TypeVar("_T")


class Result(Generic[_T]):
    """Whoever resolves it also sees to it that the guest's waiter is notified."""

    hopeless: str | None = None

    def __init__(self, value: _T | None = None) -> None:
        self.ready = value is not None
        self.value = value
        self._on_ready: list[Callable[[], None]] = []

    @staticmethod
    def of_all(parts: "list[Result[Any]]") -> "Result[list[Any]]":
        whole: Result[list[Any]] = Result(None if parts else [])
        arrivals = itertools.count(1)

        def arrived() -> None:
            if next(arrivals) == len(parts):
                whole.resolve([part.value for part in parts])

        for part in parts:
            part.then(arrived)
        return whole

    def resolve(self, value: _T) -> None:
        self.ready, self.value = True, value
        callbacks, self._on_ready = self._on_ready, []
        for callback in callbacks:
            callback()

    def then(self, callback: Callable[[], None]) -> None:
        if self.ready:
            callback()
        else:
            self._on_ready.append(callback)

    def get(self) -> _T | None:
        return self.value

    def take(self) -> _T | None:
        value, self.value = self.get(), None
        return value


class Blob:
    def __init__(self, run: "Run", data: bytes, reserve: int = 0) -> None:
        """`reserve` is the size of data that is yet to come."""
        self.data = data
        self._charge = Charge(run.allowance, len(data) + reserve)


class Claim(Result[Any], Resource):
    """On the next item of a mailbox."""

    def __init__(self, run: "Run", mailbox: Mailbox[Any]) -> None:
        super().__init__()
        self._run = run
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
            self._run.emit(MessageDropped(None, 1, "unread"))

    def _fill(self) -> None:
        if (mail := self._mailbox.take()) is None:
            what = "message" if self._mailbox is self._run.mailbox else "blob"
            self.hopeless = f"a {what}, since the input has ended"
            return
        content = mail.content
        self._run.emit(
            MessageReceived(content) if isinstance(content, str) else BlobReceived(len(content)),
            cause=mail.cause,
        )
        self._unread = True
        self.resolve(content)
