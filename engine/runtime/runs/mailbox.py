"""Buffers the texts or blobs that a client has sent until the run takes them."""

from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from engine.sandbox.waiter import Waiter

_MAX_UNREAD = 256

Content = TypeVar("Content", str, bytes)


class Mail(NamedTuple, Generic[Content]):
    content: Content
    cause: int


class Mailbox(Generic[Content]):
    def __init__(self, room: int, waiter: Waiter, on_waiting: Callable[[bool], object]) -> None:
        """The mailbox is full once its unread contents have a total length of `room`."""
        self.closed = False
        self.unread: deque[Mail[Content]] = deque()
        self._room = room
        self._waiter = waiter
        self._on_waiting = on_waiting
        self._listeners: dict[Callable[[], None], None] = {}

    @property
    def awaited(self) -> bool:
        return bool(self._listeners)

    @property
    def full(self) -> bool:
        return len(self.unread) >= _MAX_UNREAD or self._room <= 0

    def put(self, mail: Mail[Content]) -> None:
        self.unread.append(mail)
        self._room -= len(mail.content)
        self._notify()

    def close(self) -> None:
        self.closed = True
        self._notify()

    def take(self) -> Mail[Content] | None:
        if not self.unread:
            return None
        self._room += len(self.unread[0].content)
        return self.unread.popleft()

    def listen(self, listener: Callable[[], None]) -> None:
        """Calls `listener` once there is mail or the mailbox is closed. Listeners are called in order."""
        if self.unread or self.closed:
            listener()
            return
        if not self._listeners:
            self._on_waiting(True)
        self._listeners[listener] = None

    def forget(self, listener: Callable[[], None]) -> None:
        if listener in self._listeners:
            del self._listeners[listener]
            if not self._listeners:
                self._on_waiting(False)

    def _notify(self) -> None:
        while self._listeners and (self.unread or self.closed):
            self.forget(listener := next(iter(self._listeners)))
            listener()
        self._waiter.notify()
