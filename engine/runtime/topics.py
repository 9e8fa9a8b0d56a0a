"""Broadcasts between runs. Nothing is kept for later subscribers."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from engine.journal import Journal
from engine.protocol.debugging import HeldMessage
from engine.protocol.events import Broadcast, Event, MessageDropped, SubscriptionChanged
from engine.protocol.values import BUFFERED, check_text
from engine.resources.allowance import Allowance, Charge
from engine.resources.pool import MAX_NAME, Exhausted
from engine.runtime import tape
from engine.runtime.held import Letter
from engine.sandbox.interface import Resource
from engine.sandbox.wasi import Watched

if TYPE_CHECKING:
    from engine.runtime.run import Caller, Run

MAX_SUBSCRIPTIONS = 4096
_SHOWN = 4096  # characters of a message that its event carries


def _check_topic(topic: str) -> None:
    if len(topic) > MAX_NAME:
        raise ValueError(f"the topic has {len(topic):,} characters; the limit is {MAX_NAME:,}")


def _check_message(topic: str, text: str) -> None:
    _check_topic(topic)
    check_text(text, "message")


class Subscription(Resource, Watched):
    hopeless = None  # a run that has yet to start may broadcast

    def __init__(self, run: "Run", topic: str, peers: dict[str, dict["Subscription", None]]) -> None:
        self.run = run
        self.number = next(run.handle_numbers)
        self.cancelled = False
        self._listeners: list[Callable[[], None]] = []
        self._topic = topic
        self._peers = peers
        self._messages: deque[tuple[str, Charge]] = deque()
        peers.setdefault(topic, {})[self] = None
        run.subscriptions.add(self)
        self._id, self._awaited = next(run.commons.ids.subscriptions), False
        self._tell("opened")

    @property
    def ready(self) -> bool:
        return bool(self._messages) or self.cancelled

    def offer(self, text: str, charge: Charge, cause: int) -> None:
        run = self.run
        if not run.watcher:
            self.receive(text, charge, cause)
        elif run.watcher.crowded:
            self._overflow(cause)
        else:
            message, arrival = HeldMessage(True, self._topic, text), tape.Arrived(self.number, text)
            run.convey(Letter(message, lambda text: self.receive(text, charge, cause), None, [arrival]))

    def receive(self, text: str, charge: Charge, cause: int | None) -> None:
        if len(self._messages) >= BUFFERED:
            self._overflow(cause)
        elif not self.cancelled:
            self.run.tape.add(tape.Arrived(self.number, text))
            self._messages.append((text, charge))
            self._notify()

    def _overflow(self, cause: int | None) -> None:
        self.run.emit(MessageDropped(self._topic, 1, "buffer full"), cause=cause)

    def listen(self, listener: Callable[[], None]) -> None:
        """Call it once, when the subscription is ready."""
        self._listeners.append(listener)
        if self.ready:
            self._notify()
        else:
            self.note_awaited()

    def forget(self, listener: Callable[[], None]) -> None:
        self._listeners.remove(listener)
        if self._awaited and not self._listeners:
            self._awaited = False
            self._tell("left")

    def note_awaited(self) -> None:
        if not self._awaited:
            self._awaited = True
            self._tell("awaited")

    def _tell(self, action: Literal["opened", "awaited", "left", "taken", "closed"]) -> None:
        self.run.emit(SubscriptionChanged(self._id, self._topic, action))

    def _notify(self) -> None:
        self._awaited = False
        while self._listeners:
            self._listeners.pop(0)()
        self.run.waiter.notify()

    def take(self) -> str | None:
        if not self._messages:
            return None
        self._tell("taken")
        return self._messages.popleft()[0]

    def cancel(self) -> None:
        """What it has buffered can still be taken."""
        if not self.cancelled:
            self.cancelled = True
            self._tell("closed")
            del self._peers[self._topic][self]
            if not self._peers[self._topic]:
                del self._peers[self._topic]
            self._notify()

    def dropped(self) -> None:
        self.cancel()
        self.run.subscriptions.discard(self)
        if self._messages:
            self.run.emit(MessageDropped(self._topic, len(self._messages), "unread"))
            self._messages.clear()


class Topics:
    def __init__(self) -> None:
        self._subscriptions: dict[str, dict[Subscription, None]] = {}

    def subscribe(self, run: "Run", topic: str) -> Subscription:
        _check_topic(topic)
        if len(run.subscriptions) >= MAX_SUBSCRIPTIONS:
            raise Exhausted(f"a run can have {MAX_SUBSCRIPTIONS:,} subscriptions")
        return Subscription(run, topic, self._subscriptions)

    def broadcast(self, run: "Run", topic: str, text: str, caller: "Caller | None" = None) -> None:
        def deliver(text: str) -> None:
            self._offer(lambda event, cause: run.emit(event, caller, cause), run.allowance, topic, text)

        _check_message(topic, text)
        if not run.watcher:
            deliver(text)
            return
        own = [
            tape.Arrived(each.number, text) for each in self._subscriptions.get(topic, ()) if each.run is run
        ]
        run.convey(Letter(HeldMessage(False, topic, text), deliver, caller.task if caller else None, own))

    def publish(self, journal: Journal, topic: str, text: str, command: int) -> None:
        """For a client."""

        def emit(event: Event, cause: int | None) -> int:
            event.cause = cause or command
            return journal.emit(event)

        _check_message(topic, text)
        self._offer(emit, Allowance(), topic, text)

    def _offer(
        self, emit: Callable[[Event, int | None], int], allowance: Allowance, topic: str, text: str
    ) -> None:
        subscribers, charge = self._subscriptions.get(topic, {}), Charge(allowance, len(text))
        cause = emit(Broadcast(topic, text[:_SHOWN], len(text), len(subscribers)), None)
        for subscription in subscribers:
            subscription.offer(text, charge, cause)
        if not subscribers:
            emit(MessageDropped(topic, 1, "no subscriber"), cause)
