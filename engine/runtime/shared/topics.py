"""Delivers broadcasts between runs. Nothing is kept for later subscribers."""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal

from engine.journal import Journal
from engine.protocol.debugging import HeldMessage
from engine.protocol.events import Broadcast, Event, MessageDropped, SubscriptionChanged
from engine.protocol.spaces import OWNER, Name
from engine.protocol.values import BUFFERED, check_text
from engine.resources.memory_allowance import Allowance, Charge
from engine.resources.pool import MAX_NAME, Exhausted
from engine.runtime.reporting import tape
from engine.runtime.reporting.debug_hooks import PendingMail
from engine.runtime.reporting.run_events import Caller, RunEvents
from engine.sandbox.interface import Resource
from engine.sandbox.waiter import Waiter
from engine.sandbox.wasi import Watched

MAX_SUBSCRIPTIONS = 4096
_SHOWN = 4096  # The event of a message carries this many of its characters.


def _check_topic(topic: str) -> None:
    if len(topic) > MAX_NAME:
        raise ValueError(f"the topic has {len(topic):,} characters; the limit is {MAX_NAME:,}")


def _check_message(topic: str, text: str) -> None:
    _check_topic(topic)
    check_text(text, "message")


class Subscription(Resource, Watched):
    hopeless = None  # Waiting is never hopeless, since a run that has yet to start may broadcast.

    def __init__(self, subscriber: "Subscriber", topics: "Topics", topic: Name, number: int) -> None:
        self.number = number  # The run's tape knows it by this number.
        self.cancelled = self._awaited = False
        self._lost = 0
        self._subscriber, self._events = subscriber, subscriber.events
        self._listeners: list[Callable[[], None]] = []
        self._topic, self._peers, self._id = topic, topics.subscriptions, next(topics.ids)
        self._messages: deque[tuple[str, Charge]] = deque()
        self._peers.setdefault(topic, {})[self] = None
        subscriber.subscriptions.add(self)
        self._tell("opened")

    @property
    def ready(self) -> bool:
        return bool(self._messages) or self.cancelled

    def offer(self, text: str, charge: Charge, cause: int) -> None:
        run = self._events
        if not run.debugger:
            self.receive(text, charge, cause)
        elif run.debugger.crowded:
            self._overflow(cause)
        else:
            message, arrival = HeldMessage(True, self._topic.text, text), tape.Arrived(self.number, text)
            run.convey(PendingMail(message, lambda text: self.receive(text, charge, cause), None, [arrival]))

    def receive(self, text: str, charge: Charge, cause: int | None) -> None:
        if len(self._messages) >= BUFFERED:
            self._overflow(cause)
        elif not self.cancelled:
            self._events.tape.add(tape.Arrived(self.number, text))
            self._messages.append((text, charge))
            self._notify()

    def _overflow(self, cause: int | None) -> None:
        """While the run waits for its reader, its losses are added up. Their events would pile up unread."""
        self._lost += 1
        if not self._events.unread:
            self._report_lost(cause)

    def _report_lost(self, cause: int | None = None) -> None:
        if lost := self._lost:
            self._lost = 0
            self._events.emit(
                MessageDropped(self._topic.text, lost, "buffer full", self._topic.space), cause=cause
            )

    def listen(self, listener: Callable[[], None]) -> None:
        """Calls `listener` once, when the subscription is ready."""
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
        self._report_lost()
        self._events.emit(SubscriptionChanged(self._id, self._topic.text, action, self._topic.space))

    def _notify(self) -> None:
        self._awaited = False
        while self._listeners:
            self._listeners.pop(0)()
        self._subscriber.waiter.notify()

    def take(self) -> str | None:
        if not self._messages:
            return None
        self._tell("taken")
        return self._messages.popleft()[0]

    def cancel(self) -> None:
        """Stops receiving. The messages in the buffer can still be taken."""
        if not self.cancelled:
            self.cancelled = True
            self._tell("closed")
            del self._peers[self._topic][self]
            if not self._peers[self._topic]:
                del self._peers[self._topic]
            self._notify()

    def dropped(self) -> None:
        self.cancel()
        self._subscriber.subscriptions.discard(self)
        if self._messages:
            topic = self._topic
            self._events.emit(MessageDropped(topic.text, len(self._messages), "unread", topic.space))
            self._messages.clear()


class Subscriber:
    """One run's side of the topics."""

    def __init__(self, topics: "Topics", run: RunEvents, waiter: Waiter) -> None:
        self.space = OWNER
        self.subscriptions: set[Subscription] = set()
        self.events, self.waiter, self._topics = run, waiter, topics

    def subscribe(self, topic: str, number: int) -> Subscription:
        _check_topic(topic)
        if len(self.subscriptions) >= MAX_SUBSCRIPTIONS:
            raise Exhausted(f"a run can have {MAX_SUBSCRIPTIONS:,} subscriptions")
        return Subscription(self, self._topics, Name.used_in(self.space, topic), number)

    def broadcast(self, topic: str, text: str, allowance: Allowance, caller: Caller | None = None) -> None:
        def emit(event: Event, cause: int | None) -> int:
            return self.events.emit(event, caller, cause)

        name = Name.used_in(self.space, topic)
        deliver = partial(self._topics.offer, emit, allowance, name)
        _check_message(topic, text)
        listening = self._topics.subscriptions.get(name, ()) if self.events.debugger else ()
        own = [tape.Arrived(each.number, text) for each in listening if each in self.subscriptions]
        task = caller.task if caller else None
        self.events.convey(PendingMail(HeldMessage(False, topic, text), deliver, task, own))

    def close(self) -> None:
        for subscription in list(self.subscriptions):
            subscription.dropped()


class Topics:
    def __init__(self) -> None:
        self.subscriptions: dict[Name, dict[Subscription, None]] = {}
        self.ids = itertools.count(1)

    def publish(self, journal: Journal, topic: Name, text: str, command: int) -> None:
        """Broadcasts for a client."""

        def emit(event: Event, cause: int | None) -> int:
            event.cause = cause or command
            return journal.emit(event)

        _check_message(topic.text, text)
        self.offer(emit, Allowance(), topic, text)

    def offer(
        self, emit: Callable[[Event, int | None], int], allowance: Allowance, topic: Name, text: str
    ) -> None:
        subscribers, charge = self.subscriptions.get(topic, {}), Charge(allowance, len(text))
        cause = emit(Broadcast(topic.text, text[:_SHOWN], len(text), len(subscribers), topic.space), None)
        for subscription in subscribers:
            subscription.offer(text, charge, cause)
        if not subscribers:
            emit(MessageDropped(topic.text, 1, "no subscriber", topic.space), cause)
