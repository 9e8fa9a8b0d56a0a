"""Messages on their way to a run."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from engine.protocol.errors import EngineError
from engine.protocol.values import MAX_MESSAGE
from engine.runtime.tickets import Tickets

_MAX_UNREAD = 256


class Mail(NamedTuple):
    text: str
    cause: int


class Mailbox:
    def __init__(self, tickets: Tickets, on_waiting: Callable[[bool], None]) -> None:
        self.closed = False
        self._tickets = tickets
        self._on_waiting = on_waiting
        self._unread: deque[Mail] = deque()
        self._size = 0
        self._watchers: list[int] = []

    def put(self, mail: Mail) -> bool:
        """False if there is no room for now."""
        if len(mail.text) > MAX_MESSAGE:
            raise EngineError(f"A message can have at most {MAX_MESSAGE:,} characters.")
        if len(self._unread) >= _MAX_UNREAD or self._size >= MAX_MESSAGE:
            return False
        self._unread.append(mail)
        self._size += len(mail.text)
        self._notify()
        return True

    def close(self) -> None:
        self.closed = True
        self._notify()

    def take(self) -> Mail | None:
        if not self._unread:
            return None
        self._size -= len(self._unread[0].text)
        return self._unread.popleft()

    def watch(self) -> int:
        """A ticket that resolves once there is something to take, or never will be."""
        ticket = self._tickets.issue()
        if self._unread or self.closed:
            self._tickets.resolve(ticket, None)
            return ticket
        if not self._watchers:
            self._on_waiting(True)
        self._watchers.append(ticket)
        return ticket

    def unwatch(self, ticket: int) -> None:
        if ticket in self._watchers:
            self._watchers.remove(ticket)
            if not self._watchers:
                self._on_waiting(False)

    def _notify(self) -> None:
        watchers, self._watchers = self._watchers, []
        for ticket in watchers:
            self._tickets.resolve(ticket, None)
        if watchers:
            self._on_waiting(False)
            self._tickets.release()
