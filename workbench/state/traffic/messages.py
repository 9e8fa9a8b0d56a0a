"""Tracks texts, blobs, tool calls, broadcasts, subscriptions and the store."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

from engine.protocol import events
from engine.protocol.spaces import Name
from engine.protocol.values import BUFFERED
from workbench.state.blobs import BlobKey
from workbench.state.spelling import counted, dropped
from workbench.state.traffic.activity import ActiveRun
from workbench.state.traffic.calls import abridged, answering, asking

KEPT_MESSAGES, KEPT_TOPICS, KEPT_KEYS = 10_000, 1000, 10_000
_KEPT_RECEIVERS = 64

Kind = Literal["text", "blob", "topic", "dropped", "tool"]


@dataclass(eq=False, slots=True, repr=False)
class Message:
    """A sender or receiver of None is the client."""

    time: float
    kind: Kind
    sender: ActiveRun | None
    receivers: tuple[ActiveRun | None, ...]
    text: str
    topic: str | None = None
    blob: BlobKey | None = None
    reached: int = 1  # This counts all the receivers.
    failed: bool = False  # It is set if the message is a tool's error.


@dataclass(eq=False, slots=True, repr=False)
class SubscriptionState:
    run: ActiveRun
    level: int = 0


@dataclass(eq=False, repr=False)
class Topic:
    name: Name
    subscriptions: dict[int, SubscriptionState] = field(default_factory=dict)
    sent: int = 0
    dropped: int = 0


def awaiting(topic: str) -> str:
    return f"the topic {topic!r}"


class Messages:
    def __init__(self) -> None:
        self.log: deque[Message] = deque(maxlen=KEPT_MESSAGES)
        self.counts: Counter[Kind] = Counter()  # These include the messages that have left the log.
        self.logged = 0
        self.topics: dict[Name, Topic] = {}
        self.store: dict[Name, tuple[str, int]] = {}  # It holds each value's start and full length.
        self.store_overflowed = False
        self.store_edition = 0

    def forget_engine(self) -> None:
        self.topics, self.store, self.store_overflowed = {}, {}, False
        self.store_edition += 1

    def forget_runs(self, runs: set[ActiveRun]) -> None:
        kept = (each for each in self.log if each.sender not in runs and runs.isdisjoint(each.receivers))
        self.log = deque(kept, KEPT_MESSAGES)

    def mail(self, event: events.Event, run: ActiveRun) -> None:
        match event:
            case events.MessageSent(text):
                self._add(Message(event.time, "text", run, (None,), text))
            case events.BlobSent(data):
                size, key = counted(len(data), "byte"), (run.number, run.blobs_sent)
                self._add(Message(event.time, "blob", run, (None,), size, blob=key))
            case events.MessageReceived() | events.BlobReceived():
                run.activity.unread = max(run.activity.unread - 1, 0)
                if isinstance(event, events.MessageReceived):
                    self._add(Message(event.time, "text", None, (run,), event.text))
                else:
                    self._add(Message(event.time, "blob", None, (run,), counted(event.size, "byte")))

    def call(self, event: events.ToolCalled, run: ActiveRun) -> None:
        run.activity.call(event)
        self._add(Message(event.time, "tool", run, (None,), asking(event)))

    def answer(self, event: events.ToolReturned, run: ActiveRun) -> None:
        if call := run.activity.open_calls.get(event.call):  # It is unknown only after a gap.
            run.activity.end_call(event.call, text := answering(call.event, event), event.time)
            self._add(Message(event.time, "tool", None, (run,), text, failed=event.error is not None))
            self.counts["tool"] -= 1  # A call and its answer count as one.

    def broadcast(self, event: events.Broadcast, run: ActiveRun | None) -> Message:
        topic, receivers = self._topic(Name(event.topic, event.space)), []
        topic.sent += 1
        for subscription in topic.subscriptions.values():
            if subscription.level < BUFFERED:
                subscription.level += 1
                receivers.append(subscription.run)
                subscription.run.activity.wait(awaiting(event.topic), False, event.time)
        kept = tuple(receivers[:_KEPT_RECEIVERS])
        message = Message(event.time, "topic", run, kept, event.text, event.topic, reached=len(receivers))
        return self._add(message)

    def drop(self, event: events.MessageDropped, run: ActiveRun | None) -> Message:
        if event.topic is not None:
            self._topic(Name(event.topic, event.space)).dropped += event.count
        self.counts["dropped"] += event.count - 1
        sender, receivers = (run, ()) if event.reason == "no subscriber" else (None, (run,))
        message = Message(event.time, "dropped", sender, receivers, dropped(event), event.topic, reached=0)
        return self._add(message)

    def subscribe(self, event: events.SubscriptionChanged, run: ActiveRun) -> None:
        subscriptions = self._topic(Name(event.topic, event.space)).subscriptions
        if event.action == "opened":
            subscriptions[event.subscription] = SubscriptionState(run)
        elif event.action == "taken":
            if subscription := subscriptions.get(event.subscription):
                subscription.level -= 1
        else:
            run.activity.wait(awaiting(event.topic), event.action == "awaited", event.time)
            if event.action == "closed":
                subscriptions.pop(event.subscription, None)

    def write_store(self, event: events.StoreChanged) -> None:
        self.store_edition += 1
        key = Name(event.key, event.space)
        if event.text is None:
            self.store.pop(key, None)
        elif len(self.store) < KEPT_KEYS or key in self.store:
            self.store[key] = event.text, event.length
        else:
            self.store_overflowed = True

    def _topic(self, name: Name) -> Topic:
        if name not in self.topics:
            if len(self.topics) >= KEPT_TOPICS:
                idle = next((old for old in self.topics.values() if not old.subscriptions), None)
                self.topics.pop(idle.name if idle else name, None)
            self.topics[name] = Topic(name)
        return self.topics[name]

    def _add(self, message: Message) -> Message:
        message.text = abridged(message.text)
        self.log.append(message)
        self.counts[message.kind] += 1
        self.logged += 1
        return message
